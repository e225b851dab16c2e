"""What DPO and KTO share: a reference that is asked once about each row of the data, and held-out figures by row."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor
from trl.trainer.utils import use_adapter

from hf_ext.step.exact import in_fp32
from hf_ext.step.head import Request
from hf_ext.step.parts import context_of
from hf_ext.step.rows.examples import Unsupported
from hf_ext.step.stock_model import StockModel
from hf_ext.system.attributes import in_mode, replaced
from hf_ext.system.ranks import gather
from hf_ext.trainer.score_table import Groups, ScoreTable, StandIn
from hf_ext.trainer.trl_loss import Batch, TRLLoss
from hf_ext.trainer.workload import example_lengths

REFERENCE_FILE = "reference_log_probs.safetensors"


class Preference(TRLLoss):
    """A row of the data, an item, is one row of the table for each of `_reference_columns`."""

    _reference_columns: tuple[str, ...]  # TRL's names for an item's sums, in the order of `_rows`
    _precomputed: tuple[str, str]  # the same, as `compute_ref_log_probs` returns them
    _answer_columns: tuple[str, ...]  # those of the data that are trained together
    precompute_ref_logps: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._known: dict[int, list[float]] = {}  # the reference's sums, by a hash of the item
        super().__init__(*args, **kwargs)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Rows that are tokenized, and have no text, are taken as they are."""
        columns: set[str] = set(next(iter(dataset), ()))
        tokenized = "prompt_ids" in columns and columns.isdisjoint(["prompt", "chosen", "completion"])
        return dataset if tokenized else super()._prepare_dataset(dataset, *args, **kwargs)

    def _example_sizes(self, dataset: Any) -> tuple[int, float, bool]:
        """Of an item, with its prompt counted once."""
        prompts, *answers = (example_lengths(dataset, name) for name in ("prompt_ids", *self._answer_columns))
        if prompts is None:
            return super()._example_sizes(dataset)
        limit = self.args.max_length or 2**30
        sizes = sum(np.minimum(prompts + each, limit) for each in answers)
        sizes = sizes - (len(answers) - 1) * np.minimum(prompts, limit)
        return min(int(sizes.max()), context_of(self.bare_model)), float(sizes.mean()), True

    def _items(self, table: ScoreTable, batch: int) -> Groups:
        rows = table.batches[batch]
        count = len(rows) // len(self._reference_columns)
        return [rows[number::count] for number in range(count)]

    def _batch_loss(self, model: StandIn, batch: Batch) -> Tensor:
        with replaced((self, "precompute_ref_logps", True)):
            return super()._batch_loss(model, batch)

    def compute_ref_log_probs(self, model: Any, inputs: Batch) -> Any:
        """TRL calls this for `precompute_ref_log_probs`, where an engine has wrapped the model in a way of its own."""
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled or isinstance(model, StandIn)):
            self._plan_evaluation(self.train_dataset)
            with suppress(Unsupported), replaced((self, "precompute_ref_logps", False)):
                if self._planner and model is (self.ref_model or self.model):
                    self._add_reference([batch := dict(inputs)], self._read([batch]))
                    return tuple(map(batch.get, self._precomputed))
        return super().compute_ref_log_probs(model, inputs)

    def _add_reference(self, batches: list[Batch], table: ScoreTable, exact: bool = False) -> None:
        if self.precompute_ref_logps and not (exact and (self.ref_model or isinstance(self.bare_model, PeftModel))):
            return
        # A reference that moves is asked each time, and a stream may never come back to a row.
        kept = not (self.args.sync_ref_model or isinstance(self.train_dataset, datasets.IterableDataset))
        known = self._known if kept else {}
        source = getattr(self.ref_model and self._bare_reference().config, "name_or_path", None)
        salt = repr((exact, getattr(self, "ld_alpha", None), source)).encode()
        items = [{tuple(item): _key(salt, table, item) for item in self._items(table, n)} for n in range(len(batches))]
        wanted = [list(item) for keys in items for item, key in keys.items() if key not in known]
        if any(gather(bool(wanted), table.ranks)):
            reference = self._table([[table.rows[row] for row in rows] for rows in table.batches], Request())
            with self._as_reference(exact) as passes:
                reference.fill(self._taking(passes, table), wanted)
            found: dict[int, list[float]] = {}
            for number, keys in enumerate(items):
                sums = self._reference_sums(batches[number], reference, number).t().tolist()
                found |= {key: each for key, each in zip(keys.values(), sums, strict=True) if key not in known}
            for share in gather(found, table.ranks):  # The next epoch deals the items to other ranks.
                known |= share
        for batch, keys in zip(batches, items, strict=True):
            columns = torch.tensor([known[key] for key in keys.values()], device=self.args.device).t()
            batch.update(zip(self._reference_columns, columns, strict=True))

    def _reference_sums(self, batch: Batch, reference: ScoreTable, number: int) -> Tensor:
        """[columns, items]"""
        return reference.sums(reference.batches[number]).view(len(self._reference_columns), -1)

    @contextmanager
    def _as_reference(self, exact: bool) -> Iterator[StockModel]:
        with ExitStack() as stack:
            model, passes = self.bare_model, self._reference_passes() if self.ref_model else self._passes()
            if self.ref_model and exact:
                stack.enter_context(in_fp32(passes.model, passes.device))
            elif not self.ref_model and isinstance(model, PeftModel):
                stack.enter_context(use_adapter(model, "ref" if "ref" in model.peft_config else None))
                stack.enter_context(self._fused_reference())
            with in_mode(passes.model, False):  # A value that is kept must not be one draw of dropout or noise.
                yield passes

    def _taking(self, passes: StockModel, table: ScoreTable) -> StockModel:
        longest = gather(sorted(table.rows, key=lambda row: len(row.ids))[-1:], table.ranks)
        return passes.taking(sum(longest, []))

    def example_figures(self, dataset: Any) -> list[dict[str, float]]:
        """For each tokenized row, its "loss" and TRL's metrics, such as "rewards/margins", as if it were a batch.

        They are in fp32, of the weights as they would be saved. Every rank calls this, and gets them all.
        """
        self._plan_evaluation(dataset)
        rank, ranks, figures = self.args.process_index, self.args.world_size, []
        batches = [self._prepare_inputs(self.data_collator([row])) for row in list(dataset)[rank::ranks]]
        table = self._table([self._rows(batch) for batch in batches])
        with in_mode(self.model, False):
            with self._in_fp32():
                self._add_reference(batches, table, exact=True)
                table.fill(self._taking(self._passes(), table), table.batches)
            self._pool(batches, table)
            for number, batch in enumerate(batches):
                with self._unrecorded(), replaced((self, "aux_loss_enabled", False)):
                    loss = self._batch_loss(table.stand_in(number), batch).item()
                    figures.append({"loss": loss, **{name: v[0] for name, v in self._metrics["eval"].items()}})
        shares = gather(figures, ranks)
        return [shares[number % ranks][number // ranks] for number in range(sum(map(len, shares)))]

    def _pool(self, batches: list[Batch], table: ScoreTable) -> None:
        """Put into batches of one item what their loss takes from all the held-out rows."""

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save and self._known:
            tensors = {"keys": torch.tensor([*self._known]), "sums": torch.tensor([*self._known.values()])}
            save_file(tensors, Path(output_dir, REFERENCE_FILE))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if checkpoint and Path(checkpoint, REFERENCE_FILE).exists():
            saved = load_file(Path(checkpoint, REFERENCE_FILE))
            self._known.update(zip(saved["keys"].tolist(), saved["sums"].tolist(), strict=True))


def _key(salt: bytes, table: ScoreTable, item: list[int]) -> int:
    rows = b"|".join(table.rows[row].ids.tobytes() + table.rows[row].labels.tobytes() for row in item)
    return int.from_bytes(hashlib.blake2b(salt + rows, digest_size=8).digest(), "little", signed=True)
