"""Settle a run's plan: keep the techniques that the probe accepts, size them to the memory, try the worst step."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.memory.budget import MB, Watermark, held_bytes
from hf_ext.step.memory.footprint import Footprint, Workload
from hf_ext.step.memory.trial import survives_worst_steps
from hf_ext.step.probe import Probe
from hf_ext.step.rows.examples import Unsupported
from hf_ext.step.rows.plan import Plan
from hf_ext.step.setbacks import setback
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.system.ranks import gather, in_lockstep, together

_TECHNIQUES = {
    "fused_lora": "Fused LoRA",
    "grouped_experts": "Grouping the experts",
    "share_prefixes": "Prefix sharing",
    "compile": "Compiling",
}


def compiling_repays(tokens: float, parameters: int, steps: int, gpu: bool) -> bool:
    """Compiling takes up to half a minute, and saves about a third of a step on a GPU and a sixth on a CPU."""
    work = 5 * tokens * parameters
    return work > 3e16 or steps >= 1500 if gpu else work > 1e14


class Planner:
    def __init__(self, flat: FlatModel, work: Workload, budget: int, request: Request) -> None:
        """All ranks come to the same plan. `request` is what training will ask of each pass."""
        self.flat, self.work, self.request = flat, work, request
        self.gather = partial(gather, ranks=work.engine.ranks)
        self.budget = min(self.gather(budget))
        self.footprint = Footprint(flat.model, work)
        self.watermark = Watermark(self.budget) if not work.gpu and work.dtype.itemsize == 2 else None

    def settle(self, training: bool, compile: bool, saved: Plan | None, state_held: int, strict: bool) -> None:
        """Leave the flat model following its plan, or raise Unsupported.

        `state_held` is the optimizer state that is already in memory. With `strict` off, the longest example's
        length is a guess, which is no ground for refusing the run.
        """
        strict &= training
        wanted = self.work.techniques(bool(self.flat.lora.layers), saved.compile if saved else compile)
        wanted = replace(wanted, grouped_experts=bool(self.flat.experts))
        # What a rank can fuse depends on its hooks, and what it has saved on its disk. Rank 0's word holds for all.
        wanted, saved = self.gather((wanted, saved))[0]
        causal = self.flat.parts.causal
        if wanted.compile and causal.use_kernels and getattr(causal, "kernel_config", None) is None:
            causal.reset_kernels()  # the compiler fuses what the default Hub kernels do, and cannot see into them
        with in_lockstep(self.work.sharded):
            probe = Probe(self.flat, self.request, gradients=training and not self.work.sharded)
        # The probe has now read every weight, so the ones that are mapped from a file count too.
        held = max(self.gather(held_bytes(self.flat.device) - state_held))
        self.footprint.held = -(-held // (128 * MB)) * 128 * MB
        plan = self.footprint.choose(wanted, self.budget)
        if saved and self.footprint.estimate(saved).total <= max(self.budget, plan.estimated_MB * MB):
            plan = replace(saved, budget_MB=plan.budget_MB)
        elif saved:
            say("The first launch's plan no longer fits this machine's memory, so the step is planned again.")
        plan = self.gather(plan)[0]
        if not training:
            plan = replace(plan, keep_dequantized=False, pack_weights=False)
        if self._objection(probe, plan):
            plan = self.footprint.choose(self._accepted(probe, plan), self.budget)
        del probe
        self.flat.follow(plan)
        # A GPU's out-of-memory error can be caught, so there the trial has the last word.
        if plan.estimated_MB * MB > self.budget and strict and (self.work.sharded or not self.work.gpu):
            raise self._refusal()
        if not self.work.sharded and strict and (self.work.gpu or plan.estimated_MB * MB > 0.6 * self.budget):
            ballast = max(0, self.footprint.gradients + self.footprint.optimizer - state_held)
            while not all(self.gather(survives_worst_steps(self.flat, self.request, self.work, ballast))):
                self.shrink()

    def shrink(self, longest: int = 0) -> None:
        """After an out-of-memory error, follow a plan that takes a good deal less. Every rank calls this."""
        self.flat.follow(self.gather(self.smaller(longest, 1 / 3))[0])
        if self.work.gpu:
            torch.cuda.empty_cache()

    def smaller(self, longest: int, share: float) -> Plan:
        """A plan that gives up `share` of the memory that a plan has a say in, or as much as can be."""
        self.work = self.footprint.work = replace(self.work, longest=max(longest, self.work.longest))
        before = replace(self.flat.plan, worst_tokens=max(longest, self.flat.plan.worst_tokens))
        estimate = self.footprint.estimate(before)
        spare = estimate.activations + (self.footprint.dequantized if before.keep_dequantized else 0)
        plan = self.footprint.choose(before, estimate.total - int(spare * share))
        if self.footprint.estimate(plan).total >= estimate.total:
            raise self._refusal()
        return replace(plan, budget_MB=before.budget_MB)

    def _accepted(self, probe: Probe, wanted: Plan) -> Plan:
        off: dict[str, Any] = dict.fromkeys(_TECHNIQUES, False)
        plan = replace(wanted, pack_weights=False, **off)
        if objection := self._objection(probe, plan):
            raise Unsupported(objection)
        for technique, name in _TECHNIQUES.items():
            if getattr(wanted, technique):
                changes: dict[str, Any] = {technique: True}
                if objection := self._objection(probe, replace(plan, **changes)):
                    say(f"{name} is off, because {objection}.")
                else:
                    plan = replace(plan, **changes)
        return plan

    def _objection(self, probe: Probe, plan: Plan) -> str | None:
        try:
            with together(setback, self.work.engine.ranks), in_lockstep(self.work.sharded):
                probe.check(plan)
        except Unsupported as error:
            return str(error)
        return None

    def _refusal(self) -> UserError:
        def least(footprint: Footprint) -> int:
            return footprint.choose(self.flat.plan, 0).estimated_MB

        work, needed, budget = self.work, least(self.footprint), self.budget // MB
        fixes = [f"max_memory_MB {needed:,} on a device that has it"] if needed > budget else []
        for longest in (work.longest >> halvings for halvings in range(1, work.longest.bit_length() - 5)):
            if least(Footprint(self.flat.model, replace(work, longest=longest), self.footprint.held)) <= budget:
                fixes.insert(0, f"max_length {longest:,}")
                break
        if work.checkpointed is not None and work.checkpointed < self.footprint.layers:
            fixes.append("leaving activation_checkpointing unset")
        if self.footprint.trains_matrices or not self.footprint.dequantized:
            fixes.append("lora or qlora as finetune_type" if self.footprint.trains_matrices else "finetune_type qlora")
        return UserError(
            f"A step with an example of {work.longest:,} tokens does not fit in {budget:,} MB: "
            f"it needs about {max(needed, budget + 1):,} MB. Try {', or '.join(fixes or ['a shorter max_length'])}."
        )
