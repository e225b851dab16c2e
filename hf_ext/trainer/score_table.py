"""The scores of a step's rows, filled in by passes in any order, and handed to TRL as its model would hand them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from hf_ext.step.head import Request, Scores
from hf_ext.step.rows.examples import IGNORE, Example, Unsupported, unpack
from hf_ext.step.rows.microbatch import upload
from hf_ext.step.rows.plan import KEYS_PER_TOKEN, Plan, in_order, plan_step, row_tokens
from hf_ext.step.stock_model import StockModel
from hf_ext.system.ranks import gather

#: Lists of rows, by their numbers in a table. Those of a list go into one micro-batch if they fit.
Groups = list[list[int]]


def rows_of(input_ids: Tensor, attention_mask: Tensor, scored: Tensor, **others: Any) -> list[Example]:
    """The rows of a padded batch, with labels where `scored` is set."""
    labels = input_ids.masked_fill(scored == 0, IGNORE)
    rows = unpack({"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels, **others})
    if len(rows) != len(input_ids) or sum(row.labelled for row in rows) != (scored[:, 1:] != 0).sum():
        raise Unsupported("a batch has a row without a prompt")
    return rows


class ScoreTable:
    def __init__(self, batches: list[list[Example]], request: Request, device: torch.device, ranks: int) -> None:
        """A batch's rows are in the order in which TRL asks for them. All `ranks` make their passes in lockstep."""
        self.request, self.ranks = request, ranks
        self.rows = [row for batch in batches for row in batch]
        self.owners = [number for number, batch in enumerate(batches) for _ in batch]
        starts = np.cumsum([0, *map(len, batches)]).tolist()
        self.batches = [[*range(start, start + len(batch))] for start, batch in zip(starts, batches, strict=False)]
        self.bounds = np.cumsum([0, *(row.labelled for row in self.rows)]).tolist()
        self.values = torch.zeros(1 + len(request.statistics), self.bounds[-1], device=device)

    def cut(self, model: StockModel, groups: Groups, share: bool = True) -> list[tuple[list[int], dict[str, Any]]]:
        """Micro-batches, each with its layout for `run`. Every rank gets as many, some perhaps empty."""
        ids = [row.ids for row in self.rows]
        longest = max(gather(max(map(len, ids), default=0), self.ranks))
        share &= model.shares_prefixes(longest) and not model.needs_whole_examples()
        groups = [[row for row in group if self.rows[row].labelled] for group in groups]
        budget = min(model.plan.token_budget, model.plan.worst_tokens)
        if self.values.is_cpu:  # Longer rows gain it little speed, and would take more memory than TRL's batch.
            budget = min(budget, 1024 if model.plan.fused_lora else 2048)
        parts = _pack(ids, [group for group in groups if group], model.plan, share, budget)
        sizes = gather([row_tokens(ids, part, share) for part in parts], self.ranks)
        largest = [max(each[n] for each in sizes if n < len(each)) for n in range(max(map(len, sizes)))]
        parts += [[] for _ in largest[len(parts) :]]
        layouts = ({"share": share, "longest": longest, "largest": most} for most in largest)
        return [*zip(parts, layouts, strict=True)]

    @torch.no_grad()
    def fill(self, model: StockModel, groups: Groups, share: bool = True) -> None:
        for part, layout in self.cut(model, groups, share):
            with model.run([self.rows[row] for row in part], self.request, **layout) as scores:
                self.record(part, scores)

    def record(self, part: list[int], scores: Scores) -> Tensor:
        """Returns the columns that the scores went to."""
        spans = [np.arange(self.bounds[row], self.bounds[row + 1]) for row in part]
        columns = upload(np.concatenate([np.zeros(0, np.int64), *spans]), self.values.device)
        self.values[:, columns] = torch.stack([*scores.values()]).detach().to(self.values)
        return columns

    def sums(self, rows: Sequence[int]) -> Tensor:
        """Of each row's log-probabilities."""
        return torch.stack([self.values[0, self.bounds[row] : self.bounds[row + 1]].sum() for row in rows])

    def stand_in(self, batch: int, log_probs: Tensor | None = None) -> "StandIn":
        """The model of one call of TRL's loss. `log_probs` is a copy of the table's that takes a gradient."""
        values = [self.values[0] if log_probs is None else log_probs, *self.values[1:]]
        fields = dict(zip(("log_probs", *self.request.statistics), values, strict=True))
        return StandIn(fields, self.bounds[self.batches[batch][0]])


class StandIn:
    """Answers `model(..., fused_lm_head=True)` with the next of the scores that it holds."""

    def __init__(self, fields: Scores, start: int) -> None:
        self.fields, self.start = fields, start

    def __call__(self, labels: Tensor, **inputs: Any) -> FusedCausalLMOutput:
        mask = labels[:, 1:] != IGNORE
        span = slice(self.start, self.start + int(mask.sum()))
        self.start = span.stop
        found = {name: v.new_zeros(mask.shape).masked_scatter(mask, v[span]) for name, v in self.fields.items()}
        if "is_top1" in found:
            found["is_top1"] = found["is_top1"].bool()
        return FusedCausalLMOutput(**found, label_mask=mask)


def _pack(ids: list[np.ndarray], groups: Groups, plan: Plan, share: bool, budget: int) -> Groups:
    """Groups are put together up to `budget` tokens. One is cut only where the plan has no room for it."""
    parts: Groups = []
    tokens = keys = 0
    by_first = {group[0]: group for group in (in_order(ids, group, share) for group in groups)}
    for group in (by_first[row] for row in in_order(ids, by_first, share)):
        alone, lengths = row_tokens(ids, group, share), sum(len(ids[row]) for row in group)
        last = parts[-1][-1:] if parts else []
        tokens, keys = tokens + row_tokens(ids, last + group, share) - row_tokens(ids, last, share), keys + lengths
        if parts and tokens <= budget and keys <= KEYS_PER_TOKEN * plan.token_budget:
            parts[-1] += group
        elif fits(ids, group, plan, share):
            parts.append(group)
            tokens, keys = alone, lengths
        else:
            pieces = plan_step([ids[row] for row in group], plan.token_budget, share=share)[0]
            parts += [[group[place] for place in piece] for piece in pieces]
            tokens = plan.token_budget
    return parts


def fits(ids: list[np.ndarray], group: list[int], plan: Plan, share: bool) -> bool:
    """Whether the plan has room for these rows in one micro-batch."""
    keys = sum(len(ids[row]) for row in group)
    room = max(plan.worst_tokens, KEYS_PER_TOKEN * plan.token_budget)
    return row_tokens(ids, group, share) <= plan.worst_tokens and keys <= room
