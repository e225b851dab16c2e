"""Turn a value as it was written into the value that it means: variables, spellings, types and paths."""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_ext.recipe.catalog import DS_CONFIGS, RECIPES, trl_templates
from hf_ext.recipe.fields import Source
from hf_ext.recipe.keys import Key, did_you_mean, from_text, keys_of, shown
from hf_ext.system.errors import UserError

SOURCE_KEYS = keys_of(Source)
SCORER_NAMES = ("exact", "json", "tool_calls", "number", "f1")

_VARIABLE = re.compile(r"\$\$\{|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_UNSET = ("", "~", "null", "none")
_NAMES = re.compile(r"[\w.]+(\s*,\s*[\w.]+)*")
_NAME_LISTS = ("lora_target_modules", "lora_modules_to_save", "report_to", "loss_type")
_FREE_FORM = (
    *("deepspeed", "fsdp_config"),
    *("lr_scheduler_kwargs", "activation_checkpointing_kwargs", "chat_template_kwargs"),
)
_TEMPLATES = ("prompt_template", "answer_template")  # Their braces name columns, so no variable is filled in.
_MODELS = ("model_name_or_path", "tokenizer_name_or_path", "adapter_name_or_path")
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|gz|csv|tsv|parquet|arrow|txt|jinja)$", re.IGNORECASE)


class MissingVariable(UserError):
    pass


def resolve(key: Key, written: Any, where: str, folder: Path | None) -> Any:
    """The checked value, or None where the key is to go back to its default."""
    if key.name in ("dataset", "eval_dataset") and isinstance(written, str):
        written = parsed if isinstance(parsed := from_text(written), list | dict) else written  # JSON in a flag
    named = {key.name: written}
    value, where = expand(named, f"{where}: {key.name}")[key.name], with_variables(where, named)
    if key.name == "scale_rewards" and value == "none":  # one of its choices
        return value
    if value is None or (isinstance(value, str) and value.strip().lower() in _UNSET):
        # Upstream's null means "no reports" and "no limit", which are not the runner's defaults.
        return {"report_to": [], "save_total_limit": 0}.get(key.name)
    if key.name == "max_steps" and from_text(value) == -1:
        return None
    if key.name in _NAME_LISTS and isinstance(value, str) and _NAMES.fullmatch(value):
        value = [name.strip() for name in value.split(",")]
    if key.name in ("dataset", "eval_dataset"):
        return _sources(key, value, where, folder)
    if key.name == "hub_token" and not isinstance(value, str):
        raise UserError(f"{where}: hub_token must be one piece of text.")  # Key.parse would quote the value.
    if key.name in _TEMPLATES and isinstance(value, dict):
        raise UserError(f"{where}: {key.name} must be text. Put it in quotes, since YAML reads braces as an object.")
    value = key.parse(value, where)
    if isinstance(value, float) and value.is_integer() and key.name.endswith(("_steps", "eval_size", "lora_alpha")):
        return int(value)
    if key.name == "columns":  # YAML's null arrives as text.
        return {part: None if column in ("", "~", "null") else column for part, column in value.items()}
    if key.name == "report_to":
        return [name.lower() for name in value if name.lower() != "none"]
    if key.name == "lora_target_modules" and value == ["all-linear"]:
        return "all-linear"
    if key.name == "loss_type" and len(value) == 1:
        return value[0]
    if key.name in _FREE_FORM and isinstance(value, dict):
        return from_text(value)
    return _path(key.name, value, where, folder) if isinstance(value, str) else value


def expand(value: Any, where: str) -> Any:
    """Fill in `${VAR}` and `${VAR:-default}`, at any depth. `$${` is a literal `${`."""

    def fill(match: re.Match) -> str:
        name, default = match.groups()
        if name is None:
            return "${"
        if not os.environ.get(name) and default is None:
            raise MissingVariable(f"{where} needs the environment variable {name}. Set it, or pass the key as a flag.")
        return os.environ.get(name) or default

    return _map_text(value, lambda text: _VARIABLE.sub(fill, text))


def variables_in(written: Any) -> list[str]:
    texts: list[str] = []
    _map_text(written, texts.append)
    return [name for text in texts for name, _ in _VARIABLE.findall(text) if name]


def with_variables(where: str, written: Any) -> str:
    """For a message about a value: where it was written, and the variables that went into it."""
    return f"{where}, with {' and '.join(names)} from the environment" if (names := variables_in(written)) else where


def as_written(value: Any) -> Any:
    """The inverse of `resolve`: JSON that resolves to this value."""
    return _map_text(value, lambda text: text.replace("${", "$${"))


def _map_text(value: Any, change: Any) -> Any:
    if isinstance(value, Source):
        value = {name: entry for name, entry in vars(value).items() if entry != SOURCE_KEYS[name].default}
    if isinstance(value, dict):
        return {name: entry if name in _TEMPLATES else _map_text(entry, change) for name, entry in value.items()}
    if isinstance(value, list):
        return [_map_text(entry, change) for entry in value]
    return change(value) if isinstance(value, str) else value


def _sources(key: Key, value: Any, where: str, folder: Path | None) -> Any:
    if isinstance(value, str) and isinstance(from_text(value), list | dict):
        value = from_text(value)
    sources: list[str | Source] = []
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, str):
            sources.append(_input(key.name, entry, where, folder))
        elif isinstance(entry, dict):
            source = _source(entry, f"{where}: {key.name}")
            sources.append(replace(source, path=_input(key.name, source.path, where, folder)))
        else:
            raise UserError(f"{where}: {key.name} holds {shown(entry)}, but takes paths, Hub ids and source objects.")
    return sources[0] if len(sources) == 1 else sources or None


def _source(entry: dict[str, Any], where: str) -> Source:
    for name in entry:
        if name not in SOURCE_KEYS:
            advice = did_you_mean(name, SOURCE_KEYS) or f" A source has {', '.join(SOURCE_KEYS)}."
            raise UserError(f'{where}: unknown key "{name}".{advice}')
    # The variables are filled in already, and as_written keeps that from happening twice.
    parsed = {name: resolve(SOURCE_KEYS[name], value, where, None) for name, value in as_written(entry).items()}
    if not parsed.get("path"):
        raise UserError(f'{where}: a source needs a "path": a file, folder, glob or Hub id.')
    return Source(**{name: value for name, value in parsed.items() if value is not None})


def _path(name: str, text: str, where: str, folder: Path | None) -> str:
    if name in ("output_dir", "cache_dir"):
        if re.search(r"[\ud800-\udfff]", text if name == "output_dir" else os.path.abspath(text)):
            raise UserError(f"{where}: the path of {name} is not UTF-8, which the libraries need. Choose another.")
        return os.path.expanduser(text) if name == "output_dir" else os.path.abspath(os.path.expanduser(text))
    if name == "chat_template":
        return _template(text, where, folder)
    if name == "scorer":
        return scorer_named(text, where, folder)
    if name == "deepspeed":
        bundled = sorted(path.stem for path in DS_CONFIGS.glob("*.json"))
        stem = text.removeprefix("ds_configs/").removesuffix(".json")
        if text in bundled or (stem in bundled and not locate(text, folder, where)):
            return stem
        return _input(name, text, where, folder, f" The bundled ones are {', '.join(bundled)}.")
    if name in ("fsdp_config", "resume_from_checkpoint"):
        return _input(name, text, where, folder, " Correct the path.")
    if name in _FREE_FORM:
        raise UserError(f'{where}: {name} must be an object, such as {{"name": 1}}, with double quotes.')
    return _input(name, text, where, folder) if name in _MODELS else text


def scorer_named(text: str, where: str, folder: Path | None) -> str:
    """A built-in one, a file's function with its full path, or `function()` for one that was given in Python."""
    file, _, function = text.strip().rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        return f"{_input('scorer', file, where, folder, ' Correct the path.')}:{function}"
    if text.strip().lower() in SCORER_NAMES:
        return text.strip().lower()
    if text.endswith("()"):
        return text
    known = f"{', '.join(SCORER_NAMES)} or file.py:function"
    raise UserError(f"{where}: scorer is {shown(text)}, but must be {known}.{did_you_mean(text, SCORER_NAMES)}")


def _template(text: str, where: str, folder: Path | None) -> str:
    names = ["chatml", "alpaca", *trl_templates()]
    if text.strip().lower() in names:
        return text.strip().lower()
    if "{{" in text or "{%" in text:
        raise UserError(f"{where}: chat_template holds the template itself. Save it as a .jinja file, and name that.")
    advice = f" The named ones are chatml and alpaca, and TRL's, such as qwen2_5.{did_you_mean(text, names)}"
    return _input("chat_template", text, where, folder, advice)


def _input(name: str, text: str, where: str, folder: Path | None, advice_if_local: str = "") -> str:
    """An absolute path, or a Hub id. With `advice_if_local`, the key takes no Hub ids."""
    text = text.strip()
    if found := locate(text, folder, f"{where}: {name}"):
        return found
    # A copy of a bundled recipe still finds its data.
    if text.startswith("samples/") and (RECIPES / text).is_file():
        return str(RECIPES / text)
    if not advice_if_local and HUB_ID.fullmatch(text) and not _FILE_SUFFIX.search(text):
        return text
    if "://" in text:
        hub = "" if advice_if_local else ", or give a Hub id such as owner/name"
        raise UserError(f"{where}: {name} is a URL. Download what it points to{hub}.")
    places = " or ".join(dict.fromkeys(str(place) for place in (Path.cwd(), folder) if place))
    raise UserError(f"{where}: {name} {shown(text)} is not in {places}.{advice_if_local or ' Correct the path.'}")


def locate(text: str, folder: Path | None, where: str) -> str | None:
    """Find a relative path or glob in the working folder or in `folder`.

    An absolute one is returned unchecked, so that a run's recipe.json still loads after its data has moved.
    """
    text = os.path.expanduser(text)
    if os.path.isabs(text):
        return os.path.normpath(text)
    matches = {}
    for place in (folder, Path.cwd()):
        if place and text and os.path.exists(os.path.join(place, text)):
            matches[os.path.realpath(place / text)] = os.path.abspath(place / text)
        elif place and any(glob.iglob(text, root_dir=place, recursive=True)):
            matches[os.path.realpath(place / text)] = os.path.abspath(os.path.join(glob.escape(str(place)), text))
    if len(matches) > 1:
        raise UserError(f'{where}: "{text}" could be {" or ".join(matches.values())}. Write the full path.')
    return next(iter(matches.values()), None)
