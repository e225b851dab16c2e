"""The files of a Hub data set, pinned to one commit. Its rows go through the same readers as local files."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import httpx2
import psutil
from filelock import FileLock
from huggingface_hub import HfApi, HfFileSystem, RepoFile, constants, hf_hub_download
from huggingface_hub.errors import HFValidationError

from hf_ext.data.read.row import Guarded
from hf_ext.system.atomic import write_text
from hf_ext.system.console import say
from hf_ext.system.digest import key_of
from hf_ext.system.errors import RunError, UserError, is_disk_full
from hf_ext.system.launcher import rank_count
from hf_ext.system.retry import describe, is_transient, with_retries

T = TypeVar("T")


@dataclass(frozen=True)
class HubRepo:
    repo_id: str
    commit: str
    files: dict[str, str]  # name: the hash of its content
    cache_dir: str | None
    lock: Path

    @classmethod
    def resolve(cls, repo_id: str, revision: str | None, cache_dir: str | None, root: Path) -> "HubRepo":
        """One process of a launch asks the Hub, and the others read its answer. So does a launch without a network."""
        saved = root / f"hub-{key_of(constants.ENDPOINT, repo_id, revision)}.json"
        lock = saved.with_suffix(".lock")
        with FileLock(lock):
            fresh = rank_count() > 1 and saved.exists() and saved.stat().st_mtime >= psutil.Process().create_time()
            if not fresh and not (saved.exists() and constants.HF_HUB_OFFLINE):
                try:
                    _ask(lambda: write_text(saved, json.dumps(_listing(repo_id, revision))), repo_id)
                except RunError as error:
                    if isinstance(error, UserError) or not saved.exists():
                        raise
                    say(f"{error} Using the commit that was downloaded earlier.")
                    saved.touch()
            commit, files = json.loads(saved.read_bytes())
        return cls(repo_id, commit, files, cache_dir, lock)

    def download(self, name: str) -> Path:
        # A file of a known commit that is in the cache costs no request, so the lock makes it one download for all.
        with FileLock(self.lock):
            fetch = partial(hf_hub_download, repo_type="dataset", revision=self.commit, cache_dir=self.cache_dir)
            return Path(_ask(lambda: fetch(self.repo_id, name), self.repo_id))

    def stream(self, name: str) -> IO[bytes]:
        """Read by range requests, each tried again if it fails; nothing is written to disk."""
        path = f"datasets/{self.repo_id}@{self.commit}/{name}"
        file = _ask(lambda: HfFileSystem().open(path, "rb"), self.repo_id)
        return io.BufferedReader(Guarded(file, partial(_ask, repo_id=self.repo_id)))


def _listing(repo_id: str, revision: str | None) -> tuple[str | None, dict[str, str]]:
    """The commit and its files. A large data set's own description lists only some of them."""
    commit = HfApi().dataset_info(repo_id, revision=revision, timeout=60).sha
    tree = HfApi().list_repo_tree(repo_id, revision=commit, repo_type="dataset", recursive=True)
    return commit, {file.path: file.blob_id for file in tree if isinstance(file, RepoFile)}


def _ask(call: Callable[[], T], repo_id: str) -> T:
    try:
        return with_retries(call, f"Downloading {repo_id}")
    except (OSError, httpx2.HTTPError, HFValidationError) as error:
        if is_disk_full(error):
            raise RunError(f'The disk has no room for {repo_id}. Make room, or set "cache_dir".') from error
        if is_transient(error):
            raise RunError(f"Could not download {repo_id} ({describe(error)}).") from error
        raise UserError(
            f'"{repo_id}" is no file or folder, and the Hub does not give it as a data set ({describe(error)}). '
            "Check the name and the revision; a private or gated one needs `hf auth login`."
        ) from error
