"""Train from Python: `hf_ext.train(...)` and `hf_ext.load(...)`. The libraries are imported at the first call."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hf_ext.outputs.folder import OutputFolder, run_folder
from hf_ext.recipe.fields import Recipe
from hf_ext.system.errors import naming_full_disk
from hf_ext.system.host import as_found
from hf_ext.system.quiet import quiet_libraries
from hf_ext.system.signals import Signals


@dataclass(frozen=True)
class Run:
    """A finished run. It holds no weights, so a sweep can keep many."""

    folder: Path
    moved_base: str | None = None

    @property
    def metrics(self) -> dict[str, Any]:
        """What metrics.json holds, such as `eval_loss`."""
        return OutputFolder(self.folder).read_metrics()

    def predict(self, inputs: Any, max_new_tokens: int = 512) -> list[str]:
        """The model's answer to each prompt, or to each row of a table like the training data."""
        with as_found(), quiet_libraries(in_host=True):
            from hf_ext.answers.predict import predict
            from hf_ext.system.ranks import alone

            with alone():
                return predict(OutputFolder(self.folder, self.moved_base), inputs, max_new_tokens)

    def model(self) -> tuple[Any, Any]:
        """The trained model and its tokenizer, loaded anew. An adapter is on its base."""
        with as_found(), quiet_libraries(in_host=True):
            from hf_ext.outputs.trained import load_trained
            from hf_ext.system.ranks import alone

            with alone():
                return load_trained(OutputFolder(self.folder, self.moved_base))


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None, *, callbacks: Sequence[Any] = (), **keys: Any
) -> Run:
    """Train from a recipe's name, file or dict, with `keys` laid over it. The same call again resumes the run.

    `dataset` and `eval_dataset` may also be a DataFrame, a Dataset or a list of dicts. `callbacks` are Trainer's.
    Raises UserError for bad settings or data, and RunError if the run cannot go on.
    """
    signals = Signals()
    with signals.passed_on(), as_found(), naming_full_disk():
        from hf_ext.runner.from_python import check_callbacks, python_layers, score_function
        from hf_ext.runner.ownership import refuse_other_settings
        from hf_ext.runner.starting_point import resolve_with_origins

        resolved = resolve_with_origins(python_layers(recipe, keys))
        resolved = replace(resolved, score_function=score_function(recipe, keys))
        refuse_other_settings(resolved)
        with quiet_libraries(resolved.training.get("log_level"), in_host=True):
            return Run(_run(resolved, check_callbacks(callbacks), signals).absolute())


def load(folder: str | os.PathLike[str], model_name_or_path: str | os.PathLike[str] | None = None) -> Run:
    """The finished run in `folder`. `model_name_or_path` is where its base lies now, if that has moved."""
    run = OutputFolder(run_folder(folder).absolute())
    run.read_run()
    run.require_final()
    return Run(run.path, os.path.abspath(os.path.expanduser(model_name_or_path)) if model_name_or_path else None)


def _run(recipe: Recipe, callbacks: Sequence[Any], signals: Signals) -> Path:
    from hf_ext.engines.devices import borrowed_ranks
    from hf_ext.engines.relaunch import say_if_gpus_are_idle
    from hf_ext.runner.deliver import deliver
    from hf_ext.runner.inputs import prepare_pinned
    from hf_ext.runner.start import build_trainer, open_folder
    from hf_ext.runner.train import train
    from hf_ext.system.ranks import alone, failing_together, however_long

    inputs = prepare_pinned(recipe)
    with borrowed_ranks(), open_folder(recipe, inputs) as claim:
        if not claim.record.trained:
            say_if_gpus_are_idle(recipe)
            train(build_trainer(recipe, claim, inputs, signals, callbacks), inputs.data)
        with failing_together(claim.folder.path), however_long(), alone():  # Every rank waits for the delivery.
            deliver(recipe, claim.folder)
    return claim.folder.path
