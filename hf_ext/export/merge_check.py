"""Judge a merged model on answer tokens: how far it is from the adapter, beside how far the adapter is from its base.

The three are compared in fp32 arithmetic, in which a small adapter's effect does not drown in rounding.
"""

from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from peft.tuners.lora import LoraLayer
from torch import Tensor

from hf_ext.step.exact import in_fp32
from hf_ext.step.rows.examples import IGNORE, Example
from hf_ext.step.stock_model import StockModel
from hf_ext.system.attributes import replaced

ANSWER_TOKENS, WINDOW = 64, 128  # A row gives the start of its first answer, after the end of its prompt.
MOST_ROWS, MOST_TOKENS, FEWEST_ANSWER_TOKENS = 8, 512, 32
LIKELIEST = 64  # Of each prediction, the adapter's likeliest tokens are kept, and the others are summed.
# Distances are in about nats a token.
LARGEST_DISTANCE = 0.25  # as the model runs, in 16 bits
SHARE_OF_EFFECT, TIMES_ROUNDING = 0.02, 2  # what the weights alone may add up to
LARGEST_LOSS = 0.2  # of the adapter's effect
NO_EFFECT = 1e-7
QUESTION = "The river runs past the old mill. What did the miller keep in his loft?"
ANSWER = (
    "He kept 12 sacks of flour there, and a cat. In spring the water is high, so nothing that could spoil stayed "
    "on the ground floor. If you would like to know more, please ask: I am glad to help."
)


def sample_answers(rows: list[Any], tokenizer: Any, max_length: int) -> list[Example]:
    """From across the held-out rows. If those have too few tokens to judge by, also from a made-up chat."""
    answers: list[Example] = []
    window = min(WINDOW, max_length)
    for example in map(Example.of, rows[:: max(1, len(rows) // MOST_ROWS)][:MOST_ROWS]):
        if sum(len(answer.ids) for answer in answers) < MOST_TOKENS and example.labelled:
            answers.append(_first_answer(example, window))
    if sum(answer.labelled for answer in answers) < FEWEST_ANSWER_TOKENS:
        answers.append(_first_answer(Example.of(_made_up_row(tokenizer)), window))
    return answers


def _first_answer(example: Example, window: int) -> Example:
    sources = example.sources
    last = sources[sources < sources[0] + min(ANSWER_TOKENS, window - 1)][-1]
    kept = np.r_[0, max(1, last + 2 - window) : last + 2]  # Attention leans on the first token.
    return Example(example.ids[kept[:-1]], example.labels[kept])


def _made_up_row(tokenizer: Any) -> dict[str, list[int]]:
    prompt, answer = tokenizer.encode(QUESTION), tokenizer.encode(ANSWER, add_special_tokens=False)
    if tokenizer.chat_template:
        with suppress(TemplateError):
            chat = [{"role": "user", "content": QUESTION}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    return {"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer}


class MergeCheck:
    def __init__(self, adapted: Any, answers: list[Example]) -> None:
        self.answers = answers
        self.likeliest: dict[int, Tensor] = {}
        self.adapter = self.predict(adapted, exactly=True)
        # Trained token rows and whole modules stay on, since their effect can dwarf that of the low-rank updates.
        layers = [layer for layer in adapted.modules() if isinstance(layer, LoraLayer)]
        for layer in layers:
            layer.enable_adapters(False)
        self.base = self.predict(adapted, exactly=True)
        for layer in layers:
            layer.enable_adapters(True)

    @torch.no_grad()
    def predict(self, model: Any, exactly: bool) -> Tensor:
        """[tokens, LIKELIEST + 1], as points whose squared distance is about the KL divergence while that is small."""
        points = []
        # Fused experts would round their input to the type of their weights.
        unfused = [(model.config.get_text_config(), "_experts_implementation_internal", "eager")] * exactly
        with replaced(*unfused), in_fp32(model, model.device) if exactly else nullcontext():
            for number, answer in enumerate(self.answers):
                ((logits, _),) = StockModel(model, model.device).logits([answer])
                odds = logits.cpu().float().softmax(-1)
                chosen = self.likeliest.setdefault(number, odds.topk(min(LIKELIEST, odds.shape[1])).indices)
                points.append(torch.cat([odds.gather(1, chosen), odds.scatter_(1, chosen, 0).sum(1, keepdim=True)], 1))
        return (2 * torch.cat(points).double()).sqrt()

    def share_lost(self, exact: Tensor) -> float:
        """Of the adapter's effect, by a model that predicts this in fp32. It is 0 unless it stands out of rounding."""
        effect, gap = self.adapter - self.base, self.adapter - exact
        size, along = _distance(effect), (gap * effect).sum(1).mean().item()
        # Rounding points anywhere. A gap that points back to the base is a lost update, however small.
        points_back = size > NO_EFFECT and along > LARGEST_LOSS * size and along**2 > 0.6 * size * _distance(gap)
        return along / size if points_back else 0

    def fault_in(self, exact: Tensor, as_run: Tensor) -> str | None:
        """Why a model that predicts this, in fp32 and in its own type, is too far from the adapter."""
        size, gap = _distance(self.adapter - self.base), self.adapter - exact
        # Rounding can send the odd token to another expert, so the furthest few are left out.
        most = gap[gap.square().sum(1).argsort()[: len(gap) - len(gap) // 20]]
        allowed = NO_EFFECT + SHARE_OF_EFFECT * size + TIMES_ROUNDING * _distance(exact - as_run)
        found = _distance(self.adapter - as_run)
        if not (_distance(most) <= allowed and found <= LARGEST_DISTANCE):
            return f"its predictions are {found:.2g} nats a token from the adapter's, whose own effect is {size:.2g}"
        return None


def _distance(difference: Tensor) -> float:
    return difference.square().sum(1).mean().item()
