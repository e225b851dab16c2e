"""No token or escape code reaches the terminal, and a full disk is one message."""

import errno
import json
import os
import resource
from dataclasses import dataclass

import pytest
import tokenizers

from hf_ext.cli import main
from hf_ext.system.errors import RunError, naming_full_disk
from tests.hub import TOKEN, hub
from tests.runner.faults import Fault
from tests.runner.forked import assert_same_weights, read, run
from tests.tiny import tiny_model, tiny_tokenizer

__all__ = ["hub"]

ESCAPE = "\x1b[2J\x1b]0;title\x07"


@pytest.mark.parametrize(
    "argv",
    [
        ["chat", "run", "--hub_token", "secret"],
        ["merge", "run", "--hub_token=secret"],
        ["--hub_token", "secret", "push", "run"],
        ["run", "sft_lora", "--token", "secret"],
        ["push", "run", "--hub_max_retries", f"hf_secret{'x' * 28}"],
        ["run", "sft_lora", "--lora_r", f"hf_secret{'x' * 28}"],
    ],
)
def test_a_refused_command_does_not_print_its_token(argv, capsys):
    assert main(argv) == 2
    assert "secret" not in "".join(capsys.readouterr())


def test_push_takes_a_token(finished, hub, monkeypatch, capsys):
    monkeypatch.delenv("HF_TOKEN")
    assert main(["push", str(finished), "--hub_model_id", "me/model", "--hub_token", TOKEN]) == 0
    assert TOKEN not in "".join(capsys.readouterr())


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.jsonl", f"{ESCAPE} log line\n"),
        ("role.jsonl", json.dumps({"messages": [{"role": ESCAPE, "content": "hi"}]})),
        ("column.csv", f"question,answer,{ESCAPE}\na,b,c\n"),
        (f"{ESCAPE}.jsonl", json.dumps({"prompt": "a", "completion": ESCAPE, "unused": 1})),
    ],
    ids=["line", "role", "column", "name"],
)
def test_an_escape_code_from_a_file_is_spelled_out(command, name, text, model_dir, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    flags = ["--model_name_or_path", model_dir, "--dataset", tmp_path / name, "--output_dir", tmp_path / "out"]
    main([command, *map(str, flags), "--max_steps", "1"])
    output = "".join(capsys.readouterr())
    assert "title" in output and "\x1b" not in output and "\x07" not in output


def test_a_refused_value_names_the_variable_that_it_came_from(monkeypatch, capsys):
    for name, value in {"N_STEPS": "0", "HF_BASE_MODEL_NAME": "me/model", "HF_DATASET_NAME": "me/data"}.items():
        monkeypatch.setenv(name, value)
    assert main(["run", "chat_qlora_zero3"]) == 2
    assert "N_STEPS" in capsys.readouterr().err


@dataclass
class NoRoomForTokenizer(Fault):
    """From `step` on, the system refuses the tokenizer's file alone."""

    def on_step_end(self, args, state, control, processing_class, **kwargs):
        write = type(processing_class).save_pretrained

        def limited(*arguments, **named):
            before = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
            try:
                return write(*arguments, **named)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)

        if state.global_step == self.step:
            type(processing_class).save_pretrained = limited


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_under_the_tokenizers_writer_is_one_message(ranks, base, straight, tmp_path):
    settings = base | {"output_dir": tmp_path}
    result = run(settings, NoRoomForTokenizer(step=4), ranks=ranks)
    assert result.statuses[0] == 1 and "Traceback" not in result.output, result.output
    assert "checkpoint-3 is whole" in result.output
    if ranks == 1:
        run(settings).ok()
        assert_same_weights(tmp_path / "final", straight / "final")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_full_disk_is_known_whichever_library_meets_it():
    import torch

    writers = [tokenizers.Tokenizer(tokenizers.models.BPE()).save, lambda path: torch.save(torch.zeros(10**5), path)]
    for write in writers:
        with pytest.raises(RunError, match="The disk is full"), naming_full_disk():
            write("/dev/full")
    with pytest.raises(OSError), naming_full_disk():
        raise OSError(errno.EIO, os.strerror(errno.EIO))


def test_a_base_with_a_temperature_and_no_sampling_is_tuned_in_full_and_saved(base, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_p": 0.9}))
    full = {"model_name_or_path": tmp_path / "base", "finetune_type": "full", "lora_dropout": None, "max_steps": 1}
    run(base | full | {"output_dir": tmp_path / "out"}).ok()
    for folder in ("checkpoint-1", "final"):
        assert read(tmp_path / "out" / folder / "generation_config.json")["temperature"] == 0.7


@pytest.mark.parametrize("key", ["output_dir", "cache_dir"])
def test_a_folder_whose_name_is_not_utf8_is_refused(key, capsys):
    assert main(["run", "sft_lora", f"--{key}", os.fsdecode(b"caf\xe9")]) == 2
    assert "not UTF-8" in capsys.readouterr().err
