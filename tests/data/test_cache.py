import multiprocessing
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from hf_ext.data import encode
from hf_ext.system.errors import UserError
from tests.data.rows import pairs, tokens

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The ids of the processes that tokenized, once for each chunk."""
    log, original = tmp_path / "encoded", encode.Encoder.encode
    log.touch()

    def logged(self, rows, shape):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return original(self, rows, shape)

    monkeypatch.setattr(encode.Encoder, "encode", logged)
    return lambda: [int(pid) for pid in log.read_text().split()]


def test_the_same_inputs_hit_the_cache_and_each_changed_one_misses(write, prepare, tokenizer, encoded):
    path = write(pairs(3))
    first = prepare(path)
    tokenizer("used for something else", truncation=True, max_length=3)
    again = prepare(path)
    assert (len(encoded()), again.fingerprint, tokens(again.train)) == (1, first.fingerprint, tokens(first.train))
    assert again.summary == first.summary and again.train.cache_files

    def edit_in_place():
        before = os.stat(path)
        write(pairs(3, "z"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    changes = [
        lambda: {"max_length": 99},
        lambda: {"train_on": "all"},
        lambda: {"columns": {"prompt": "answer", "completion": "question"}},
        edit_in_place,
        lambda: setattr(tokenizer, "chat_template", "x" + tokenizer.chat_template),
        lambda: tokenizer.add_tokens(["z 1"]) and None,
    ]
    fingerprints = {first.fingerprint} | {prepare(path, **change() or {}).fingerprint for change in changes}
    assert len(fingerprints) == len(encoded()) == 1 + len(changes)


def test_the_fingerprint_does_not_depend_on_where_the_data_lies(write, prepare):
    assert prepare(write(pairs(3), "a.jsonl")).fingerprint == prepare(write(pairs(3), "b/c.jsonl")).fingerprint


def test_a_damaged_cache_is_made_again(write, prepare):
    path = write(pairs(3))
    first = prepare(path).train
    expected, file = tokens(first), Path(first.cache_files[0]["filename"])
    file.write_bytes(file.read_bytes()[:-200])
    assert tokens(prepare(path).train) == expected


def test_of_several_processes_one_prepares_and_the_others_wait(write, prepare, encoded):
    path = write(pairs(600))
    ranks = [FORK.Process(target=lambda: os._exit(len(prepare(path).train) != 600)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert len(encoded()) == 3 and len(set(encoded())) == 1


def test_workers_give_the_same_tokens_and_the_same_errors(write, prepare, encoded, monkeypatch):
    monkeypatch.setattr(encode, "CHUNK_ROWS", 5)
    rows = [*pairs(60), {"question": "q", "answer": 1.25}]
    alone = prepare(write(rows, "a.jsonl"), dataset_num_proc=1).train
    assert set(encoded()) == {os.getpid()}
    assert tokens(prepare(write(rows, "b.jsonl"), dataset_num_proc=2).train) == tokens(alone)
    assert set(encoded()) != {os.getpid()}
    with pytest.raises(UserError, match="line 62: the row has no"):
        prepare(write([*rows, {}]), dataset_num_proc=2)


def test_a_killed_preparation_leaves_no_worker_and_nothing_that_is_trusted(write, prepare, encoded, monkeypatch):
    monkeypatch.setattr(encode, "CHUNK_ROWS", 5)
    path, logged = write(pairs(100)), encode.Encoder.encode

    def stall(self, rows, shape):
        result = logged(self, rows, shape)
        time.sleep(60 * (rows[0].place.endswith("line 51")))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(encode.Encoder, "encode", stall)
        victim = FORK.Process(target=lambda: prepare(path, dataset_num_proc=2))
        victim.start()
    while len(encoded()) < 12 and victim.is_alive():
        time.sleep(0.01)
    workers = psutil.Process(victim.pid).children()
    os.kill(victim.pid, signal.SIGKILL)
    victim.join()
    assert len(workers) == 2
    assert len(prepare(path, dataset_num_proc=1).train) == 100  # It gets the lock only when the workers have gone.


def test_a_new_entry_clears_out_those_unused_for_a_month_and_killed_drafts(write, prepare):
    path = write(pairs(3))
    trains = [prepare(path, length).train for length in (50, 51)]
    unused, used = (Path(train.cache_files[0]["filename"]).parent for train in trains)
    killed, busy, foreign = (used.with_name(name) for name in (f".{'a' * 32}.partial", f".{'b' * 32}.partial", "mine"))
    for folder in (unused, used, killed, busy, foreign):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (0, time.time() - 31 * 86400))
    prepare(path, 51)
    with FileLock(used.with_name(f"{'b' * 32}.lock")):
        prepare(path, 52)
    assert [folder.exists() for folder in (unused, killed, used, busy, foreign)] == [False, False, True, True, True]
    assert tokens(trains[0]) == tokens(trains[1])
