"""`run --help`, the JSON Schema and docs/keys.md, all from the keys themselves.

`python -m hf_ext.recipe.reference` rewrites the two files in a checkout.
"""

import inspect
import json
import shutil
import textwrap
from collections.abc import Iterable
from dataclasses import MISSING
from typing import Any

from hf_ext.recipe.catalog import SCHEMA
from hf_ext.recipe.fields import Source
from hf_ext.recipe.keys import Key, keys_of
from hf_ext.recipe.old_names import OLD_NAMES, Retired, Switch
from hf_ext.recipe.upstream import FIXED, GROUPS, OWN_KEYS, training_keys

PAGE = SCHEMA.parent.parent / "docs" / "keys.md"

_ABOUT_THE_RECIPE = [
    Key("extends", str, None, "The parent recipe: a file or a bundled name."),
    Key("description", str, None, "One line about the recipe, which `hf-ext recipes` shows."),
    Key("$schema", str, None, "The JSON Schema, for an editor's completion."),
]
_USAGE = """usage: hf-ext run [RECIPE] [--key value ...]

Train a model. RECIPE is a JSON or YAML file, or a name from `hf-ext recipes`.
Every key is also a flag, and a flag wins over the recipe."""


def _open_training_keys() -> list[Key]:
    return [key for key in training_keys().values() if not any(key.name in fixed for fixed in FIXED.values())]


def _has_default(key: Key) -> bool:
    return key.default not in (None, "", MISSING)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def help_text() -> str:
    width = min(shutil.get_terminal_size().columns, 100)
    groups: dict[str, Iterable[Key]] = {title: keys_of(arguments).values() for title, arguments in GROUPS.items()}
    lines = [_USAGE]
    for title, keys in (groups | {"From TrainingArguments": _open_training_keys()}).items():
        lines.append(f"\n{title}:")
        for key in keys:
            # The learning rate's default depends on finetune_type.
            default = f" Default: {_text(key.default)}." if _has_default(key) and key.name != "learning_rate" else ""
            choices = f" One of {', '.join(key.choices)}." if key.choices else ""
            lines.append(f"  --{key.name}")
            lines += textwrap.wrap(
                key.help + choices + default, width, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    return "\n".join(lines)


def schema_text() -> str:
    def entry(key: Key, described: bool = True) -> dict[str, Any]:
        plain = key.adapter.json_schema()
        plain.pop("$defs", None)
        forms = [form for form in plain.get("anyOf", [plain]) if form.get("type") != "null"]
        about = {"description": key.help} if described else {}
        default = {"default": key.default} if described and _has_default(key) else {}
        return {**about, **default, "anyOf": [*forms, {"$ref": "#/$defs/Indirect"}]}

    properties = {key.name: entry(key) for key in (*_ABOUT_THE_RECIPE, *OWN_KEYS.values())}
    properties |= {name: entry(key, described=False) for name, key in training_keys().items()}
    properties["report_to"]["anyOf"].insert(0, {"type": "string"})
    properties["max_steps"]["anyOf"].insert(1, {"const": -1})
    properties |= {name: {"deprecated": True, "description": _replacement(name)} for name in OLD_NAMES}
    source = {name: entry(key) for name, key in keys_of(Source).items()}
    definitions = {
        "Indirect": {"type": ["null", "string"], "pattern": r"\$\{", "description": "null, or text with a variable."},
        "Source": {"type": "object", "properties": source, "required": ["path"], "additionalProperties": False},
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "hf_ext recipe", "type": "object"}
    # One key a line keeps the file short and its diffs readable.
    body = ",\n".join(f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in properties.items())
    outline = json.dumps({**head, "additionalProperties": False, "properties": "KEYS", "$defs": "DEFS"}, indent=2)
    return outline.replace('"DEFS"', json.dumps(definitions)).replace('"KEYS"', f"{{\n{body}\n  }}") + "\n"


def _replacement(old: str) -> str:
    match OLD_NAMES[old]:
        case Switch(name, on, _):
            return f"`{name}: {_text(on)}`"
        case Retired(instead, harmless):
            return f"{'Refused' if harmless == () else 'Not needed'}: {instead}."
        case name:
            return f"`{name}`"


def page_text() -> str:
    def table(header: str, rows: Iterable[Iterable[str]]) -> str:
        lines = [header.split(","), ["---"] * len(header.split(",")), *rows]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def described(keys: Iterable[Key]) -> str:
        rows = ([f"`{k.name}`", k.expected, f"`{_text(k.default)}`" if _has_default(k) else "", k.help] for k in keys)
        return table("Key,Value,Default,Meaning", rows)

    def accepted(name: str, values: tuple) -> str:
        return f"`{name}` ({' or '.join(map(_text, values)) or 'null'})"

    parts = [
        "# Keys",
        "Every key can stand in a [recipe](recipes.md) or be given as a flag. "
        "`python -m hf_ext.recipe.reference` generates this page.",
        "## The recipe itself",
        described(_ABOUT_THE_RECIPE),
    ]
    for title, arguments in {**GROUPS, "Source objects": Source}.items():
        parts += [f"## {title}", str(inspect.getdoc(arguments)), described(keys_of(arguments).values())]
    parts += [
        "## From TrainingArguments",
        "These mean what they do in transformers, and `hf-ext run --help` describes each. "
        "[Recipes](recipes.md#defaults) lists the defaults that differ. `optim` also takes `adam_torch`, which is Adam "
        "with its weight decay added to the gradient. `max_memory_MB` is the memory budget of each device. "
        "`deepspeed` also takes a bundled name. `save_total_limit: 0` keeps every checkpoint.",
        table("Key,Value", ([f"`{key.name}`", key.expected] for key in _open_training_keys())),
        "## Fixed by the runner",
        "Any value but the one in brackets is refused. The drop-in trainers take all of these keys as usual.",
        table(
            "Keys,Reason", ([", ".join(accepted(*item) for item in keys.items()), why] for why, keys in FIXED.items())
        ),
        "## Old names",
        "The flags of [the scripts](scripts.md) and the names of transformers 4 work in recipes and as flags.",
        table("Old name,Today", ([f"`{old}`", _replacement(old)] for old in sorted(OLD_NAMES))),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    SCHEMA.write_text(schema_text(), encoding="utf-8")
    PAGE.write_text(page_text(), encoding="utf-8")
