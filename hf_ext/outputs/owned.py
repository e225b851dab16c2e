"""The one place that decides what hf_ext may delete or replace: what it wrote, and a file that a flag names.

A folder of ours holds a listing of its files' checksums, and a page or a card ends with its own. A file that is not
listed, that has been edited since, or that lies behind a link is the user's.
"""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from hf_ext.system.atomic import atomic, drafted, flush, write_text
from hf_ext.system.console import say

LISTING = ".hf_ext"
CARD = "README.md"
_SIGNATURE = re.compile(rb"(.*\n)<!-- hf_ext keeps this \w+ up to date until you edit it\. (\w{8}) -->\n", re.DOTALL)
# A format-1 folder's page has no last line of ours.
_UNSIGNED_PAGE = re.compile(rb"\s*<!doctype html>.{0,2000}? \xc2\xb7 hf_ext</title>.*</html>", re.DOTALL)


# ---- Pages and cards ----
GGUF = "gguf"  # the folder of a run that `hf-ext export` writes
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("adapter_model.safetensors", "adapter_config.json"),
)
# What is copied from a base. Known by name, since a base's folder may hold any other file of the user's.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenizer.model", "tokenizer.model.v[0-9]"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# A folder that has no listing of its files is known by these names.
MODEL_FILES = (
    *("config.json", "generation_config.json", "prompting.json", "README.md"),
    *(*WEIGHT_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES),
)


def write_signed(path: Path, text: str, what: str) -> None:
    """Write whole lines of HTML or Markdown, and a last one by which `is_signed` knows them."""
    with atomic(path) as draft:
        draft.write_bytes(signed(text, what))


def signed(text: str, what: str) -> bytes:
    content = text.encode(errors="backslashreplace")
    last_line = f"<!-- hf_ext keeps this {what} up to date until you edit it. {zlib.crc32(content):08x} -->\n"
    return content + last_line.encode()


def is_signed(content: bytes) -> bool:
    """Whether this is a page or a card just as hf_ext wrote it."""
    match = _SIGNATURE.fullmatch(content)
    return match[2] == b"%08x" % zlib.crc32(match[1]) if match else _UNSIGNED_PAGE.fullmatch(content) is not None


def may_write_signed(path: Path) -> bool:
    return not os.path.lexists(path) or (path.is_file() and not path.is_symlink() and is_signed(path.read_bytes()))


# ---- Folders ----


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds it takes `folder`'s place, and the user's files there are kept."""
    settle(folder)
    with drafted(folder) as draft:
        draft.mkdir()
        yield draft
        write_listing(draft, files_in(draft))
        for written in [*draft.rglob("*"), draft]:
            flush(written)
        if os.path.lexists(folder):
            folder.rename(_set_back(folder))
        draft.rename(folder)
        flush(folder.parent)
    settle(folder)


def settle(folder: Path) -> None:
    """Deal with the folder that `replacing_folder` has replaced. Safe to repeat after a kill at any point."""
    old = _set_back(folder)
    if not os.path.lexists(old):
        return
    if not os.path.lexists(folder):  # A kill fell between the two renames.
        old.rename(folder)
        return
    ours, listing = written_files(old), read_listing(old)
    earlier_run, theirs = listing.get("of_replaced_run"), [name for name in files_in(old) if name not in ours]
    if not earlier_run and (listing or not holds_model(old)):
        # A loader would take the user's weights, config or tokenizer for a part of the new model.
        loaded = set(files_in(old, MODEL_FILES)) - {CARD}
        move_free(old, folder, [name for name in theirs if name not in loaded])
    delete(old, ours)
    if files_in(old) in ([], [LISTING]):
        delete(old, [LISTING])
    if os.path.lexists(old):
        delete(move_aside(old, folder.name, earlier_run), [LISTING])


def remove_folder(folder: Path) -> None:
    """Delete the files that hf_ext wrote there, and the folder if it holds no others."""
    delete(folder, [*written_files(folder), LISTING])


def holds_model(folder: Path) -> bool:
    return any(holds_weights(path.name) for path in folder.glob("*"))


def written_files(folder: Path) -> list[str]:
    """The files in a folder that are as hf_ext wrote them."""
    listed, present = read_listing(folder).get("checksums", {}), files_in(folder)
    found = checksums(folder, [name for name in present if name in listed and not (folder / name).is_symlink()])
    card = [CARD] if CARD in present and may_write_signed(folder / CARD) else []
    return [*card, *(name for name, checksum in found.items() if checksum == listed[name])]


def write_listing(folder: Path, names: Collection[str]) -> None:
    write_text(folder / LISTING, json.dumps({"checksums": checksums(folder, names)}, indent=2))


def rewrite(folder: Path, name: str, text: str) -> None:
    """Change one file of ours. One that the user has edited stays as it is."""
    listing = read_listing(folder)
    if checksums(folder, [name]).items() <= listing.get("checksums", {}).items():
        write_text(folder / name, text)
        listing["checksums"] |= checksums(folder, [name])
        write_text(folder / LISTING, json.dumps(listing, indent=2))


def read_listing(folder: Path) -> dict[str, Any]:
    """Empty for a folder that is not ours."""
    return {} if folder.is_symlink() else read_json(folder / LISTING)


def mark_replaced(folder: Path, run_id: str) -> None:
    """The user's files in `folder` go with that run's model, and are not to be taken for the next one's."""
    if listing := read_listing(folder):
        write_text(folder / LISTING, json.dumps({"of_replaced_run": run_id} | listing, indent=2))


def give_up(folder: Path, run_id: str) -> None:
    """Have all of `folder` moved aside when it is replaced."""
    write_text(folder / LISTING, json.dumps({"of_replaced_run": run_id, "checksums": {}}))


def move_aside(path: Path, name: str, run_id: str | None = None) -> Path:
    """Rename `path` to NAME-kept-RUN_ID, or the next such name that is free."""
    stem, suffix = os.path.splitext(name)
    first = "-".join(filter(None, [stem, "kept", run_id]))
    places = (path.with_name(f"{first}-{number}{suffix}" if number > 1 else first + suffix) for number in count(1))
    kept = path.rename(next(place for place in places if not os.path.lexists(place)))
    say(f"{kept} keeps what would have been lost with {path.with_name(name)}.")
    return kept


def move_free(source: Path, target: Path, names: Iterable[str]) -> None:
    """Move those of the files that have no namesake in `target`."""
    for name in names:
        if not os.path.lexists(target / name):
            with suppress(FileExistsError, NotADirectoryError):  # One of its folders has a namesake.
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (source / name).rename(target / name)


def delete(folder: Path, names: Iterable[str]) -> None:
    """Delete those files in turn, and the folders that are then empty. A link and what it leads to both stay."""
    present = set(files_in(folder))
    delete_files(folder / name for name in names if name in present)
    for parent, _, _ in [] if folder.is_symlink() else os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def delete_files(paths: Iterable[Path]) -> None:
    for path in paths:
        if not path.is_symlink():
            path.unlink(missing_ok=True)


def files_in(folder: Path, patterns: Iterable[str] | None = None) -> list[str]:
    """The files and links under `folder`, or those that match each pattern in turn. No link is followed."""
    names = [
        Path(parent, name).relative_to(folder).as_posix()
        for parent, folders, files in ([] if folder.is_symlink() else os.walk(folder))
        for name in sorted([*files, *(name for name in folders if Path(parent, name).is_symlink())])
    ]
    if patterns is None:
        return names
    return [name for pattern in patterns for name in names if Path("/", name).match(f"/{pattern}")]


def checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        saved = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return saved if isinstance(saved, dict) else {}


def _set_back(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.old")


# ---- A model's own files ----


def model_files(folder: Path) -> list[Path]:
    """The files that make up a model, and nothing else that may lie beside them."""
    patterns = [*MODEL_FILES, "*.model", "*.spm", "*.tiktoken"]
    if any('"auto_map"' in path.read_text(encoding="utf-8") for path in folder.glob("*config.json")):
        patterns.append("*.py")  # A model or tokenizer that brings its own code.
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")})


def holds_weights(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in WEIGHT_FILES)
