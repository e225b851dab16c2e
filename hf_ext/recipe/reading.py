"""Read a recipe's parents, the recipe and the flags, each into a layer of values as they were written."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from hf_ext.recipe.catalog import bundled_path
from hf_ext.recipe.reference import help_text
from hf_ext.recipe.values import expand, locate
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
REMARKS = ("description", "$schema")


@dataclass(frozen=True)
class Layer:
    where: str  # how messages name it
    path: Path | None  # None for flags and for values from Python
    values: dict[str, Any]

    @property
    def folder(self) -> Path | None:
        return self.path.parent if self.path else None


def read_layers(argv: list[str]) -> list[Layer]:
    """The layers in rising precedence: the oldest parent first, the flags last."""
    if {"-h", "--help"} & set(argv):
        print(help_text())
        raise SystemExit(0)
    name, flags = _split(argv)
    return with_parents(name, [Layer("command line", None, flags)])


def with_parents(name: str | None, own: list[Layer]) -> list[Layer]:
    """The recipe of that name or path with all that it extends, and then `own`."""
    layers = list(own)
    while name:
        child = layers[0]
        path = _find(name, child)
        if any(layer.path and layer.path.samefile(path) for layer in layers):
            raise UserError(f"{child.where}: extends {name}, which leads back to itself. Remove one of the links.")
        where = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
        values = _read(path, where)
        name = values.pop("extends", None)
        if not isinstance(name, str | None):
            raise UserError(f"{where}: extends must be the name or path of one recipe.")
        name = expand(name, f"{where}: extends")
        layers.insert(0, Layer(where, path, {key: values[key] for key in values if key not in REMARKS}))
    return layers


def _find(name: str, child: Layer) -> Path:
    found = locate(name, child.folder, child.where)
    # my/sft_qlora.json may extend the bundled sft_qlora.json, and a folder may share a bundled recipe's name.
    if found and os.path.exists(found) and not os.path.isdir(found) and Path(found) != child.path:
        return Path(found)
    try:
        return bundled_path(name)
    except UserError as error:
        if found and Path(found) == child.path:
            return child.path
        raise UserError(f"{child.where}: {error}") from None


def _split(argv: list[str]) -> tuple[str | None, dict[str, Any]]:
    """RECIPE and the flags. A bare flag is true, several values are a list, and a repeated flag's last value wins."""
    positional: list[str] = []
    flags: dict[str, list[str]] = {}
    receiver = positional
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if (name := name.replace("-", "_")) in flags:
                say(f"--{name} is given more than once, and the last one counts. A list is written --{name} A B.")
            values = flags[name] = [value] if equals else []
            receiver = positional if equals else values
        else:
            receiver.append(word)
    # Launchers put this before RECIPE, and set LOCAL_RANK as well.
    positional += flags.pop("local_rank", [])[1:]
    positional += flags.pop("extends", [])
    if len(positional) > 1:
        raise UserError(
            f"Expected one recipe, but got {len(positional)} words that belong to no flag. "
            "Write RECIPE first, then each setting as --key value."
        )
    values_by_key = {name: words[0] if len(words) == 1 else words or True for name, words in flags.items()}
    return next(iter(positional), None), values_by_key


def _read(path: Path, where: str) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UserError(f"{where} is over 1 MB, too large for a recipe. If it is data, pass it as --dataset.")
        if not text.strip():
            raise UserError(f"{where} is empty. `hf-ext recipes sft_qlora` prints a recipe to start from.")
        if path.suffix.lower() == ".json":
            values = json.loads(text, object_pairs_hook=_without_duplicates)
        else:
            values = yaml.load(text, _TextLoader)
        _check_depth(values)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{where} line {error.lineno}: {error.msg}. JSON needs double quotes, and allows no comments and no "
            "comma after the last entry; a .yaml recipe allows all three."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {error.problem}. Write one `key: value` a line, with plain spaces.") from None
    except (UnicodeDecodeError, yaml.YAMLError):
        raise UserError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} deep. A recipe is one flat object.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{where}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{where} must hold one object of keys and values. If it is data, pass it as --dataset.")
    return values


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            _check_depth(entry, depth + 1)


def _without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in pairs:
        name = str(written).strip()
        if name in values:
            raise ValueError(f'"{name}" is set twice. Keep one.')
        values[name] = value
    return values


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the key's type to read. YAML's own rules make `no` false and `2e-5` a string."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _without_duplicates(self.construct_pairs(node, deep))

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and not isinstance(node, yaml.ScalarNode):
            # Aliases of aliases grow exponentially.
            raise ValueError("an alias may stand for a single value only. Share settings with extends.")
        return node
