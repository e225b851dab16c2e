"""The configurations that a data set's card declares, and the files that their patterns mean."""

import posixpath
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import yaml
from datasets.data_files import contains_wildcards, resolve_pattern
from huggingface_hub import metadata_load

from hf_ext.system.errors import UserError


class Config(NamedTuple):
    default: bool
    folder: str
    splits: dict[str, list[str]]  # each with its patterns; empty if the card leaves that to the files' names


def read_configs(card: Path) -> dict[str, Config]:
    def refusal(rule: str) -> UserError:
        return UserError(f"{card}: {rule}. Mend the card or move it.")

    def patterns(value: Any) -> list[str]:
        found = value if isinstance(value, list) else [value]
        if not all(isinstance(pattern, str) for pattern in found):
            raise refusal('"data_files" must be a pattern, a list of them, or a list of {split: ..., path: ...}')
        return found

    try:
        entries = (metadata_load(card) or {}).get("configs") or []
    except (yaml.YAMLError, ValueError, RecursionError):
        raise UserError(f"{card} must be UTF-8, with valid YAML in any opening --- block. Mend or move it.") from None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise refusal('"configs" must be a list, and each entry must begin like "- config_name: default"')
    configs = {}
    for entry in entries:
        if entry.get("config_name") is None:
            raise refusal('an entry of "configs" has no "config_name", such as "config_name: default"')
        if not isinstance(folder := entry.get("data_dir") or "", str):
            raise refusal('"data_dir" must be the name of a folder, in quotes if it is a number')
        files = entry.get("data_files") or []
        if isinstance(files, list) and all(isinstance(item, dict) and "split" in item for item in files):
            splits = {str(item["split"]): patterns(item.get("path")) for item in files}
        else:
            splits = {"train": patterns(files)}
        configs[str(entry["config_name"])] = Config(bool(entry.get("default")), folder, splits)
    return configs


def resolve(card: Path, folder: str, patterns: list[str], names: list[str]) -> set[str]:
    """`datasets` is shown the names alone, so it asks the Hub nothing, and no pattern leads out of the data set."""
    memory, root, found = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}/", set()
    memory.pipe({root + name: b"" for name in names})
    try:
        for pattern in patterns:
            inside = posixpath.normpath(f"/{folder}/{pattern}").lstrip("/").replace(":", "[:]")  # never a URL
            try:
                found |= {url.partition(root)[2] for url in resolve_pattern(inside, f"memory://{root}")}
            except (FileNotFoundError, ValueError) as error:
                if isinstance(error, ValueError) or not contains_wildcards(pattern):
                    problem = error if isinstance(error, ValueError) else "no such file in the data set"
                    raise UserError(f'{card}: "{pattern}": {problem}. Mend the card or move it.') from None
    finally:
        memory.rm(root, recursive=True)
    return found
