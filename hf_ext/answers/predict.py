"""A finished run's answers to a list of questions."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import datasets
import pandas as pd
import torch
from tqdm.auto import tqdm

from hf_ext.answers.generate import Answer, generate
from hf_ext.answers.prompts import Prompter
from hf_ext.data.conversation import REASONING_END
from hf_ext.data.read.in_memory import plain_rows
from hf_ext.model.pretrained import context_length
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import load_to_answer
from hf_ext.system.errors import UserError


def predict(folder: OutputFolder, inputs: Any, max_new_tokens: int) -> list[str]:
    """The greedy answer to each input: a text, a list of messages, or a row like the training rows.

    `inputs` is a list of those, a DataFrame or a Dataset. A model that was trained on plain text continues the text.
    """
    if isinstance(inputs, str | Mapping):
        raise UserError("predict takes a list of inputs. Put a single one in brackets.")
    if max_new_tokens < 1:
        raise UserError(f"max_new_tokens is {max_new_tokens}. It must be 1 or more.")
    if isinstance(inputs, pd.DataFrame | datasets.Dataset):
        inputs = list(plain_rows("The input", inputs))
    model, tokenizer = load_to_answer(folder)
    prompter, context = Prompter(folder, tokenizer), context_length(model.config) or sys.maxsize
    prompts = []
    for number, question in enumerate(inputs, 1):
        try:
            prompts.append(prompter.ids(question))
            require_room(prompts[-1], context)
        except UserError as error:
            raise UserError(f"Input {number}: {error}") from None
    answers = answer_all(folder, model, tokenizer, prompts, max_new_tokens)
    return [text_of(answer, tokenizer) for answer in answers]


@torch.inference_mode()
def answer_all(
    run: OutputFolder,
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    limit: int,
    keep: Callable[[int, Answer], None] = lambda index, answer: None,
) -> list[Answer]:
    """With a progress bar, and within the run's memory budget. `keep` gets each answer as soon as it ends."""

    def on_answer(index: int, answer: Answer) -> None:
        keep(index, answer)
        bar.update()

    budget = run.read_recipe().get("max_memory_MB")
    with tqdm(desc="Predicting", total=len(prompts), unit="row", leave=False, smoothing=0, disable=None) as bar:
        return generate(model, prompts, limit, max_memory_MB=budget, tokenizer=tokenizer, on_answer=on_answer)


def text_of(answer: Answer, tokenizer: Any) -> str:
    """Without the empty reasoning that some templates train before a plain answer."""
    thought, *rest = REASONING_END.split(text := tokenizer.decode(answer.ids, skip_special_tokens=True), 1)
    return rest[0].lstrip() if rest and thought.strip() == "<think>" else text


def require_room(ids: list[int], context: int) -> None:
    if len(ids) >= context:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model takes {context:,}. Shorten it.")
