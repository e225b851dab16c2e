"""Token ids in, the model's answer out. Chat, predictions and the report all generate here."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Answer:
    ids: list[int]  # without the token that ended it
    cut: bool  # by the limit, before the model ended it


def generate(
    model: Any,
    prompts: Sequence[list[int]],
    limit: int,
    *,
    stops: Sequence[int] = (),
    pad: int | None = None,
    temperature: float = 0.0,
    **options: Any,
) -> list[Answer]:
    """Answer the prompts as one batch, greedily unless there is a `temperature`.

    `stops` default to the model's own. `options` go to transformers' `generate`.
    """
    stops = list(stops) or [
        stop for stop in np.ravel(model.generation_config.eos_token_id).tolist() if stop is not None
    ]
    width, pad = max(map(len, prompts)), pad or 0
    output = model.generate(
        input_ids=torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts], device=model.device),
        attention_mask=torch.tensor(
            [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=model.device
        ),
        max_new_tokens=limit,
        do_sample=temperature > 0,
        temperature=temperature or None,
        num_beams=1,
        use_cache=True,
        eos_token_id=stops or None,
        pad_token_id=pad,
        **options,
    )
    answers = [list(takewhile(lambda token: token not in stops, row)) for row in output[:, width:].tolist()]
    return [Answer(ids, cut=len(ids) == limit) for ids in answers]
