"""Read a finished run's held-out rows again."""

from dataclasses import asdict
from typing import Any

from hf_ext.data import format1
from hf_ext.data.prepare import PreparedData, prepare_data
from hf_ext.data.split import EarlierSplit
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import training_tokenizer
from hf_ext.recipe.load import resolve_recipe
from hf_ext.recipe.reading import Layer
from hf_ext.system.console import say
from hf_ext.system.errors import RunError


def held_out_rows(run: OutputFolder) -> list[Any]:
    """The rows behind the run's `eval_loss`."""
    return [row for source in data.eval.values() for row in source] if (data := held_out_data(run)) else []


def held_out_data(run: OutputFolder) -> PreparedData | None:
    """None if nothing was held out, or if the data has gone or changed."""
    if run.read_metrics().get("eval_loss") is None:
        return None
    record = run.read_run()
    try:
        recipe = resolve_recipe([Layer(str(run.recipe), None, run.read_recipe())])
        tokenizer = training_tokenizer(run)
        data = prepare_data(
            recipe.data,
            tokenizer,
            max_length=record.data["max_length"],
            seed=recipe.data_seed,
            cache_dir=recipe.model.cache_dir,
            earlier=EarlierSplit(run),
        )
    except RunError as error:
        say(f"The held-out loss is not measured, since the run's data cannot be read. {error}")
        return None
    same = record.has_data(data.fingerprint, asdict(data.summary))
    if not (same and format1.is_read_as_then(record, data.summary, tokenizer.chat_template)):
        say("The held-out loss is not measured, since the data, or the way it is prepared, has changed.")
        return None
    return data
