"""`hf-ext eval`: a trained model's loss, perplexity and token accuracy beside its base's."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from rich import box
from rich.table import Column, Table
from transformers import AutoTokenizer

from hf_ext.answers.held_out import held_out_rows
from hf_ext.commands.terminal import plain_console
from hf_ext.data import prepare_data
from hf_ext.engines.devices import find_device
from hf_ext.model.build import load_model
from hf_ext.model.precision import NAMES, native_dtypes
from hf_ext.model.pretrained import context_length, load_config, load_tokenizer
from hf_ext.model.quantize import keep_bias_in_fp32
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import load_trained, model_arguments, require_same_base
from hf_ext.recipe.load import resolve_recipe
from hf_ext.recipe.reading import Layer
from hf_ext.recipe.values import as_written
from hf_ext.step.fast_step import mean_loss
from hf_ext.system.console import printable, say
from hf_ext.system.errors import UserError
from hf_ext.system.heap import release_memory
from hf_ext.trainer import Trainer, TrainingArguments


@dataclass(frozen=True)
class Score:
    """Means over the tokens that training would train."""

    examples: int
    tokens: int
    loss: float
    perplexity: float
    accuracy: float


def evaluate(run: OutputFolder, as_json: bool, eval_subset: int | None, **data_keys: Any) -> None:
    start = replace(model_arguments(run), adapter_name_or_path=None)
    data_keys = {key: value for key, value in data_keys.items() if value is not None}
    if data_keys and "dataset" not in data_keys:
        raise UserError(f"--{min(data_keys)} describes new data, so it needs --dataset.")
    require_same_base(run)
    tokenizer = AutoTokenizer.from_pretrained(run.final, trust_remote_code=start.trust_remote_code)
    own = load_tokenizer(start, trained=True)
    tokenizer.eos_token = own.eos_token  # Texts end as they did in training; final/ has the end of a turn as EOS.
    sources = (
        _new_data(run, tokenizer, eval_subset, data_keys)
        if data_keys
        else {"held out": held_out_rows(run)[:eval_subset]}
    )
    if not all(map(len, sources.values())):
        raise UserError(f"{run.path} has no held-out rows to score. Name some data with --dataset.")

    args = _arguments(run)
    trained = _scores(_load_as_saved(run), args, sources)
    release_memory()  # One model at a time.
    base = _scores(load_model(start, tokenizer, args), args, sources)
    if as_json:
        both = {name: {"base": asdict(base[name]), "trained": asdict(trained[name])} for name in sources}
        print(json.dumps(both, indent=2))
    else:
        _show(base, trained)


def _new_data(run: OutputFolder, tokenizer: Any, subset: int | None, keys: dict[str, Any]) -> dict[str, Any]:
    """Each source whole, under the run's template, length and masking."""
    settings = run.read_recipe()
    record = run.read_run()
    prompting = record.data.get("prompting") or {}
    inherited = {"max_length": record.data["max_length"], "eval_size": 0, "model_name_or_path": str(run.final)}
    inherited |= {key: settings.get(key) for key in ("train_on", "objective")}
    inherited |= {key: prompting.get(key) for key in ("system_prompt", "chat_template_kwargs")}
    if not keys.keys() & {"columns", "dataset_format"}:
        inherited |= {key: prompting.get(key) for key in ("prompt_template", "answer_template")}
        inherited["columns"] = settings.get("columns")
    stored = as_written({key: value for key, value in inherited.items() if value not in (None, {})})
    recipe = resolve_recipe([Layer("command line", None, stored | keys)])
    length = min(filter(None, [recipe.data.max_length, context_length(load_config(model_arguments(run)))]))
    sources: dict[str, Any] = {}
    vocabulary = len(tokenizer)
    for source in recipe.data.sources:
        own = replace(recipe.data, dataset=replace(source, weight=1.0), train_subset=subset)
        data = prepare_data(
            own, tokenizer, max_length=length, seed=recipe.data_seed, cache_dir=settings.get("cache_dir"), to_score=True
        )
        if len(tokenizer) > vocabulary:
            raise UserError(
                f"{source.path} holds conversations, and {run.path} was trained without a chat template. "
                "Score it on plain text."
            )
        for note in data.summary.notes:
            say(note)
        name = data.summary.sources[0].name
        sources[f"{name} ({len(sources) + 1})" if name in sources else name] = data.train
    return sources


def _arguments(run: OutputFolder) -> Any:
    """The run's precision, where this machine has it. It decides how a frozen base is held; scoring is in fp32."""
    device = find_device({})
    precision = run.read_run().hardware["precision"]
    native = {precision: True} if precision in map(NAMES.get, native_dtypes(device)) else {}
    seed = run.read_recipe().get("seed", 42)
    return TrainingArguments(output_dir=str(run.path), use_cpu=device.type == "cpu", seed=seed, **native)


def _load_as_saved(run: OutputFolder) -> Any:
    """On a 16-bit base, PEFT rounds the whole modules, token rows and biases that an adapter has trained."""
    model = load_trained(run)[0]
    if isinstance(model, PeftModel):
        saved = {tensor.data_ptr() for tensor in get_peft_model_state_dict(model, save_embedding_layers=False).values()}
        owners = [m for m in model.modules() if any(p.data_ptr() in saved for p in m.parameters(recurse=False))]
        for module in owners:
            for parameter in module.parameters(recurse=False):
                if parameter.data_ptr() in saved or parameter.ndim == 1:  # A norm's weight needs the type of its bias.
                    parameter.data = parameter.data.float()
            keep_bias_in_fp32(module)
        set_peft_model_state_dict(model, load_peft_weights(str(run.final), "cpu"))
    return model


def _scores(model: Any, args: Any, sources: dict[str, Any]) -> dict[str, Score]:
    trainer = Trainer(model=model, args=args)
    scores = {}
    for name, rows in sources.items():
        losses = trainer.example_losses(rows)
        tokens = sum(each.labelled for each in losses)
        loss, correct = mean_loss(losses), sum(each.correct for each in losses)
        scores[name] = Score(len(losses), tokens, loss, torch.tensor(loss).exp().item(), correct / tokens)
    return scores


def _show(base: dict[str, Score], trained: dict[str, Score]) -> None:
    figures = (Column(title, justify="right") for title in ("Loss", "Perplexity", "Token accuracy"))
    table = Table(Column("Data", overflow="fold"), "Model", *figures, box=box.SIMPLE_HEAD, show_edge=False)
    for name in base:
        size = f"{base[name].examples:,} example{'s' * (base[name].examples > 1)}, {base[name].tokens:,} tokens"
        for about, label, score in ((printable(name), "base", base[name]), (size, "trained", trained[name])):
            table.add_row(about, label, f"{score.loss:.3f}", f"{score.perplexity:,.2f}", f"{score.accuracy:.1%}")
    plain_console().print(table)
