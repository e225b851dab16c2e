"""The configurations that a data set's card declares."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml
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
