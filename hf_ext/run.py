"""Train from a recipe: `python -m hf_ext.run RECIPE [--key value ...]`."""

import sys
import time
from dataclasses import replace

from hf_ext.console import is_rank_zero, say
from hf_ext.errors import RunError, naming_full_disk
from hf_ext.launcher import follow_launcher
from hf_ext.recipe import Recipe
from hf_ext.runner.origins import load_with_origins
from hf_ext.runner.ownership import refuse_other_settings
from hf_ext.runner.quiet import importing, quiet_libraries
from hf_ext.runner.signals import Signals, Stopped

SECONDS_FOR_RANK_ZERO = 5


def run(recipe: Recipe, signals: Signals) -> None:
    with importing():  # These take seconds, which a refused recipe never waits for.
        from hf_ext.model import load_model
        from hf_ext.model.identity import at_commits
        from hf_ext.runner.deliver import deliver
        from hf_ext.runner.pins import prepare_pinned
        from hf_ext.runner.start import build_trainer, open_folder, run_arguments
        from hf_ext.runner.train import train

    # Before the process group starts, so that no rank can time out waiting.
    commits, tokenizer, data = prepare_pinned(recipe)
    with open_folder(recipe, commits, data) as claim:
        if claim.record.trained:
            advice = "" if recipe.run.overwrite_output_dir else " To train it again, pass --overwrite_output_dir."
            say(f"{claim.folder.path} is already trained.{advice}")
        else:
            recipe = replace(recipe, model=at_commits(recipe.model, claim.record.commits))
            args = run_arguments(recipe, claim, data)
            tokens = {"stop_token_ids": data.stop_token_ids, "trained_special_ids": data.trained_special_ids}
            model = load_model(recipe.model, tokenizer, args, **tokens)
            train(build_trainer(recipe, claim, model, tokenizer, data, args, signals), tokenizer, data)
            del model  # A merge needs the room.
        deliver(recipe, claim)


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status: 0 done, 2 a bad recipe or bad data, 143 or 130 stopped, 1 any other failure."""
    argv = sys.argv[1:] if argv is None else argv
    signals = Signals()
    try:
        with signals.handled(), naming_full_disk():
            follow_launcher(lambda: signals.deferring)
            with importing():
                recipe = load_with_origins(argv)
                refuse_other_settings(recipe)
                from hf_ext.engines import relaunch_if_needed
            if (status := relaunch_if_needed(recipe, argv)) is not None:
                return status
            with quiet_libraries(verbose=recipe.training.get("log_level", "passive") in ("debug", "info", "warning")):
                run(recipe, signals)
    except Stopped as stop:
        say(str(stop))
        return stop.exit_status
    except RunError as error:
        if not is_rank_zero():
            # The launcher ends all ranks when one exits. If rank 0 has the same error, that is its one printing.
            time.sleep(SECONDS_FOR_RANK_ZERO)
        say(error, on_any_rank=True)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
