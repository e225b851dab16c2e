import pytest
import torch
import trl

import hf_ext
from tests.parity import with_lora
from tests.tiny import tiny_model
from tests.trainer.objectives import TOKENIZER, assert_parity, build, rows_for, train


@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("loss", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"])
def test_every_loss_matches_trl(loss, beta, tmp_path, small_passes):
    changes = {"loss_type": loss, "beta": beta, "temperature": 0.7, "num_iterations": 2, "epsilon": 0.01}
    changes |= {"importance_sampling_level": "sequence"} if loss == "luspo" else {}
    assert_parity("GRPO", with_lora(tiny_model()), tmp_path, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"beta": 0.0},
        {"beta": 0.3, "eval_strategy": "steps", "eval_steps": 2},
        {"mask_truncated_completions": True},
        {"steps_per_generation": 6, "max_steps": 3},
        {"steps_per_generation": 2},
        {"off_policy_mask_threshold": 1e-3, "num_iterations": 2},
    ],
    ids=str,
)
def test_full_tuning_matches_trl(changes, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")  # TRL loads the reference by the model's name.
    model = type(tiny_model()).from_pretrained(tmp_path / "base", use_kernels=False)
    assert_parity("GRPO", model, tmp_path, **changes)


def test_an_entropy_bonus_runs_as_in_trl(tmp_path, capfd):
    assert_parity("GRPO", tiny_model(), tmp_path, fast=False, entropy_coef=0.1)
    assert "".join(capfd.readouterr()).count("Using the stock step, because the entropy bonus") == 1


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_a_group_without_advantages_has_a_backward_pass_only_for_the_kl_term(beta, tmp_path, passes):
    def reward(prompts, completion_ids, **_):
        return [float(len(ids) * (len(prompt) < 500)) for prompt, ids in zip(prompts, completion_ids, strict=True)]

    rows = rows_for("GRPO", 2).map(lambda row, n: {"prompt": " red" * (200 if n else 20)}, with_indices=True)
    options = {"rows": rows, "options": {"reward_funcs": reward}, "max_steps": 1}
    assert_parity("GRPO", with_lora(tiny_model()), tmp_path, beta=beta, **options)
    assert (sum(count for count, graded in passes if graded) > 200) == bool(beta)


def test_a_step_without_advantages_still_moves_the_optimizer(tmp_path):
    options = {"options": {"reward_funcs": lambda completions, **_: [1.0] * len(completions)}}
    options |= {"optim": "adamw_torch", "weight_decay": 0.5}
    ours, stock = (train(library, "GRPO", tiny_model(), tmp_path, **options) for library in (hf_ext, trl))
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize("changes", [{"top_k": 1}, {"top_k": 1, "repetition_penalty": 1.5}], ids=str)
def test_generated_answers_are_trls_with_their_ends(changes, tmp_path):
    model = with_lora(tiny_model(initializer_range=0.2))
    model.generation_config.eos_token_id = list(range(2, 40))
    prompts = [ids for ids in TOKENIZER(list(rows_for("GRPO")["prompt"])).input_ids for _ in range(2)]
    ours, stock = (build(library, "GRPO", model, tmp_path, sampled=True, **changes) for library in (hf_ext, trl))
    ours._plan_evaluation(None)
    found, expected = (trainer._generate_single_turn(prompts, None, 2)[0] for trainer in (ours, stock))
    assert found == expected
    assert len(set(map(len, found))) > 2


def test_a_rows_own_prompt_ids_are_used(tmp_path):
    seen = []
    rows = rows_for("GRPO").map(lambda row: {"prompt_ids": [7] * 20})
    trainer = build(hf_ext, "GRPO", tiny_model(), tmp_path, rows, max_steps=1)
    trainer._generate_single_turn = lambda ids, *_: (seen.extend(ids) or [[5, 2]] * len(ids), None, None)
    trainer.train()
    assert seen == [[7] * 20] * 8
