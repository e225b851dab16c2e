"""`hf-ext report`: write the page, and for several runs, print how they compare."""

from pathlib import Path

from hf_ext.commands.terminal import print_table
from hf_ext.report.page import differing, read_runs, setting, write_report
from hf_ext.system.console import printable


def report(output_dirs: list[Path], output: str | None) -> None:
    path = write_report(output_dirs, output)
    if len(runs := read_runs(output_dirs)) > 1:
        figures = [[title, *(run.results[title] for run in runs)] for title in runs[0].results]
        settings = [[key, *(setting(run.recipe.get(key)) for run in runs)] for key in differing(runs)]
        print_table([["", *(run.label for run in runs)], *figures, *settings])
    print(printable(str(path)))
