"""A stream under a real process group."""

import multiprocessing
import pickle
from itertools import islice

import pytest
import torch.distributed as dist

from hf_ext.data import encode
from hf_ext.system.errors import UserError
from tests.data.rows import pairs, tokens
from tests.runner.forked import logged, run


@pytest.fixture
def on_ranks(tmp_path, monkeypatch):
    """What `work` returns or raises on each of three ranks, and the rows that each tokenized."""
    monkeypatch.setattr(encode, "CHUNK_ROWS", 4)
    monkeypatch.setattr("hf_ext.data.prepare.STREAM_HEAD", 4)
    places, original = [], encode.Encoder.encode

    def counted(self, rows, shape):
        places.extend(row.place for row in rows)
        return original(self, rows, shape)

    def rank_main(rank, work):
        encode.Encoder.encode = counted
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
        try:
            result = work()
        except UserError as error:
            result = str(error)
        (tmp_path / f"rank{rank}").write_bytes(pickle.dumps((result, places)))
        dist.barrier()

    def start(work):
        ranks = [multiprocessing.get_context("fork").Process(target=rank_main, args=(i, work)) for i in range(3)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
            rank.kill()
        return zip(*(pickle.loads((tmp_path / f"rank{i}").read_bytes()) for i in range(3)), strict=True)

    return start


def test_ranks_tokenize_each_row_once_and_get_the_examples_of_one_process(on_ranks, write, prepare):
    train = prepare(write(pairs(41)), streaming=True).train
    results, places = on_ranks(lambda: tokens(islice(train.endless(7), 41)))
    assert all(result == tokens(islice(train.endless(7), 41)) for result in results)
    assert [len(own) for own in places] == [16, 13, 12] and len(set().union(*places)) == 41


def test_ranks_agree_on_mixed_sources_past_the_first_pass(on_ranks, write, prepare):
    train = prepare([write(pairs(5), "a.jsonl"), write(pairs(23, "b"), "b.jsonl")], streaming=True).train
    results, _ = on_ranks(lambda: tokens(islice(train.endless(7), 120)))
    assert all(result == tokens(islice(train.endless(7), 120)) for result in results)


def test_a_bad_row_on_one_rank_stops_them_all_with_its_message(on_ranks, write, prepare):
    train = prepare(write([*pairs(17), {"question": "q"}, *pairs(20)]), streaming=True).train
    results, _ = on_ranks(lambda: list(islice(train.endless(None), 30)))
    assert all(result.startswith('rows.jsonl line 18: the row has no "answer"') for result in results)


def test_a_streamed_run_on_two_ranks_trains_as_on_one(model_dir, write, tmp_path):
    settings = {"model_name_or_path": model_dir, "dataset": write(pairs(600)), "streaming": True, "eval_size": 0}
    settings |= {"train_sampling_strategy": "sequential", "examples_per_step": 200, "max_steps": 4, "bf16": False}
    for ranks in (1, 2):
        run(settings | {"output_dir": tmp_path / str(ranks), "logging_steps": 1}, ranks=ranks).ok()
    assert logged(tmp_path / "2", "loss") == pytest.approx(logged(tmp_path / "1", "loss"), rel=1e-5)
