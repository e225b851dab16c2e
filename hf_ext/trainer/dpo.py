"""Drop-in subclasses of TRL's DPOTrainer and DPOConfig."""

from dataclasses import dataclass

import torch
import trl
from torch import Tensor

from hf_ext.step.head import Request
from hf_ext.step.rows.examples import Example
from hf_ext.system.attributes import replaced
from hf_ext.trainer.arguments import PlannerArguments
from hf_ext.trainer.loss_filter import LossFilter
from hf_ext.trainer.preference import Preference
from hf_ext.trainer.saving import SafeCheckpoints
from hf_ext.trainer.score_table import Groups, ScoreTable, rows_of
from hf_ext.trainer.trl_loss import Batch

_BY_THE_PAIR = {"sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero"}
_BY_THE_PAIR |= {"apo_down", "discopop", "sft", "sigmoid_norm", "udpo"}  # The others, such as AOT, rank a batch.


@dataclass
class DPOConfig(PlannerArguments, trl.DPOConfig):
    """TRL's DPOConfig, and a memory budget."""

    checkpoints_by_default = True


class DPOTrainer(LossFilter, Preference, SafeCheckpoints, trl.DPOTrainer):
    """TRL's DPOTrainer on the fast step, with the memory planner and safe checkpoints."""

    _model_callers = ("_compute_loss", "compute_ref_log_probs")
    _reference_columns = _precomputed = ("ref_chosen_logps", "ref_rejected_logps")
    _answer_columns = ("chosen_ids", "rejected_ids")

    @property
    def _request(self) -> Request:  # type: ignore[override]
        return Request(("entropy", "mean_logits", "is_top1", *["log_sum_sq_probs"] * self.use_weighting))

    def _rows(self, batch: Batch) -> list[Example]:
        inputs = {key: value for key, value in batch.items() if key not in self._reference_columns}
        return rows_of(scored=inputs.pop("completion_mask"), **inputs)

    def _groups(self, batches: list[Batch], table: ScoreTable) -> Groups:
        if not _BY_THE_PAIR.issuperset(self.loss_types):
            return table.batches
        return [pair for number in range(len(batches)) for pair in self._items(table, number)]

    def _reference_sums(self, batch: Batch, reference: ScoreTable, number: int) -> Tensor:
        """TRL's own: `ld_alpha` weights them, and another order of adding would break ties with the model's."""
        model = reference.stand_in(number)
        with replaced((self, "ref_model", model)):
            return torch.stack(self.compute_ref_log_probs(model, batch))
