"""What hf_ext itself has written among a user's data files, and must never read as data."""

import re
from functools import cache
from pathlib import Path, PurePath

from hf_ext.outputs import owned
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.outputs.folder import OutputFolder

_IN_A_RUN = re.compile(
    r"(run|recipe|metrics|trainer_state|samples)\.json|report\.html|hub_upload|\.lock|\.saving"
    r"|\.?(final|merged|checkpoint-\d+|rows-[0-9a-f]{16})(-kept(-[-\w]+)?|\.old|\.partial)?"
)
# Trackers' files, a token cache and a model cache.
_ANYWHERE = re.compile(
    r"(^|/)(events\.out\.tfevents\.|wandb/((offline-)?run-\d{8}_|latest-run/|debug[-\w]*\.log$)"
    r"|hf_ext/\.?(hub-)?[0-9a-f]{32}|models--[^/]+/(blobs|refs|snapshots|trees)/|CACHEDIR\.TAG$)"
)


def without_written(folder: Path, names: list[str], cache_dir: str | None) -> list[str]:
    """Of the files under `folder`, the user's."""
    downloads = Path(cache_dir).expanduser().resolve() if cache_dir else None

    @cache
    def is_run(path: PurePath) -> bool:
        return OutputFolder(folder / path).is_run()

    @cache
    def listed(path: PurePath) -> dict[str, str]:
        return owned.read_listing((folder / path).resolve()).get("checksums", {})

    @cache
    def is_written(path: PurePath) -> bool:
        """A model or a checkpoint is known by its own list of files, even when it has left its run's folder."""
        if path == path.parent:
            return False
        if is_written(path.parent) or path.name in listed(path.parent):
            return True
        if path.name.startswith("datasets--"):
            return (folder / path.parent).resolve() == downloads
        if _IN_A_RUN.fullmatch(path.name) and is_run(path.parent):
            return True
        return is_run(path) and bool(Checkpoint(folder / path).manifest)

    return [name for name in names if not (_ANYWHERE.search(name) or is_written(PurePath(name)))]
