"""Drop-in subclasses of TRL's KTOTrainer and KTOConfig."""

from dataclasses import dataclass

import numpy as np
import trl

from hf_ext.step.head import Request
from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.plan import row_tokens
from hf_ext.system.ranks import gather
from hf_ext.trainer.arguments import PlannerArguments
from hf_ext.trainer.loss_filter import LossFilter
from hf_ext.trainer.preference import Preference
from hf_ext.trainer.saving import SafeCheckpoints
from hf_ext.trainer.score_table import Groups, ScoreTable, fits, rows_of
from hf_ext.trainer.trl_loss import Batch


@dataclass
class KTOConfig(PlannerArguments, trl.KTOConfig):
    """TRL's KTOConfig, and a memory budget."""

    checkpoints_by_default = True


class KTOTrainer(LossFilter, Preference, SafeCheckpoints, trl.KTOTrainer):
    """TRL's KTOTrainer on the fast step, with the memory planner and safe checkpoints.

    Each row's loss depends on the KL term, a mean over its batch's KL rows: each prompt with another row's answer.
    """

    _request = Request(("entropy", "mean_logits"))
    _model_callers = ("_compute_loss", "_compute_kl_logps", "compute_ref_log_probs")
    _precomputed = ("ref_logps", "ref_KL_logps")
    _answer_columns = ("completion_ids",)

    @property
    def _reference_columns(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("ref_KL_logps", "ref_logps") if self.calculate_KL else ("ref_logps",)

    def _rows(self, batch: Batch) -> list[Example]:
        inputs, rows = {key: batch[key] for key in batch.keys() - {"label", *self._precomputed}}, []
        kl = {key[3:]: inputs.pop(key) for key in [*inputs] if key.startswith("KL_")}
        for call in (kl, inputs) if self.calculate_KL else (inputs,):
            rows += rows_of(scored=call.pop("completion_mask"), **call)
        return rows

    def _groups(self, batches: list[Batch], table: ScoreTable) -> Groups:
        """KL rows are scored first, or join their batch's pass where a second reading of the prompts costs more."""
        ids, groups, plan = [row.ids for row in table.rows], [], self._passes().plan
        may_join = self.calculate_KL and table.ranks == 1 and plan.share_prefixes and not self._dropping
        for number in range(len(batches)):
            items = self._items(table, number)
            both, apart = sum(items, []), sum(len(ids[item[0]]) + 2 * len(ids[item[-1]]) for item in items)
            joins = may_join and 2 * row_tokens(ids, both, share=True) < apart and fits(ids, both, plan, share=True)
            groups += [both] if joins else [item[-1:] for item in items]
        return groups

    def _exchange(self, batches: list[Batch], table: ScoreTable) -> None:
        if self.calculate_KL and table.ranks > 1:
            own = self._kl_terms(batches, table)
            _move_kl_terms(batches, own, np.mean(gather(own, table.ranks), 0))

    def _pool(self, batches: list[Batch], table: ScoreTable) -> None:
        if self.calculate_KL and (everyones := sum(gather(own := self._kl_terms(batches, table), table.ranks), [])):
            _move_kl_terms(batches, own, np.full(len(own), np.mean(everyones)))

    def _kl_terms(self, batches: list[Batch], table: ScoreTable) -> list[float]:
        sums = (table.sums(rows[: len(rows) // 2]) for rows in table.batches)
        return [(each - batch["ref_KL_logps"]).mean().item() for each, batch in zip(sums, batches, strict=True)]


def _move_kl_terms(batches: list[Batch], own: list[float], wanted: np.ndarray) -> None:
    """Shift the reference's side, so that TRL finds in each batch alone the mean that several have together."""
    for batch, before, after in zip(batches, own, wanted.tolist(), strict=True):
        batch["ref_KL_logps"] = batch["ref_KL_logps"] + (before - after)
