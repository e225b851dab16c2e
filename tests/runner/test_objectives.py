"""Runs of DPO, KTO and GRPO. With KILLS set, each is killed that often, and runs on every engine."""

import json
import math
import os
import shutil

import pytest
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_ext.export.push import push
from tests.export.stand_ins import install
from tests.hub import hub
from tests.model.build import saved
from tests.runner.faults import Signal
from tests.runner.forked import assert_same_weights, command, logged, read, run, weights
from tests.runner.kills import kill_and_rerun
from tests.tiny import tiny_chats, tiny_model, tiny_tokenizer

__all__ = ["hub"]

REWARD = """
def vowels(completions, letters, **_):
    return [sum(map(text.count, own)) / (len(text) + 1) for text, own in zip(completions, letters)]
"""


def pair_rows(count, seed=0):
    chats = [[message["content"] for message in row["messages"]] for row in tiny_chats(count, seed)]
    return [{"prompt": asked, "chosen": answer, "rejected": f"the {asked}"} for asked, answer in chats]


@pytest.fixture(scope="module")
def recipes(model_dir, tmp_path_factory):
    """22 training rows, so that an epoch's last step is filled up."""
    folder = tmp_path_factory.mktemp("objectives")
    (folder / "reward.py").write_text(REWARD)

    def on(name, rows, held_out):
        for split, own in ((name, rows), (f"{name}_held_out", held_out)):
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
        data = {"dataset": folder / f"{name}.jsonl", "eval_dataset": folder / f"{name}_held_out.jsonl"}
        steps = {"examples_per_step": 4, "max_steps": 8, "learning_rate": 3e-3, "logging_steps": 1, "save_steps": 3}
        return {"model_name_or_path": model_dir, "objective": name, "bf16": False, **data, **steps}

    prompts = [{"prompt": row["prompt"], "letters": "aeiou"} for row in pair_rows(26)]
    grpo = on("grpo", prompts[:22], prompts[22:])
    grpo |= {"scorer": f"{folder}/reward.py:vowels", "num_generations": 4, "max_completion_length": 8}
    return {
        "dpo": on("dpo", pair_rows(22), pair_rows(6, 1)),
        "kto": on("kto", pair_rows(11), pair_rows(3, 1)),
        "grpo": grpo,
        "grpo twice": grpo | {"num_iterations": 2, "beta": 0.1, "max_steps": 14, "max_completion_length": 4},
    }


@pytest.fixture(scope="module")
def trained(recipes, tmp_path_factory):
    """The folder of each recipe's unbroken run, made when it is first asked for. Read-only."""
    root = tmp_path_factory.mktemp("trained")

    def trained(name):
        if not (root / name).exists():
            run(recipes[name] | {"output_dir": root / name, "merge": name == "dpo"}).ok()
        return root / name

    return trained


def evaluated(folder, *flags):
    output = command(["eval", str(folder), "--json", *flags]).ok().output
    return next(iter(json.loads(output[output.index("{\n") :]).values()))


def trl_figures(model, reference, rows, folder):
    """Stock TRL's, from text. It would train the line break after a turn too, so the template has none there."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "|>\n{% endfor", "|>{{ '\\n' * (m.role == 'user') }}{% endfor"
    )
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    data = Dataset.from_list([{k: [{"role": role, "content": row[k]}] for k, role in roles.items()} for row in rows])
    args = trl.DPOConfig(folder, use_cpu=True, bf16=False, report_to=[], per_device_eval_batch_size=len(rows))
    return trl.DPOTrainer(model, reference, args, None, data, data, tokenizer).evaluate()


def test_dpos_held_out_figures_are_trls_in_the_run_and_in_eval(trained, model_dir, tmp_path):
    folder, load = trained("dpo"), lambda: AutoModelForCausalLM.from_pretrained(model_dir)
    model = PeftModel.from_pretrained(load(), folder / "final").merge_and_unload()
    theirs, metrics = trl_figures(model, load(), pair_rows(6, 1), tmp_path), read(folder / "metrics.json")
    for key in ("eval_loss", "eval_rewards/margins", "eval_rewards/accuracies", "eval_rewards/chosen"):
        assert metrics[key] == pytest.approx(theirs[key], abs=1e-4)
    assert (metrics["initial_score"], metrics["score"]) == (0.5, metrics["eval_rewards/accuracies"])
    assert metrics["initial_eval_loss"] == pytest.approx(math.log(2)) and metrics["eval_loss"] < math.log(2)
    found = evaluated(folder)
    assert (found["base"]["loss"], found["trained"]["loss"]) == pytest.approx(
        (math.log(2), theirs["eval_loss"]), abs=1e-4
    )


def test_a_preference_run_is_merged_reported_pushed_and_exported(trained, hub, tmp_path, monkeypatch):
    folder = shutil.copytree(trained("dpo"), tmp_path / "run")
    install(tmp_path / "tools", monkeypatch, "ollama")
    command(["export", str(folder), "--to", "gguf"]).ok()
    push(folder, "me/model")
    hub.repos["me/model"].assert_holds(folder / "final")
    assert (folder / "merged/model.safetensors").exists() and not (folder / "README.md").exists()
    assert "The objective was DPO" in (folder / "final/README.md").read_text()
    page = (folder / "report.html").read_text()
    assert "pairs ranked right" in page and '<mark class="bad">the ' in page and "Could not" not in page


@pytest.mark.parametrize("start", ["adapter_name_or_path", "model_name_or_path", "added_tokens"])
def test_the_reference_is_the_model_that_the_run_began_with(start, recipes, trained, tmp_path):
    """An earlier run's adapter, that run's folder, or a whole model that its files alone would not give."""
    earlier = {"adapter_name_or_path": trained("dpo") / "final", "model_name_or_path": trained("dpo")}.get(start)
    settings = recipes["kto"] | {start: earlier or ["cat runs"], "max_steps": 4}
    settings |= {} if earlier else {"finetune_type": "full", "learning_rate": 1e-4}
    run(settings | {"output_dir": tmp_path / "straight"}).ok()
    metrics = read(tmp_path / "straight/metrics.json")
    assert (metrics["initial_eval_loss"], logged(tmp_path / "straight", "loss")[1]) == pytest.approx(
        (0.5, 0.5), abs=1e-5
    )
    found = evaluated(tmp_path / "straight")
    assert (found["base"]["loss"], found["trained"]["loss"]) == pytest.approx((0.5, metrics["eval_loss"]), abs=1e-5)
    assert run(settings | {"output_dir": tmp_path / "stopped"}, Signal(step=2)).status == 143
    run(settings | {"output_dir": tmp_path / "stopped"}).ok()
    assert_same_weights(tmp_path / "stopped/final", tmp_path / "straight/final")
    assert not list((tmp_path / "straight/final").glob("*/*.safetensors"))


def test_grpos_score_is_the_held_out_reward_and_its_scorer_cannot_change(recipes, trained):
    folder, scorer = trained("grpo"), recipes["grpo"]["scorer"]
    metrics, found = read(folder / "metrics.json"), evaluated(folder, "--scorer", scorer)
    assert (found["base"]["score"], found["trained"]["score"]) == (metrics["initial_score"], metrics["score"])
    assert metrics["scored_rows"] == 4 and len(logged(folder, "reward")) == 8 and "eval_loss" in metrics
    assert any(tensor.any() for name, tensor in weights(folder / "final").items() if "lora_B" in name)
    assert "scorer was" in run(recipes["grpo"] | {"output_dir": folder, "scorer": "f1"}).output


@pytest.mark.parametrize("eval_size", [None, 0])
def test_a_grpo_run_whose_rewards_never_differ_changes_nothing_and_says_why(eval_size, recipes, chat_file, tmp_path):
    keys = {"dataset": chat_file, "eval_dataset": None, "scorer": "exact", "max_steps": 2, "output_dir": tmp_path}
    assert "all got the same reward" in run(recipes["grpo"] | keys | {"eval_size": eval_size}).ok().output
    assert not any(tensor.any() for name, tensor in weights(tmp_path / "final").items() if "lora_B" in name)


def test_a_scorer_that_fails_midway_loses_no_step_and_negative_rewards_are_reported(recipes, tmp_path):
    scorer = "calls = []\ndef f(completions, **_):\n    calls.append(0)\n    assert len(calls) < LIMIT\n"
    scorer += "    return [-1.0 - len(text) for text in completions]\n"
    keys = {"scorer": f"{tmp_path}/reward.py:f", "eval_dataset": None, "eval_size": 0, "output_dir": tmp_path / "out"}
    (tmp_path / "reward.py").write_text(scorer.replace("LIMIT", "3"))
    failed = run(recipes["grpo"] | keys | {"max_steps": 3})
    assert failed.status == 2 and "Saved step 2" in failed.output
    (tmp_path / "reward.py").write_text(scorer.replace("LIMIT", "2"))  # There is one step left.
    run(recipes["grpo"] | keys | {"max_steps": 3}).ok()
    assert max(logged(tmp_path / "out", "reward").values()) < 0 and (tmp_path / "out/report.html").exists()


def test_dropout_that_is_no_module_is_off_too(recipes, tmp_path):
    keys = {"model_name_or_path": saved(tiny_model(attention_dropout=0.3), tmp_path / "base"), "max_steps": 1}
    run(recipes["dpo"] | keys | {"output_dir": tmp_path / "out"}).ok()
    assert logged(tmp_path / "out", "loss")[1] == pytest.approx(math.log(2), abs=1e-6)


def test_prompts_without_answers_need_a_scorer_of_ones_own(recipes, tmp_path):
    result = run(recipes["grpo"] | {"output_dir": tmp_path, "scorer": None})
    assert result.status == 2 and "no answer for a reward" in result.output


def test_check_shows_both_answers(recipes):
    argv = [word for key in ("model_name_or_path", "dataset") for word in (f"--{key}", str(recipes["dpo"][key]))]
    first, shown = pair_rows(1)[0], command(["check", "dpo_lora", *argv, "--eval_size", "0"]).ok().output
    shown = " ".join(shown.split())
    assert f"⟦{first['chosen']}<|im_end|>⟧⟪{first['rejected']}<|im_end|>⟫" in shown and "6 steps of 8 pairs" in shown


ENGINES = {"ddp": {}, "fsdp": {"fsdp": True}, "zero2": {"deepspeed": "zero2"}, "zero3": {"deepspeed": "zero3"}}
ON_RANKS = [("kto", "ddp", "lora"), ("dpo", "fsdp", "full"), ("grpo twice", "ddp", "lora")]
if "KILLS" in os.environ:
    ON_RANKS = [(n, e, kind) for n in ("dpo", "kto", "grpo twice") for e in ENGINES for kind in ("lora", "full")]
    ON_RANKS += [("dpo", engine, "an earlier adapter") for engine in ENGINES]


@pytest.mark.parametrize(("name", "engine", "kind"), ON_RANKS)
def test_two_ranks_resume_and_learn_what_one_does(name, engine, kind, recipes, trained, tmp_path):
    """GRPO's ranks draw other answers than one process, so its oracle is their own unbroken run."""
    settings = recipes[name] | {"max_steps": 4, "learning_rate": 1e-4, "adam_epsilon": 1e-3}
    settings |= {"adapter_name_or_path": trained(name) / "final"} if "earlier" in kind else {"finetune_type": kind}
    two = settings | ENGINES[engine]
    straight, ranks = (two, 2) if "grpo" in name else (settings, 1)
    run(straight | {"output_dir": tmp_path / "straight"}, ranks=ranks).ok()
    assert run(two | {"output_dir": tmp_path / "two"}, Signal(step=3), ranks=2).status == 143
    run(two | {"output_dir": tmp_path / "two"}, ranks=2).ok()
    assert_same_weights(tmp_path / "two/final", tmp_path / "straight/final", 1e-6)
    ours, theirs = (read(tmp_path / each / "metrics.json") for each in ("two", "straight"))
    assert (ours["eval_loss"], ours["score"]) == pytest.approx((theirs["eval_loss"], theirs["score"]), abs=1e-5)


@pytest.mark.parametrize("name", ["dpo", "kto", "grpo twice", *["grpo"] * ("KILLS" in os.environ)])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(name, recipes, tmp_path):
    done = kill_and_rerun(recipes[name] | {"save_steps": 1}, tmp_path, int(os.environ.get("KILLS", 2)))
    print(name, dict(done))
    assert done["inside a save"]
