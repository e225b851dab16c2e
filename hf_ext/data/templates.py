"""Which chat template is used, the tokens that it needs, and the advice for a row that it cannot show."""

import copy
import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from hf_ext.data.cells import as_json
from hf_ext.data.conversation import Conversation
from hf_ext.data.read.row import RowError
from hf_ext.data.spans import QUESTION, SWITCHES, Renderer
from hf_ext.model.vocabulary import add_tokens
from hf_ext.recipe.catalog import trl_templates
from hf_ext.system.errors import UserError

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# The Stanford Alpaca prompt. A system message takes the place of its opening sentences.
ALPACA_INPUT = "\n\n### Input:\n"
ALPACA = (
    "{% if messages[0].role != 'system' %}"
    "Below is an instruction that describes a task"
    "{% if '\\n\\n### Input:\\n' in messages[0].content %}, paired with an input that provides further context"
    "{% endif %}. Write a response that appropriately completes the request."
    "{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ ('' if loop.first else '\\n\\n') + message.content }}"
    "{% elif message.role == 'user' %}{{ '\\n\\n### Instruction:\\n' + message.content }}"
    "{% elif message.role == 'assistant' %}{{ '\\n\\n### Response:' + message.content + eos_token }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\n### Response:' }}{% endif %}"
)
_FOLDING = ("gemma3", "mistral")  # They put a system message in the first user message, with no new token.
_GENERAL = ("qwen2_5", "qwen3", "qwen3_training")  # for a model whose own family has none that can
_REASONED = Conversation([QUESTION, {"role": "assistant", "content": "A", "reasoning_content": "R"}], [1])


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id


def input_separator(tokenizer: Any) -> str:
    """What joins an instruction to its input."""
    return ALPACA_INPUT if str(tokenizer.chat_template).endswith(ALPACA) else "\n\n"


def install_template(tokenizer: Any, choice: str | None, notes: list[str]) -> str:
    """Put the template on the tokenizer, so that it is saved with the model, and say where it came from."""
    if choice is None and tokenizer.chat_template:
        if not set(Renderer(tokenizer).ends) & set(tokenizer.get_added_vocab()):
            notes.append("The template ends an answer with text that is no single token: give generate() stop_strings.")
        return "the tokenizer's own"
    if choice is None:
        choice = "chatml"
        notes.append('The tokenizer has no chat template, so ChatML is used. "chat_template" chooses another.')
    if choice in ("chatml", "alpaca"):
        bos = "{{ bos_token }}" if adds_bos(tokenizer) else ""
        tokenizer.chat_template = bos + (CHATML if choice == "chatml" else ALPACA)
    else:
        path = trl_templates().get(choice) or Path(choice).expanduser()
        try:
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f'chat_template "{choice}": {error}. Give chatml, alpaca or a Jinja file.') from None
    # generate() can stop only on a single token.
    needed = ["<|im_start|>", "<|im_end|>"] if choice == "chatml" else Renderer(tokenizer).ends
    if new := [token for token in needed if token not in tokenizer.get_added_vocab()]:
        add_tokens(tokenizer, new, f'chat_template "{choice}"', special=True)
        notes.append(f"Added to the vocabulary for the chat template: {' '.join(new)}")
    return Path(choice).name


def template_advice(renderer: Renderer, row: Conversation, recipe_kwargs: dict[str, Any]) -> str:
    """A line for the recipe, tried on the row. One that suits a longer row is preferred, since the next may be one."""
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
