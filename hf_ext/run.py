"""Train from a recipe: `python -m hf_ext.run RECIPE [--key value ...]`."""

import sys

from hf_ext.recipe.fields import Recipe
from hf_ext.runner.ownership import refuse_other_settings
from hf_ext.runner.starting_point import load_with_origins
from hf_ext.system.ending import Ending
from hf_ext.system.errors import RunError, naming_full_disk
from hf_ext.system.kernel_caches import bound_kernel_caches
from hf_ext.system.launcher import follow_launcher, is_launched, rank_count
from hf_ext.system.quiet import importing, quiet_libraries
from hf_ext.system.signals import Signals, Stopped


def run(recipe: Recipe, signals: Signals, ending: Ending) -> None:
    with importing():  # These take seconds, which a refused recipe never waits for.
        from hf_ext.engines.devices import leave_ranks
        from hf_ext.runner.deliver import deliver
        from hf_ext.runner.inputs import prepare_pinned
        from hf_ext.runner.start import build_trainer, open_folder
        from hf_ext.runner.train import train

    inputs = prepare_pinned(recipe)  # Before the process group starts, so that no rank can time out waiting.
    with open_folder(recipe, inputs) as claim, ending.unhurried():
        if not claim.record.trained:
            train(build_trainer(recipe, claim, inputs, signals), inputs.data)
        leave_ranks()
        deliver(recipe, claim.folder)


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status: 0 done, 2 a bad recipe or bad data, 143 or 130 stopped, 1 any other failure."""
    argv = sys.argv[1:] if argv is None else argv
    signals, ending = Signals(), Ending()
    try:
        with signals.handled(), naming_full_disk():
            return _launch(argv, signals, ending)
    except BaseException as error:
        if isinstance(error, OSError) and error.filename:
            return ending.fail(RunError(f"{error.filename}: {error.strerror}. Mend that, and run the command again."))
        if not isinstance(error, RunError | Stopped) and (rank_count() == 1 or isinstance(error, SystemExit)):
            raise
        return ending.fail(error)


def _launch(argv: list[str], signals: Signals, ending: Ending) -> int:
    follow_launcher(lambda: signals.deferring)
    with importing():
        recipe = load_with_origins(argv)
        refuse_other_settings(recipe)
        from hf_ext.engines.relaunch import relaunch_if_needed
    if recipe.training.get("max_memory_MB"):
        bound_kernel_caches(in_time=True)
    if (status := relaunch_if_needed(recipe, argv)) is not None:
        return status
    if is_launched() and rank_count() > 1:
        ending.listen()
    with quiet_libraries(recipe.training.get("log_level")):
        run(recipe, signals, ending)
    return ending.succeed()


if __name__ == "__main__":
    sys.exit(main())
