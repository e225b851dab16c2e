"""For a row that the chat template cannot show, a line for the recipe that has been tried on that row."""

import copy
import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from hf_ext.data.cells import as_json
from hf_ext.data.conversation import Conversation
from hf_ext.data.read.row import RowError
from hf_ext.data.spans import QUESTION, SWITCHES, Renderer
from hf_ext.recipe.catalog import trl_templates
from hf_ext.system.errors import UserError

_FOLDING = ("gemma3", "mistral")  # They put a system message in the first user message, with no new token.
_GENERAL = ("qwen2_5", "qwen3", "qwen3_training")  # for a model whose own family has none that can
_REASONED = Conversation([QUESTION, {"role": "assistant", "content": "A", "reasoning_content": "R"}], [1])


def template_advice(renderer: Renderer, row: Conversation, recipe_kwargs: dict[str, Any]) -> str:
    """A line that also suits a longer conversation is preferred, since the next row may be one."""
    turns = [message for message in row.messages if message["role"] != "system"]
    longer = replace(row, messages=row.messages + turns, answers=row.answers + [i + len(turns) for i in row.answers])
    wanted = [longer] if len(row.answers) == 1 else []
    # A training template was probably advised for other rows, whose advice would lead back to it.
    if "endgeneration" in str(renderer.tokenizer.chat_template) and _shows(renderer, _REASONED):
        wanted.append(_REASONED)
    best = None
    for keys, other in _candidates(renderer, recipe_kwargs):
        if _shows(other, row):
            best = best or keys
            if all(_shows(other, each) for each in wanted):
                best = keys
                break
    advice = 'Change the row, or set "chat_template" to a Jinja file that can.'
    if best:
        advice = f"Add this line to the recipe:\n  {as_json(best)[1:-1]}"
    if best and "chat_template_kwargs" in best and recipe_kwargs.keys() & set(SWITCHES):
        advice += "\nIf only some rows have reasoning, leave that variable unset: each row then gets its own value."
    if _shows(renderer, replace(row, answers=row.answers[-1:])):
        advice += '\nOr, to keep the template and train only each row\'s last answer:\n  "train_on": "last_answer"'
    return advice


def _shows(renderer: Renderer, row: Conversation) -> bool:
    with suppress(RowError):
        return bool(renderer.render(row))
    return False


def _candidates(renderer: Renderer, recipe_kwargs: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Renderer]]:
    """The keys to advise, and what they lead to. The smallest change comes first."""
    tokenizer, kwargs, own = renderer.tokenizer, renderer.kwargs, str(renderer.tokenizer.chat_template)
    texts = {name: path.read_text(encoding="utf-8") for name, path in sorted(trl_templates().items())}
    likeness = {n: difflib.SequenceMatcher(None, own.split(), text.split()).quick_ratio() for n, text in texts.items()}
    plain = renderer.render(Conversation([QUESTION, {"role": "assistant", "content": "A"}], [])).text
    tags = {tag for tag in renderer.tag.findall(plain) if tag in own} - {"<think>", "</think>"}
    # ChatML's tags are too widespread to show a family, so there only a near copy of the template counts.
    family = [name for name, text in texts.items() if tags and all(tag in text for tag in tags)]
    family = sorted((n for n in family if "<|im_start|>" not in tags or likeness[n] > 0.6), key=lambda n: -likeness[n])
    # TRL's own version of this template for training, which several of its revisions may share.
    twins = [f"{name}_training" for nearest in family[:1] for name in (nearest, re.sub(r"_v\d+$", "", nearest))]

    def named(names: list[str]) -> Iterator[tuple[dict[str, Any], Renderer]]:
        for name in filter(texts.get, names):
            other = copy.copy(tokenizer)
            other.chat_template = texts[name]
            with suppress(UserError):
                yield {"chat_template": name}, Renderer(other, kwargs)

    yield from named([name for name in family if name in _FOLDING] + twins)
    for switch, value in product(SWITCHES, (False, True)):
        if switch in own and kwargs.get(switch) == recipe_kwargs.get(switch):  # A row's own value would win.
            keys = {"chat_template_kwargs": recipe_kwargs | {switch: value}}
            yield keys, Renderer(tokenizer, kwargs | {switch: value})
    yield from named([*family[:12], *_GENERAL])
