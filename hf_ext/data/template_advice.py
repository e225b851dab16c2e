"""For a row that the chat template cannot show, a line for the recipe that has been tried on that row."""

import copy
import difflib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hf_ext.data.cells import as_json
from hf_ext.data.conversation import Conversation
from hf_ext.data.read.row import RowError
from hf_ext.data.spans import Renderer
from hf_ext.recipe.catalog import trl_templates
from hf_ext.system.errors import UserError

_SWITCHES = ("enable_thinking", "thinking")
_FOLDING = ("gemma3", "mistral")  # They put a system message in the first user message, with no new token.
_GENERAL = ("qwen2_5", "qwen3", "qwen3_training")  # for a model whose own family has none that can


def template_advice(renderer: Renderer, row: Conversation, recipe_kwargs: dict[str, Any]) -> str:
    """A line that also suits a longer conversation is preferred, since the next row may be one."""
    turns = [message for message in row.messages if message["role"] != "system"]
    longer = replace(row, messages=row.messages + turns, answers=row.answers + [i + len(turns) for i in row.answers])
    lines = []
    for keys, tokenizer, kwargs in _candidates(renderer, recipe_kwargs):
        with suppress(RowError, UserError):
            other = Renderer(tokenizer, kwargs)
            last_only = "train_on" in keys
            other.render(replace(row, answers=row.answers[-1:]) if last_only else row)
            lines.append(keys)
            if not last_only and len(row.answers) == 1 and keys.get("chat_template") not in _GENERAL:
                other.render(longer)
            if not last_only:
                break
    else:
        keys = lines[0] if lines else {}
    if not keys:
        return 'Change the row, or set "chat_template" to a Jinja file that can.'
    advice = f"Add this line to the recipe:\n  {as_json(keys)[1:-1]}"
    if recipe_kwargs.keys() & set(_SWITCHES) and "chat_template_kwargs" in keys:
        advice += '\nIf other rows need the present value, give each row "chat_template_kwargs" of its own.'
    if (last := {"train_on": "last_answer"}) in lines and keys != last:
        advice += f"\nOr, to keep the template and train only each row's last answer:\n  {as_json(last)[1:-1]}"
    return advice


def _candidates(renderer: Renderer, recipe_kwargs: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any, dict]]:
    """The keys to advise, and the tokenizer and variables that they lead to. The smallest change comes first."""
    tokenizer, kwargs, own = renderer.tokenizer, renderer.kwargs, str(renderer.tokenizer.chat_template)
    for switch in _SWITCHES:
        # A row's own value would win over the recipe's.
        for value in (False, True) if switch in own and kwargs.get(switch) == recipe_kwargs.get(switch) else ():
            yield {"chat_template_kwargs": recipe_kwargs | {switch: value}}, tokenizer, kwargs | {switch: value}
    yield {"train_on": "last_answer"}, tokenizer, kwargs

    texts = {name: path.read_text(encoding="utf-8") for name, path in sorted(trl_templates().items())}
    plain = Conversation([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}], [])
    tags = set(renderer.tag.findall(renderer.render(plain).text)) - {"<think>", "</think>"}
    tags = {tag for tag in tags if tag in own}

    def likeness(name: str) -> float:
        return difflib.SequenceMatcher(None, own.split(), texts[name].split()).quick_ratio()

    family = [name for name, text in texts.items() if tags and all(tag in text for tag in tags)]
    family.sort(key=lambda name: (name not in _FOLDING, -likeness(name)))
    # ChatML's tags are too widespread to show a family, so there only a near copy of the template counts.
    family = [name for name in family if "<|im_start|>" not in tags or likeness(name) > 0.6]
    for name in [*family[:12], *_GENERAL]:
        other = copy.copy(tokenizer)
        other.chat_template = texts[name]
        yield {"chat_template": name}, other, kwargs
