"""The configuration that a data set's card declares, and the files that its patterns mean."""

import posixpath
import uuid
from pathlib import Path
from typing import NamedTuple

import fsspec
import yaml
from datasets.data_files import contains_wildcards, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import metadata_load

from hf_ext.recipe.fields import Source
from hf_ext.system.errors import UserError


class Config(NamedTuple):
    folder: str
    splits: dict[str, list[str]]  # each with its patterns; empty if the card leaves that to the files' names


def read_config(card: Path, source: Source) -> Config | None:
    """The configuration that the source names, or else the card's default. None if the card declares none."""
    try:
        configs = MetadataConfigs.from_dataset_card_data(metadata_load(card) or {})
        own = {str(name): config for name, config in configs.items()}
        if (config := own.get(source.name or str(configs.get_default_config_name()))) is not None:
            return Config(str(config.get("data_dir") or ""), sanitize_patterns(config.get("data_files") or {}))
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        problem = str(error).strip().partition("Examples of")[0]
        raise UserError(
            f"{card} is no valid data set card ({' '.join(problem.split())}). Mend it or move it."
        ) from None
    if own:
        raise UserError(f'{source.path}: set "name" to one of its configurations: {", ".join(own)}.')
    return None


def resolve(card: Path, folder: str, patterns: list[str], names: list[str]) -> set[str]:
    """`datasets` is shown the names alone, so it asks the Hub nothing, and no pattern leads out of the data set."""
    memory, root, found = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}/", set()
    memory.pipe({root + name: b"" for name in names})
    try:
        for pattern in map(str, patterns):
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
