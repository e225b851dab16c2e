"""The rows of each source that a run uses, and the account of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from datasets.table import InMemoryTable, concat_tables

from hf_ext.data import mix, split
from hf_ext.data.cache import Tokens
from hf_ext.data.feed import Feed
from hf_ext.data.split import EarlierSplit
from hf_ext.data.summary import DataSummary, Lengths, SourceSummary
from hf_ext.recipe.fields import DataArguments
from hf_ext.system.errors import UserError

HISTOGRAM_BINS = 10
# Each example of an epoch takes memory, so a weight above the first may give no more than the second.
ANY_SOURCE_WEIGHT, MOST_WEIGHTED = 10, 20_000_000


@dataclass
class Selection:
    feed: Feed
    tokens: Tokens
    pool: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # the rows that its weight draws from
    train_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    eval_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def examples_of(self, rows: np.ndarray) -> np.ndarray:
        counts = self.tokens.rows["examples"].astype(np.int64)
        starts, own = (counts.cumsum() - counts)[rows], counts[rows]
        return np.repeat(starts - (own.cumsum() - own), own) + np.arange(own.sum())

    def dataset_of(self, rows: np.ndarray) -> datasets.Dataset:
        return self.tokens.dataset.select(self.examples_of(rows), keep_in_memory=True)


def check_enough_left(part: Selection, max_length: int) -> None:
    rows = part.tokens.rows
    dropped = rows["examples"] == 0
    if dropped.sum() * 2 <= len(rows):
        return
    empty = rows["key"] == 0
    if empty.sum() * 2 < dropped.sum():
        enough = np.percentile(rows["length"][~empty], 99, method="higher")
        raise UserError(
            f"{part.feed.name}: max_length {max_length} leaves no answer tokens in {(dropped & ~empty).sum():,} of "
            f"{len(rows):,} examples. {enough} would keep 99% of them whole. If the model takes that many tokens, "
            f'add this line to the recipe:\n  "max_length": {enough}'
        )
    raise UserError(
        f"{part.feed.name}: {empty.sum():,} of {len(rows):,} rows have nothing to train on, such as "
        f'{part.tokens.findings.dropped_at[0]}. Check that the answers are there, and that "columns" names them.'
    )


class HeldOut(NamedTuple):
    keys: np.ndarray  # of the rows
    prompts: np.ndarray  # which a stream must leave out of its later rows too


def select(
    parts: list[Selection], data: DataArguments, seed: int, earlier: EarlierSplit | None, notes: list[str]
) -> HeldOut:
    """Fill in the rows by fraction, held-out split, weights and subsets, in that order."""
    training = [part for part in parts if not part.feed.for_eval]
    # A stream applies its fraction, weights and subset as it is read.
    fraction = 1 if data.streaming else data.data_fraction
    for part in training:
        rows = mix.fraction_of(len(part.tokens.rows), fraction, seed)
        part.train_rows = rows[part.tokens.rows["key"][rows] != 0]
    held_out = _hold_out(training, data, seed, earlier, notes)

    for part in parts:
        rows = np.arange(len(part.tokens.rows)) if part.feed.for_eval else part.train_rows
        rows = rows[part.tokens.rows["examples"][rows] > 0]
        held = np.isin(part.tokens.rows["key"][rows], held_out.keys) | part.feed.for_eval
        part.eval_rows, part.pool = rows[held], rows[~held]
        weight = 1 if data.streaming else part.feed.source.weight
        if weight > ANY_SOURCE_WEIGHT and weight * int(part.tokens.rows["examples"][rows].sum()) > MOST_WEIGHTED:
            raise UserError(
                f'{part.feed.name}: "weight" {weight:g} repeats its {_rows(len(rows))} beyond the limit of '
                f"{MOST_WEIGHTED:,} examples in an epoch. Lower it, and the other sources' weights in proportion."
            )
        part.train_rows = mix.repeated(part.pool, max(1, round(len(part.pool) * weight)), seed)
        if not part.feed.for_eval and not len(part.train_rows):
            raise UserError(f"{part.feed.name} has no rows left to train on. Raise data_fraction or lower eval_size.")
    train_rows = mix.subset([part.train_rows for part in parts], data.train_subset, seed)
    eval_rows = mix.subset([part.eval_rows for part in parts], data.eval_subset, seed)
    for part, train, held in zip(parts, train_rows, eval_rows, strict=True):
        part.train_rows, part.eval_rows = train, held
        if data.train_subset or (earlier and earlier.keeps_format1_order):
            part.pool = train
    return held_out


def _hold_out(
    parts: list[Selection], data: DataArguments, seed: int, earlier: EarlierSplit | None, notes: list[str]
) -> HeldOut:
    # Rows that max_length drops take part in the draw, so that the split is the same at any length.
    sources = [part.tokens.rows[part.train_rows] for part in parts]
    keys = np.concatenate([rows["key"] for rows in sources])
    count = 0 if data.eval_sources else mix.held_out_count(len(keys), data.eval_size)
    if not count:
        return HeldOut(keys[:0], keys[:0])
    prompts = split.prompts_of(sources, count)
    every = np.concatenate(prompts)
    recorded = earlier.keys([part.tokens.rows for part in parts]) if earlier else keys[:0]
    kept = np.isin(keys, recorded)
    if earlier and earlier.own:
        return HeldOut(np.unique(keys[kept]), every[:0] if earlier.is_format1 else every[kept])
    held = np.isin(every, split.draw(prompts, [rows["answer_key"] for rows in sources], count, seed))
    present = np.concatenate([part.tokens.rows["key"] for part in parts])
    if earlier and kept.any() and np.isin(recorded, present).mean() >= 0.5:
        notes.append(f"The {_rows(kept.sum())} that {earlier.folder.path} held out stay held out.")
        is_new = np.concatenate([np.full(len(rows), not np.isin(rows["key"], recorded).any()) for rows in sources])
        held = kept | (held & is_new)
        # Format 1 trained on the other answers to a held-out prompt.
        held = held if earlier.is_format1 else np.isin(every, every[held])
        return HeldOut(np.unique(keys[held]), every[held])
    if earlier and not earlier.record.data["eval_examples"]:
        notes.append(f"{earlier.folder.path} held nothing out. If it had this data, the held-out loss will flatter.")
    if held.sum() < count / 2:
        notes.append(
            f"{_rows(held.sum())} held out in place of {count:,}: a prompt's rows stay on one side, and there are only "
            f"{len(np.unique(every)):,} distinct prompts. Set eval_dataset to evaluate on others."
        )
    return HeldOut(np.unique(keys[held]), every[held])


@dataclass(frozen=True)
class Epochs:
    """The examples of each epoch, as a view of the memory-mapped tokens. A weighted source is drawn anew for each."""

    parts: list[Selection]
    fingerprint: str
    seed: int

    def __call__(self, epoch: int | None) -> datasets.Dataset:
        """For None, each example that any epoch may have."""
        drawn, start = [], 0
        for number, part in enumerate(self.parts):
            examples = part.examples_of(part.pool if epoch is None else part.train_rows)
            # By examples and not by rows, since every epoch must have the same number of steps.
            if epoch and len(part.pool) != len(part.train_rows):
                examples = mix.repeated(part.examples_of(part.pool), len(examples), [self.seed, epoch, number])
            drawn.append(examples + start)
            start += len(part.tokens.examples)
        # `Dataset.select` would visit every row number in Python.
        return datasets.Dataset(
            concat_tables([part.tokens.dataset.data for part in self.parts]),
            indices_table=InMemoryTable(pa.table({"indices": np.concatenate(drawn).astype(np.uint64)})),
            fingerprint=self.fingerprint,
        )


def summarize(
    parts: list[Selection], template: str | None, max_length: int, streaming: bool, notes: list[str]
) -> DataSummary:
    counts = [part.tokens.examples[part.examples_of(part.train_rows)] for part in parts]
    sources = [_source_summary(part, own) for part, own in zip(parts, counts, strict=True)]
    for part, source in zip(parts, sources, strict=True):
        notes = notes + part.feed.notes + part.tokens.findings.notes + _notes(source, part, max_length, streaming)
    bad = sum(source.undesirable for source in sources)
    good = sum(source.examples for source in sources) - bad
    if parts[0].feed.objective.example == "marked answer":
        if not (good and bad):
            raise UserError(f"kto needs both good and bad answers, and all are {'good' if good else 'bad'}. Add some.")
        rarer, ratio = "undesirable" if bad < good else "desirable", max(good, bad) / min(good, bad)
        advice = f' "{rarer}_weight": {ratio:.1f} lets both kinds count alike.' * (ratio > 1.5)
        notes = [*notes, f"Good answers: {good:,}. Bad answers: {bad:,}.{advice}"]
    overlap = 0
    if given := [part.tokens.rows["key"][part.eval_rows] for part in parts if part.feed.for_eval]:
        trained = np.concatenate([part.tokens.rows["key"][part.train_rows] for part in parts])
        if overlap := int(np.isin(np.concatenate(given), trained).sum()):
            notes.append(f"{_rows(overlap)} of eval_dataset also in the training data: the held-out loss will flatter.")
    return DataSummary(
        sources=sources,
        template=template,
        max_length=max_length,
        streaming=streaming,
        examples=sum(source.examples for source in sources),
        eval_examples=sum(source.eval_examples for source in sources),
        tokens=sum(source.tokens for source in sources),
        trained_tokens=sum(source.trained_tokens for source in sources),
        lengths=_lengths(np.concatenate([own["length"] for own in counts])),
        eval_overlap=overlap,
        notes=notes,
    )


def _source_summary(part: Selection, counts: np.ndarray) -> SourceSummary:
    rows = part.tokens.rows
    keys = np.sort((rows["key"] + 3 * rows["rejected_key"] + rows["desirable"])[rows["key"] != 0])
    return SourceSummary(
        name=part.feed.name,
        shape=part.feed.shape.name,
        weight=part.feed.source.weight,
        rows=len(rows),
        examples=len(counts),
        eval_examples=int(rows["examples"][part.eval_rows].sum()),
        tokens=int(counts["length"].sum() + counts["rejected"].sum()),
        trained_tokens=int(counts["trained"].sum() + counts["rejected"].sum()),
        undesirable=int((~rows["desirable"][part.train_rows]).sum()),
        cut=int(rows["cut"].sum()),
        dropped=int((rows["examples"] == 0).sum()),
        dropped_at=part.tokens.findings.dropped_at,
        duplicates=int((keys[1:] == keys[:-1]).sum()),
        reasoning_removed=part.tokens.findings.reasoning_removed,
    )


def _notes(source: SourceSummary, part: Selection, max_length: int, streaming: bool) -> list[str]:
    lack = "no two answers that differ" if part.tokens.examples["rejected"].any() else "nothing to train on"
    places = ", ".join(dict.fromkeys(source.dropped_at)) + (", ..." if source.dropped > len(source.dropped_at) else "")
    lines = [
        (source.cut, f"{_rows(source.cut)} cut at max_length {max_length}"),
        (source.dropped, f"{_rows(source.dropped)} dropped, with {lack} within max_length: {places}"),
        (source.duplicates, f"{_rows(source.duplicates)} the same as an earlier row, and kept"),
        (source.reasoning_removed, f"earlier answers whose reasoning the template removes: {source.reasoning_removed}"),
        (source.weight > 1 and not streaming, f"an epoch goes through it {source.weight:g} times, by its weight"),
    ]
    name = f"{source.name} (first {_rows(source.rows)})" if streaming else source.name
    return [f"{name}: {line}." for count, line in lines if count]


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _lengths(lengths: np.ndarray) -> Lengths:
    shortest, median, p99, longest = np.percentile(lengths, [0, 50, 99, 100], method="higher").tolist()
    width = -(-longest // HISTOGRAM_BINS)
    counts = np.bincount((lengths - 1) // width).tolist()
    histogram = [(width * (i + 1), count) for i, count in enumerate(counts)]
    return Lengths(shortest=shortest, median=median, p99=p99, longest=longest, histogram=histogram)
