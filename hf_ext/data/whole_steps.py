"""Examples in the form that TRL's trainers take, and in steps that are all of one size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np

from hf_ext.data.encode import answer_in
from hf_ext.data.order import StepBatches, collate, numbers_of
from hf_ext.data.pairs import answers_of
from hf_ext.recipe.objectives import SFT, Objective


def trl_rows(dataset: datasets.Dataset, objective: Objective, seed: int) -> datasets.Dataset:
    """Pairs or marked answers, under TRL's names. KTO's KL term reads each prompt with another row's answer."""
    parts = [answer_in(row["input_ids"], row["labels"]) for row in dataset.with_format("numpy", dtype=np.int32)]
    prompts, answers = [ids[:start] for ids, start in parts], [ids[start:] for ids, start in parts]
    if objective.example == "pair":
        columns = {"chosen_ids": answers, "rejected_ids": dataset["rejected"][:]}
    else:
        order, others = np.random.default_rng(seed).permutation(len(dataset)), np.empty(len(dataset), int)
        others[order] = np.roll(order, 1)
        columns = {"completion_ids": answers, "KL_completion_ids": [answers[other] for other in others]}
        columns["label"] = dataset["desirable"][:]
    return datasets.Dataset.from_dict({"prompt_ids": prompts, **columns})


@dataclass
class WholeSteps(StepBatches):
    """TRL's losses are means of batches, which weigh the examples alike only if all batches are of one size.

    So an epoch's short last step is filled up with the epoch's first examples.
    """

    objective: Objective = SFT
    copies: int = 1  # of each example in a step: the answers that are sampled for it
    repeats: int = 1  # of each step
    batch_of: Callable[[list[int]], Any] | None = None  # from places in `epochs(None)`

    @property
    def steps_per_epoch(self) -> int:
        return super().steps_per_epoch * self.repeats

    def __len__(self) -> int:
        return self.steps_per_epoch * self.accumulation

    def __iter__(self) -> Iterator[Any]:
        assert self.epochs
        pool = self.epochs(None)
        order = self.epoch_order(0 if self.objective.example == "marked answer" else self.epoch)
        places = np.searchsorted(numbers_of(pool), numbers_of(self.dataset))[order]
        steps = np.resize(places, (self.steps_per_epoch // self.repeats, self.examples_per_step))
        for step in range(self.skipped_steps, self.steps_per_epoch):
            rows = steps[step // self.repeats].repeat(self.copies)
            if self.objective.samples:  # Its trainer answers all of a rank's prompts at the first batch.
                shares = [rows.reshape(self.world_size, -1)[self.rank].tolist()] * self.accumulation
            else:
                shares = rows.reshape(self.accumulation, self.world_size, -1)[:, self.rank].tolist()
            for share in shares:
                if self.batch_of:
                    yield self.batch_of(share)
                else:
                    yield collate([each for place in share for each in answers_of(pool[place])], self.pad_id)
