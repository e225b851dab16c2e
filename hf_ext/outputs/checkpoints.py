"""Checkpoint folders: how one comes to count, how damage is found, and which old ones go.

A checkpoint is written under `.saving/`, sealed with a manifest of its files, and then renamed into place.
"""

import json
import os
import re
import shutil
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_ext.outputs import owned
from hf_ext.outputs.owned import MODEL_FILES, read_json
from hf_ext.system.atomic import flush, write_text

STAGING = ".saving"
MANIFEST = "manifest.json"
STATE_KEY = "hf_ext"  # our entry in trainer_state.json's stateful_callbacks, which stock Trainer passes along

# What Trainer adds to a model's files, for a checkpoint that has no manifest to say so.
TRAINER_FILES = [
    *["optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth", "training_args.bin"],
    *["pytorch_model_fsdp.bin", "pytorch_model_fsdp_*/*", "optimizer_0/*", "global_step*/*", "latest"],
    *["zero_to_fp32.py", "recipe.json", "run.json", "trainer_state.json"],
]


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def state_file(self) -> Path:
        return self.path / "trainer_state.json"

    @property
    def manifest(self) -> dict[str, Any]:
        """Empty if it is missing or unreadable, as in a checkpoint from stock Trainer."""
        saved = read_json(self.path / MANIFEST)
        return saved if {"run_id", "files", "checksums"} <= saved.keys() else {}

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("checkpoint-"))

    @property
    def run_id(self) -> str:
        """Kept in two files, so that a checkpoint that has lost either is still known. Empty for stock Trainer's."""
        if manifest := self.manifest:
            return manifest["run_id"]
        return (read_json(self.state_file).get("stateful_callbacks") or {}).get(STATE_KEY, {}).get("run_id", "")

    @property
    def engine(self) -> str | None:
        """Whose optimizer state it holds, if any: each engine reads only its own."""
        marks = {"Trainer": "optimizer.pt", "FSDP": "optimizer*", "DeepSpeed": "global_step*"}
        found = (engine for engine, pattern in marks.items() if any(self.path.glob(pattern)))
        return next(found, None) if (self.path / "scheduler.pt").exists() else None

    def damage(self, *, read: bool = True) -> str | None:
        """What is wrong with it, or None if it is whole. Without `read`, the files' sizes stand for their contents."""
        manifest = self.manifest
        if not manifest:
            if not read_json(self.state_file):
                return "trainer_state.json is missing or cut short"
            return f"{MANIFEST} is missing or cut short" if self.run_id else None
        for name, size in manifest["files"].items():
            if not (file := self.path / name).is_file():
                return f"{name} is missing"
            if file.stat().st_size != size:
                return f"{name} has {file.stat().st_size:,} bytes instead of {size:,}"
        for name, checksum in owned.checksums(self.path, manifest["files"] if read else []).items():
            if checksum != manifest["checksums"].get(name):
                return f"{name} no longer holds what was written"
        return None

    def seal(self, run_id: str) -> None:
        """Flush the files to the disk, and then list them in the manifest."""
        paths = [path for path in sorted(self.path.rglob("*")) if path.name != MANIFEST]
        self._list(paths, {"run_id": run_id, "files": {}, "checksums": {}})

    def replace_files(self, drafts: dict[str, Path]) -> None:
        """Move each draft in under its name. The manifest leaves those out meanwhile, so a kill spoils nothing."""
        if manifest := self.manifest:
            manifest["files"] = {name: size for name, size in manifest["files"].items() if name not in drafts}
            self._list([], manifest)
        for name, draft in drafts.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            flush(draft)
            draft.replace(self.path / name)
        if manifest:
            self._list([self.path / name for name in drafts], manifest)

    def discard(self) -> None:
        """Delete what the run wrote. The manifest goes last, so an interrupted deletion is finished later."""
        names = list(self.manifest.get("files", {}))
        # An edit to any other file is damage, for which the checkpoint is passed over.
        cards = owned.checksums(
            self.path, [name for name in names if name == owned.CARD and (self.path / name).is_file()]
        )
        names = [name for name in names if name not in cards or cards[name] == self.manifest["checksums"][name]]
        if not names and self.state_file.exists():
            names = owned.files_in(self.path, [*MODEL_FILES, MANIFEST, *TRAINER_FILES])
        owned.delete(self.path, [*names, MANIFEST] if self.manifest else names)

    def _list(self, paths: list[Path], manifest: dict[str, Any]) -> None:
        """Write `manifest`, with the files among `paths` added."""
        for path in paths:
            flush(path)
        sizes = {path.relative_to(self.path).as_posix(): path.stat().st_size for path in paths if path.is_file()}
        checksums = manifest["checksums"] | owned.checksums(self.path, sizes)
        listed = {"files": manifest["files"] | sizes, "checksums": checksums}
        write_text(self.path / MANIFEST, json.dumps(manifest | listed, indent=2))


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Newest first: by step, since file times cannot be trusted."""
    paths = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((Checkpoint(path) for path in paths if path.is_dir()), key=lambda c: c.step, reverse=True)


def checkpoints_at(path: str) -> list[Checkpoint]:
    """Those in the folder that a user has named, or else that folder as one."""
    return list_checkpoints(Path(path)) or [Checkpoint(Path(path))]


def commit_staged(folder: Path) -> None:
    """Move a sealed checkpoint into place, and drop an unsealed one. Safe to repeat after a kill at any point."""
    for staged in list_checkpoints(folder / STAGING):
        if not staged.manifest:
            continue
        target = folder / staged.path.name
        Checkpoint(target).discard()
        # What is left is the user's.
        owned.move_free(target, staged.path, [name for name in owned.files_in(target) if name != MANIFEST])
        owned.delete(target, [])
        if os.path.lexists(target):
            owned.move_aside(target, target.name)
        staged.path.rename(target)
        flush(folder)
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def surplus(newest: Checkpoint, limit: int | None, best: str | None, trusted: Container[int]) -> list[Checkpoint]:
    """The earlier checkpoints of `newest`'s run that `limit` has no room for. The newest and the best always stay.

    Damaged ones go first. Those of the `trusted` steps are not read to find out.
    """
    if not limit or limit < 0:
        return []
    run_id = newest.run_id
    earlier = [c for c in list_checkpoints(newest.path.parent) if c.step < newest.step and c.run_id == run_id]
    others = [c for c in earlier if best is None or c.path.resolve() != Path(best).resolve()]
    room = max(0, limit - 1 - (len(earlier) - len(others)))
    if not 0 < room < len(others):
        return others[room:]
    return sorted(others, key=lambda c: c.damage(read=c.step not in trusted) is not None)[room:]
