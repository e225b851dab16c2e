"""The layout of an output folder, and its JSON records. docs/outputs.md describes the format."""

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_ext.outputs import owned
from hf_ext.outputs.checkpoints import Checkpoint, commit_staged, list_checkpoints
from hf_ext.outputs.owned import MODEL_FILES
from hf_ext.system.atomic import atomic, write_text
from hf_ext.system.errors import UserError
from hf_ext.system.moved import find_moved

FORMAT_VERSION = 2  # data/format1.py opens the data of the one before
_DATA = ("dataset", "eval_dataset")
_MAY_MOVE = ("model_name_or_path", "tokenizer_name_or_path", "chat_template", *_DATA)
# Each table that was given in Python is one file in a listed folder, which is named after its content. The folder is
# made in the cache, before the run's own is known, and is then copied into that.
_ROWS = re.compile(r"rows-[0-9a-f]{16}")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What run.json holds."""

    format_version: int = FORMAT_VERSION
    run_id: str  # also in each checkpoint, so that another run's is never taken for ours
    name: str  # the recipe's
    data_fingerprint: str
    base_commit: str | None = None  # of a model on the Hub, as the first launch found it
    other_commits: dict[str, str] = field(default_factory=dict)  # the same for a tokenizer or an adapter, by key
    local_weights: dict[str, str] = field(default_factory=dict)  # a fingerprint for each key that names a folder
    contents: dict[str, Any] = field(default_factory=dict)  # of the config files that keys name, wherever they lie
    unexpanded: dict[str, Any] = field(default_factory=dict)  # the keys that were written with a ${VARIABLE}
    data: dict[str, Any] = field(default_factory=dict)  # the prepared data's summary
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)  # devices, processes, engine, precision
    examples_per_step: int | None = None
    plan: dict[str, Any] | None = None  # the fast step's; None on the stock step
    stock_reason: str | None = None
    knows_parts: bool = False  # It was begun with frozen towers and, in 4 bits, with quantized experts.
    lists_files: bool = False  # final/ and merged/ have listings; `OutputFolder.take_stock` adds them where not
    trained: bool = False  # final/ and metrics.json are complete
    extending: bool = False  # it is being trained for longer, and final/ is still its earlier end
    merged_with: str | None = None  # the merge_base of the last merge
    pushed_to: dict[str, str] = field(default_factory=dict)  # for a repo, "final" or "merged" if it holds that as it is
    overwriting: bool = False  # a command with overwrite_output_dir began this run, and has yet to reach its end

    @property
    def commits(self) -> dict[str, str]:
        return self.other_commits | ({"model_name_or_path": self.base_commit} if self.base_commit else {})

    def has_data(self, fingerprint: str, summary: dict[str, Any]) -> bool:
        """A stream is known by its first rows here, and by the rows that were trained once it is read again."""
        heads = self.data.get("stream_head"), summary.get("stream_head")
        return heads[0] == heads[1] if all(heads) else self.data_fingerprint == fingerprint

    def with_commits(self, commits: dict[str, str]) -> "RunRecord":
        others = dict(commits)
        return replace(self, base_commit=others.pop("model_name_or_path", None), other_commits=others)


class OutputFolder:
    def __init__(self, path: "str | os.PathLike[str] | OutputFolder", base: str | None = None) -> None:
        """`base` is where the run's base model lies now, if the user has said so."""
        self.path: Path = path.path if isinstance(path, OutputFolder) else Path(path)
        self.base: str | None = path.base if isinstance(path, OutputFolder) else base
        self.recipe = self.path / "recipe.json"
        self.run = self.path / "run.json"
        self.metrics = self.path / "metrics.json"
        self.trainer_state = self.path / "trainer_state.json"
        self.samples = self.path / "samples.json"
        self.report = self.path / "report.html"
        self.final = self.path / "final"
        self.merged = self.path / "merged"
        self.runs = self.path / "runs"

    def is_run(self) -> bool:
        """Also true of a run's checkpoint. A user's recipe may be called run.json too."""
        return {"format_version", "run_id"} <= owned.read_json(self.run).keys()

    def is_checkpoint(self) -> bool:
        return bool(Checkpoint(self.path).manifest)

    def try_lock(self, held: ExitStack) -> bool:
        """Keep other writers out until `held` closes. The system holds the lock, so it ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            return False
        return True

    @contextmanager
    def taken(self) -> Iterator[None]:
        """For a command that writes into a finished run."""
        self.read_run()  # A folder that is no run's gets no lock file.
        with ExitStack() as held:
            if not self.try_lock(held):
                raise UserError(f"A run, an export or another merge is using {self.path}. Wait for it to end.")
            self.take_stock()
            yield

    def take_stock(self) -> None:
        """Under the lock, before writing: end what a kill cut short, and list the files of a run that has not."""
        commit_staged(self.path)
        for model in (self.final, self.merged):
            owned.settle(model)
        record = self.read_run()
        if record.lists_files:
            return
        merged = record.merged_with or "merge_base" in self.read_metrics()
        for model in (self.final, self.merged) if merged else (self.final,):
            if names := set(owned.files_in(model, MODEL_FILES)) - {owned.CARD}:
                owned.write_listing(model, sorted(names))
        self.update_run(lists_files=True)

    def read_run(self) -> RunRecord:
        saved = self._read(self.run)
        if saved.get("format_version") not in (1, FORMAT_VERSION):
            raise UserError(
                f"{self.run}: format_version is {saved.get('format_version')!r}, and this hf_ext reads "
                f"up to {FORMAT_VERSION}. Use the hf_ext that wrote the folder, or another output_dir."
            )
        return RunRecord(**{f.name: saved[f.name] for f in fields(RunRecord) if f.name in saved})

    def write_run(self, record: RunRecord) -> None:
        write_json(self.run, asdict(record))

    def update_run(self, **changes: Any) -> None:
        self.write_run(replace(self.read_run(), **changes))

    def require_final(self) -> None:
        if not self.final.is_dir():
            raise UserError(f"{self.path} has no final/: its training has not finished. Run its recipe again.")
        if not ((record := self.read_run()).trained or record.extending):
            raise UserError(
                f"The run in {self.path} has not finished, and {self.final} is not its model yet. Run its recipe again."
            )

    def has_merged(self) -> bool:
        """Whether merged/ is this run's merge, and neither an earlier run's nor the user's."""
        return self.merged.is_dir() and self.read_run().merged_with is not None

    def read_recipe(self) -> dict[str, Any]:
        """With the paths that have moved since set to where they lie now."""
        settings, weights = self._read(self.recipe), owned.read_json(self.run).get("local_weights", {})
        for key, value in settings.items():
            if key in weights or key in _MAY_MOVE:
                settings[key] = _with_paths(value, partial(self._where_now, fingerprint=weights.get(key)))
        return settings | ({"model_name_or_path": self.base} if self.base else {})

    def write_recipe(self, settings: dict[str, Any], rows_in: Path = Path()) -> None:
        """Rows that were given in Python are named by their place under `rows_in`: by default, relative to here."""

        def stored(path: str) -> str:
            return str(rows_in / name) if (name := stored_name(path)) else path

        data = {key: _with_paths(settings[key], stored) for key in _DATA if key in settings}
        write_json(self.recipe, settings | data)

    def read_metrics(self) -> dict[str, Any]:
        """Empty until training has ended."""
        return self._read(self.metrics) if self.metrics.exists() else {}

    def update_metrics(self, values: dict[str, Any], anew: bool = False) -> None:
        # JSON has no NaN, and strict readers refuse Python's spelling of it.
        values = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
        write_json(self.metrics, values if anew else self.read_metrics() | values)

    def read_trainer_state(self) -> dict[str, Any]:
        """The run's own, else the newest checkpoint's; empty if there is neither."""
        saved = [checkpoint.state_file for checkpoint in list_checkpoints(self.path)]
        return next((self._read(path) for path in [self.trainer_state, *saved] if path.exists()), {})

    def _where_now(self, path: str, fingerprint: str | None) -> str:
        path = str(self.path.absolute() / path) if stored_name(path) else path
        is_lost = (fingerprint or os.path.isabs(path)) and not os.path.exists(path)
        return find_moved(path, self.path, fingerprint) if is_lost else path

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            return json.loads(path.read_text(encoding="utf-8-sig"))
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{self.path} has no {path.name}. Give the output_dir of an hf_ext run.") from None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}. Restore the file, or use another folder.") from None


def run_folder(given: str | os.PathLike[str]) -> Path:
    """A run ends by naming its final/ and merged/, so those stand for the run."""
    path = Path(given).expanduser()
    return path.parent if path.name in ("final", "merged") and OutputFolder(path.parent).is_run() else path


def data_paths(settings: dict[str, Any]) -> list[str]:
    """The files, folders, globs and Hub ids that a recipe's settings take their rows from."""
    values = [settings.get(key) or [] for key in _DATA]
    entries = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
    return [entry["path"] if isinstance(entry, dict) else entry for entry in entries]


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """A path, a source or a list of those, with each path changed."""
    if isinstance(value, list):
        return [_with_paths(entry, change) for entry in value]
    if isinstance(value, dict):
        return value | {"path": change(value["path"])}
    return change(value) if isinstance(value, str) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def stored_name(path: str) -> Path | None:
    """For a file of rows that were given in Python, its place within a run's folder."""
    file = Path(path)
    return Path(file.parent.name, file.name) if _ROWS.fullmatch(file.parent.name) else None


def keep_rows(run: Path, paths: Iterable[str]) -> None:
    """Of a recipe's data, copy such rows into the run's folder, and delete those that it no longer names."""
    wanted = {run / name: Path(path) for path in paths if (name := stored_name(path))}
    for target, source in wanted.items():
        if target.resolve() == source.resolve() or target.name in owned.written_files(target.parent):
            continue
        if target.parent.exists():  # The user has edited it.
            owned.move_aside(target.parent, target.parent.name)
        with atomic(target.parent) as draft:
            draft.mkdir()
            shutil.copyfile(source, draft / target.name)
            owned.write_listing(draft, [target.name])
    for folder in set(run.glob("rows-*")) - {target.parent for target in wanted}:
        if _ROWS.fullmatch(folder.name) and owned.read_listing(folder):
            owned.remove_folder(folder)
