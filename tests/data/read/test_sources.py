"""Odd files, cards and weights, and files or workers that fail while they are read."""

import json
import multiprocessing
import os
import resource
import signal
import struct
from itertools import islice
from multiprocessing.connection import Connection

import pytest

from hf_ext.data import encode
from hf_ext.system.errors import RunError, UserError
from tests.data.rows import answers, assistant, pairs, user


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([{"data_files": "a.jsonl"}], "config_name"),
        ("a.jsonl", "configs to be a list"),
        (["default"], "config_name"),
        ([7], "no valid data set card"),
        ({"config_name": "x"}, "configs to be a list"),
        ([{"config_name": "x", "data_dir": 2024}], "has no files for the split"),
        ([{"config_name": "x", "data_dir": "elsewhere"}], "has no files for the split"),
        *[
            ([{"config_name": "x", "data_files": files}], "Expected data_files")
            for files in (7, {"train": "a.jsonl"}, [{"split": "train"}], [{"path": "a.jsonl"}], ["a.jsonl", None])
        ],
    ],
)
def test_a_malformed_card_gives_one_message(configs, message, write, prepare, tmp_path):
    write(pairs(2), "set/a.jsonl")
    write(f"---\nconfigs: {json.dumps(configs)}\n---\n", "set/README.md")
    with pytest.raises(UserError, match=message):
        prepare(str(tmp_path / "set"))


@pytest.mark.parametrize("weight", [1e9, 1e308, 2_000_001])
def test_a_weight_that_no_memory_holds_is_refused_with_the_limit(weight, write, prepare):
    with pytest.raises(UserError, match="limit of 20,000,000 examples"):
        prepare({"path": write(pairs(10)), "weight": weight})


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_a_file_edited_while_it_is_read_is_noticed_and_not_cached(
    streaming, how, write, prepare, tokenizer, monkeypatch
):
    monkeypatch.setattr("hf_ext.data.prepare.STREAM_HEAD", 4)
    monkeypatch.setattr("hf_ext.data.read.json_rows.JSON_BLOCK_CHARS", 100)
    path, original = write(pairs(900)), encode.Encoder.encode

    def edit(self, rows, shape):
        if len(rows) > 4:
            before = os.stat(path)
            os.replace(write(pairs(900, "z"), "rows.jsonl" if how == "in place" else "new.jsonl"), path)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return original(self, rows, shape)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="rows.jsonl changed while it was being read"):
        patch.setattr(encode.Encoder, "encode", edit)
        list(prepare(path, streaming=streaming, dataset_num_proc=1).train)
    assert answers(tokenizer, prepare(write(pairs(900)), streaming=streaming).train) == [f"q{i}" for i in range(900)]


def test_a_streams_head_knows_every_edit_of_its_rows_and_nothing_else(write, prepare, monkeypatch):
    monkeypatch.setattr("hf_ext.data.prepare.STREAM_HEAD", 2)

    def head(first, rest=1, name="a.jsonl", **keys):
        rows = [{"messages": [user("Q"), first, user("R"), assistant("B")]}] * 2
        rows += [{"messages": [user("S"), assistant("C")]}] * rest
        return prepare(write(rows, name), streaming=True, **keys).summary.stream_head

    same = head(assistant("A"))
    assert head(assistant("A"), rest=5, name="moved/b.jsonl") == same
    edits = [assistant("a"), assistant("A "), assistant("A", weight=0)]
    assert len({same, head(assistant("A"), max_length=99), *map(head, edits)}) == 5
    assert prepare(write(pairs(2))).summary.stream_head is None


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("in_mid_answer", [False, True])
def test_a_killed_worker_gives_one_message(streaming, in_mid_answer, write, prepare, monkeypatch):
    monkeypatch.setattr(encode, "CHUNK_ROWS", 5)
    monkeypatch.setattr("hf_ext.data.prepare.STREAM_HEAD", 4)
    parent, send = os.getpid(), Connection._send_bytes

    def die(self, content):
        if os.getpid() != parent:
            os.write(self.fileno(), struct.pack("!i", len(content)) * in_mid_answer)
            os.kill(os.getpid(), signal.SIGKILL)
        send(self, content)

    monkeypatch.setattr(Connection, "_send_bytes", die)
    with pytest.raises(RunError, match="A tokenizing process was killed"):
        list(islice(prepare(write(pairs(100)), streaming=streaming, dataset_num_proc=2).train, 100))


def test_a_full_disk_gives_one_message_and_leaves_no_cache_entry(write, prepare, tmp_path):
    path = write(pairs(600))

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(RunError, match="Cannot write the token cache in .* Make room"):
            prepare(path)
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=fill)
    process.start()
    process.join()
    assert process.exitcode == 0 and not list(tmp_path.rglob("*.arrow"))
    assert len(prepare(path).train) == 600
