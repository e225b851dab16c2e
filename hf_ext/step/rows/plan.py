"""How a step is run, and how its examples are dealt to ranks and micro-batches. Nothing here needs a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

# A shorter prefix saves less than gathering its keys costs.
MIN_PREFIX = 16
# Each example reads its own copy of a shared prefix's keys. Those copies may be this many times the token budget.
KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class Plan:
    """Choices that change speed and memory, and leave the gradient as it was."""

    token_budget: int = 1024  # tokens a micro-batch; a longer example goes alone
    worst_tokens: int = 1024  # the largest micro-batch expected
    head_rows: int = 256  # positions whose logits exist at once
    checkpointed_layers: int = 0  # in the largest micro-batch; a smaller one needs fewer
    keep_dequantized: bool = False
    pack_weights: bool = False
    keep_attention: bool = False
    fused_lora: bool = False
    grouped_experts: bool = False
    share_prefixes: bool = False
    compile: bool = False
    estimated_MB: int = 0
    budget_MB: int = 0
    after_failure: bool = False  # made for the next launch, by one that ran out of memory

    def layers_to_checkpoint(self, layers: int, tokens: int) -> int:
        if not self.checkpointed_layers:
            return 0
        return max(0, layers - (layers - self.checkpointed_layers) * self.worst_tokens // tokens)

    def describe(self) -> str:
        parts = {
            f"{self.token_budget:,} tokens a micro-batch": True,
            f"up to {self.checkpointed_layers} layers checkpointed": self.checkpointed_layers,
            "shared prefixes": self.share_prefixes,
            "fused LoRA": self.fused_lora,
            "grouped experts": self.grouped_experts,
            "dequantized weights kept": self.keep_dequantized,
            "packed weights": self.pack_weights,
            "compiled": self.compile,
            f"about {self.estimated_MB:,} of {self.budget_MB:,} MB": self.budget_MB,
        }
        return ", ".join(text for text, used in parts.items() if used)


def shared_length(before: np.ndarray, row: np.ndarray) -> int:
    """How many of `row`'s first tokens are taken from `before`. Its last token is always its own."""
    limit = min(len(before), len(row) - 1)
    differs = before[:limit] != row[:limit]
    shared = int(differs.argmax()) if differs.any() else limit
    return shared if shared >= MIN_PREFIX else 0


def plan_step(rows: Sequence[np.ndarray], budget: int, ranks: int = 1, share: bool = False) -> list[list[list[int]]]:
    """Indices into `rows` for each micro-batch of each rank.

    Every rank gets the same number of micro-batches, some perhaps empty, because sharded engines run in lockstep.
    """
    order = in_order(rows, range(len(rows)), share)
    dealt = [order] if ranks == 1 else _deal(rows, order, ranks, share)
    runs = [_Run(rows, indices, share) for indices in dealt]
    count = max(1, *(len(run.fill(budget)) for run in runs))
    return [run.split(count) for run in runs]


def plan_padded(lengths: Sequence[int], budget: int, ranks: int = 1) -> list[list[list[int]]]:
    """As `plan_step`, for batches that are padded to their longest row. No row is padded by more than a third."""
    parts: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[parts[-1][0]] if parts else 0
        if not parts or (len(parts[-1]) + 1) * width > budget or 4 * lengths[index] < 3 * width:
            parts.append([])
        parts[-1].append(index)
    parts += [[] for _ in range(-len(parts) % ranks if parts else ranks)]
    return [parts[rank::ranks] for rank in range(ranks)]


def plan_groups(
    rows: Sequence[np.ndarray], groups: np.ndarray, budget: int, ranks: int = 1, share: bool = False
) -> list[list[list[int]]]:
    """As `plan_step`, but rows of the same group stay together, if each group fits and each rank can have one."""
    members = [np.flatnonzero(groups == group).tolist() for group in np.unique(groups)]
    sizes = [row_tokens(rows, in_order(rows, part, share), share) for part in members]
    if len(members) < ranks or max(sizes) > budget:
        return plan_step(rows, budget, ranks, share)
    dealt = plan_step([np.empty(size) for size in sizes], budget, ranks)
    return [[in_order(rows, [i for group in part for i in members[group]], share) for part in own] for own in dealt]


def in_order(rows: Sequence[np.ndarray], indices: Iterable[int], share: bool) -> list[int]:
    """In dictionary order a row's longest common prefix is the one with its neighbour."""
    return sorted(indices, key=lambda i: rows[i].astype(">u4").tobytes()) if share else [*indices]


def row_tokens(rows: Sequence[np.ndarray], part: list[int], share: bool) -> int:
    """The tokens of a micro-batch that `plan_step` has made."""
    return sum(_Run(rows, part, share).costs)


def shared_prefix_share(steps: Sequence[Sequence[Sequence[int]]]) -> float:
    """The share of these steps' tokens that sharing prefixes saves. A step is a list of rows of ids."""
    total = computed = 0
    for step in steps:
        rows = [np.asarray(row) for row in sorted(map(list, step))]
        total += sum(map(len, rows))
        computed += sum(_Run(rows, [*range(len(rows))], share=True).costs)
    return 1 - computed / total if total else 0.0


def _deal(rows: Sequence[np.ndarray], order: list[int], ranks: int, share: bool) -> list[list[int]]:
    """Neighbours stay together or the longest rows are spread first, whichever leaves the busiest rank less."""
    spread: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for place in sorted(range(len(order)), key=lambda place: -len(rows[order[place]])):
        rank = loads.index(min(loads))
        spread[rank].append(place)
        loads[rank] += len(rows[order[place]])
    choices = [[order[place] for place in sorted(places)] for places in spread], _Run(rows, order, share).split(ranks)
    return min(choices, key=lambda dealt: max(row_tokens(rows, part, share) for part in dealt))


class _Run:
    """Rows in a fixed order, to be cut into stretches. The first row of a stretch pays for its prefix again."""

    def __init__(self, rows: Sequence[np.ndarray], indices: list[int], share: bool) -> None:
        self.indices = indices
        self.lengths = [len(rows[i]) for i in indices]
        self.costs = [
            len(rows[i]) - (shared_length(rows[indices[n - 1]], rows[i]) if share and n else 0)
            for n, i in enumerate(indices)
        ]

    def fill(self, budget: int) -> list[list[int]]:
        parts: list[list[int]] = []
        tokens = keys = 0
        for index, length, cost in zip(self.indices, self.lengths, self.costs, strict=True):
            tokens, keys = tokens + cost, keys + length
            if not parts or tokens > budget or keys > KEYS_PER_TOKEN * budget:
                parts.append([])
                tokens = keys = length
            parts[-1].append(index)
        return parts

    def split(self, count: int) -> list[list[int]]:
        """`count` stretches, the largest as small as it can be."""
        low, high = 1, max(1, sum(self.lengths))
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if len(self.fill(middle)) <= count else (middle + 1, high)
        parts = self.fill(low)
        return parts + [[] for _ in range(count - len(parts))]
