"""Drop-in subclasses of TRL's GRPOTrainer and GRPOConfig."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import send_to_device
from torch import Tensor, nn
from trl.models import unwrap_model_for_generation

from hf_ext.answers.generate import generate
from hf_ext.step.head import Request
from hf_ext.step.parts import context_of
from hf_ext.step.rows.examples import IGNORE, Example, Unsupported
from hf_ext.system.attributes import in_mode, replaced
from hf_ext.system.ranks import gather
from hf_ext.trainer.arguments import PlannerArguments
from hf_ext.trainer.loss_filter import LossFilter
from hf_ext.trainer.saving import SafeCheckpoints
from hf_ext.trainer.score_table import Groups, ScoreTable, StandIn, rows_of
from hf_ext.trainer.trl_loss import Batch, TRLLoss

# The `generation_kwargs` that only bear on which token comes next, or on when an answer ends.
_SAMPLING = {"do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty"}
_SAMPLING |= {"suppress_tokens", "bad_words_ids", "min_new_tokens", "max_new_tokens", "eos_token_id"}


@dataclass
class GRPOConfig(PlannerArguments, trl.GRPOConfig):
    """TRL's GRPOConfig, and a memory budget."""

    checkpoints_by_default = True


class GRPOTrainer(LossFilter, TRLLoss, SafeCheckpoints, trl.GRPOTrainer):
    """TRL's GRPOTrainer on the fast step, with the memory planner and safe checkpoints."""

    _model_callers = ("_compute_loss", "_get_per_token_logps_and_entropies")
    _groups_interact = False
    _given_ids: list[list[int]] | None = None
    _step: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._request = Request(("entropy",), self.temperature)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self._entropy_bonus_enabled:
            raise Unsupported("the entropy bonus needs a gradient through the entropy")
        if self.top_entropy_quantile < 1:
            raise Unsupported("top_entropy_quantile ranks the tokens of TRL's batch")
        if self.args.cast_lm_head_to_fp32:
            raise Unsupported("cast_lm_head_to_fp32 is on")

    def _example_sizes(self, dataset: Any) -> tuple[int, float, bool]:
        """TRL tokenizes prompts as it meets them, so this is a guess."""
        longest = self.max_example_tokens or 1024 + (self.max_completion_length or 1024)
        return min(longest, context_of(self.bare_model)), longest / 8, False

    def _rows(self, batch: Batch) -> list[Example]:
        if unknown := batch.keys() & {"images", "sampling_mask"}:
            raise Unsupported(f"a batch has {min(unknown)}")
        ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        return _rows(ids, mask, batch["completion_ids"].shape[1])

    def _groups(self, batches: list[Batch], table: ScoreTable) -> Groups:
        teaches = [value for batch in batches for value in _any_in_row(batch["advantages"])]
        return [group for group in _by_prompt(table) if self.beta or any(teaches[row] for row in group)]

    def _prepare_step(self, batches: list[Any]) -> list[Batch]:
        prepared = []
        for batch in batches:
            prepared.append(self._prepare_inputs(batch))
            self._step += 1
        return prepared

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        whole, start = self._planner and self.accelerator.sync_gradients, time.perf_counter()
        loss = super().training_step(model, inputs, num_items_in_batch)
        if whole:
            self._metrics["train"]["step_time"].append(time.perf_counter() - start)
        return loss

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Without a gradient, TRL asks for a generation batch's scores: the sampler's or the reference's."""
        if self._planner and not (isinstance(model, StandIn) or torch.is_grad_enabled()):
            passes = self._reference_passes() if model is self.ref_model else self._planner.flat
            table = self._table([_rows(input_ids, attention_mask, logits_to_keep)])
            plain = kwargs.get("images") is None and kwargs.get("sampling_mask") is None
            if all(gather(plain and passes.taking(table.rows) is passes, table.ranks)):
                with self._fused_reference():
                    table.fill(passes, _by_prompt(table))
                model = table.stand_in(0)
        arguments = (model, input_ids, attention_mask, logits_to_keep, *args)
        return super()._get_per_token_logps_and_entropies(*arguments, **kwargs)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        tokenized = "prompt_ids" in inputs[0] and not self.environment_factories
        with replaced((self, "_given_ids", [list(row["prompt_ids"]) for row in inputs] if tokenized else None)):
            return super()._generate_and_score_completions(inputs)

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """A row's own `prompt_ids` are taken as they are. Its `prompt` is then only for the rewards and the log."""
        return (self._given_ids, None) if self._given_ids else super()._tokenize_prompts(prompts)

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> Any:
        args = self.args
        theirs = self.use_vllm or self.use_transformers_continuous_batching or args.cache_implementation
        theirs = theirs or not (self._planner and self.max_completion_length)
        if (
            theirs
            or not _SAMPLING.issuperset(args.generation_kwargs or ())
            or any(gather(bool(images), args.world_size))
        ):
            return super()._generate_single_turn(prompt_ids, images, num_generations)
        sampling = {
            key: value for key, value in self.generation_kwargs.items() if key in _SAMPLING and value is not None
        }
        stops = torch.tensor(sampling.pop("eos_token_id")).flatten().tolist()
        unwrapping = unwrap_model_for_generation(
            self.model_wrapped,
            self.accelerator,
            gather_deepspeed3_params=args.ds3_gather_for_generation,
            gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs,
        )
        with unwrapping as model, in_mode(model, False), self.accelerator.autocast():
            answers = generate(
                model,
                prompt_ids,
                sampling.pop("max_new_tokens"),
                stops=stops,
                pad=self.generation_config.pad_token_id,
                sampling=sampling,
                synced_gpus=self.is_fsdp_enabled or (self._is_zero3() and not args.ds3_gather_for_generation),
                max_memory_MB=getattr(args, "max_memory_MB", None),
            )
        return [answer.ids + answer.ending for answer in answers], None, None

    def _save_rng_state(self, output_dir: str) -> None:
        """TRL would sample again after a resume, from weights that have moved on."""
        super()._save_rng_state(output_dir)
        unused = self._step % (self.args.steps_per_generation * self.num_iterations)
        batches = self._buffered_inputs if unused else []
        if not any("images" in batch for batch in batches):
            torch.save({"shape": self._shape(), "step": self._step, "batches": batches}, self._answers_file(output_dir))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        path = self._answers_file(checkpoint or "")
        saved = torch.load(path, "cpu", weights_only=True) if checkpoint and path.exists() else {}
        if all(gather(saved.get("shape") == self._shape(), self.args.world_size)) and not self.args.ignore_data_skip:
            self._step, self._buffered_inputs = saved["step"], send_to_device(saved["batches"], self.args.device)

    def _answers_file(self, folder: str) -> Path:
        return Path(folder, f"generated_{self.args.process_index}.pt")

    def _shape(self) -> list[int]:
        """What must be as it was for saved answers to be the next batches."""
        args = self.args
        sizes = [args.world_size, args.per_device_train_batch_size, args.gradient_accumulation_steps]
        return [*sizes, args.steps_per_generation, self.num_iterations, bool(self.beta)]


def _rows(ids: Tensor, mask: Tensor, answer_width: int) -> list[Example]:
    scored = mask.clone()
    scored[:, :-answer_width] = 0
    return rows_of(ids, mask, scored)


def _by_prompt(table: ScoreTable) -> Groups:
    groups = defaultdict(list)
    for number, row in enumerate(table.rows):
        groups[row.ids[row.labels == IGNORE].tobytes()].append(number)
    return [*groups.values()]


def _any_in_row(advantages: Tensor) -> list[bool]:
    """A subclass may give each token an advantage."""
    return advantages.reshape(len(advantages), -1).any(1).tolist()
