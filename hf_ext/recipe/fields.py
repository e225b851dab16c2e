"""The keys that hf_ext adds to TrainingArguments' own.

A field's help text and limits feed `--help`, the JSON Schema, the checks and docs/keys.md. Nothing here imports torch.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hf_ext.recipe.objectives import Objective, objective_named

DatasetFormat = Literal[
    "messages", "sharegpt", "alpaca", "dolly", "orca", "prompt_completion", "question_answer", "text", "tokenized"
]
Columns = dict[str, str | None | list[str]]  # for each part of a row, the column or columns that hold it


def key(default: Any, help: str, **limits: float) -> Any:
    """A dataclass field. HfArgumentParser hands all metadata to argparse, so the limits travel in the help text."""
    return field(default=default, metadata={"help": Help(help, limits)})


class Help(str):
    """Help text with the key's limits, under pydantic's names: gt, ge, lt and le."""

    limits: dict[str, float]

    def __new__(cls, text: str, limits: dict[str, float] | None = None) -> "Help":
        self = super().__new__(cls, text)
        self.limits = limits or {}
        return self


# In a union, `str | None` comes first: HfArgumentParser looks only at the first two members.
@dataclass(kw_only=True)
class ModelArguments:
    """The model, and which of its weights are trained."""

    model_name_or_path: str = key("", "The model to start from: a Hub id or a folder. Required.")
    model_revision: str | None = key(None, "The model's branch, tag or commit on the Hub.")
    tokenizer_name_or_path: str | None = key(None, "The tokenizer, if it is not the model's own.")
    attn_implementation: str | None = key(
        None, "The attention kernel, such as sdpa, eager or flash_attention_2. Default: chosen for the machine."
    )
    trust_remote_code: bool = key(False, "Run the Python code that comes with the model.")
    from_scratch: bool = key(False, "Take the model's architecture and draw new weights.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = key(
        None, "The type of the weights, trained ones included. Default: trained weights are float32."
    )
    cache_dir: str | None = key(None, "Where downloads and the token cache go. Default: Hugging Face's cache.")
    added_tokens: list[str] | None = key(None, "Tokens to add to the vocabulary. Their embeddings are trained.")
    pad_token: str | None = key(None, "The padding token, added to the vocabulary if it is new.")
    adapter_name_or_path: str | None = key(
        None, "An existing adapter to go on training. It keeps its own shape and base."
    )
    finetune_type: Literal["full", "lora", "qlora"] = key(
        "lora", "Train every weight, an adapter, or an adapter on a quantized base."
    )
    bits: Literal[4, 8] = key(4, "The width of QLoRA's base weights.")
    quant_type: Literal["nf4", "fp4"] = key("nf4", "The 4-bit number format.")
    double_quant: bool = key(True, "Quantize the 4-bit scales too.")
    lora_r: int = key(16, "The adapter's rank.", ge=1)
    lora_expert_r: int | None = key(None, "The rank for each expert of a mixture. Default: a quarter of lora_r.", ge=1)
    lora_alpha: float = key(32, "The adapter's output is scaled by lora_alpha / lora_r.", gt=0)
    lora_dropout: float = key(0.0, "Dropout on the adapter's input.", ge=0, lt=1)
    lora_target_modules: str | None | list[str] = key(
        "all-linear", "The layers that get an adapter: all-linear, a list of names, or a regular expression."
    )
    lora_modules_to_save: list[str] | None = key(None, "Modules trained in full and saved with the adapter.")
    lora_bias: Literal["none", "all", "lora_only"] = key("none", "The biases trained with the adapter.")
    use_rslora: bool = key(False, "Scale by lora_alpha / sqrt(lora_r): rank-stabilized LoRA.")
    use_dora: bool = key(False, "Train each weight's magnitude apart from its direction: DoRA.")


@dataclass(kw_only=True)
class Source:
    """One entry of `dataset` or `eval_dataset`."""

    path: str = field(metadata={"help": Help("A file, folder, glob or Hub id.")})
    name: str | None = key(None, "The configuration of a Hub data set.")
    split: str | None = key(None, "The split of a Hub data set or saved folder.")
    revision: str | None = key(None, "The branch, tag or commit of a Hub data set.")
    format: DatasetFormat | None = key(None, "The shape of this source's rows. Default: dataset_format.")
    columns: Columns | None = key(None, "This source's column names. Default: the recipe's columns.")
    prompt_template: str | None = key(None, "This source's prompt_template. Default: the recipe's.")
    answer_template: str | None = key(None, "This source's answer_template. Default: the recipe's.")
    encoding: str | None = key(None, "The encoding of a text file, such as cp1252. Default: UTF-8, or its BOM's.")
    sheet: str | None = key(None, "The sheet of a workbook. Default: the only one that holds a table.")
    weight: float = key(1.0, "How many times this source counts in an epoch. In a stream, its share of the rows.", gt=0)


@dataclass(kw_only=True)
class DataArguments:
    """The data, and which of its tokens are trained."""

    dataset: str | None | Source | list[str | Source] = key(
        None,
        "The training data: a file, folder, glob or Hub id, or a list of those or of source objects. Required.",
    )
    eval_dataset: str | None | Source | list[str | Source] = key(
        None, "Separate held-out data, written like dataset and used as given."
    )
    eval_size: float | None = key(
        None,
        "The rows to hold out of dataset: a fraction below 1, or a count. "
        "Default: a twentieth, at most 500 rows, and none from under 20.",
        ge=0,
    )
    train_subset: int | None = key(None, "Train on at most this many rows.", ge=1)
    eval_subset: int | None = key(None, "Evaluate on at most this many rows.", ge=1)
    data_fraction: float = key(1.0, "The share of the rows to keep, after a shuffle by data_seed.", gt=0, le=1)
    streaming: bool = key(False, "Read the data while training, without a cache. Needs max_steps.")
    dataset_num_proc: int | None = key(
        None, "The processes that tokenize. Default: one for each core, up to 8; one for a stream.", ge=1
    )
    dataset_format: DatasetFormat | None = key(None, "The shape of the rows. Default: detected from the columns.")
    columns: Columns | None = key(
        None,
        'The column that holds each part of a row, such as {"prompt": "Question", "completion": "Best Answer"}. '
        "A list joins several columns, and null leaves a part out.",
    )
    system_prompt: str | None = key(None, "The system prompt of the conversations that have none.")
    prompt_template: str | None = key(None, "The prompt, as text in which {column} stands for a row's value.")
    answer_template: str | None = key(None, "The answer, written like prompt_template.")
    objective: Literal["sft", "dpo", "kto", "grpo"] | None = key(
        None,
        "What is learned from: answers (sft), pairs of a better and a worse one (dpo), answers marked good or bad "
        "(kto), or the scorer's rewards (grpo). Default: sft, but preference data is refused until this is set.",
    )
    chat_template: str | None = key(
        None, "chatml, alpaca, one of TRL's such as qwen2_5, or a Jinja file. Default: the tokenizer's own."
    )
    chat_template_kwargs: dict[str, Any] | None = key(
        None, 'Variables for the chat template, such as {"enable_thinking": false}. Those of a row win.'
    )
    train_on: Literal["answers", "last_answer", "all"] = key(
        "answers", "The tokens of a conversation that are trained."
    )
    max_length: int | None = key(
        None, "The longest example, in tokens. Default: 2048, or the model's context if that is less.", ge=2
    )

    @property
    def sources(self) -> list[Source]:
        """`dataset` as objects, with `dataset_format`, `columns` and the templates filled in."""
        return self._as_sources(self.dataset)

    @property
    def eval_sources(self) -> list[Source]:
        return self._as_sources(self.eval_dataset)

    def _as_sources(self, value: Any) -> list[Source]:
        shared: dict[str, Any] = {"format": self.dataset_format, "columns": self.columns}
        templates: dict[str, Any] = {"prompt_template": self.prompt_template, "answer_template": self.answer_template}
        sources = []
        for entry in value if isinstance(value, list) else [value] if value else []:
            own = {"path": entry} if isinstance(entry, str) else entry if isinstance(entry, dict) else vars(entry)
            stated: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
            # The recipe's templates were not written for a source that states its own shape.
            sources.append(Source(**shared | ({} if stated.keys() & {"format", "columns"} else templates) | stated))
        return sources


@dataclass(kw_only=True)
class ObjectiveArguments:
    """The settings of dpo, kto and grpo, with TRL's names, meanings and defaults."""

    beta: float | None = key(None, "How firmly the model is held to its start. Default: 0.1, and 0 for grpo.", ge=0)
    loss_type: str | None | list[str] = key(
        None, "One of TRL's losses, or for dpo a list to add up. Default: sigmoid for dpo, kto for kto, dapo for grpo."
    )
    loss_weights: list[float] | None = key(None, "dpo: the weight of each loss_type. Default: 1 for each.")
    label_smoothing: float | None = key(None, "dpo: the share of pairs taken to be the wrong way round.", ge=0, lt=0.5)
    ld_alpha: float | None = key(None, "dpo: the weight of the longer answer's extra tokens. Default: 1.", ge=0, le=1)
    use_weighting: bool | None = key(None, "dpo: weigh each pair by how likely the model is to write it, as in WPO.")
    desirable_weight: float | None = key(None, "kto: the weight of a good answer. Default: 1.", ge=0)
    undesirable_weight: float | None = key(None, "kto: the weight of a bad answer. Default: 1.", ge=0)
    num_generations: int | None = key(None, "grpo: the answers sampled for each prompt. Default: 8.", ge=2)
    max_completion_length: int | None = key(None, "grpo: the most tokens in an answer. Default: 512.", ge=1)
    temperature: float | None = key(None, "grpo: the temperature of sampling, in training alone. Default: 1.", gt=0)
    top_p: float | None = key(None, "grpo: sample from the likeliest tokens that add up to this.", gt=0, le=1)
    top_k: int | None = key(None, "grpo: sample from this many of the likeliest tokens. Default: 0, for all.", ge=0)
    num_iterations: int | None = key(None, "grpo: the steps taken on each set of answers. Default: 1.", ge=1)
    epsilon: float | None = key(None, "grpo: where a token's change in probability is clipped. Default: 0.2.", ge=0)
    epsilon_high: float | None = key(None, "grpo: the same for a rise. Default: epsilon.", ge=0)
    scale_rewards: Literal["group", "batch", "none"] | None = key(
        None, "grpo: whose standard deviation divides the rewards. Default: group."
    )
    importance_sampling_level: Literal["token", "sequence"] | None = key(
        None, "grpo: whether that change is taken for each token or each answer. Default: token."
    )
    mask_truncated_completions: bool | None = key(None, "grpo: learn nothing from answers that were cut.")


@dataclass(kw_only=True)
class RunArguments:
    """The step, the callbacks, and what becomes of the trained model.

    Where a name is also TrainingArguments', the runner does that job and Trainer never sees the key.
    """

    examples_per_step: int | None = key(
        None,
        "The examples in an optimizer step, whatever the number of processes. Replaces batch x accumulation.",
        ge=1,
    )
    scale_lr_by_processes: bool = key(False, "Multiply learning_rate by the number of processes.")
    neftune_noise_alpha: float | None = key(None, "Add NEFTune noise of this strength to the embeddings.", ge=0)
    min_lr: float | None = key(None, "A floor under the learning rate, warm-up included.", ge=0)
    early_stopping_patience: int | None = key(
        None, "Stop after this many evaluations without a better held-out loss, or score.", ge=1
    )
    scorer: str | None = key(
        None,
        "How held-out answers are scored, and grpo's rewarded: exact, json, tool_calls, number, f1, or "
        "file.py:function with TRL's reward signature. Default: chosen from the answers.",
    )
    resume_from_checkpoint: str | None = key(
        None, "A checkpoint, or a folder of them, to go on from. Default: the newest one in output_dir."
    )
    overwrite_output_dir: bool = key(False, "Discard the earlier run in output_dir, and only files that it wrote.")
    extend: bool = key(
        False, "Let max_steps or num_train_epochs of the run in output_dir grow, and go on from its end."
    )
    wandb_project: str | None = key(None, "The Weights & Biases project, with report_to wandb.")
    wandb_entity: str | None = key(None, "The Weights & Biases user or team, with report_to wandb.")
    merge: bool = key(False, "Also write the adapter merged into a 16-bit model.")
    merge_base: Literal["dequantized", "original"] = key(
        "dequantized", "What a QLoRA adapter is merged into: the base as it was trained against, or as published."
    )
    push_to_hub: bool = key(False, "Upload the trained model to the Hub.")
    hub_model_id: str | None = key(None, "The repo for the adapter or the fully trained model.")
    hub_merged_model_id: str | None = key(None, "The repo for the merged model.")
    hub_private_repo: bool = key(True, "Create private repos, and refuse to push to a public one.")
    hub_max_retries: int = key(5, "How often a failed upload is tried again.", ge=0)
    hub_strategy: Literal["end", "every_save"] = key("end", "Push at the end only, or at each checkpoint too.")
    hub_token: str | None = key(None, "The token for pushing. Default: HF_TOKEN or the saved login. Never recorded.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe with its parents, flags and defaults resolved and checked."""

    name: str
    model: ModelArguments
    data: DataArguments
    run: RunArguments
    # Keyword arguments for hf_ext.TrainingArguments, whose construction opens the devices and the process group.
    # What hf_ext chooses for the machine is absent.
    training: dict[str, Any]
    # What recipe.json holds: flat, without secrets or output_dir, and a recipe in its own right.
    settings: dict[str, Any]
    # Those of the settings that were written with a ${VARIABLE}, as written. Its value never leaves the machine.
    unexpanded: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = field(default=(), compare=False)  # the recipe's own, and its parents'
    score_function: Any = field(default=None, compare=False)  # given in Python, where `scorer` holds only its name

    @property
    def objective(self) -> Objective:
        return objective_named(self.data.objective)

    @property
    def data_seed(self) -> int:
        """The seed of the held-out split, the subsets and the order."""
        return self.training.get("data_seed", self.training.get("seed", 42))

    @property
    def steered_by_score(self) -> bool:
        return self.training.get("metric_for_best_model") in ("score", "eval_score")

    @property
    def steered_by_evaluation(self) -> bool:
        """Whether the held-out loss or score decides anything about the model."""
        keeps_best = self.run.early_stopping_patience or self.training.get("load_best_model_at_end")
        follows = self.training.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy")
        return bool(keeps_best) or follows or self.steered_by_score
