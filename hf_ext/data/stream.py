"""Training examples that are read and tokenized as they are needed."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_ext.data.encode import Encoded, Encoder
from hf_ext.data.feed import Feed
from hf_ext.data.mix import scrambled
from hf_ext.data.workers import map_chunks, map_over_ranks
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

SHUFFLE_BUFFER = 10_000
StreamRow = dict[str, Any]  # Its `origin` is the number of its source and the mark of its row.


@dataclass
class Stream:
    """The same examples in the same order for the same seed, so a run resumes by counting those that it has used."""

    feeds: list[Feed]
    encoder: Encoder
    held_out: set[int]  # hashes of the rows and prompts that are never trained on
    fraction: float
    limit: int | None  # rows in a pass
    seed: int
    mapper: Callable = map_over_ranks  # of `endless`
    _reported: set[str] = field(default_factory=set)

    def __iter__(self) -> Iterator[StreamRow]:
        """One pass, in source order, made by this process alone."""
        if self.limit:
            return _examples(self._mixed(None, map_chunks))
        return _examples(row for feed in self.feeds for row in self._rows(feed, None, map_chunks))

    def endless(self, seed: int | None) -> Iterator[StreamRow]:
        """Pass after pass. With a seed, each has its own order of shards and goes through a shuffle buffer.

        The ranks of a process group share the tokenizing, so all of them must draw the same examples.
        """
        for number in itertools.count():
            if seed is None:
                yield from _examples(self._mixed(None, self.mapper))
                continue
            rng = random.Random(f"{seed} {number}")
            buffer: list[StreamRow] = []
            # A subset is the first rows of the stream, and so must find the shards in one order every time.
            for example in _examples(self._mixed(None if self.limit else rng, self.mapper)):
                if len(buffer) < SHUFFLE_BUFFER:
                    buffer.append(example)
                else:
                    slot = rng.randrange(SHUFFLE_BUFFER)
                    yield buffer[slot]
                    buffer[slot] = example
            rng.shuffle(buffer)
            yield from buffer

    def _mixed(self, rng: random.Random | None, mapper: Callable) -> Iterator[tuple[int, Encoded]]:
        """Sources take turns in proportion to their weights, each starting again until all have ended once."""
        streams = [self._rows(feed, rng, mapper) for feed in self.feeds]
        ahead = [next(stream) for stream in streams]
        taken = [0] * len(streams)
        unfinished = set(range(len(streams)))
        while unfinished and sum(taken) != self.limit:
            turn = min(range(len(streams)), key=lambda i: (taken[i] + 0.5) / self.feeds[i].source.weight)
            yield ahead[turn]
            taken[turn] += 1
            if (row := next(streams[turn], None)) is None:
                unfinished.discard(turn)
                if not unfinished:
                    return
                streams[turn] = self._rows(self.feeds[turn], rng, mapper)
            ahead[turn] = row or next(streams[turn])

    def _rows(self, feed: Feed, rng: random.Random | None, mapper: Callable) -> Iterator[tuple[int, Encoded]]:
        files = rng.sample(feed.files, len(feed.files)) if rng else None
        number = [other.name for other in self.feeds].index(feed.name)
        counts: Counter[str] = Counter()
        for chunk in self.encoder.encode_all(feed.rows([], files), feed.shape, mapper):
            lots = scrambled(np.array([row.key for row in chunk], np.uint64), self.seed + 1) / 2**64
            for row, lot in zip(chunk, lots, strict=True):
                if row.cut or not row.examples:
                    counts[fate := "cut" if row.cut else "dropped"] += 1
                    if str(counts[fate]).rstrip("0") == "1" and feed.name not in self._reported:
                        say(f"{feed.name}: {counts[fate]:,} {fate} so far, the latest at {row.place}.")
                held = self.held_out & {row.key, row.prompt_key, row.context_key}
                if row.examples and lot <= self.fraction and not held:
                    counts["kept"] += 1
                    yield number, row
        if not counts["kept"]:
            raise UserError(f"{feed.name} has no rows left to train on. Raise data_fraction or lower eval_size.")
        if feed.name not in self._reported and len(counts) > 1:
            say(f"{feed.name}: read to its end, with {counts['cut']:,} cut and {counts['dropped']:,} dropped.")
        self._reported.add(feed.name)


def _examples(rows: Iterator[tuple[int, Encoded]]) -> Iterator[StreamRow]:
    for source, row in rows:
        for ids, labels in row.examples:
            # Copies, since a view keeps all its text.
            yield {"input_ids": ids.copy(), "labels": labels.copy(), "length": len(ids), "origin": (source, row.mark)}
