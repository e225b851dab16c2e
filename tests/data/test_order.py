import random
from collections import Counter
from itertools import islice

import datasets
import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_ext.data import stream
from hf_ext.data.order import StepBatches, collate
from hf_ext.system.errors import UserError
from tests.data.rows import answers, pairs, tokens
from tests.tiny import tiny_chats, tiny_model

ORDERS = ["random", "sequential", "group_by_length"]


def numbered(count):
    """Row i is made of the token i + 3."""
    lengths = [2 + i * 7 % 13 for i in range(count)]
    ids = [[i + 3] * length for i, length in enumerate(lengths)]
    return datasets.Dataset.from_dict({"input_ids": ids, "labels": ids, "length": lengths})


def rows_of(batch):
    rows = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
    return [tuple(ids[real].tolist()) for ids, labels, real in rows if (labels != -100).any()]


def steps(dataset, size, accumulation=1, world_size=1, epoch=0, count=None, skip=0, **keys):
    """Each step's rows over all ranks, sorted."""
    ranks = []
    for rank in range(world_size):
        loader = StepBatches(dataset, size, accumulation, 0, 7, rank, world_size, **keys).skip(skip * accumulation)
        loader.set_epoch(epoch)
        ranks.append(list(islice(loader, count and count * accumulation)))
        assert count or len(ranks[-1]) == len(loader) - skip * accumulation
    return [
        sorted(row for batches in ranks for batch in batches[at : at + accumulation] for row in rows_of(batch))
        for at in range(0, len(ranks[0]), accumulation)
    ]


def test_padding_goes_by_length_so_an_eos_that_is_also_the_pad_keeps_its_label():
    batch = collate([{"input_ids": [5, 2], "labels": [-100, 2]}, {"input_ids": [5, 6, 2], "labels": [5, 6, 2]}], 2)
    assert batch["labels"].tolist() == [[-100, 2, -100], [5, 6, 2]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize("seed", range(18))
def test_steps_are_the_same_for_any_ranks_and_accumulation_and_after_a_skip(seed):
    rng = random.Random(seed)
    size = rng.randint(1, 9)
    count = rng.randint(size, 50)
    dataset, keys = numbered(count), {"order": ORDERS[seed % 3], "drop_last": seed % 2 == 1, "epoch": seed % 4}
    alone = steps(dataset, size, **keys)
    full, rest = divmod(count, size)
    assert list(map(len, alone)) == [size] * full + [rest] * (rest > 0 and not keys["drop_last"])
    assert max(Counter(row for step in alone for row in step).values()) == 1
    skip = rng.randrange(len(alone))
    assert steps(dataset, size, rng.randint(1, 4), rng.randint(2, 5), skip=skip, **keys) == alone[skip:]


def test_each_epoch_has_its_own_shuffle_unless_sequential():
    dataset = numbered(64)
    for order in ORDERS:
        first, second = (sorted(steps(dataset, 4, epoch=epoch, order=order)) for epoch in range(2))
        assert (first == second) == (order == "sequential")
    assert [step[0][0] for step in steps(dataset, 1, order="sequential")] == list(range(3, 67))


def test_grouping_by_length_cuts_the_padding(write, prepare):
    train = prepare(write(tiny_chats(200)), eval_size=8).train

    def padding(order):
        return sum(int((batch["attention_mask"] == 0).sum()) for batch in StepBatches(train, 2, 1, 0, 0, order=order))

    assert padding("group_by_length") < padding("random") / 2


def test_skipping_reads_no_skipped_row(monkeypatch):
    read, original = [], datasets.Dataset.__getitem__
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda self, keys: read.extend(keys) or original(self, keys))
    assert len(list(StepBatches(numbered(100), 4, 2, 0, 0).skip(48))) == 2 and len(read) == 4


def test_drop_last_that_leaves_nothing_is_refused():
    with pytest.raises(UserError, match="dataloader_drop_last leaves nothing"):
        StepBatches(numbered(3), 4, 1, 0, 0, drop_last=True)


@pytest.fixture
def shards(write, tmp_path):
    for shard in range(4):
        write(pairs(6, f"s{shard}"), f"shards/{shard}.jsonl")
    return str(tmp_path / "shards")


@pytest.mark.parametrize("order", ORDERS)
def test_a_stream_resumes_exactly_past_its_first_pass_on_any_ranks(order, shards, prepare, monkeypatch):
    monkeypatch.setattr(stream, "SHUFFLE_BUFFER", 5)
    train = prepare(shards, streaming=True).train
    straight = steps(train, 4, count=20, order=order)
    assert steps(train, 4, 2, 3, count=7, skip=13, order=order) == straight[13:]
    if order != "group_by_length":
        for start in (0, 6, 12):  # Six steps make a pass.
            assert len({row for step in straight[start : start + 6] for row in step}) == 24


def test_a_stream_has_the_cached_rows_and_never_a_held_out_one(shards, prepare, tokenizer, monkeypatch):
    assert tokens(prepare(shards, streaming=True, eval_size=3).train) == tokens(prepare(shards, eval_size=3).train)
    monkeypatch.setattr("hf_ext.data.prepare.STREAM_HEAD", 8)
    prepared = prepare([shards, shards], streaming=True, eval_size=4)
    held = {answer for rows in prepared.eval.values() for answer in answers(tokenizer, rows)}
    seen = set(answers(tokenizer, islice(prepared.train.endless(0), 200)))
    assert held and not held & seen and len(held | seen) == 24


def test_streams_mix_by_weight_and_obey_subset_and_fraction(write, prepare, tokenizer):
    sources = [
        {"path": write(pairs(n, tag), f"{tag}.jsonl"), "weight": w} for tag, n, w in [("a", 9, 3), ("b", 200, 1)]
    ]
    mixed = answers(tokenizer, islice(prepare(sources, streaming=True).train.endless(None), 80))
    assert Counter(answer[0] for answer in mixed) == {"a": 60, "b": 20}
    limited = prepare(sources[1:], streaming=True, train_subset=5).train
    assert set(answers(tokenizer, islice(limited.endless(0), 30))) == {f"b{i}" for i in range(5)}
    assert 30 < len(list(prepare(sources[1:], streaming=True, data_fraction=0.25).train)) < 70


@pytest.mark.parametrize("streaming", [False, True])
def test_stock_trainer_resumed_in_a_later_pass_ends_with_the_same_weights(streaming, write, prepare, tmp_path):
    train = prepare(write(pairs(10)), streaming=streaming).train

    class Ordered(Trainer):
        def get_train_dataloader(self):
            return StepBatches(train, 4, 2, 0, 0)

        def get_resumed_dataloader(self, dataloader, num_batches):
            return dataloader.skip(num_batches)

    def weights(checkpoint):
        args = TrainingArguments(
            tmp_path, max_steps=7, save_steps=4, gradient_accumulation_steps=2, use_cpu=True, disable_tqdm=True
        )
        trainer = Ordered(tiny_model(attention_dropout=0.1), args)
        assert trainer.train(checkpoint).global_step == 7
        return trainer.model.state_dict()

    torch.testing.assert_close(weights(None), weights(str(tmp_path / "checkpoint-4")), rtol=0, atol=0)
