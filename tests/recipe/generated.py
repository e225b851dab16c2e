"""Write the JSON Schema and docs/keys.md from the keys themselves: `python -m tests.recipe.generated`."""

import inspect
import json
from collections.abc import Iterable
from typing import Any

from hf_ext.recipe.catalog import SCHEMA
from hf_ext.recipe.fields import Source
from hf_ext.recipe.keys import Key, keys_of
from hf_ext.recipe.old_names import OLD_NAMES, Retired, Switch
from hf_ext.recipe.reference import as_text, has_default, open_training_keys
from hf_ext.recipe.upstream import FIXED, GROUPS, OWN_KEYS, training_keys

PAGE = SCHEMA.parent.parent / "docs" / "keys.md"

_ABOUT_THE_RECIPE = [
    Key("extends", str, None, "The parent recipe: a file or a bundled name."),
    Key("description", str, None, "One line about the recipe, which `hf-ext recipes` shows."),
    Key("$schema", str, None, "The JSON Schema, for an editor's completion."),
]


def schema_text() -> str:
    def entry(key: Key, described: bool = True) -> dict[str, Any]:
        plain = key.adapter.json_schema()
        plain.pop("$defs", None)
        forms = [form for form in plain.get("anyOf", [plain]) if form.get("type") != "null"]
        about = {"description": key.help} if described else {}
        default = {"default": key.default} if described and has_default(key) else {}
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
            return f"`{name}: {as_text(on)}`"
        case Retired(instead, harmless):
            return f"{'Refused' if harmless == () else 'Not needed'}: {instead}."
        case name:
            return f"`{name}`"


def page_text() -> str:
    def table(header: str, rows: Iterable[Iterable[str]]) -> str:
        lines = [header.split(","), ["---"] * len(header.split(",")), *rows]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def described(keys: Iterable[Key]) -> str:
        rows = ([f"`{k.name}`", k.expected, f"`{as_text(k.default)}`" if has_default(k) else "", k.help] for k in keys)
        return table("Key,Value,Default,Meaning", rows)

    def accepted(name: str, values: tuple) -> str:
        return f"`{name}` ({' or '.join(map(as_text, values)) or 'null'})"

    parts = [
        "# Keys",
        "Every key can stand in a [recipe](recipes.md) or be given as a flag. "
        "`python -m tests.recipe.generated` generates this page.",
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
        table("Key,Value", ([f"`{key.name}`", key.expected] for key in open_training_keys())),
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
