"""What each value of `objective` learns from, which keys it takes, and its defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Objective:
    title: str
    example: Literal["example", "pair", "marked answer", "prompt"]  # what `examples_per_step` counts
    learning_rates: tuple[float, float]  # of full tuning, and of an adapter
    keys: dict[str, Any] = field(default_factory=dict)  # those of ObjectiveArguments that it takes, with defaults
    loss_types: tuple[str, ...] = ()
    training: dict[str, Any] = field(default_factory=dict)  # other defaults

    @property
    def ranks(self) -> bool:
        """Whether it learns from bad answers as well as good ones, against the model that it began with."""
        return self.example in ("pair", "marked answer")

    @property
    def samples(self) -> bool:
        """Whether the model writes the answers itself, and `scorer` rewards them."""
        return self.example == "prompt"

    def settings(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        """Its keys among a recipe's settings, for TRL's config."""
        return {key: recipe[key] for key in self.keys if key in recipe}


SFT = Objective(title="supervised tuning", example="example", learning_rates=(2e-5, 2e-4))
OBJECTIVES = {
    "sft": SFT,
    "dpo": Objective(
        title="DPO",
        example="pair",
        learning_rates=(1e-6, 5e-5),
        keys={"beta": 0.1, "loss_type": "sigmoid", "loss_weights": None, "label_smoothing": 0.0}
        | {"ld_alpha": None, "use_weighting": False},
        loss_types=(
            *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot"),
            *("aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
        ),
        training={"num_train_epochs": 1},
    ),
    "kto": Objective(
        title="KTO",
        example="marked answer",
        learning_rates=(1e-6, 5e-5),
        keys={"beta": 0.1, "loss_type": "kto", "desirable_weight": 1.0, "undesirable_weight": 1.0},
        loss_types=("kto", "apo_zero_unpaired"),
        training={"num_train_epochs": 1},
    ),
    "grpo": Objective(
        title="GRPO",
        example="prompt",
        learning_rates=(1e-6, 5e-5),
        keys={"beta": 0.0, "loss_type": "dapo", "num_generations": 8, "max_completion_length": 512}
        | {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "num_iterations": 1, "epsilon": 0.2, "epsilon_high": None}
        | {"scale_rewards": "group", "importance_sampling_level": "token", "mask_truncated_completions": False},
        loss_types=("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"),
        training={"num_train_epochs": 1, "gradient_accumulation_steps": 4},
    ),
}


def objective_named(name: str | None) -> Objective:
    return OBJECTIVES[name or "sft"]
