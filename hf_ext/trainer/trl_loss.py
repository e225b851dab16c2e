"""Run one of TRL's losses on the fast step, with a step's rows regrouped into planned micro-batches.

TRL's loss always sees its own batch whole, so no weight or normalizer is worked out here. For each micro-batch it is
called on a table of scores, and its gradient for that micro-batch's rows is sent back through the model. That gradient
is right once the table holds the rows that it depends on. A last call on the full table gives the loss and the metrics.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hf_ext.step.fast_step import contagious
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.planner import Planner
from hf_ext.step.probe import Probe
from hf_ext.step.rows.examples import Example, Unsupported
from hf_ext.step.setbacks import setback
from hf_ext.step.stock_model import StockModel
from hf_ext.system.attributes import in_mode, replaced
from hf_ext.system.console import say
from hf_ext.system.ranks import gather, in_lockstep, together
from hf_ext.trainer.planned import PlannedTraining
from hf_ext.trainer.score_table import Groups, ScoreTable, StandIn
from hf_ext.trainer.workload import autocast_dtype, overrides

Batch = dict[str, Any]


class TRLLoss(PlannedTraining):
    """Mixed in ahead of one of TRL's trainers."""

    #: TRL's methods that reach the model, where an override may want more of it than scores.
    _model_callers: tuple[str, ...] = ("_compute_loss",)
    #: Whether a row's gradient depends on the other rows of its group.
    _groups_interact = True
    _dropping = False  # whether a training pass draws random numbers
    _flat_reference: FlatModel | None = None
    _examples: list[Example] | None = None
    _evaluation_reason: str | None = None
    ref_model: Any

    def _rows(self, batch: Batch) -> list[Example]:
        """In the order in which TRL's loss asks for their scores. Raises Unsupported."""
        raise NotImplementedError

    def _groups(self, batches: list[Batch], table: ScoreTable) -> Groups:
        """The rows that have a gradient. The others are scored before them."""
        raise NotImplementedError

    def _add_reference(self, batches: list[Batch], table: ScoreTable) -> None:
        """Put the reference's log-probabilities into the batches, if TRL has not."""

    def _exchange(self, batches: list[Batch], table: ScoreTable) -> None:
        """Put into the batches whatever their gradient needs of other ranks."""

    def _send_telemetry(self) -> None:
        """TRL would report the model and hardware to the Hub."""

    def _check_settings(self) -> None:
        super()._check_settings()
        for method in self._model_callers:
            if overrides(self, method):
                raise Unsupported(f"{method} is overridden")
        if self.aux_loss_enabled:
            raise Unsupported("the router's auxiliary loss is over TRL's batch (router_aux_loss_coef=0 turns it off)")
        if getattr(self.args, "activation_offloading", False):
            raise Unsupported("activation_offloading is on")

    def _settled_planner(self, dataset: Any, steps: int) -> Planner:
        self._check_settings()
        sharded, probe = self._is_zero3() or self.is_fsdp_enabled, None
        if self.ref_model is not None:
            self._flat_reference = FlatModel(self._bare_reference(), self.args.device, autocast_dtype(self))
            with in_lockstep(sharded):  # Its weights count against the budget once they have been read.
                probe = Probe(self._flat_reference, Request(), gradients=False)
        planner = super()._settled_planner(dataset, steps)
        with in_lockstep(sharded):
            if probe:
                probe.check(replace(planner.flat.plan, fused_lora=False, compile=False))
            self._dropping = steps > 0 and self._groups_interact and _draws_random_numbers(planner.flat)
        return planner

    def _bare_reference(self) -> Any:
        return self.accelerator.unwrap_model(self.ref_model, keep_torch_compile=False)

    def _reference_passes(self) -> StockModel:
        """What runs `ref_model`."""
        if not (self._planner and self._flat_reference):
            return StockModel(self._bare_reference(), self.args.device, autocast_dtype(self))
        self._flat_reference.plan = replace(self._planner.flat.plan, fused_lora=False, compile=False)
        return self._flat_reference

    @contextmanager
    def _fused_reference(self) -> Iterator[None]:
        """While TRL has the adapter off or its copy on, keep the fused layers: equal weights then give equal scores."""
        changes: list[tuple[Any, str, Any]] = []
        if self._planner and (lora := self._planner.flat.lora).layers:
            for layer in lora.layers:
                if (module := layer.module).disable_adapters:
                    changes.append((layer, "gain", layer.gain * 0))
                elif module.active_adapters == ["ref"]:
                    changes += [(layer, "down", module.lora_A["ref"]), (layer, "up", module.lora_B["ref"])]
            changes.append((lora, "forwards", lambda: {layer.module: layer.call for layer in lora.layers}))
        with replaced(*changes):
            yield

    def _table(self, rows: list[list[Example]], request: Request | None = None) -> ScoreTable:
        return ScoreTable(rows, request or self._request, self.args.device, self.args.world_size)

    def _read(self, batches: list[Batch]) -> ScoreTable:
        """If one rank raises Unsupported, all do."""
        with together(setback, self.args.world_size):
            table = self._table([self._rows(batch) for batch in batches])
            if self._planner:
                self._planner.flat.parts.check_length(max(len(row.ids) for row in table.rows))
        return table

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._batches, items = super().get_batch_samples(*args, **kwargs)
        return self._batches, items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Trainer counts its batches to find the end of a step, so the whole step runs in the call for the last."""
        if not self._planner:
            counted = self._total_train_tokens or self.state.num_input_tokens_seen  # GRPO keeps only the second.
            loss = super().training_step(model, inputs, num_items_in_batch)
            self.tokens_trained += max(0, (self._total_train_tokens or self.state.num_input_tokens_seen) - counted)
            return loss
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        self._begin_step(model)
        batches = self._prepare_step(self._batches)
        try:
            table = self._read(batches)
        except Unsupported as error:
            self._use_stock_step(str(error))
        else:
            self._examples = [row for rows in gather(table.rows, self.args.world_size) for row in rows]
            if self._run_step(model, partial(self._accumulate, batches, table), self._examples):
                self.tokens_trained += sum(len(row.ids) for row in self._examples)
                return self._step_loss(batches, table, range(len(batches)))
        losses = []
        for number, batch in enumerate(batches, 1):
            self.accelerator.sync_gradients = number == len(batches)
            with replaced((self, "_prepare_inputs", _same)):
                losses.append(transformers.Trainer.training_step(self, model, batch, num_items_in_batch))
        return torch.stack(losses).sum()

    def _prepare_step(self, batches: list[Any]) -> list[Batch]:
        return [self._prepare_inputs(batch) for batch in batches]

    def _accumulate(self, batches: list[Batch], table: ScoreTable, flat: FlatModel, wrapped: nn.Module) -> bool:
        self._add_reference(batches, table)
        # Under one dropout mask, two rows of a pair would be more alike than in TRL.
        groups, share = self._groups(batches, table), not self._dropping
        # Even a step that has nothing to learn from gives the optimizer a gradient.
        parts = table.cut(flat, groups, share) or [([], {})]
        places = {row: number for number, (part, _) in enumerate(parts) for row in part}
        early = [[row for row in rows if row not in places] for rows in table.batches]
        for group in groups if self._groups_interact else ():  # one that was too large for a micro-batch
            first = min((places[row] for row in group if row in places), default=0)
            early.append([row for row in group if places.get(row, first) > first])
        table.fill(flat, [sum(early, [])], share)
        self._exchange(batches, table)
        options = {"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}
        for number, (part, layout) in enumerate(parts, 1):
            # DeepSpeed steps its optimizer inside the backward pass that is marked as the last.
            self.accelerator.sync_gradients = number == len(parts)
            with flat.run([table.rows[row] for row in part], self._request, wrapped, **layout) as scores:
                columns, log_probs = table.record(part, scores), table.values[0].clone().requires_grad_()
                with self._unrecorded():
                    loss = self._step_loss(batches, table, sorted({table.owners[row] for row in part}), log_probs)
                slopes = torch.autograd.grad(loss, log_probs)[0] if part else log_probs.detach()
                self.accelerator.backward(contagious((scores["log_probs"] * slopes[columns]).sum()), **options)
        return True

    def _step_loss(self, batches: list[Batch], table: ScoreTable, numbers: Any, leaf: Tensor | None = None) -> Tensor:
        """The share of a step's loss that comes from the batches with these `numbers`."""
        losses = (self._batch_loss(table.stand_in(number, leaf), batches[number]) for number in numbers)
        return sum(losses, table.values.new_zeros(())) / (1 if self.loss_is_scaled_for_ga else len(batches))

    def _batch_loss(self, model: StandIn, batch: Batch) -> Tensor:
        return self.compute_loss(model, batch)

    def _unrecorded(self) -> AbstractContextManager[None]:
        """For a call of TRL's loss that leaves no metrics behind, and that one rank can make alone."""
        alone = [(self.accelerator, name, _same) for name in ("gather", "gather_for_metrics", "reduce")]
        metrics = {mode: defaultdict[str, list[float]](list) for mode in ("train", "eval")}
        return replaced((self, "_metrics", metrics), (self, "_total_train_tokens", 0), *alone)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        self._plan_evaluation(self.eval_dataset)
        if not self._planner:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        batch = self._prepare_inputs(inputs)
        try:
            if not prediction_loss_only:
                raise Unsupported("the metrics or predictions need logits")
            table = self._read([batch])
        except Unsupported as error:
            if str(error) != self._evaluation_reason:
                say(f"Evaluating on the stock step, because {error}.")
            self._evaluation_reason = str(error)
            with replaced((self, "_prepare_inputs", _same)):
                return super().prediction_step(model, batch, prediction_loss_only, ignore_keys)
        self._add_reference([batch], table)
        table.fill(self._planner.flat, table.batches)
        return self._batch_loss(table.stand_in(0), batch), None, None


def _draws_random_numbers(flat: FlatModel) -> bool:
    """Dropout is not always a module, so TRL's `disable_dropout` can miss it."""
    gpus = [flat.device] if flat.device.type == "cuda" else []

    def state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

    before = state()
    with torch.random.fork_rng(gpus), torch.no_grad(), in_mode(flat.model, True), flat.run([], Request()):
        return not torch.equal(before, state())


def _same(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value
