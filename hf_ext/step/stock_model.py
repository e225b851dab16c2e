"""Each labelled token's log-probability from the model's own forward pass. `FlatModel` gives the same, faster."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hf_ext.step.head import Head, Request, Scores, cross_entropy
from hf_ext.step.hooks import Hooks, find_hooks
from hf_ext.step.parts import causal_lm
from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.microbatch import padded
from hf_ext.step.rows.plan import Plan, plan_padded


class StockModel:
    plan = Plan(token_budget=1)  # Unless planned, each example goes alone, since all its logits exist at once.
    _hooks_as_of = -1

    def __init__(self, model: nn.Module, device: torch.device, autocast_dtype: torch.dtype | None = None) -> None:
        self.model, self.device, self.autocast_dtype = model, device, autocast_dtype

    def hooks(self) -> Hooks:
        # PyTorch counts the hooks of the process, so a step need not look at every module.
        if self._hooks_as_of != RemovableHandle.next_id:
            self._hooks_as_of, self._hooks = RemovableHandle.next_id, find_hooks(self.model, causal_lm(self.model))
        return self._hooks

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

    def taking(self, examples: Sequence[Example]) -> "StockModel":
        """What can run these examples."""
        return self

    def shares_prefixes(self, longest: int) -> bool:
        return False

    def deal(self, rows: Sequence[np.ndarray], ranks: int, share: bool) -> list[list[list[int]]]:
        return plan_padded([*map(len, rows)], self.plan.token_budget, ranks)

    def needs_whole_examples(self) -> bool:
        """Whether sharing a prefix, or leaving out what follows the last label, could change the result."""
        return True

    @contextmanager
    def run(
        self, examples: Sequence[Example], request: Request, wrapped: nn.Module | None = None, **layout: Any
    ) -> Iterator[Scores]:
        """Yield the scores of the examples' labels, in their order. Run the backward pass before leaving.

        `wrapped` is the model inside its engine.
        """
        log_probs, tables = [], []
        for logits, targets in self.logits(examples, wrapped):
            logits = logits.float() / request.temperature
            log_probs.append(-nn.functional.cross_entropy(logits, targets, reduction="none"))
            tables.append(logits.new_empty(1 + len(request.statistics), len(targets)))
            if request.statistics:
                cross_entropy(logits.detach().clone(), targets, tables[-1], Head(), request.statistics)
        statistics = dict(zip(request.statistics, torch.cat(tables, 1)[1:], strict=True))
        each = torch.cat(log_probs)
        yield {"log_probs": each.sum(0, keepdim=True) if request.summed else each, **statistics}

    def logits(self, examples: Sequence[Example], wrapped: nn.Module | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Those that predict a label, with the labels, a few at a time."""
        # Sharded engines run in lockstep, so a rank without examples makes a pass too.
        examples = examples or [Example(np.zeros(2, np.int64), np.zeros(1, np.int64))]
        batch = padded(examples, self.device)
        with self.autocast():
            logits = (self.model if wrapped is None else wrapped)(**batch, use_cache=False).logits
        logits = logits[:, -batch["input_ids"].shape[1] :]  # Prompt tuning puts its own tokens first.
        labels = np.hstack([[np.full(e.labelled, row), e.sources, e.targets] for row, e in enumerate(examples)])
        rows, sources, targets = torch.from_numpy(labels).to(logits.device)
        if torch.is_grad_enabled():  # Each piece would have a gradient of the size of all logits.
            yield logits[rows, sources], targets
            return
        for piece in torch.arange(len(targets)).split(self.plan.head_rows):
            yield logits[rows[piece], sources[piece]], targets[piece]
