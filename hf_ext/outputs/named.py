"""A file that a flag names, as `--dump` and `--output` do. It is replaced unless it is an input or a folder."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from hf_ext.outputs.checkpoints import MANIFEST, TRAINER_FILES
from hf_ext.outputs.folder import OutputFolder, data_paths
from hf_ext.outputs.owned import LISTING, MODEL_FILES, model_files
from hf_ext.system.atomic import atomic
from hf_ext.system.errors import UserError, is_disk_full

_MODELS = ("model_name_or_path", "tokenizer_name_or_path", "adapter_name_or_path", "resume_from_checkpoint")
_FILES = ("chat_template", "deepspeed", "fsdp_config")
_OF_A_RUN = [*MODEL_FILES, *TRAINER_FILES, MANIFEST, LISTING, "metrics.json", "samples.json"]


def check_named(flag: str, path: Path, inputs: dict[Path, str]) -> None:
    """Raise unless `path` may be replaced. `inputs` says what each file is to the command. Links count as the file."""
    real = Path(os.path.realpath(path))
    if real.is_dir():
        raise UserError(f"{flag} {path} is a folder. Name a file.")
    for file, what in inputs.items() if real.exists() else ():
        if file.exists() and file.samefile(real):
            raise UserError(f"{flag} {path} would replace {what}. Name another file.")
    home = real.parent.parent if real.parent.name in ("final", "merged") else real.parent
    if OutputFolder(home).is_run() and any(fnmatch(real.name, pattern) for pattern in _OF_A_RUN):
        raise UserError(f"{flag} {path} is a name that the run in {home} uses. Name another file.")


@contextmanager
def replacing_named(path: Path) -> Iterator[Path]:
    """Yield where to write: a draft of the file that `path` leads to, or a pipe or a device itself."""
    try:
        if path.is_relative_to("/dev") or (path.exists() and not path.is_file()):
            yield path
        else:
            with atomic(os.path.realpath(path)) as draft:
                yield draft
    except OSError as error:
        if is_disk_full(error):
            raise
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def inputs_of(settings: dict[str, Any]) -> dict[Path, str]:
    """The local files that a recipe's settings name."""
    inputs = {Path(settings[key]): f"the {key}" for key in _FILES if isinstance(settings.get(key), str)}
    for key in filter(settings.get, _MODELS):
        folder = Path(settings[key])
        inputs |= dict.fromkeys([*model_files(folder), *folder.glob("*.bin")], f"a file of the {key}")
    for source in data_paths(settings):
        pattern = f"{glob.escape(source)}/**" if os.path.isdir(source) else source
        inputs |= dict.fromkeys(map(Path, [source, *glob.glob(pattern, recursive=True)]), "the data")
    return inputs
