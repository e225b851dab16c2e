"""Score a model on a finished run's held-out rows, in one process and without a Trainer."""

from typing import Any

import torch

from hf_ext.console import say
from hf_ext.data import prepare_data
from hf_ext.errors import RunError
from hf_ext.model.pretrained import load_tokenizer
from hf_ext.outputs.folder import OutputFolder
from hf_ext.recipe import load_recipe


def held_out_rows(run: OutputFolder) -> list[Any]:
    """The rows behind the run's `eval_loss`. There are none if its data has gone or changed."""
    if run.read_metrics().get("eval_loss") is None:
        return []
    record = run.read_run()
    try:
        recipe = load_recipe([str(run.recipe)])
        data = prepare_data(
            recipe.data,
            load_tokenizer(recipe.model),
            max_length=record.data["max_length"],
            seed=recipe.data_seed,
            cache_dir=recipe.model.cache_dir,
        )
    except RunError as error:
        say(f"The held-out loss is not measured, since the run's data cannot be read. {error}")
        return []
    if data.fingerprint != record.data_fingerprint:
        say("The held-out loss is not measured, since the data, or the way it is prepared, has changed.")
        return []
    return [row for source in data.eval.values() for row in source]


@torch.no_grad()
def predictions(model: Any, input_ids: list[int]) -> torch.Tensor:
    """Log-probabilities [tokens, vocabulary], on the CPU."""
    logits = model(input_ids=torch.tensor([input_ids], device=model.device), use_cache=False).logits
    return logits[0].float().log_softmax(-1).cpu()


@torch.no_grad()
def mean_loss(model: Any, rows: list[Any]) -> float:
    """Weighted by labelled tokens, as `eval_loss` is."""
    total, count = 0.0, 0
    for row in rows:
        input_ids, labels = (torch.tensor(row[key], device=model.device) for key in ("input_ids", "labels"))
        logits = model(input_ids=input_ids[None], use_cache=False).logits[0, :-1].to(labels.device)
        scored = labels[1:] != -100
        total += torch.nn.functional.cross_entropy(logits[scored].float(), labels[1:][scored], reduction="sum").item()
        count += int(scored.sum())
    return total / count
