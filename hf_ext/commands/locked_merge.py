"""`hf-ext merge`: the runner's merge, under the lock that a run would hold."""

from contextlib import ExitStack
from pathlib import Path

from hf_ext.export import merge as merging
from hf_ext.outputs.folder import OutputFolder
from hf_ext.system.errors import UserError


def merge(run: OutputFolder, base: str | None) -> Path:
    run.read_run()  # A folder that is no run's gets no lock file.
    with ExitStack() as held:
        if not run.try_lock(held):
            raise UserError(f"A run or another merge is using {run.path}. Wait for it to end.")
        run.take_stock()
        return merging.merge(run, base)
