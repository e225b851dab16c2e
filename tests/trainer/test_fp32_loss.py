"""A bf16 run's held-out loss, against a plain fp32 forward pass of the weights that it saved."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM

import hf_ext
from hf_ext.cli import main
from tests.commands.runs import train, write_chats
from tests.engines.jobs import run_recipe
from tests.engines.ranks import Jobs
from tests.model.build import saved
from tests.parity import build, pad, quantized, ragged_rows, with_lora
from tests.tiny import tiny_model, tiny_tokenizer

VOCAB = len(tiny_tokenizer())
ROWS = [
    {key: [min(token, VOCAB - 1) for token in tokens] for key, tokens in row.items()}
    for row in ragged_rows()
    if max(row["labels"]) >= 0
]
# A step of this size is far below half the last bit of most bf16 weights.
SMALL = {"learning_rate": 2e-6, "max_steps": 3, "examples_per_step": len(ROWS), "lr_scheduler_type": "constant"}
TUNINGS = {
    "full": ("llama", {"finetune_type": "full"}),
    "modules": ("llama", {"lora_modules_to_save": ["lm_head", "norm"], "lora_dropout": 0}),
    "biases": ("gpt2", {"lora_bias": "all", "learning_rate": 2e-5}),
    "stock_step": ("mpt", {"finetune_type": "full"}),
}


@torch.no_grad()
def plain_loss(model, rows=ROWS):
    return model.eval()(**pad(rows)).loss.item()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Models published in bf16, whose weights every small step rounds back to."""
    folder = tmp_path_factory.mktemp("fp32-loss")
    for kind in ("llama", "gpt2", "mpt"):
        saved(tiny_model(kind, vocab_size=VOCAB).bfloat16(), folder / kind)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return folder


def recipe(home, tuning):
    model, keys = TUNINGS[tuning]
    data = {"dataset": home / "rows.jsonl", "eval_dataset": home / "rows.jsonl", "warmup_steps": 0}
    return {"model_name_or_path": home / model, "bf16": True, **data, **SMALL, **keys}


def saved_losses(folder, base):
    """Of the base, and of final/."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before, final = plain_loss(model), folder / "final"
    if (final / "adapter_config.json").exists():
        return before, plain_loss(PeftModel.from_pretrained(model, final))
    return before, plain_loss(AutoModelForCausalLM.from_pretrained(final, dtype=torch.float32))


def assert_reports_the_saved_weights(folder, base):
    before, after = saved_losses(folder, base)
    metrics = json.loads((folder / "metrics.json").read_text())
    assert before - after > 2e-4
    assert metrics["eval_loss"] == pytest.approx(after, abs=5e-6)
    return metrics, before, after


@pytest.mark.parametrize("tuning", TUNINGS)
def test_a_run_and_eval_report_the_loss_of_the_saved_weights(tuning, home, tmp_path, capsys):
    settings = recipe(home, tuning)
    metrics, before, after = assert_reports_the_saved_weights(
        train(tmp_path / "run", **settings), settings["model_name_or_path"]
    )
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run"), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["held out"]
    assert scores["trained"]["loss"] == pytest.approx(after, abs=5e-6)
    assert scores["base"]["loss"] == pytest.approx(metrics["initial_eval_loss"], abs=5e-6)
    assert metrics["initial_eval_loss"] == pytest.approx(before, abs=5e-6)


def test_a_run_and_eval_agree_on_trained_token_rows(home, tmp_path, capsys):
    chats = write_chats(tmp_path / "chats.jsonl", [("red <a>", "<a> cat <a>"), ("dog", "<a> runs")])
    settings = {"dataset": chats, "eval_dataset": chats, "added_tokens": ["<a>"], "lora_modules_to_save": ["norm"]}
    metrics = json.loads((train(tmp_path / "run", **recipe(home, "modules") | settings) / "metrics.json").read_text())
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run"), "--json"]) == 0
    trained = json.loads(capsys.readouterr().out)["held out"]["trained"]
    assert trained["loss"] == pytest.approx(metrics["eval_loss"], abs=5e-6)


def test_two_ranks_report_the_loss_of_the_saved_weights(home, tmp_path):
    cases = {"ddp": ("full", {}), "fsdp": ("full", {"fsdp": True}), "fsdp-modules": ("modules", {"fsdp": True})}
    jobs = {name: (run_recipe, recipe(home, tuning) | engine) for name, (tuning, engine) in cases.items()}
    launched = Jobs("torchrun", jobs, tmp_path)
    for name in cases:
        assert launched.result(name)["engine"] == name.partition("-")[0]
        assert_reports_the_saved_weights(tmp_path / name, home / "llama")


def test_early_stopping_lets_a_run_of_small_steps_go_on(home, tmp_path):
    settings = {"learning_rate": 1e-7, "max_steps": 6, "eval_steps": 1, "save_steps": 1, "early_stopping_patience": 1}
    train(tmp_path / "run", **recipe(home, "full") | settings)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["final_step"] == 6


@pytest.mark.parametrize("rate, said", [(2e-6, 1), (1e-3, 0)])
def test_a_gain_that_16_bits_would_lose_is_said(rate, said, home, tmp_path, capsys):
    train(tmp_path / "run", **recipe(home, "full") | {"learning_rate": rate})
    before, after = saved_losses(tmp_path / "run", home / "llama")
    rounded = AutoModelForCausalLM.from_pretrained(tmp_path / "run/final", dtype=torch.bfloat16).float()
    assert (plain_loss(rounded) > (before + after) / 2) == said
    assert capsys.readouterr().err.count("loses most of what it gained") == said


@pytest.mark.parametrize("options", [{}, {"compute_metrics": lambda result: {}}], ids=["fast", "stock"])
def test_a_drop_in_trainer_evaluates_in_fp32_where_the_figure_steers(options, home, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(home / "llama", dtype=torch.float32)
    settings = {"bf16": True, "per_device_eval_batch_size": len(ROWS), "optim": "adamw_torch", "learning_rate": 2e-6}
    trainer = build(hf_ext, model, tmp_path, ROWS, options=options, metric_for_best_model="loss", **settings)
    trainer.train()
    model.load_state_dict(trainer.model.state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(plain_loss(model), abs=5e-6)
    assert not torch.is_autocast_enabled("cpu")

    ours, stock = (build(lib, model, tmp_path, ROWS, options=options, **settings) for lib in (hf_ext, transformers))
    assert abs(ours.evaluate()["eval_loss"] - stock.evaluate()["eval_loss"]) < abs(
        ours.evaluate()["eval_loss"] - plain_loss(model)
    )


@pytest.mark.parametrize("kind", ["mixtral", "gemma2", "gpt_neox", "falcon", "mamba", "opt"])
def test_a_16_bit_base_is_scored_in_fp32_and_left_as_it_was(kind, tmp_path):
    settings = {"mixtral": {"num_key_value_heads": 2}, "gemma2": {"num_key_value_heads": 2, "head_dim": 16}}
    model = tiny_model(kind, **settings.get(kind, {})).bfloat16()
    trainer = build(hf_ext, model, tmp_path, bf16=True)
    losses = trainer.example_losses(ROWS[:3])
    found = sum(loss.loss_sum for loss in losses) / sum(loss.labelled for loss in losses)
    # Fused experts multiply in the type of their weights, which rounds no weight.
    assert found == pytest.approx(plain_loss(model.float(), ROWS[:3]), abs=1e-4 if kind == "mixtral" else 5e-6)
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("kind", ["dora", "8bit"])
def test_an_unfused_adapter_steers_by_its_fp32_loss_without_autocast(kind, tmp_path):
    base = tiny_model().bfloat16()
    model = with_lora(
        base if kind == "dora" else quantized(base, tmp_path, dtype=torch.bfloat16, load_in_8bit=True),
        use_dora=kind == "dora",
    )
    settings = {"metric_for_best_model": "loss", "per_device_eval_batch_size": len(ROWS)}
    found = build(hf_ext, model, tmp_path, ROWS, **settings).evaluate()["eval_loss"]
    # An 8-bit layer quantizes its input, by scales that depend on the other rows.
    assert found == pytest.approx(
        plain_loss(model.float() if kind == "dora" else model), abs=5e-6 if kind == "dora" else 5e-3
    )


@pytest.mark.parametrize("tied", [False, True])
def test_trained_token_rows_are_not_rounded(tied, tmp_path):
    tokens = list(range(100))
    rows = tokens if tied else {"embed_tokens": tokens, "lm_head": tokens}
    model = with_lora(tiny_model(tie_word_embeddings=tied).bfloat16(), trainable_token_indices=rows)
    for name, parameter in model.named_parameters():
        if "tokens_delta" in name:
            parameter.data = torch.randn(parameter.shape)
    losses = build(hf_ext, model, tmp_path, bf16=True).example_losses(ROWS)
    found = sum(loss.loss_sum for loss in losses) / sum(loss.labelled for loss in losses)
    assert found == pytest.approx(plain_loss(model.float()), rel=1e-6)


def test_a_4_bit_base_is_scored_in_fp32(tmp_path):
    model = with_lora(quantized(tiny_model(), tmp_path, dtype=torch.bfloat16))
    losses = build(hf_ext, model, tmp_path, bf16=True).example_losses(ROWS)
    from bitsandbytes.functional import dequantize_4bit

    dense = with_lora(tiny_model())
    weights = dict(model.named_parameters())
    for name, parameter in dense.named_parameters():
        state = getattr(weights[name], "quant_state", None)
        parameter.data = (dequantize_4bit(weights[name].data, state) if state else weights[name].data).float()
    found = sum(loss.loss_sum for loss in losses) / sum(loss.labelled for loss in losses)
    assert found == pytest.approx(plain_loss(dense), abs=5e-6)
