"""The loop on the trainers of DPO, KTO and GRPO: their rows, and what they measure on the held-out ones."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, cycle, islice
from statistics import fmean
from typing import Any

import datasets
import trl

from hf_ext.answers.exam import Exam, Scorer
from hf_ext.answers.ranking import as_losses, ranking_scores
from hf_ext.data.prepare import PreparedData
from hf_ext.data.whole_steps import trl_rows
from hf_ext.runner.loop.scoring import evaluating
from hf_ext.runner.loop.step_end import RunLoop
from hf_ext.runner.loop.wiring import RunConfig
from hf_ext.step.balance import own_coefficient
from hf_ext.step.fast_step import ExampleLoss
from hf_ext.step.setbacks import setback
from hf_ext.system.attributes import replaced
from hf_ext.system.errors import UserError
from hf_ext.system.ranks import gather, together
from hf_ext.trainer.dpo import DPOConfig, DPOTrainer
from hf_ext.trainer.grpo import GRPOConfig, GRPOTrainer
from hf_ext.trainer.kto import KTOConfig, KTOTrainer
from hf_ext.trainer.preference import Preference


class _ObjectiveRun(RunLoop):
    upstream: type
    batches: Any

    def __init__(self, *, load: Callable, eval_dataset: Any, optimizer_cls_and_kwargs: Any, **kwargs: Any) -> None:
        model, args = load(), kwargs["args"]
        trained = [(weight, weight.data) for weight in model.parameters() if weight.requires_grad]
        args.router_aux_loss_coef = own_coefficient(model.config.get_text_config())  # as in supervised runs
        # TRL would load a whole model's reference by its name alone, without its commit or its added tokens.
        reference = (inspect.getmodule(self.upstream), "create_model_from_path", lambda *_, **__: load())
        try:
            with replaced(reference, (args, "eval_strategy", "no")):  # It never sees the held-out rows.
                super().__init__(model=model, **kwargs)
        except ValueError as error:
            raise UserError(f"{kwargs['recipe'].name}: {error}") from error
        for weight, data in trained:  # TRL rounds a quantized base's adapter to 16 bits.
            weight.data = data
        self.eval_dataset, self.optimizer_cls_and_kwargs = eval_dataset, optimizer_cls_and_kwargs
        self.batches.batch_of = lambda places: self.data_collator([self.train_dataset[place] for place in places])

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write its own README.md into the run's folder at every save."""


class _RankingRun(_ObjectiveRun, Preference):
    def __init__(self, *, data: PreparedData, **kwargs: Any) -> None:
        recipe, kwargs["args"].max_length = kwargs["recipe"], data.summary.max_length
        assert data.epochs
        self.held_out = {name: trl_rows(rows, recipe.objective, seed=0) for name, rows in data.eval.items()}
        rows = trl_rows(data.epochs(None), recipe.objective, recipe.data_seed)
        super().__init__(data=data, train_dataset=rows, **kwargs)
        for module in self.model.modules():  # TRL finds only the dropout that is a module.
            rates = [
                name for name, rate in vars(module).items() if name.endswith("dropout") and isinstance(rate, float)
            ]
            vars(module).update(dict.fromkeys(rates, 0.0))

    def measure_held_out(self) -> None:
        with self._outliving_full_memory():
            figures = {name: self.example_figures(rows) for name, rows in self.held_out.items()}
        self.losses = {name: as_losses(own) for name, own in figures.items()}
        self.ranking = ranking_scores(chain(*self.held_out.values()), [*chain(*figures.values())])

    def held_out_metrics(self) -> dict[str, float]:
        trained = self.ranking.get("trained")
        figures = {"accuracies": trained["score"], **trained["rewards"]} if trained else {}
        return super().held_out_metrics() | {f"eval_rewards/{name}": value for name, value in figures.items()}


class _DPOArguments(DPOConfig, RunConfig):
    pass


class _KTOArguments(KTOConfig, RunConfig):
    def __post_init__(self) -> None:
        self.train_sampling_strategy = "sequential"  # The run's own batches are shuffled once.
        super().__post_init__()


class _GRPOArguments(GRPOConfig, RunConfig):
    pass


class DPORun(_RankingRun, DPOTrainer):
    arguments, upstream = _DPOArguments, trl.DPOTrainer


class KTORun(_RankingRun, KTOTrainer):
    arguments, upstream = _KTOArguments, trl.KTOTrainer


class GRPORun(_ObjectiveRun, GRPOTrainer):
    """A row's `prompt` is the number of its question in the exam: the training ones, then a step's worth held out."""

    arguments, upstream = _GRPOArguments, trl.GRPOTrainer

    def __init__(self, *, data: PreparedData, scorer: Scorer | None, **kwargs: Any) -> None:
        tokenizer, columns = kwargs["processing_class"], callable(scorer)
        questions = data.prompts.read(columns=columns)
        held_out = data.questions.read(kwargs["batches"].examples_per_step, kwargs["recipe"].data_seed, columns)
        self.exam = replace(Exam.of(data, questions, tokenizer, scorer), questions=questions + held_out)
        rows = [{"prompt": str(number), "prompt_ids": each.ids} for number, each in enumerate(self.exam.questions)]
        trained, self.held_out = datasets.Dataset.from_list(rows[: len(questions)]), rows[len(questions) :]
        super().__init__(data=data, scorer=self.exam.scorer, train_dataset=trained, reward_funcs=self.scorer, **kwargs)
        self.max_example_tokens = max(len(row["prompt_ids"]) for row in rows) + self.max_completion_length

    def scorer(self, prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        """The reward is the mark that a held-out answer would get."""
        exam = replace(self.exam, questions=[self.exam.questions[int(number)] for number in prompts])
        ends = self.eos_token_ids
        replies = [exam.reply(ids[:-1] if ids[-1] in ends else ids, ids[-1] not in ends) for ids in completion_ids]
        saving = self._saving_on_failure() if self.model.training else nullcontext()
        with saving, together(setback, self.args.world_size):
            return exam.marks(replies, some=False)

    def measure_held_out(self) -> None:
        """The loss of one step's prompts. It says too little to be worth sampling answers to all."""
        if not self.held_out:
            return
        prompts = islice(cycle(self.held_out), self.batches.examples_per_step)
        rows = [dict(row) for row in prompts for _ in range(self.num_generations)]
        share, rank = len(rows) // self.args.world_size, self.args.process_index
        with self._outliving_full_memory(), evaluating(self.model):
            loss, *_ = self.prediction_step(self.model_wrapped, rows[rank * share : (rank + 1) * share], True)
        self._metrics["eval"].clear()
        self.losses = {"": [ExampleLoss(fmean(gather(loss.item(), self.args.world_size)), 1, 0)]}


RUNS = {"dpo": DPORun, "kto": KTORun, "grpo": GRPORun}
