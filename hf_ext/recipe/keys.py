"""What one key accepts, and how a value as typed becomes a value of its type."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from hf_ext.system.errors import UserError

Problem = tuple[str, str]  # the key to blame, and the message

_CONFIG = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
_KINDS = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "an object",
    "string": "text",
}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


@dataclass(frozen=True)
class Key:
    name: str
    annotation: Any
    default: Any = None
    help: str = ""
    limits: dict[str, float] = field(default_factory=dict)

    @cached_property
    def adapter(self) -> TypeAdapter:
        bounds: dict[str, Any] = self.limits
        bounded: Any = Annotated[self.annotation, Field(**bounds)]
        return TypeAdapter(bounded, config=_CONFIG)

    @cached_property
    def _forms(self) -> list[dict[str, Any]]:
        schema = self.adapter.json_schema()
        return [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]

    @property
    def choices(self) -> list[str]:
        return [
            str(choice)
            for form in self._forms
            for choice in form.get("enum", [form.get("const")])
            if choice is not None
        ]

    def takes(self, kind: str) -> bool:
        """Whether a JSON type, such as "array", is one of this key's."""
        return any(form.get("type", "object") == kind for form in self._forms)

    @property
    def expected(self) -> str:
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        kinds = " or ".join(_KINDS[form.get("type", "object")] for form in self._forms)
        return ", ".join([kinds, *(f"{_BOUNDS[bound]} {limit}" for bound, limit in self.limits.items())])

    def parse(self, value: Any, where: str) -> Any:
        for reading in self._readings(value):
            # pydantic would take true for the number 1.
            if not isinstance(reading, bool) or self.takes("boolean"):
                with suppress(ValidationError):
                    return self.adapter.validate_python(reading)
        hint = did_you_mean(value, self.choices) if isinstance(value, str) else ""
        raise UserError(f"{where}: {self.name} is {shown(value)}, but must be {self.expected}.{hint}")

    def _readings(self, value: Any) -> Iterator[Any]:
        """Flags, variables and YAML give text. These are the things that it may stand for, likeliest first."""
        if not isinstance(value, str):
            yield value
            return
        parsed = from_text(value)
        if isinstance(parsed, list | dict) and self.takes("array" if isinstance(parsed, list) else "object"):
            yield parsed
        else:
            yield from (value, value.strip().lower(), parsed, [value])


def keys_of(arguments: type) -> dict[str, Key]:
    # Not `field.type`: HfArgumentParser overwrites that with one member of a union.
    types = get_type_hints(arguments)
    return {
        f.name: Key(f.name, types[f.name], f.default, str(f.metadata["help"]), f.metadata["help"].limits)
        for f in fields(arguments)
    }


def from_text(value: Any) -> Any:
    """Read text as JSON where it is JSON, at any depth. For values whose type no key states."""
    if isinstance(value, dict):
        return {name: from_text(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [from_text(entry) for entry in value]
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return value


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=vars)
    return text if len(text) <= 80 else f"{text[:77]}..."


def did_you_mean(word: str, known: Iterable[str]) -> str:
    return f' Did you mean "{name}"?' if (name := meant(word, known)) else ""


def meant(word: str, known: Iterable[str]) -> str | None:
    """The one name that `word` is a slip for, or else a part of. A name that is merely alike often means otherwise."""
    slips = {name: count for name in known if (count := _slips(_letters(word), _letters(name))) is not None}
    nearest = [name for name, count in slips.items() if count == min(slips.values())]
    names = nearest or [name for name in known if f"_{word.strip().lower()}_" in f"_{name.lower()}_"]
    return names[0] if len(set(names)) == 1 else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _slips(typed: str, name: str) -> int | None:
    """The characters that are missing, extra, swapped or wrong. None if that is too many for a slip of the hand."""
    longest = max(len(typed), len(name))
    count = longest - sum(block.size for block in difflib.SequenceMatcher(None, typed, name).get_matching_blocks())
    replaced = len(typed) == len(name) and sorted(typed) != sorted(name)
    # adam_beta3 is no slip for adam_beta2, nor fp32 for tf32.
    if replaced and (longest < 6 or re.sub(r"\d", "", typed) == re.sub(r"\d", "", name)):
        return None
    return count if count <= (2 if longest >= 12 and not replaced else 1) else None
