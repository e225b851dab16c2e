"""A Hub model's files, brought into the cache before anything is loaded from it.

transformers reads a failed request for an optional file, such as the chat template, as "this model has none".
So the repo's own listing says what exists.
"""

import glob
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx2
from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError, RevisionResolutionError
from huggingface_hub.file_download import repo_folder_name

from hf_ext.system.console import say
from hf_ext.system.retry import with_retries

# Config, tokenizer, templates, generation and processor settings, and the model's own code.
SMALL_FILE = re.compile(
    r"[^/]*(config|token|vocab|merges|template|tekken)[^/]*\.(json|txt)|tokenizer\.model\.v\d+\w*"
    r"|[^/]+\.(jinja|model|tiktoken|spm|codes|py)|additional_chat_templates/[^/]+|custom_generate/[^/]+"
)
# In the order in which the libraries prefer them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SECONDS_TO_ANSWER = 10  # for the Hub, when the cache could do without it

_say_once = cache(say)


def download(name: str, revision: str | None, cache_dir: str | None, needed: str, weights: Collection[str]) -> Path:
    """The cache's folder for the revision, with the small files and the first of `weights` that the repo has.

    Without the Hub, it is enough that the cache has those weights and the files that match the pattern `needed`.
    """
    commit = _commit(name, revision, cache_dir)
    root = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
    folder = root / repo_folder_name(repo_id=name, repo_type="model") / "snapshots" / commit
    listed = None
    with suppress(CachedRepoTreeNotFoundError):
        listed = [file.path for file in get_cached_repo_tree(name, revision=commit, cache_dir=cache_dir)]
    names = listed or _without_listing(folder, weights)
    large = _weight_files(folder, names, weights)
    missing = [file for file in [*filter(SMALL_FILE.fullmatch, names), *large] if not (folder / file).exists()]
    if listed and not missing:
        return folder
    lacking = [file for file in missing if file in large or re.fullmatch(needed, file)] if folder.is_dir() else [commit]
    if not lacking and not _can_fill(name, folder):
        if listed:
            _say_once(f"{name}: going on without {', '.join(missing)}, which cannot be downloaded now.")
        return folder
    if constants.HF_HUB_OFFLINE:
        raise OSError(f"HF_HUB_OFFLINE is set, and the cache lacks {lacking[0]}. Run once without that.")

    def fill() -> None:
        names = listed or [
            file.path
            for file in HfApi().list_repo_tree(name, revision=commit, recursive=True)
            if isinstance(file, RepoFile)
        ]
        _fetch(name, folder, [*filter(SMALL_FILE.fullmatch, names), *_weight_files(folder, names, weights)])
        if shards := [file for file in _weight_files(folder, names, weights) if not (folder / file).exists()]:
            _fetch(name, folder, shards)

    with_retries(fill, f"Downloading {name}")
    return folder


def weights_in(folder: Path) -> list[Path]:
    """The files that transformers would read a whole model from."""
    names = _weight_files(folder, [name for name in WEIGHTS if (folder / name).exists()], WEIGHTS)
    return [folder / name for name in names if not name.endswith(".json")]


def _commit(name: str, revision: str | None, cache_dir: str | None) -> str:
    """What the revision means now, or meant when the Hub last answered."""

    def resolve(offline: bool) -> str:
        return HfApi().resolve_revision(name, revision=revision, cache_dir=cache_dir, local_files_only=offline).resolved

    try:
        known = resolve(True)
    except RevisionResolutionError:
        return with_retries(lambda: resolve(False), f"Downloading {name}")
    with suppress(OSError, httpx2.HTTPError):
        return with_retries(lambda: resolve(False), name, max_retries=0, silence=SECONDS_TO_ANSWER)
    return known


def _without_listing(folder: Path, weights: Collection[str]) -> list[str]:
    """The files that the repo may have, for a cache that holds no listing of it."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    # transformers asks for one file at a time, and notes each that does not exist. The rest are in doubt.
    absent = folder.parents[1] / ".no_exist" / folder.name
    asked = ["config.json", "generation_config.json", "tokenizer_config.json"]
    if "tokenizer_config.json" in names:
        asked += ["tokenizer.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"]
    doubtful = [file for file in asked if absent.is_dir() and not (absent / file).exists()]
    return [*names, *doubtful, *([] if set(weights) & set(names) else weights)]


def _weight_files(folder: Path, names: list[str], weights: Collection[str]) -> list[str]:
    """An index's shards are known once it has been downloaded."""
    files = [file for file in weights if file in names][:1]
    if files and files[0].endswith(".json") and (folder / files[0]).exists():
        files += sorted(set(json.loads((folder / files[0]).read_bytes())["weight_map"].values()))
    return files


def _can_fill(name: str, folder: Path) -> bool:
    """Whether the Hub gives the model's files just now, and the cache takes them."""
    with suppress(OSError, httpx2.HTTPError):
        HfApi().model_info(name, revision=folder.name, timeout=SECONDS_TO_ANSWER)
        for path in list(folder.glob("*config.json"))[:1]:  # A gated model is described to anyone.
            get_hf_file_metadata(hf_hub_url(name, path.name, revision=folder.name), timeout=SECONDS_TO_ANSWER)
        return os.access(folder, os.W_OK)
    return False


def _fetch(name: str, folder: Path, files: list[str]) -> None:
    commit, root = folder.name, folder.parents[2]
    # This takes several files at a time and keeps the listing, but returns what is cached if it gets no listing.
    snapshot_download(name, revision=commit, cache_dir=root, allow_patterns=[glob.escape(file) for file in files])
    for file in files:
        hf_hub_download(name, file, revision=commit, cache_dir=root)
