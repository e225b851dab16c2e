"""`run --help`, from the keys themselves."""

import json
import shutil
import textwrap
from collections.abc import Iterable
from dataclasses import MISSING
from typing import Any

from hf_ext.recipe.keys import Key, keys_of
from hf_ext.recipe.upstream import FIXED, GROUPS, training_keys

_USAGE = """usage: hf-ext run [RECIPE] [--key value ...]

Train a model. RECIPE is a JSON or YAML file, or a name from `hf-ext recipes`.
Every key is also a flag, and a flag wins over the recipe."""


def open_training_keys() -> list[Key]:
    return [key for key in training_keys().values() if not any(key.name in fixed for fixed in FIXED.values())]


def has_default(key: Key) -> bool:
    return key.default not in (None, "", MISSING)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def help_text() -> str:
    width = min(shutil.get_terminal_size().columns, 100)
    groups: dict[str, Iterable[Key]] = {title: keys_of(arguments).values() for title, arguments in GROUPS.items()}
    lines = [_USAGE]
    for title, keys in (groups | {"From TrainingArguments": open_training_keys()}).items():
        lines.append(f"\n{title}:")
        for key in keys:
            # The learning rate's default depends on finetune_type and objective.
            default = f" Default: {as_text(key.default)}." if has_default(key) and key.name != "learning_rate" else ""
            choices = f" One of {', '.join(key.choices)}." if key.choices else ""
            lines.append(f"  --{key.name}")
            lines += textwrap.wrap(
                key.help + choices + default, width, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    return "\n".join(lines)
