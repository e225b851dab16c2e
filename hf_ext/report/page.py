"""report.html: one self-contained page about a run, or comparing several."""

import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.outputs.named import check_named, inputs_of, replacing_named
from hf_ext.outputs.owned import may_write_signed, read_json, signed, write_signed
from hf_ext.recipe.objectives import Objective, objective_named
from hf_ext.report.charts import Chart, Line, Point, chart
from hf_ext.report.excerpts import shorten
from hf_ext.report.verdict import score_line, shown, tables
from hf_ext.system.errors import UserError

SMALL_CHARTS = {"reward": "Reward", "rewards/accuracies": "Pairs ranked right", "rewards/margins": "Margin"}
SMALL_CHARTS |= {"learning_rate": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_second": "Tokens a second"}
COMPARED = {
    "verdict": ("Verdict", ""),
    "scorer": ("Scorer", ""),
    "scored_rows": ("Rows scored", ","),
    "initial_score": ("Score before", ".3f"),
    "score": ("Score after", ".3f"),
    "initial_eval_loss": ("Held-out loss before", ".3f"),
    "eval_loss": ("Held-out loss after", ".3f"),
    "train_loss": ("Training loss", ".3f"),
    "steps": ("Steps", ","),
    "tokens_per_second": ("Tokens a second", ",.0f"),
    "train_runtime": ("Seconds", ",.0f"),
}


@dataclass(frozen=True)
class ShownRun:
    """What an output folder holds so far."""

    label: str
    record: RunRecord
    recipe: dict[str, Any]
    metrics: dict[str, Any]
    state: dict[str, Any]
    samples: dict[str, Any]

    def logged(self, key: str) -> list[Point]:
        return [(row["step"], row[key]) for row in self.state.get("log_history", []) if _finite(row.get(key))]

    @property
    def objective(self) -> Objective:
        return objective_named(self.recipe.get("objective"))

    @property
    def diverged_at(self) -> list[int]:
        """Steps whose loss no chart can show."""
        return [row["step"] for row in self.state.get("log_history", []) if not _finite(row.get("loss", 0))]

    @property
    def template_lines(self) -> set[str]:
        """The lines that all sample prompts share, which the page dims."""
        return set.intersection(*(set(sample["prompt"].splitlines(True)) for sample in self.samples["prompts"]))

    @property
    def figures(self) -> dict[str, Any]:
        """metrics.json, with the log's values standing in for what an unfinished run has yet to write."""
        logged = {key: dict(self.logged(key)) for key in ("eval_loss", "tokens_per_second")}
        latest = {key: values[max(values)] for key, values in logged.items() if values}
        if losses := self.logged("loss"):  # Each is the mean of the steps since the one before.
            steps = [0, *(step for step, _ in losses)]
            latest["train_loss"] = sum((step - steps[i]) * loss for i, (step, loss) in enumerate(losses)) / steps[-1]
        return {"initial_eval_loss": logged["eval_loss"].get(0), **latest, **self.metrics}

    @property
    def results(self) -> dict[str, str]:
        """Its column in a comparison."""
        return {
            title: "–" if (value := self.figures.get(key)) is None else format(value, form)
            for key, (title, form) in COMPARED.items()
        }


def read_runs(output_dirs: Sequence[str | os.PathLike[str]]) -> list[ShownRun]:
    folders = [OutputFolder(output_dir) for output_dir in output_dirs]
    names = Counter(folder.path.resolve().name for folder in folders)
    runs = []
    for run in folders:
        label = name if names[name := run.path.resolve().name] == 1 else str(run.path)
        records = run.read_run(), run.read_recipe(), run.read_metrics(), run.read_trainer_state()
        runs.append(ShownRun(label, *records, read_json(run.samples)))
    return runs


def write_report(output_dirs: Sequence[str | os.PathLike[str]], output: str | Path | None = None) -> Path:
    """By default one run's page goes into its folder, and a comparison into the working folder or `output`."""
    runs = read_runs(output_dirs)
    pages = Environment(
        loader=PackageLoader("hf_ext.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters.update(shorten=shorten, tick=_tick, setting=setting)
    pages.globals.update(shown=shown, score_line=score_line, tables=tables)
    page = pages.get_template("page.html").render(runs=runs, charts=_charts(runs), differing=differing(runs))
    if output is not None and not os.path.isdir(output) and not str(output).endswith(os.sep):
        path = Path(output)
        check_named("--output", path, {file: what for run in runs for file, what in inputs_of(run.recipe).items()})
        with replacing_named(path) as draft:
            draft.write_bytes(signed(page + "\n", "page"))
        return path
    path = OutputFolder(output_dirs[0]).report if len(runs) == 1 else Path("comparison.html")
    path = Path(output, path.name) if output else path
    if not may_write_signed(path):
        raise UserError(f"{path} is not as hf_ext wrote it, so it stays. To replace it, name it with --output.")
    write_signed(path, page + "\n", "page")
    return path


def _charts(runs: list[ShownRun]) -> list[Chart]:
    steps = max(run.state.get("max_steps", 0) for run in runs)
    if len(runs) == 1:
        run = runs[0]
        losses = [Line("training", 0, run.logged("loss")), Line("held-out", 1, run.logged("eval_loss"), True)]
        for color, source in enumerate(run.record.data.get("sources", []), 2):
            losses.append(Line(source["name"], color, run.logged(f"eval_{source['name']}_loss"), True))
    else:
        losses = [Line(run.label, i, run.logged("loss")) for i, run in enumerate(runs)]
        losses += [Line(f"{run.label}, held-out", i, run.logged("eval_loss"), True) for i, run in enumerate(runs)]
    charts = [chart("Loss", losses, steps)] + [
        chart(title, [Line(run.label, i, run.logged(key)) for i, run in enumerate(runs)], steps)
        for key, title in SMALL_CHARTS.items()
    ]
    return [found for found in charts if found]


def setting(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def differing(runs: list[ShownRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.recipe)
    return [key for key in keys if any(run.recipe.get(key) != runs[0].recipe.get(key) for run in runs)]


def _finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _tick(value: float) -> str:
    if 0 < value < 0.01 or value >= 1e9:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value / 1000:,g}k" if value >= 10_000 else f"{value:,g}"
