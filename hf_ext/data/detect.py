"""Which shape some column names make, given what the recipe says."""

from collections.abc import Iterable
from typing import Any

from hf_ext.data.cells import Template, column_of, plain, quoted
from hf_ext.data.read.row import RowError
from hf_ext.data.shapes import Shape, names_in
from hf_ext.recipe.fields import Source
from hf_ext.recipe.keys import did_you_mean
from hf_ext.system.errors import UserError

# The column names that each part of a row goes by. Any of them also names the part in `columns`.
PARTS = {
    "messages": ["messages", "conversations", "conversation"],
    "prompt": ["prompt", "instruction", "question", "query", "problem"],
    "completion": ["completion", "response", "output", "answer", "solution"],
    "input": ["input", "context"],
    "system": ["system", "system_prompt", "system_message", "system_instruction", "systeminstruction"],
    "history": ["history"],
    "tools": ["tools", "functions", "toolconfig"],
    "reasoning": ["reasoning"],
    "chosen": ["chosen", "preferred_output", "chosen_response", "response_chosen", "preferred"],
    "rejected": ["rejected", "non_preferred_output", "rejected_response", "response_rejected", "dispreferred"],
    "desirable": ["desirable"],
    "chat_template_kwargs": ["chat_template_kwargs"],
    "text": ["text"],
    "input_ids": ["input_ids"],
    "labels": ["labels"],
    "attention_mask": ["attention_mask"],
    "loss_mask": ["loss_mask", "completion_mask", "assistant_masks"],
}
# Names that count only where those above make no shape.
_PROMPTS = "input inputs input_text text_input user user_input user_message user_prompt human q questions instructions"
_PROMPTS += " request context src source_text original original_text"
_ANSWERS = "target targets target_text outputs output_text answers responses assistant assistant_response bot reply a"
_ANSWERS += " tgt translation translated translated_text"
RARER = {"prompt": _PROMPTS.split(), "completion": _ANSWERS.split()}
# Prompts and their answers, where a row has no more than those and an id. Among others, "source" may be a row's origin.
_PAIRS = {"source": "target", "customer": "agent"} | dict.fromkeys(["article", "document", "dialogue"], "summary")
_ON_REQUEST = ["reasoning", "desirable"]  # never taken for their names alone
_CHAT_EXTRAS = ["system", "tools", "chat_template_kwargs", *_ON_REQUEST]
_PAIR_EXTRAS = ["input", "history", *_CHAT_EXTRAS]
# Each shape's required parts under their usual names, and its optional parts; in the order of detection.
SHAPES = {
    "tokenized": ({"input_ids": "input_ids"}, ["labels", "attention_mask", "loss_mask"]),
    "messages": ({"messages": "messages"}, _CHAT_EXTRAS),
    "sharegpt": ({"messages": "conversations"}, _CHAT_EXTRAS),
    "prompt_completion": ({"prompt": "prompt", "completion": "completion"}, _PAIR_EXTRAS),
    "alpaca": ({"prompt": "instruction", "completion": "output"}, _PAIR_EXTRAS),
    "dolly": ({"prompt": "instruction", "completion": "response"}, _PAIR_EXTRAS),
    "orca": ({"prompt": "question", "completion": "response"}, _PAIR_EXTRAS),
    "question_answer": ({"prompt": "question", "completion": "answer"}, _PAIR_EXTRAS),
    "text": ({"text": "text"}, []),
    "preference": ({"chosen": "chosen"}, ["rejected", "messages", "prompt", *_PAIR_EXTRAS]),
}


def stated_parts(source: Source) -> dict[str, Any]:
    """What the recipe says holds each part: a column, a list, a template, or None to leave the part out."""
    stated: dict[str, Any] = {_part_named(part): how or None for part, how in (source.columns or {}).items()}
    for part, key in (("prompt", "prompt_template"), ("completion", "answer_template")):
        if text := getattr(source, key):
            stated["chosen" if part == "completion" and "chosen" in stated else part] = Template(text, key)
    return stated


def detect_shape(names: Iterable[str], source: Source, by_rarer_names: bool = True) -> Shape | None:
    names, stated = list(names), stated_parts(source)
    given = {part: how for part, how in stated.items() if how}
    present = {plain(name) for name in names}
    used = set()
    for how in given.values():
        for name in names_in(how):
            if (column := column_of(names, name)) is None:
                raise unknown_name(name, how, names)
            used.add(plain(column))
        # Braces around a name with a colon, a comma or a quote would stay in the text.
        for name in names if isinstance(how, Template) else ():
            if f"{{{name}}}" in how.text.replace("{{", "") and name not in how.names:
                raise RowError(f'a template cannot name the column "{name}". Rename it, or list it in "columns".')
    made = {part: how for part, how in given.items() if not isinstance(how, str) or plain(how) not in present}
    free = present - used
    pair = next(({"prompt": p, "completion": a} for p, a in _PAIRS.items() if free - {"id"} == {p, a}), {})
    left_out = stated.keys() - given.keys()
    if made.get("prompt") and "input" not in given:  # All of the prompt is stated.
        left_out.add("input")

    candidates = [source.format] if source.format else [name for name in SHAPES if name != "preference"]
    is_pair = all(not free.isdisjoint(PARTS[part]) for part in ("chosen", "rejected"))
    if given.keys() & {"chosen", "rejected"} or (is_pair and given.keys().isdisjoint(["messages", "completion"])):
        candidates = ["preference", *candidates]
    fitting = [name for name in candidates if set(given) <= {*SHAPES[name][0], *SHAPES[name][1]}]
    fitting = [name for name in fitting if left_out.isdisjoint(SHAPES[name][0])]
    if not fitting:
        raise UserError(
            f"The recipe gives {quoted(stated)}, which are not the parts of {source.format or 'any one'} shape."
        )

    def build(name: str, reach: int) -> Shape | None:
        required = {}
        for part, usual in SHAPES[name][0].items():
            found = [column for column in (PARTS[part] if reach or name == "preference" else [usual]) if column in free]
            if reach and not found:
                found = [
                    column for column in RARER.get(part, []) if column in free and (reach > 1 or column == "input")
                ]
                found = found[:1] if found[:1] == ["input"] else found
            if reach > 1 and found == ["answer", "solution"]:  # A worked solution ends in the answer.
                found = ["solution"]
            if reach > 1 and part in pair and not given:
                found = [pair[part]]
            if part not in given and len(found) != 1:
                return None
            if part not in made:
                required[part] = given.get(part) or found[0]
        taken = used | {plain(column) for column in required.values()}
        optional = {
            part: [given[part]] if part in given else [column for column in PARTS[part] if column not in taken]
            for part in SHAPES[name][1]
            if part not in left_out and part not in made and (part in given or part not in _ON_REQUEST)
        }
        named = frozenset(how for part, how in given.items() if part not in made)
        return Shape(name, required, optional, named, made, settled=bool(stated or source.format))

    # Instruction sets often carry a rendered "text" column too, so text comes after the usual names.
    attempts = sorted(((name, reach) for reach in (0, 1) for name in fitting), key=lambda attempt: attempt[0] == "text")
    attempts += [(name, 2) for name in fitting if by_rarer_names]
    return next(filter(None, (build(*attempt) for attempt in attempts)), None)


def unknown_name(name: str, how: Any, names: list[str]) -> RowError:
    key, more = (
        ("a template", " Write {{ for a brace that is text.") if isinstance(how, Template) else ('"columns"', "")
    )
    return RowError(f'{key} names "{name}", but the columns here are {quoted(names)}.{did_you_mean(name, names)}{more}')


def _part_named(name: str) -> str:
    for part, spellings in PARTS.items():
        if plain(name) in spellings:
            return part
    hint = did_you_mean(plain(name), [word for words in PARTS.values() for word in words])
    raise UserError(f'"columns" has the key "{name}".{hint} Its keys are parts of a row: {", ".join(PARTS)}.')
