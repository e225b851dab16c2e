import json
import re
import shutil

import pytest
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_ext.cli import main
from tests.commands import fits
from tests.commands.runs import train, write_chats
from tests.model.build import saved
from tests.runner.forked import flags, read, weights
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def weightless(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless") / "model"
    return shutil.copytree(model_dir, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def check(weightless, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(*options, **settings):
        capsys.readouterr()
        assert main(["check", *flags({"model_name_or_path": weightless, **settings}), *options]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in options else printed

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {"examples_per_step": 6, "num_train_epochs": 1.5, "lr_scheduler_type": "cosine", "warmup_steps": 0.2},
        {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "min_lr": 5e-5},
        {"streaming": True, "max_steps": 4, "lr_scheduler_type": "constant"},
    ],
)
def test_check_agrees_with_the_run(settings, check, model_dir, chat_file, tmp_path):
    settings = {"dataset": chat_file, "logging_steps": 1, "bf16": False, "use_cpu": True, **settings}
    found = check("--json", **settings)
    run = train(tmp_path, model_name_or_path=model_dir, **settings)
    log = [row for row in read(run / "trainer_state.json")["log_history"] if "loss" in row]
    assert found["schedule"]["steps"] == len(log)
    assert dict(found["schedule"]["curve"]) == pytest.approx({row["step"]: row["learning_rate"] for row in log})
    assert found["data"] == read(run / "run.json")["data"]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), run / "final", is_trainable=True)
    assert (found["trainable_parameters"], found["parameters"]) == model.get_nb_trainable_parameters()


@pytest.mark.parametrize("length", [{"max_steps": 1}, {"examples_per_step": 64, "num_train_epochs": 1}])
def test_the_only_step_of_a_run_is_not_lost_to_warm_up(length, check, model_dir, chat_file, tmp_path):
    settings = {"dataset": chat_file, "warmup_steps": 0.05, "learning_rate": 1e-3, **length}
    assert check("--json", **settings)["schedule"]["curve"] == [[1, 1e-3]]
    run = train(tmp_path, model_name_or_path=model_dir, **settings)
    assert all(weight.any() for weight in weights(run / "final").values())


def test_check_reads_no_weights_and_writes_nothing_whatever_the_precision(check, chat_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for settings in ({}, {"fp16": True}, {"bf16": True}, {"finetune_type": "qlora", "deepspeed": "zero3"}):
        assert check("--json", dataset=chat_file, **settings)["memory"]["fits"]
    assert not list(tmp_path.iterdir())


def test_a_70b_model_is_sized_for_other_machines(check, weightless, chat_file, tmp_path):
    folder = shutil.copytree(weightless, tmp_path / "70b")
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    AutoConfig.for_model("llama", num_hidden_layers=80, vocab_size=128256, **shape).save_pretrained(folder)
    settings = {"model_name_or_path": folder, "dataset": chat_file, "per_device_train_batch_size": 2}
    parameters, megabyte = 70_553_706_496, 2**20

    full = check("--json", "--gpus", "32", finetune_type="full", deepspeed="zero3", **settings)
    assert (full["parameters"], full["schedule"]["examples_per_step"]) == (parameters, 64)
    assert full["memory"]["parts_MB"]["optimizer"] == pytest.approx(12 * parameters / 32 / megabyte, rel=0.01)
    assert full["memory"]["fits"]
    assert "Does not fit" in check("--gpus", "32", finetune_type="full", **settings)
    qlora = check("--json", "--gpus", "1", finetune_type="qlora", max_memory_MB=48_000, **settings)["memory"]
    assert parameters / 2 / megabyte < qlora["estimated_MB"] <= qlora["budget_MB"] == 48_000


@pytest.fixture
def check_8b(check, weightless, tmp_path):
    """The memory for rows of 2,048 tokens."""
    folder, rows = fits.write_config("8B", shutil.copytree(weightless, tmp_path / "8b")), tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": [token] * fits.LONGEST}) + "\n" for token in range(5, 9)))

    def run(gpus, *options, **settings):
        found = check("--gpus", str(gpus), *options, model_name_or_path=folder, dataset=rows, **settings)
        return found["memory"] if options else " ".join(found.split())

    return run


# Bytes for each weight on 4 GPUs in bf16: of the gradients, of the optimizer, and on each rank's host.
@pytest.mark.parametrize(
    "settings, gradients, optimizer, host",
    [
        ({}, 4 + 4, 8, 0),
        ({"optim": "sgd", "optim_args": "momentum=0.9"}, 4 + 4, 4, 0),
        ({"fsdp": True}, 4 / 4, 8 / 4, 0),
        ({"fsdp": True, "fsdp_config": {"fsdp_cpu_offload": True}}, 0, 0, 16 / 4),
        ({"deepspeed": "zero1"}, 2, 12 / 4, 0),
        ({"deepspeed": "zero3"}, 2 / 4, 12 / 4, 0),
        ({"deepspeed": "zero3", "optim": "adamw_8bit"}, 2 / 4, 6 / 4, 0),
        ({"deepspeed": "zero3_offload"}, 0, 0, 20 / 4),
    ],
    ids=str,
)
def test_each_engine_holds_its_share_of_a_fully_tuned_model(settings, gradients, optimizer, host, check_8b):
    memory = check_8b(4, "--json", finetune_type="full", **settings)
    found = [memory["parts_MB"]["gradients"], memory["parts_MB"]["optimizer"], memory["host_MB"]]
    assert [size * 2**20 / 8_030_261_248 for size in found] == pytest.approx([gradients, optimizer, host], 0.03, 0.02)


def test_offload_shows_the_host_memory_that_it_needs(check_8b):
    printed = check_8b(4, finetune_type="full", deepspeed="zero2_offload")
    assert "DeepSpeed ZeRO-2 with offload, on the fast step" in printed
    assert re.search(r"about 3\d,\d+ MB of host memory for each process, 1\d\d,\d+ MB in all", printed)


def test_a_model_on_the_stock_step_is_sized_with_all_its_logits(check_8b):
    settings = {"finetune_type": "qlora", "max_memory_MB": 16_000, "examples_per_step": 8}
    assert check_8b(2, "--json", **settings)["fits"]
    stock = check_8b(2, "--json", label_smoothing_factor=0.1, **settings)
    assert (stock["fits"], stock["token_budget"], stock["checkpointed_layers"]) == (False, 4 * 2048, 32)
    assert stock["parts_MB"]["activations"] > 3 * 4 * (4 * 2048 * 128256) / 2**20
    assert check_8b(8, "--json", label_smoothing_factor=0.1, **settings)["fits"]  # a row for each
    printed = check_8b(2, label_smoothing_factor=0.1, **settings)
    assert "Does not fit" in printed and "on the stock step, because label smoothing is on" in printed


@pytest.mark.parametrize(
    "architecture, shape",
    [
        ("falcon", {}),
        ("falcon", {"alibi": True}),
        ("bloom", {}),
        (
            "gemma4_text",
            {"num_key_value_heads": 2, "vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 8},
        ),
        ("mixtral", {"num_local_experts": 2, "num_key_value_heads": 2}),
        ("gpt_oss", {"num_local_experts": 4, "num_key_value_heads": 2, "head_dim": 16}),
    ],
    ids=str,
)
def test_check_names_the_step_that_the_run_takes(architecture, shape, check, chat_file, tmp_path):
    folder = saved(tiny_model(architecture, **shape), tmp_path / "model")
    settings = {"model_name_or_path": folder, "dataset": chat_file, "max_steps": 1, "bf16": False, "eval_size": 0}
    reason = read(train(tmp_path, finetune_type="full", **settings) / "run.json")["stock_reason"]
    assert check("--json", finetune_type="full", **settings)["memory"]["stock_reason"] == reason


def test_the_manuals_table_is_what_check_gives(check_8b, tmp_path):
    table = fits.TABLE.search(fits.PAGE.read_text(encoding="utf-8"))[0]
    assert table == fits.table(tmp_path), "Run: python -m tests.commands.fits"
    settings = {"finetune_type": "full", "deepspeed": "zero3_offload", "max_memory_MB": fits.CARDS[24]}
    memory = check_8b(1, "--json", examples_per_step=fits.EXAMPLES_PER_STEP, **settings)
    assert f"| 8B | Full | `zero3_offload`, {memory['host_MB'] / 1024:,.0f} GB |" in table


def test_the_share_in_common_prefixes_counts_a_repeated_opening(check, tmp_path):
    data = write_chats(tmp_path / "d.jsonl", [(f"red{' cat' * 50}{last}", "runs") for last in (" dog", " bird")])
    found = check("--json", dataset=data)
    length = found["data"]["lengths"]["longest"]
    assert 50 / (2 * length) < found["shared_prefix_share"] < 0.5


def test_dump_holds_the_examples_in_source_order(check, weightless, tmp_path):
    pairs = [("red cat", "sleeps"), ("dog", "runs near")]
    check("--dump", str(tmp_path / "dump.jsonl"), dataset=write_chats(tmp_path / "d.jsonl", pairs))
    rows = [json.loads(line) for line in (tmp_path / "dump.jsonl").read_text().splitlines()]
    decode = AutoTokenizer.from_pretrained(weightless).decode
    assert [decode([i for i in row["labels"] if i != -100]) for row in rows] == [f"{a}<|im_end|>" for _, a in pairs]


def test_piped_output_marks_the_trained_tokens_and_fits_80_columns(check, tmp_path):
    pairs = [("red cat", "sleeps"), ("red cat", "sleeps"), ("dog " * 200, "runs"), ("x" * 90, "hill " * 200)]
    printed = check(dataset=write_chats(tmp_path / "d.jsonl", pairs), max_length=150, lora_r=4)
    assert "assistant↵⟦sleeps<|im_end|>⟧" in printed
    assert "1 cut, 1 dropped, 1 duplicated" in printed
    assert re.search(r"lora_r +4\n", printed) and "lora_alpha" not in printed
    assert "\x1b" not in printed
    assert max(map(len, printed.splitlines())) <= 80


def test_on_a_terminal_the_answer_is_coloured_and_the_data_stays_text(check, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    printed = check(dataset=write_chats(tmp_path / "[bold]d.jsonl", [("[/red] :cat: \x1b[2J", "runs")]))
    assert "\x1b[1;32mruns<|im_end|>\x1b[0m" in printed
    assert "[bold]d.jsonl" in printed and "[/red] :cat:" in printed
    assert r"\x1b[2J" in printed and "\x1b[2J" not in printed


def test_check_shows_what_is_saved_for_generation(check, tmp_path):
    row = {"system": "Be [b]rief.", "question": "red", "answer": "cat", "chat_template_kwargs": {"mood": 1}}
    (tmp_path / "d.jsonl").write_text(json.dumps(row))
    printed = check(dataset=tmp_path / "d.jsonl", eval_size=0)
    assert 'Saved as system_prompt: "Be [b]rief."' in printed
    assert 'Saved as chat_template_kwargs: {"mood": 1}' in printed
