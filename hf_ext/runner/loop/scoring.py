"""A run's exam, before training and after. Every rank takes part, because a sharded model needs them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from hf_ext.answers.exam import Exam, Reply, Scorer, affordable, budget_of, openings
from hf_ext.answers.results import results
from hf_ext.data.prepare import PreparedData
from hf_ext.outputs.folder import write_json
from hf_ext.report.samples import highest_losses, never_fatal_on_any_rank, shown_answers
from hf_ext.report.verdict import flat_rewards, judge, overfitting, row_losses
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import from_rank_zero, gather, in_lockstep, together

MOST_ROWS = 1000  # whose answers and losses from before training travel with the checkpoints


class Scoring(TrainerCallback):
    def __init__(self, trainer: Any, data: PreparedData, scorer: Scorer | None) -> None:
        self.trainer, self.data, self.scorer = trainer, data, scorer
        self.sharded = trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled()
        self.latest: tuple[int, list[Reply]] = (-1, [])  # with their step
        self.objective = trainer.recipe.objective
        self.by_ranking = self.objective.ranks and not scorer  # Then the answers are only to be read.

    @property
    def kept(self) -> dict[str, Any]:
        """With the checkpoints, so that a resumed or extended run asks what it asked at first."""
        return self.trainer.run_state.setdefault("scoring", {})

    @cached_property
    def exam(self) -> Exam:
        trainer, data, tokenizer = self.trainer, self.data, self.trainer.processing_class
        seed, steers = trainer.recipe.data_seed, trainer.recipe.steered_by_score
        exam = Exam.of(data, data.questions.read(MOST_ROWS, seed, callable(self.scorer)), tokenizer, self.scorer)
        if not exam.questions:
            exam = replace(exam, questions=openings(data.eval, tokenizer), scorer=None)
        if self.objective.samples:  # One answer to each held-out prompt costs little beside its training.
            return replace(exam, limit=trainer.max_completion_length)
        if self.by_ranking:
            exam, steers = replace(exam, scorer=None), False
        examples = trainer.state.max_steps * trainer.batches.examples_per_step
        tokens = examples * data.summary.tokens / data.summary.examples
        return exam if steers else affordable(exam, self.kept.setdefault("budget", budget_of(tokens)), seed)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0 and self.data.eval:
            with never_fatal_on_any_rank("sample answers"):
                self.kept["before"] = self._replies()
                if callable(self.exam.scorer):  # A fault in it is better heard of now.
                    self.exam.marks(self.kept["before"])

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0:
            self.kept["losses"] = self._row_losses()

    def score(self) -> float:
        """Of the weights as they are, for a run that it steers."""
        if self.by_ranking:
            return self.trainer.ranking["trained"]["score"]
        with together(lambda error: error if isinstance(error, RunError) else RunError(f"Scoring failed: {error!r}")):
            marks = self.exam.marks(self._replies())
        return from_rank_zero(fmean(mark for mark in marks if mark == mark))

    def finish(self, final_step: int, loss: float) -> dict[str, Any]:
        """Write samples.json, once the trainer's `losses` are those of the final weights. Returns the metrics."""
        trainer, samples, scores = self.trainer, dict[str, Any](), dict[str, Any]()
        with never_fatal_on_any_rank("sample answers"):
            before = {"base": [Reply(*reply) for reply in self.kept["before"]]} if "before" in self.kept else {}
            replies = before | {"trained": self._replies(final_step)}
            scores = results(self.exam, self.data.summary.labels, replies) if self.exam.scorer else {}
            samples |= shown_answers(self.exam, replies, scores) | {"scores": scores}
        with never_fatal_on_any_rank("verdict"):
            if self.by_ranking:
                scores = samples["scores"] = trainer.ranking
            if not self.objective.samples:
                samples["highest_loss"] = highest_losses(trainer.losses, self.data.eval, trainer.processing_class)
            if "losses" in self.kept or "base" in scores:
                after = self._row_losses()
                verdict = samples["verdict"] = judge(scores, self.kept.get("losses", after), after)
                logged = [(row["step"], row["eval_loss"]) for row in trainer.state.log_history if "eval_loss" in row]
                if not (trainer.recipe.steered_by_score or self.objective.samples):
                    verdict["advice"] += overfitting(logged, loss)
                verdict["advice"] += flat_rewards(trainer.state.log_history)
                if self.data.questions and not (self.exam.scorer or self.by_ranking):
                    verdict["advice"].append("The run was too short to score its answers. hf-ext eval does that.")
            if trainer.is_world_process_zero():
                write_json(trainer.claim.folder.samples, samples)
        metrics = {
            "initial_score": scores.get("base", {}).get("score"),
            "score": scores.get("trained", {}).get("score"),
            "scorer": scores.get("scorer"),
            "scored_rows": scores.get("trained", {}).get("rows"),
            "verdict": samples.get("verdict", {}).get("word"),
        }
        return {key: value for key, value in metrics.items() if value is not None}

    def _row_losses(self) -> list[float]:
        losses = row_losses(each for own in self.trainer.losses.values() for each in own)
        return losses[:: -(-len(losses) // MOST_ROWS)]

    def _replies(self, step: int | None = None) -> list[Reply]:
        """`step` is that of the weights, if it is not the last one taken."""
        trainer, step = self.trainer, self.trainer.state.global_step if step is None else step
        if self.latest[0] != step:
            questions, rank, ranks = self.exam.questions, trainer.args.process_index, trainer.args.world_size
            own = replace(self.exam, questions=questions[rank::ranks])
            gather(None)  # A rank that has failed by now says so here, while the others can still hear it.
            with in_lockstep(self.sharded), evaluating(trainer.model), trainer.accelerator.autocast():
                replies = own.ask(trainer.model, synced_gpus=self.sharded, max_memory_MB=trainer.args.max_memory_MB)
            shares = gather(replies)
            self.latest = step, [shares[i % ranks][i // ranks] for i in range(len(questions))]
        return self.latest[1]


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode, after which the model and the random state are as they were."""
    modes = [(module, module.training) for module in model.modules()]
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        model.eval()
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training
                if hasattr(module, "reshard"):  # FSDP2 keeps its root's weights gathered after a forward pass
                    module.reshard()
