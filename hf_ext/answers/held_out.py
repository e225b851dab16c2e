"""Score a model on a finished run's held-out rows, in one process and without a Trainer."""

from contextlib import nullcontext
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import numpy as np

from hf_ext.data import prepare_data
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import training_tokenizer
from hf_ext.recipe import load_recipe
from hf_ext.recipe.reading import Layer
from hf_ext.step.fast_step import score, score_unflattened
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import LOSS
from hf_ext.step.probe import Probe
from hf_ext.step.rows.examples import Example, Unsupported
from hf_ext.step.rows.plan import Plan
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


def mean_loss(model: Any, rows: list[Any]) -> float:
    """Weighted by labelled tokens, as `eval_loss` is. The plan is so small that it fits wherever training did."""
    examples = [Example(np.asarray(row["input_ids"]), np.asarray(row["labels"])) for row in rows]
    # An Accelerator would look for the ranks that a run was launched with, which have left by now.
    alone: Any = SimpleNamespace(num_processes=1, process_index=0, device=model.device, autocast=nullcontext)
    try:
        flat = FlatModel(model, model.device, None)
        if max(len(example.ids) for example in examples) > flat.parts.longest:
            raise Unsupported("an example is so long that RoPE would rescale the others in its row")
        Probe(flat, gradients=False).check(Plan(token_budget=512, head_rows=128))
    except Exception:  # As in training: whatever stops the fast step, the model's own forward pass may run.
        sums = score_unflattened(model, alone, examples)
    else:
        sums = score(flat, alone, examples)
    return float(sum(each[LOSS] for each in sums.values())) / sum(example.labelled for example in examples)
