"""What may leave this machine, in a card, an uploaded config or a tracker: no local path, and no variable's value."""

import json
import os
import re
from itertools import zip_longest
from typing import Any

from hf_ext.outputs.folder import RunRecord
from hf_ext.recipe.keys import from_text
from hf_ext.recipe.values import HUB_ID

LOCAL = "<local path>"
_VARIABLE = re.compile(r"\$\{(\w+)(?::-[^}]*)?\}")


def names_local_file(key: str, text: str) -> bool:
    """For a model's own configs, in which a label, a token or a template may look like anything."""
    if key in ("path", "dataset", "eval_dataset") or key.endswith("name_or_path"):
        return bool(text) and (os.path.exists(text) or not HUB_ID.fullmatch(text))
    if key.endswith(("_dir", "_file", "_path", "_checkpoint")):
        beside = "/" not in text and os.path.isfile(text)  # A config names the files beside it in this way.
        return text.startswith(("/", "~", "./", "../")) or (os.path.exists(text) and not beside)
    here = re.match(r"/\w+/\w", text) and os.path.exists(text)
    return not key.isdecimal() and bool(here or text.startswith(("~/", "/home/", "/Users/")))


def is_local(key: str, text: str) -> bool:
    """Whether the text under that key of a recipe or a tracker's settings may name a file or folder of a machine."""
    if "token" in key or key == "content" or "{{" in text:
        return names_local_file(key, text)
    absolute = re.search(r"(^|=)(~/|\.\.?/|/[^/\s][^/]*/)", text) or (re.match(r"/\w", text) and os.path.exists(text))
    return bool(absolute) or names_local_file(key, text)


def without_paths(key: str, value: Any) -> Any:
    """`value` with LOCAL in place of each local path, at any depth."""
    if type(value) is dict:
        return {name: without_paths(str(name), item) for name, item in value.items()}
    if type(value) is list:
        return [without_paths(key, item) for item in value]
    return LOCAL if type(value) is str and is_local(key, value) else value


def public_settings(settings: dict[str, Any], unexpanded: dict[str, Any]) -> dict[str, Any]:
    """A recipe's settings, with variables by their names."""
    return {
        key: _variables(key, unexpanded[key]) if key in unexpanded else without_paths(key, value)
        for key, value in settings.items()
    }


def public_prompting(settings: dict[str, Any], record: RunRecord) -> dict[str, Any]:
    """The run's `Prompting` as JSON. What a variable may have given is moved to "withheld", as that variable's name."""
    prompting, written = dict(record.data.get("prompting") or {}), record.unexpanded
    withheld = {key: _variables(key, written[key]) for key in prompting if key in written}
    sources = [entry for entry in entries(settings.get("dataset")) if isinstance(entry, dict) and "dataset" in written]
    for key, value in (item for source in sources for item in source.items()):
        if key in prompting and json.dumps(value) not in json.dumps(from_text(written["dataset"])):
            withheld[key] = _variables("dataset", written["dataset"])
    if not withheld:
        return prompting
    # "sparse" repeats the names of columns.
    return {key: value for key, value in prompting.items() if key not in (*withheld, "sparse")} | {"withheld": withheld}


def hub_id(public: Any) -> str | None:
    """The repo that one of the `public_settings`, or an entry of its data, names."""
    name = public.get("path") if isinstance(public, dict) else public
    return name if isinstance(name, str) and HUB_ID.fullmatch(name) else None


def entries(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def source_names(settings: dict[str, Any], record: RunRecord) -> dict[str, str]:
    """The public name of each source. Its own comes from its path, so only a Hub data set keeps that."""
    repos = [
        None if key in record.unexpanded else hub_id(without_paths(key, entry))
        for key in ("dataset", "eval_dataset")
        for entry in entries(settings.get(key))
    ]
    pairs = enumerate(zip_longest(record.data.get("sources", []), repos), 1)
    return {source["name"]: source["name"] if repo else f"source-{n}" for n, (source, repo) in pairs if source}


def _variables(key: str, written: Any) -> str:
    """The text around a variable may be part of a path, and its default may be its value."""
    if key == "run_name" and "/" not in written:
        return _VARIABLE.sub(r"${\1}", written)
    return " ".join(f"${{{name}}}" for name in dict.fromkeys(_VARIABLE.findall(repr(written))))
