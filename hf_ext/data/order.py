"""Which examples make up each optimizer step, and which of them go to this process."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash

from hf_ext.system.errors import UserError

TokenRow = Mapping[str, Any]
Batch = dict[str, torch.Tensor]
STEPS_SORTED_TOGETHER = 50


def collate(rows: Sequence[TokenRow], pad_id: int) -> Batch:
    """Pad on the right, by length and never by id. No rows give one filler row without labels."""
    rows = rows or [{"input_ids": [pad_id, pad_id], "labels": [-100, -100]}]
    lengths = np.array([len(row["input_ids"]) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]  # [rows, width]
    batch = {"attention_mask": torch.from_numpy(real.astype(np.int64))}
    for key, fill in (("input_ids", pad_id), ("labels", -100)):
        padded = np.full(real.shape, fill, dtype=np.int64)
        padded[real] = np.concatenate([row[key] for row in rows])
        batch[key] = torch.from_numpy(padded)
    return batch


@dataclass
class StepBatches:
    """A train dataloader for Trainer, already split over processes: do not pass it to `accelerator.prepare`.

    The examples of a step depend on the seed, the epoch and the step alone. Every process gets `accumulation`
    batches a step, or the same smaller number in an epoch's short last step. A stream has no length and no end.
    """

    dataset: Any  # PreparedData.train
    examples_per_step: int
    accumulation: int
    pad_id: int
    seed: int
    rank: int = 0
    world_size: int = 1
    order: str = "random"  # or "sequential" or "group_by_length", as in train_sampling_strategy
    drop_last: bool = False
    epochs: Callable[[int | None], Any] | None = None  # PreparedData.epochs
    epoch: int = 0
    skipped_steps: int = 0
    # What a stream has given so far, kept current for a checkpoint. Skipping those steps checks them against it.
    trained: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.is_stream and self.steps_per_epoch == 0:
            raise UserError(
                f"dataloader_drop_last leaves nothing: there are {len(self.dataset):,} examples and a step takes "
                f"{self.examples_per_step:,}. Turn it off, or lower examples_per_step."
            )

    @property
    def is_stream(self) -> bool:
        return not hasattr(self.dataset, "__len__")

    @property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(len(self.dataset), self.examples_per_step)
        return full + (rest > 0 and not self.drop_last)

    def __len__(self) -> int:
        """Batches in an epoch. For a stream this raises TypeError, which Trainer reads as "no length"."""
        full, rest = divmod(len(self.dataset), self.examples_per_step)
        return full * self.accumulation + (0 if self.drop_last else self._batches_in(rest))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if self.epochs:
            self.dataset = self.epochs(epoch)

    def skip(self, batches: int) -> "StepBatches":
        """A copy that starts `batches` into the epoch, for `Trainer.get_resumed_dataloader`."""
        assert batches % self.accumulation == 0, "a run resumes between steps"
        return replace(self, skipped_steps=batches // self.accumulation)

    def __iter__(self) -> Iterator[Batch]:
        if self.is_stream:
            steps = self._recorded_steps()
            if changes := self._skip(steps, self.skipped_steps):
                raise UserError(
                    f"This run cannot go on: {changes[0]}. Undo that, or start a new run: choose another output_dir, "
                    "or delete this one."
                )
            for rows, record in steps:
                self.trained.update(record)
                for share in self._shares(np.arange(len(rows))):
                    yield collate([rows[i] for i in share], self.pad_id)
            return
        table = self.dataset.with_format("arrow")  # Making numpy's rows takes several times as long.
        order, size = self.epoch_order(self.epoch), self.examples_per_step
        for step in range(self.skipped_steps, self.steps_per_epoch):
            for share in self._shares(order[step * size : (step + 1) * size]):
                drawn = table[share.tolist()]
                pairs = zip(drawn["input_ids"], drawn["labels"], strict=True)
                rows = [{"input_ids": ids.values.to_numpy(), "labels": own.values.to_numpy()} for ids, own in pairs]
                yield collate(rows, self.pad_id)

    def epoch_order(self, epoch: int) -> np.ndarray:
        """Row numbers in the order of an epoch; each run of `examples_per_step` is a step."""
        if self.order == "sequential":
            return np.arange(len(self.dataset))
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(len(self.dataset))
        if self.order == "random":
            return order
        return self._grouped(order, lengths_of(self.dataset), rng)

    def _grouped(self, order: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size = self.examples_per_step
        steps = len(order) // size
        whole, rest = order[: steps * size], order[steps * size :]
        # Sorting all the rows at once would give the same steps in every epoch.
        span = size * min(STEPS_SORTED_TOGETHER, max(2, steps // 4))
        whole = whole[np.lexsort((lengths[whole], np.arange(len(whole)) // span))]
        return np.concatenate([rng.permutation(whole.reshape(steps, size)).ravel(), rest])

    def changes(self) -> list[str]:
        """How a stream differs from what `trained` records, if it does. That takes reading it."""
        return self._skip(self._recorded_steps(), self.trained["steps"])

    def _skip(self, steps: Iterator[tuple[list[TokenRow], dict[str, Any]]], count: int) -> list[str]:
        if not count:
            return []
        _, record = next(itertools.islice(steps, count - 1, None))
        if self.trained.get("steps") != count:  # The checkpoint has no such record.
            return []
        pairs = zip(self.dataset.feeds, self.trained["digests"], record["digests"], strict=True)
        paths = ", ".join(feed.source.path for feed, before, now in pairs if before != now)
        return [f"the data has changed ({paths}) within what was trained on up to step {count:,}"] if paths else []

    def _recorded_steps(self) -> Iterator[tuple[list[TokenRow], dict[str, Any]]]:
        """Each step, with a digest for each source of which rows it has given so far, and in which places."""
        digests = [xxhash.xxh3_64() for _ in self.dataset.feeds]
        for step, rows in enumerate(self._stream_steps(), 1):
            for place, row in enumerate(rows):
                source, mark = row["origin"]
                digests[source].update(b"%d %d %d\n" % (step, place, mark))
            sums = [digest.hexdigest() for digest in digests]
            yield rows, {"steps": step, "size": self.examples_per_step, "order": self.order, "digests": sums}

    def _stream_steps(self) -> Iterator[list[TokenRow]]:
        rows = self.dataset.endless(None if self.order == "sequential" else self.seed)
        if self.order != "group_by_length":
            return _chunks(rows, self.examples_per_step)
        rng = np.random.default_rng(self.seed)
        grouped = (
            block[i]
            for block in _chunks(rows, self.examples_per_step * STEPS_SORTED_TOGETHER)
            for i in self._grouped(np.arange(len(block)), np.array([row["length"] for row in block]), rng)
        )
        return _chunks(grouped, self.examples_per_step)

    def _batches_in(self, examples: int) -> int:
        if examples == self.examples_per_step:
            return self.accumulation
        batch_size = math.ceil(self.examples_per_step / (self.accumulation * self.world_size))
        return math.ceil(examples / (batch_size * self.world_size))

    def _shares(self, step: np.ndarray) -> list[np.ndarray]:
        return np.array_split(step, self._batches_in(len(step)) * self.world_size)[self.rank :: self.world_size]


def lengths_of(dataset: Any) -> np.ndarray:
    """Reading the column through the data set's row numbers would gather it one row at a time."""
    lengths = dataset.data.column("length").to_numpy()
    return lengths if dataset._indices is None else lengths[numbers_of(dataset)]


def numbers_of(view: Any) -> np.ndarray:
    """Which rows of the underlying table a data set shows."""
    return view._indices.column(0).to_numpy()


def _chunks(rows: Iterable[TokenRow], size: int) -> Iterator[list[TokenRow]]:
    rows = iter(rows)
    return iter(lambda: list(itertools.islice(rows, size)), [])
