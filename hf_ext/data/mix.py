"""How many rows each source gives, and which: pure functions of counts and a seed."""

import random

import numpy as np

from hf_ext.system.errors import UserError


def scrambled(keys: np.ndarray, seed: int) -> np.ndarray:
    """A seeded hash of each key (SplitMix64's finalizer), so that a row's lot does not depend on its position."""
    x = keys ^ np.random.SeedSequence(seed).generate_state(1, np.uint64)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def fraction_of(count: int, fraction: float, seed: int) -> np.ndarray:
    """The rows that the NEFTune reference code keeps, here in source order."""
    if fraction == 1:
        return np.arange(count)
    order = list(range(count))
    random.Random(seed).shuffle(order)
    return np.sort(np.array(order[: int(count * fraction)], dtype=np.int64))


def held_out_count(rows: int, eval_size: float | None) -> int:
    if eval_size is None:
        return min(rows // 20, 500)
    count = max(1, round(rows * eval_size)) if 0 < eval_size < 1 else int(eval_size)
    if count and count >= rows:
        raise UserError(f"eval_size {eval_size:g} leaves nothing to train on: there are {rows:,} rows. Lower it.")
    return count


def shares(total: int, sizes: list[int]) -> list[int]:
    """`total` divided in proportion to `sizes`, with one for each first if there are enough, and none over its size."""
    if total >= sum(sizes):
        return sizes
    base = np.minimum(sizes, int(total >= len(sizes)))
    room = np.array(sizes) - base
    edges = np.concatenate([[0], room.cumsum()]) * (total - base.sum()) // room.sum()
    return (base + np.diff(edges)).tolist()


def sample(rows: np.ndarray, count: int, seed: int | list[int]) -> np.ndarray:
    """At most `count` of the rows, in their order."""
    if count >= len(rows):
        return rows
    return rows[np.sort(np.random.default_rng(seed).permutation(len(rows))[:count])]


def repeated(rows: np.ndarray, count: int, seed: int | list[int]) -> np.ndarray:
    """`count` of the rows. For 2.5 times their number, every row twice and a seeded half of them a third time."""
    whole, rest = divmod(count, max(1, len(rows)))
    return np.sort(np.concatenate([np.repeat(rows, whole), sample(rows, rest, seed)]))


def subset(sources: list[np.ndarray], limit: int | None, seed: int) -> list[np.ndarray]:
    """At most `limit` rows in all, with the sources in proportion."""
    if limit is None:
        return sources
    counts = shares(limit, [len(rows) for rows in sources])
    return [sample(rows, count, seed) for rows, count in zip(sources, counts, strict=True)]
