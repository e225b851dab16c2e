"""The held-out rows' losses, and their exam before training and after.

Every rank takes part, because a sharded model needs them all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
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
from hf_ext.runner.loop.wiring import Wiring
from hf_ext.step.fast_step import mean_loss
from hf_ext.system.console import say
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import from_rank_zero, gather, in_lockstep, together
from hf_ext.trainer import Trainer

MOST_ROWS = 1000  # whose answers and losses from before training travel with the checkpoints
SAMPLE_TOKENS = 2000  # A rounded and an exact loss are of the same rows, so few are enough to tell their difference.
LEAST_GAIN = 1e-3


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


class HeldOutLosses(Wiring):
    losses: dict[str, list[Any]] = {}  # each held-out example's, by source, as of `losses_step`
    losses_step = -1
    ranking: dict[str, Any] = {}  # the scores of DPO's and KTO's held-out pairs, likewise

    def __init__(self, *, data: PreparedData, scorer: Scorer | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scoring = Scoring(self, data, scorer)
        self.add_callback(self.scoring)

    def measure_held_out(self) -> None:
        raise NotImplementedError

    def held_out_metrics(self) -> dict[str, float]:
        """The mean over trained tokens: of all sources together, and of each if there are several."""
        groups = {"eval_loss": [loss for losses in self.losses.values() for loss in losses]}
        if len(self.losses) > 1:
            groups |= {f"eval_{name}_loss": losses for name, losses in self.losses.items()}
        return {key: mean_loss(losses) for key, losses in groups.items() if losses}

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self.measure_held_out()
        self.losses_step = self.state.global_step
        metrics = self.held_out_metrics()
        if self.recipe.steered_by_score or self.recipe.objective.samples:
            metrics["eval_score"] = self.scoring.score()
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def say_if_16_bits_lose_the_gain(self, metrics: dict[str, Any]) -> None:
        """Every rank calls this, once `losses` are those of the final weights."""


class TokenLosses(HeldOutLosses, Trainer):
    """Those of supervised tuning."""

    def measure_held_out(self) -> None:
        with self._outliving_full_memory():
            self.losses = {name: self.example_losses(dataset) for name, dataset in (self.eval_dataset or {}).items()}

    def say_if_16_bits_lose_the_gain(self, metrics: dict[str, Any]) -> None:
        before, after = metrics.get("initial_eval_loss"), metrics.get("eval_loss")
        if before is None or after is None or not before - after > LEAST_GAIN:
            return
        rows, exact = [], []
        for name, dataset in self.eval_dataset.items():
            tokens = 0
            for row, loss in zip(islice(dataset, len(self.losses[name])), self.losses[name], strict=True):
                rows.append(row)
                exact.append(loss)
                if (tokens := tokens + len(row["input_ids"])) >= SAMPLE_TOKENS / len(self.eval_dataset):
                    break
        dtype, name = (torch.float16, "fp16") if self.args.fp16 else (torch.bfloat16, "bf16")
        rounded = self.example_losses(rows, rounded_to=dtype)
        rise = sum(r.loss_sum - e.loss_sum for r, e in zip(rounded, exact, strict=True))
        rise /= max(1, sum(loss.labelled for loss in exact))
        if rise > (before - after) / 2:
            say(
                f"Loaded in {name}, this model loses most of what it gained: its held-out loss went from "
                f"{before:.3f} to {after:.3f}, and would be about {after + rise:.3f}. "
                'Load it with dtype="float32", or train for longer or at a higher learning_rate.'
            )
