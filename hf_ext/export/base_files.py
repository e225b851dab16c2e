"""Write a model's config, generation config and processor files: the base's own, with what has changed since.

Today's transformers saves them in spellings that older readers pass over in silence, such as RoPE's base.
"""

import copy
import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save, get_relative_import_files

from hf_ext.export.public import names_local_file, public_prompting
from hf_ext.model.pretrained import base_folder, load_config
from hf_ext.outputs.folder import RunRecord
from hf_ext.outputs.owned import PROCESSOR_FILES, read_json
from hf_ext.recipe.fields import ModelArguments

Json = dict[str, Any]

# How a model was loaded and trained, and by what: no change in these is one of the model's.
_INCIDENTAL = ("dtype", "use_cache", "transformers_version", "_from_model_config", "compile_config")


@dataclass(frozen=True)
class Origin:
    """The files that a model came with, in local folders or the Hub's cache, and how it was prompted."""

    model: Path | None
    tokenizers: list[Path]  # those that the tokenizer may stem from, the earliest first
    token_ids: dict[str, Any] = field(default_factory=dict)  # the config's, before Trainer aligns them
    prompting: dict[str, Any] = field(default_factory=dict)  # as it may leave this machine
    weights: Path | None = None  # `model`, if what the class does not load from there belongs to the result


def origin_of_run(model: ModelArguments, settings: dict[str, Any], record: RunRecord) -> Origin:
    """A loaded model knows neither its commit nor its cache, and a run does."""
    prompting = public_prompting(settings, record)
    own, named = base_folder(model).absolute(), model.tokenizer_name_or_path
    weights = None if model.from_scratch else own
    if named and named != model.model_name_or_path:
        # A merge can do without these files, so it does not depend on their still being there.
        return Origin(own, list(filter(None, [_at_hand(named, cache_dir=model.cache_dir)])), {}, prompting, weights)
    text = vars(load_config(model).get_text_config())
    ids = {key: text[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in text}
    return Origin(own, [own], ids, prompting, weights)


def completed(origin: Origin | None, model: Any, tokenizer: Any) -> Origin:
    """With what the objects' own names lead to on this machine, which is all that is known of a script's model."""
    origin = origin or Origin(_at_hand(getattr(model, "name_or_path", None)), [])
    last = _at_hand(getattr(tokenizer, "name_or_path", None))
    return replace(origin, tokenizers=list(dict.fromkeys([*origin.tokenizers, *filter(None, [last])])))


def _at_hand(name: str | None, **source: Any) -> Path | None:
    if not name or Path(name).is_dir():
        return Path(name).absolute() if name else None
    try:
        found = [try_to_load_from_cache(name, file, **source) for file in ("config.json", "tokenizer_config.json")]
    except HFValidationError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def write_config(model: Any, origin: Origin, folder: Path, dtype: torch.dtype, tied: bool, eos: int | None) -> None:
    """`eos` is a token that now ends an answer and did not before."""
    config, base = copy.deepcopy(model.config), origin.model
    config.get_text_config().update(origin.token_ids)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    vars(config).pop("quantization_config", None)
    for part in (config, config.get_text_config()):
        part.dtype = dtype
        if hasattr(part, "use_cache"):
            part.use_cache = True  # Trainer turns it off, which makes generation quadratic.
        if getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = tied  # Or a loader puts the embedding in place of a trained head.
        if eos is not None and hasattr(part, "eos_token_id"):
            part.eos_token_id = eos
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)

    def as_read(settings: Json) -> Json:
        return _essentials(config.from_dict(config._decode_special_floats(copy.deepcopy(settings))))

    path = folder / "config.json"
    saved = read_json(path)
    choices, wanted = [_with_old_rope(saved), saved], as_read(saved)
    if base and (original := own_config(model, base)):
        changed = _patched(original, as_read(original), wanted)
        if "rope_parameters" not in original:
            changed = _with_old_rope(changed)
        choices.insert(0, _with_dtype(changed, str(dtype).removeprefix("torch.")))
        copy_code(original, base, folder)
    # A setting that a script changed may be overruled by another spelling of it in the base's file.
    write_settings(path, next(choice for choice in choices if as_read(choice) == wanted), base)


def write_generation_config(model: Any, base: Path | None, folder: Path) -> None:
    """Not by save_pretrained, which refuses settings that many models have, such as top_p without sampling."""
    path, settings = folder / "generation_config.json", _essentials(model.generation_config)
    if original := read_json(base / path.name) if base else {}:
        before = _essentials(GenerationConfig.from_dict(dict(original)))
        if _stops(before) == _stops(settings) != []:
            settings["eos_token_id"] = before["eos_token_id"]
        settings = _patched(original, before, settings)
        if settings != original:
            settings.pop("_from_model_config", None)  # It lets older transformers prefer config.json.
    write_settings(path, settings, base)


def new_stops(model: Any, base: Path | None) -> list[int]:
    """The tokens at which the model stops and its base did not."""
    if not base or getattr(model, "generation_config", None) is None:
        return []
    before = _stops(read_json(base / "generation_config.json")) or _stops(read_json(base / "config.json"))
    return [stop for stop in _stops(_essentials(model.generation_config)) if stop not in before]


def copy_processor(model: Any, base: Path | None, folder: Path) -> None:
    if not base or not own_config(model, base):
        return
    for name in PROCESSOR_FILES:
        if settings := read_json(base / name):
            write_settings(folder / name, settings, base)
            copy_code(settings, base, folder)


def code_files(settings: Json, folder: Path) -> set[str]:
    """The modules that a file of settings names, and those that they import. No other Python file is the model's."""
    named = (folder / f"{name}.py" for name in re.findall(r'(\w+)\.\w+"', json.dumps(settings.get("auto_map"))))
    modules = [file for path in named if path.is_file() for file in (path, *get_relative_import_files(path))]
    return {Path(file).relative_to(folder).as_posix() for file in modules}


def copy_code(settings: Json, source: Path, folder: Path) -> None:
    copy_files([name for name in code_files(settings, source) if not (folder / name).exists()], source, folder)


def copy_files(patterns: Iterable[str], source: Path, folder: Path) -> list[Path]:
    """Returns the copies, which are no links even where the files are."""
    found = {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}
    copies = {path: folder / path.relative_to(source) for path in found}
    for path, target in copies.items():
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    return list(copies.values())


def write_settings(path: Path, settings: Json, source: Path | None = None) -> None:
    """Without local paths. If `source` has a file of that name and content, with its very bytes."""
    settings = _without_paths(settings)
    if source and settings and settings == read_json(source / path.name):
        shutil.copyfile(source / path.name, path)
    else:
        path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def own_config(model: Any, base: Path) -> Json:
    """Empty where the model is only a part of the base, as the text model of some vision-language models is."""
    original = read_json(base / "config.json")
    kind = getattr(getattr(model, "config", None), "model_type", None)
    return original if kind and original.get("model_type") == kind else {}


def _patched(original: Json, before: Json, after: Json) -> Json:
    """`original`, which reads as `before`, with the changes that lead from there to `after`."""
    result = {key: value for key, value in original.items() if key in after or key not in before}
    for key, value in after.items():
        if key not in before or before[key] != value:
            nested = all(isinstance(each.get(key), dict) for each in (original, before, after))
            result[key] = _patched(original[key], before[key], value) if nested else value
    return result


def _essentials(config: Any) -> Json:
    def kept(settings: Json) -> Json:
        return {key: value for key, value in settings.items() if key not in _INCIDENTAL}

    return _without_paths(json.loads(config.to_json_string(), object_hook=kept))


def _without_paths(settings: Json) -> Json:

    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (isinstance(value, str) and (key.lstrip("_") == "name_or_path" or names_local_file(key, value)))
    }


def _with_dtype(settings: Json, name: str, top: bool = True) -> Json:
    keys = settings.keys() & {"dtype", "torch_dtype"} or ({"torch_dtype"} if top else set())
    parts = {key: part for key, part in settings.items() if isinstance(part, dict) and "model_type" in part}
    return settings | dict.fromkeys(keys, name) | {key: _with_dtype(part, name, False) for key, part in parts.items()}


def _with_old_rope(settings: Json) -> Json:
    rope = settings.get("rope_parameters") or {}
    if "rope_theta" not in rope:
        return settings
    scaling = None if rope.get("rope_type", "default") == "default" else rope
    return settings | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def _stops(settings: Json) -> list[int]:
    stops = settings.get("eos_token_id")
    return sorted(set(stops)) if isinstance(stops, list) else [] if stops is None else [stops]
