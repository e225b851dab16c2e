"""A source's tokens as an Arrow file, memory-mapped by `datasets`, that appears whole or not at all."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from filelock import FileLock

from hf_ext.data.encode import Encoded
from hf_ext.data.prompting import SYSTEM, in_common
from hf_ext.system.atomic import atomic
from hf_ext.system.digest import key_of
from hf_ext.system.errors import UserError

_IDS = pa.list_(pa.int32())
SCHEMA = pa.schema({"input_ids": _IDS, "labels": _IDS, "length": pa.int32(), "rejected": _IDS, "desirable": pa.bool_()})
_HASHES = ("key", "mark", "prompt_key", "context_key", "answer_key", "rejected_key")
_COPIED = {"length": "i4", "cut": "?", "desirable": "?", "asked": "i4", "answered": "i4"} | dict.fromkeys(_HASHES, "u8")
ROW = np.dtype([("examples", "i4"), *_COPIED.items()])
EXAMPLE = np.dtype([("length", "i4"), ("trained", "i4"), ("rejected", "i4")])
PLACES_SHOWN = 5
DAYS_KEPT = 30  # since an entry's last use


@dataclass
class SourceFindings:
    dropped_at: list[str] = field(default_factory=list)
    stops: list[str] = field(default_factory=list)
    special_ids: list[int] = field(default_factory=list)
    reasoning_removed: int = 0
    shared: dict[str, Any] | None = None  # the system prompt and template variables of all its conversations
    notes: list[str] = field(default_factory=list)
    size: int = 0  # of the Arrow file


@dataclass(frozen=True)
class Tokens:
    """Every row of a source, before any split or subset."""

    dataset: datasets.Dataset
    rows: np.ndarray  # of ROW
    examples: np.ndarray  # of EXAMPLE; a row's examples follow one another
    findings: SourceFindings


Fill = Callable[[list[str]], Iterable[list[Encoded]]]  # gives the chunks, and adds to the list of notes


def cache_root(cache_dir: str | None) -> Path:
    root = Path(cache_dir or os.environ.get("HF_DATASETS_CACHE") or datasets.config.HF_DATASETS_CACHE).expanduser()
    try:
        (root / "hf_ext").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f'Cannot keep the token cache in {root}: {error.strerror}. Set "cache_dir".') from None
    return root / "hf_ext"


def code_version() -> str:
    """Any change to the code that prepares data starts a new cache, with no number to remember to raise."""
    return key_of([path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))])


def cached_tokens(folder: Path, fill: Fill, special_ids: list[int]) -> Tokens:
    """One process fills the folder while the others wait on a file lock, which has no timeout and dies with it."""
    if not folder.exists():
        _remove_unused(folder.parent)
    with FileLock(folder.with_suffix(".lock")):
        if tokens := _load(folder):
            with suppress(OSError):  # It may be another user's.
                os.utime(folder)
            return tokens
        shutil.rmtree(folder, ignore_errors=True)  # a damaged entry
        with atomic(folder) as draft:
            draft.mkdir()
            with (draft / "tokens.arrow").open("wb") as file:
                rows, examples, findings = _write(file, fill, special_ids)
                findings.size = file.tell()
            np.save(draft / "rows.npy", rows)
            np.save(draft / "examples.npy", examples)
            (draft / "findings.json").write_text(json.dumps(asdict(findings)))
    return Tokens(datasets.Dataset.from_file(str(folder / "tokens.arrow")), rows, examples, findings)


def tokens_in_memory(fill: Fill, special_ids: list[int]) -> Tokens:
    sink = pa.BufferOutputStream()
    rows, examples, findings = _write(sink, fill, special_ids)
    return Tokens(datasets.Dataset.from_buffer(sink.getvalue()), rows, examples, findings)


def _remove_unused(root: Path) -> None:
    """Old entries, and what killed preparations left. A run that has one mapped can go on reading it."""
    for folder in root.iterdir():
        if not (match := re.fullmatch(r"\.?([0-9a-f]{32})(\.partial|\.old)?", folder.name)):
            continue
        # A lock that is held raises Timeout, which is an OSError.
        with suppress(OSError):
            if match[2] or time.time() - folder.stat().st_mtime > DAYS_KEPT * 86400:
                with FileLock(root / f"{match[1]}.lock", blocking=False):
                    shutil.rmtree(folder)


def _load(folder: Path) -> Tokens | None:
    try:
        findings = SourceFindings(**json.loads((folder / "findings.json").read_bytes()))
        if (folder / "tokens.arrow").stat().st_size != findings.size:
            return None
        dataset = datasets.Dataset.from_file(str(folder / "tokens.arrow"))
        return Tokens(dataset, np.load(folder / "rows.npy"), np.load(folder / "examples.npy"), findings)
    except (OSError, ValueError, EOFError):
        return None


def _write(sink: Any, fill: Fill, special_ids: list[int]) -> tuple[np.ndarray, np.ndarray, SourceFindings]:
    findings = SourceFindings()
    rows, examples = [np.empty(0, ROW)], [np.empty(0, EXAMPLE)]
    stops: set[str] = set()
    specials: set[int] = set()
    with pa.ipc.new_stream(sink, SCHEMA) as writer:
        for chunk in fill(findings.notes):
            copied = attrgetter(*_COPIED)
            rows.append(np.array([(len(row.examples), *copied(row)) for row in chunk], ROW))
            findings.dropped_at += [row.place for row in chunk if not row.examples]
            del findings.dropped_at[PLACES_SHOWN:]
            findings.reasoning_removed += sum(row.reasoning_removed for row in chunk)
            for system, variables in {row.opening for row in chunk if row.opening}:
                findings.shared = in_common(findings.shared, json.loads(variables) | {SYSTEM: system})
            stops.update(*(row.stops for row in chunk))
            pairs = [pair for row in chunk for pair in row.examples]
            if not pairs:
                continue
            ids, labels = (np.concatenate(column) for column in zip(*pairs, strict=True))
            counts = np.empty(len(pairs), EXAMPLE)
            counts["length"] = [len(pair[0]) for pair in pairs]
            offsets = np.concatenate([[0], counts["length"].cumsum()]).astype(np.int32)
            trained = labels != -100
            trained[offsets[:-1]] = False  # Nothing predicts an example's first token.
            counts["trained"] = np.add.reduceat(trained, offsets[:-1], dtype=np.int32)
            owners = [row for row in chunk for _ in row.examples]
            counts["rejected"] = [len(row.rejected) for row in owners]
            examples.append(counts)
            specials.update(np.unique(ids[np.isin(ids, special_ids)]).tolist())
            lists = [pa.ListArray.from_arrays(offsets, values) for values in (ids, labels)]
            judged = [pa.array([row.rejected for row in owners], _IDS), pa.array([row.desirable for row in owners])]
            writer.write_batch(pa.record_batch([*lists, pa.array(counts["length"]), *judged], schema=SCHEMA))
    findings.stops, findings.special_ids = sorted(stops), sorted(specials)
    return np.concatenate(rows), np.concatenate(examples), findings
