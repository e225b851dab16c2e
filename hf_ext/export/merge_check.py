"""Judge a merged model on answer tokens: how far it is from the adapter, beside how far the adapter is from its base.

The three are compared in fp32 arithmetic, in which a small adapter's effect does not drown in rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jinja2 import TemplateError
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight, get_bnb_param_type
from torch import Tensor
from torch.overrides import TorchFunctionMode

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


class Answer(NamedTuple):
    ids: list[int]
    sources: list[int]  # the positions that predict its trained tokens


def sample_answers(rows: list[Any], tokenizer: Any, max_length: int) -> list[Answer]:
    """From across the held-out rows. If those have too few tokens to judge by, also from a made-up chat."""
    answers: list[Answer] = []
    window = min(WINDOW, max_length)
    for row in rows[:: max(1, len(rows) // MOST_ROWS)][:MOST_ROWS]:
        if sum(len(answer.ids) for answer in answers) < MOST_TOKENS and max(row["labels"][1:], default=-100) >= 0:
            answers.append(_first_answer(row, window))
    if sum(len(answer.sources) for answer in answers) < FEWEST_ANSWER_TOKENS:
        answers.append(_first_answer(_made_up_row(tokenizer), window))
    return answers


def _first_answer(row: Any, window: int) -> Answer:
    sources = np.flatnonzero(np.asarray(row["labels"][1:]) != -100)
    sources = sources[sources < sources[0] + min(ANSWER_TOKENS, window - 1)]
    cut = max(0, sources[-1] + 1 - window)
    ids = [row["input_ids"][0], *row["input_ids"][cut + 1 : sources[-1] + 1]]  # Attention leans on the first token.
    return Answer(list(map(int, ids)), (sources - cut).tolist())


def _made_up_row(tokenizer: Any) -> dict[str, list[int]]:
    prompt, answer = tokenizer.encode(QUESTION), tokenizer.encode(ANSWER, add_special_tokens=False)
    if tokenizer.chat_template:
        with suppress(TemplateError):
            chat = [{"role": "user", "content": QUESTION}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


class MergeCheck:
    def __init__(self, adapted: Any, answers: list[Answer]) -> None:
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
        points, device = [], model.device
        for number, answer in enumerate(self.answers):
            ids = torch.tensor([answer.ids], device=device)
            with _in_fp32(model) if exactly else nullcontext():
                logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
            odds = logits[0, -len(answer.ids) :][answer.sources].cpu().float().softmax(-1)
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


@contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """One matrix is converted at a time, so the weights may stay mapped from their files, or quantized."""
    quantized = [layer for layer in model.modules() if any(map(get_bnb_param_type, layer.parameters(recurse=False)))]
    with replaced(*((layer, "forward", partial(_dequantized, layer)) for layer in quantized)), _Widened():
        yield


def _dequantized(layer: Any, inputs: Tensor) -> Tensor:
    weight = dequantize_module_weight(layer).float()
    return torch.nn.functional.linear(inputs.to(weight), weight, layer.bias)


class _Widened(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return value.float() if type(value) is torch.nn.Parameter and value.is_floating_point() else value

        return func(*map(widened, args), **{key: widened(value) for key, value in (kwargs or {}).items()})
