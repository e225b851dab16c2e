"""Read a finished run's held-out rows again."""

from dataclasses import asdict
from typing import Any

from hf_ext.data import prepare_data
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import training_tokenizer
from hf_ext.recipe import load_recipe
from hf_ext.recipe.reading import Layer
from hf_ext.system.console import say
from hf_ext.system.errors import RunError


def held_out_rows(run: OutputFolder) -> list[Any]:
    """The rows behind the run's `eval_loss`. There are none if its data has gone or changed."""
    if run.read_metrics().get("eval_loss") is None:
        return []
    record = run.read_run()
    try:
        recipe = load_recipe([], lambda flags: [Layer(str(run.recipe), None, run.read_recipe()), *flags])
        data = prepare_data(
            recipe.data,
            training_tokenizer(run),
            max_length=record.data["max_length"],
            seed=recipe.data_seed,
            cache_dir=recipe.model.cache_dir,
        )
    except RunError as error:
        say(f"The held-out loss is not measured, since the run's data cannot be read. {error}")
        return []
    if not record.has_data(data.fingerprint, asdict(data.summary)):
        say("The held-out loss is not measured, since the data, or the way it is prepared, has changed.")
        return []
    return [row for source in data.eval.values() for row in source]
