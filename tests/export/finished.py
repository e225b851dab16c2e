"""The output folder of a finished run, made without the cost of training: the trained weights are drawn at random."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import torch
from transformers import TrainingArguments

from hf_ext.data.prepare import prepare_data
from hf_ext.export.base_files import origin_of_run
from hf_ext.export.card import write_card
from hf_ext.export.final import export_final
from hf_ext.model.build import load_model
from hf_ext.model.pretrained import load_tokenizer
from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.recipe.load import load_recipe


@torch.no_grad()
def disturb(model, size=0.05):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(size * torch.randn_like(parameter))
    return model.eval()


@torch.no_grad()
def logits_of(model, tokenizer):
    """On a row that ends in the newest token."""
    input_ids = torch.tensor([[*range(3, 35), len(tokenizer) - 1, 5]], device=model.device)
    return model(input_ids=input_ids).logits[0].float().cpu()


def finished_run(path, model_dir, chat_file, bf16=False, use_cpu=True, **keys):
    """Returns the folder, and the model and tokenizer as they were at the end of training."""
    path.mkdir(parents=True, exist_ok=True)
    run = OutputFolder(path)
    run.recipe.write_text(json.dumps({"model_name_or_path": str(model_dir), "dataset": str(chat_file), **keys}))
    recipe = load_recipe([str(run.recipe)])
    tokenizer = load_tokenizer(recipe.model)
    length = recipe.data.max_length or 256
    data = prepare_data(recipe.data, tokenizer, max_length=length, seed=recipe.data_seed, cache_dir=None)
    args = TrainingArguments(path, use_cpu=use_cpu, bf16=bf16, report_to=[])
    model = disturb(load_model(recipe.model, tokenizer, args))
    run.write_recipe(recipe.settings)
    hardware = {"precision": "bf16" if bf16 else "fp32", "devices": args.device.type.upper()}
    run.write_run(
        RunRecord(
            run_id="1",
            name="tiny",
            data_fingerprint=data.fingerprint,
            data=asdict(data.summary),
            hardware=hardware,
            trained=True,
            knows_parts=True,
            lists_files=True,
            unexpanded=recipe.unexpanded,
        )
    )
    origin = origin_of_run(recipe.model, recipe.settings, run.read_run())
    export_final(SimpleNamespace(model=model, args=args), tokenizer, run.final, data.stop_token_ids, origin)
    if rows := [row for source in data.eval.values() for row in source]:
        batches = [
            {key: torch.tensor([row[key]], device=model.device) for key in ("input_ids", "labels")} for row in rows
        ]
        counts = [int((batch["labels"][0, 1:] != -100).sum()) for batch in batches]
        with torch.no_grad():
            losses = [model(**batch).loss.item() * count for batch, count in zip(batches, counts, strict=True)]
        run.update_metrics({"eval_loss": sum(losses) / sum(counts)})
    write_card(path)
    return run, model, tokenizer
