"""Fit the supervised fast step into Trainer's loop.

The loop counts its batches to find the end of a step, so their number must not change. All of them are read at
once, and the whole step runs in the call for the last.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_ext.step.balance import Balance, own_coefficient
from hf_ext.step.fast_step import average_gradients, example_sums, reducing_later, train_step
from hf_ext.step.head import Request
from hf_ext.step.parts import causal_lm, is_causal_lm
from hf_ext.step.rows.examples import IGNORE, Example, Unsupported, unpack
from hf_ext.system.ranks import gather
from hf_ext.trainer.planned import PlannedTraining


class FastTraining(PlannedTraining):
    _statistics: tuple[str, ...] = ()
    _examples: list[Example] | None = None
    _parameter_count: int | None = None
    _step_labels = 0

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._parameter_count = None
        return super()._prepare_for_training(*args, **kwargs)

    @property
    def _request(self) -> Request:  # type: ignore[override]
        return Request(self._statistics, summed=True, routing=bool(self._router_coefficient()))

    def _router_coefficient(self) -> float:
        return own_coefficient(causal_lm(self.bare_model).config.get_text_config())

    def _router_weight(self, batches: int) -> float:
        """Of the mean of the batches' balancing losses. Trainer divides no term of a model that takes the count."""
        return self._router_coefficient() * (batches if self.model_accepts_loss_kwargs else 1)

    def _read_examples(self, batches: list[Any]) -> tuple[list[Example], Balance | None]:
        """The examples of all ranks' batches, and their balancing loss. If one rank raises Unsupported, all do."""
        try:
            mine: list[list[Example]] | str = [unpack(batch) for batch in batches]
        except Unsupported as error:
            mine = str(error)
        shares: list[Any] = gather(mine, self.args.world_size)
        if reasons := [share for share in shares if isinstance(share, str)]:
            raise Unsupported(reasons[0])
        groups = [group for share in shares for group in share if group]
        examples = [example for group in groups for example in group]
        if self._planner:
            self._planner.flat.parts.check_length(max((len(example.ids) for example in examples), default=0))
        if not (examples and self._router_coefficient()):
            return examples, None
        sizes = [*map(len, groups)]
        if self.token_weighted:  # A recipe's batches are not the user's choice, nor the unlabelled rows that fill them.
            examples = [example for example in examples if example.labelled]
            sizes = [len(examples)]
        return examples, Balance(np.repeat(range(len(sizes)), sizes), self._router_weight(len(sizes)))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, self._examples = list(islice(epoch_iterator, num_batches)), None
        if self._planner or self._padded:
            try:
                self._examples, self._balance = self._read_examples(batches)
            except Unsupported as error:
                self._use_stock_step(self.stock_reason or str(error))
        if self._examples is None:
            return self._count_for_stock_step(batches, device)
        self._batches = batches
        self.tokens_trained += sum(len(example.ids) for example in self._examples)
        return batches, None

    def _count_for_stock_step(self, batches: list[Any], device: torch.device) -> Any:
        if self.token_weighted:
            counts = [(int(batch["attention_mask"].sum()), _labels(batch)) for batch in batches]
            tokens, labels = np.sum(gather(counts, self.args.world_size), (0, 1)).tolist()
            self.tokens_trained += tokens
            self._step_labels = 0 if self.model_accepts_loss_kwargs else labels
        return super().get_batch_samples(iter(batches), len(batches), device)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if return_outputs or not self._step_labels:
            return result
        # This model gives its batch's mean, which Trainer then divides by the number of batches.
        weight = _labels(inputs) * self.current_gradient_accumulation_steps * self.args.world_size / self._step_labels
        return result * weight if weight else result.nan_to_num() * 0

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self._examples is None:
            return super().training_step(model, inputs, num_items_in_batch)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        self._begin_step(model)
        examples, balance = self._examples, self._balance
        step = partial(
            train_step, accelerator=self.accelerator, examples=examples, request=self._request, balance=balance
        )
        totals = self._run_padded(model, step) if self._padded else self._run_step(model, step, examples)
        if totals is None:
            return self._repeat_on_stock_step(model, examples)
        self._record("train", totals, examples)
        return _mean_loss(totals, examples, balance) * self.args.world_size

    def _may_regroup(self) -> bool:
        weighted = self.token_weighted or self.model_accepts_loss_kwargs
        return weighted and is_causal_lm(self.bare_model) and not self._router_coefficient()

    def _run_padded(self, model: nn.Module, step: Callable[[Any, nn.Module], Tensor]) -> Tensor | None:
        if any(gather(self._padded and any(self._padded.hooks()), self.args.world_size)):  # A callback has added one.
            self._use_stock_step(str(self.stock_reason))
            return None
        ddp = reducing_later(model)
        totals = step(self._padded, ddp.module if ddp else model)
        if ddp:
            average_gradients(ddp)
        return totals

    def _batch_loss(self, examples: list[Example], balance: Balance | None) -> Tensor:
        """For an evaluation. All ranks pass the same, and get the same."""
        rank, ranks, columns = self.args.process_index, self.args.world_size, 1 + len(self._statistics)
        sums = torch.from_numpy(example_sums(self._passes(), examples, self._statistics, rank, ranks, bool(balance)))
        share = balance.share(sums[:, columns:].float(), [*range(len(sums))]) if balance else torch.zeros(())
        totals = torch.cat([sums[:, :columns].sum(0).float(), share[None]])
        self._record("eval", totals / ranks, examples)
        return _mean_loss(totals, examples, balance).to(self.args.device)

    def _repeat_on_stock_step(self, model: nn.Module, examples: list[Example]) -> Tensor:
        self._examples = None
        if self.token_weighted:  # which counts these tokens again
            self.tokens_trained -= sum(len(example.ids) for example in examples)
        batches, items = self._count_for_stock_step(self._batches, self.args.device)
        losses = []
        for number, batch in enumerate(batches, 1):
            self.accelerator.sync_gradients = number == len(batches)
            losses.append(super().training_step(model, batch, items))
        return torch.stack(losses).sum()

    def _record(self, mode: str, totals: Tensor, examples: list[Example]) -> None:
        """For subclasses that log more: this rank's sums as `train_step` gives them, and all ranks' examples."""

    def floating_point_ops(self, inputs: Any) -> int:
        if self._examples is None:
            return super().floating_point_ops(inputs)
        # Upstream counts the parameters again for every batch.
        self._parameter_count = self._parameter_count or self.model.num_parameters(exclude_embeddings=True)
        return 6 * inputs["input_ids"].numel() * self._parameter_count


def _mean_loss(totals: Tensor, examples: list[Example], balance: Balance | None) -> Tensor:
    loss = totals[0] / -max(1, sum(example.labelled for example in examples))
    return loss + balance.weight * totals[-1] if balance else loss


def _labels(batch: Any) -> int:
    return int((batch["labels"][..., 1:] != IGNORE).sum())
