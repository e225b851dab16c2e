"""Merge a run's adapter into its base, one layer at a time, and check the result against the adapter."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import get_max_memory
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.utils.integrations import dequantize_module_weight
from safetensors import SafetensorError
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.pytorch_utils import Conv1D

from hf_ext.answers.held_out import held_out_rows
from hf_ext.export.base_files import Origin, origin_of_run
from hf_ext.export.card import write_card
from hf_ext.export.final import describe_model
from hf_ext.export.merge_check import MergeCheck, sample_answers
from hf_ext.export.weights import stored_tensors, write_weights
from hf_ext.model.pretrained import load_config
from hf_ext.model.quantize import EXPANDED, stored_as
from hf_ext.model.quantized_experts import quantized_stacks
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.owned import replacing_folder
from hf_ext.outputs.trained import (
    as_trained,
    load_adapted,
    load_whole,
    model_arguments,
    require_same_base,
    saved_tokenizer,
)
from hf_ext.recipe.fields import ModelArguments
from hf_ext.step.fast_step import example_losses, mean_loss
from hf_ext.step.memory.budget import MB, peak_bytes
from hf_ext.step.probe import for_scoring
from hf_ext.system.console import say
from hf_ext.system.errors import RunError, UserError
from hf_ext.system.heap import release_memory

SHARDS_IN_BUDGET = 16  # A shard is held while it is written, and again while it is read back.


class _Diverged(RunError):
    pass


def lock_and_merge(run: OutputFolder, base: str | None) -> Path:
    """`hf-ext merge`. A run that merges holds the lock already."""
    with run.taken():
        return merge(run, base)


def require_mergeable(model: ModelArguments) -> None:
    if (method := stored_as(load_config(model))) not in (None, "bitsandbytes", *EXPANDED):
        raise UserError(
            f"{model.model_name_or_path} is quantized with {method}, so no adapter can be merged into it. "
            "Use the adapter as it is, with merge off, or train on the unquantized model."
        )


def merge(output_dir: str | Path | OutputFolder, base: str | None = None) -> Path:
    """Write `merged/` and add `merged_eval_loss` to metrics.json. `base` overrides the recipe's `merge_base`.

    One process calls this, once training is over.
    """
    run = OutputFolder(output_dir)
    arguments = model_arguments(run)
    settings, record = run.read_recipe(), run.read_run()
    base = asked = base or settings.get("merge_base", "dequantized")
    if arguments.finetune_type == "full":
        raise UserError(f"{run.path} has no adapter to merge: {run.final} is already a whole model.")
    require_same_base(run)
    require_mergeable(arguments)
    config = load_config(arguments)
    if stored_as(config) == "bitsandbytes" or arguments.finetune_type != "qlora":  # There is only one base.
        base = "dequantized" if stored_as(config) else "original"
    unset_hf_deepspeed_config()  # After ZeRO-3, from_pretrained would wait for the other ranks to take their shards.

    tokenizer, origin = saved_tokenizer(run.final, arguments), origin_of_run(arguments, settings, record)
    rows = held_out_rows(run)
    answers = sample_answers(rows, tokenizer, record.data["max_length"])
    supervised = settings.get("objective") in (None, "sft")  # Another's held-out loss is not of tokens.
    budget = (settings.get("max_memory_MB") or 0) * MB
    # Some models need fp16's precision (Pythia) and some bf16's range, so the other is tried if the first fails.
    dtypes = [torch.float16, torch.bfloat16] if config.dtype == torch.float16 else [torch.bfloat16, torch.float16]
    faults: list[str] = []
    for dtype in dtypes:
        try:
            with replacing_folder(run.merged) as draft:
                # In the checkpoint's own type and on the CPU, the base stays mapped from its files.
                options = as_trained(run) if base == "dequantized" else {"dtype": "auto"}
                if faults:
                    release_memory()
                adapted = load_adapted(run, tokenizer, **options)
                check = MergeCheck(adapted, answers)
                _write(adapted, tokenizer, origin, draft, dtype, budget)
                del adapted
                loss = _checked_loss(run, draft, check, rows if supervised else [], budget)
                # merged/ is about to change, so no repo holds it, and a kill from here on leaves the merge owed.
                pushed = {repo: held for repo, held in run.read_run().pushed_to.items() if held != run.merged.name}
                run.update_run(merged_with=None, pushed_to=pushed)
            break
        except _Diverged as fault:
            faults.append(str(fault))
        except (OSError, SafetensorError) as error:
            raise RunError(f"{run.merged} could not be written: {error}. Make room, and run hf-ext merge.") from error
    else:
        raise RunError(f"{run.merged} was not written: {' and '.join(faults)}. Use the adapter in {run.final}.")

    run.update_metrics({"merged_eval_loss": loss, "merge_base": base})
    if (peak := run.read_metrics().get("peak_memory_MB")) is not None:
        on_gpu = not record.hardware["devices"].startswith("CPU")
        run.update_metrics({"peak_memory_MB": max(peak, round(peak_bytes(on_gpu) / MB))})
    if loss is not None and (own := run.read_metrics().get("eval_loss")) is not None:
        say(f"Held-out loss: {own:.4f} with the adapter, {loss:.4f} merged into the {base} base.")
    write_card(run.path)
    run.update_run(merged_with=asked)
    return run.merged


@torch.no_grad()
def _write(adapted: Any, tokenizer: Any, origin: Origin, folder: Path, dtype: torch.dtype, budget: int) -> None:
    model = adapted.get_base_model()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(embedding, LoraLayer) or isinstance(head, LoraLayer):
        # Each gets its own update, which a shared matrix would pass to the other.
        head = head.get_base_layer() if isinstance(head, LoraLayer) else head
        head.weight = torch.nn.Parameter(head.weight.clone())
    # PEFT would merge all layers at once, round twice, and quantize QLoRA's result again. So the linear ones and the
    # experts, which are nearly all of the model, are taken out and merged as they are written. PEFT does the rest.
    updates = {}
    for name, layer in reversed(list(model.named_modules())):  # The wrappers of one layer's experts lie in each other.
        if isinstance(layer, ParamWrapper) or _is_plain_linear(layer):
            updates[layer.get_base_layer(), getattr(layer, "parameter_name", "weight")] = layer
            model.set_submodule(name, layer.get_base_layer())
    model = adapted.merge_and_unload()
    if getattr(model, "is_quantized", False) and model.hf_quantizer.pre_quantized:
        model._weight_conversions = None  # How quantized files were read cannot be reversed; the default layout serves.
    room = None if torch.cuda.is_available() else budget // SHARDS_IN_BUDGET  # On a GPU the budget is the device's.
    write_weights(model, _merged_tensors(model, updates, dtype), folder, origin.weights, dtype, room)
    describe_model(model, tokenizer, folder, dtype, origin)


def _is_plain_linear(layer: torch.nn.Module) -> bool:
    if not isinstance(layer, LoraLayer) or "default" not in layer.lora_A:
        return False
    known_variant = layer.use_dora["default"] or "default" not in layer.lora_variant
    return isinstance(layer.lora_A["default"], torch.nn.Linear) and known_variant and not layer.lora_bias["default"]


def _merged_tensors(model: Any, updates: dict[Any, Any], dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for name, tensor in stored_tensors(model).items():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        if attribute == "weight":
            tensor = dequantize_module_weight(module)
        elif stack := quantized_stacks(module).get(attribute):
            tensor = stack.read()
        if (module, attribute) in updates:
            exact = _with_update(tensor.float(), updates[module, attribute])
            on_the_grid = torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
            tensor = _rounded_at_random(exact, dtype, generator) if on_the_grid else exact
        if attribute == "weight" and getattr(module, "source_cls", None) is Conv1D:
            tensor = tensor.T  # It was transposed to be quantized as a linear layer.
        if tensor.is_floating_point() and not any(part in name for part in model._keep_in_fp32_modules_strict or ()):
            tensor = tensor.to(dtype)
        yield name, tensor.detach().cpu()


def _with_update(weight: torch.Tensor, layer: Any) -> torch.Tensor:
    merged = weight + layer.get_delta_weight("default")
    if layer.use_dora["default"]:
        inputs = 0 if isinstance(layer.get_base_layer(), Conv1D) else 1
        magnitude = layer.lora_magnitude_vector["default"].weight
        merged *= (magnitude / merged.norm(dim=inputs)).unsqueeze(inputs)
    return merged


def _rounded_at_random(exact: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Round up or down with the odds that keep the mean.

    On a base whose values `dtype` holds exactly, rounding to the nearest would undo every update of under half a step.
    """
    step = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)  # in units of float32's last bit
    bits = torch.randint(step, exact.shape, dtype=torch.int32, generator=generator).to(exact.device)
    return bits.add_(exact.view(torch.int32)).bitwise_and_(-step).view(torch.float32)


def _checked_loss(run: OutputFolder, folder: Path, check: MergeCheck, rows: list[Any], budget: int) -> float | None:
    """The held-out loss of the model as read back, once it predicts what the adapter did."""
    release_memory()
    arguments = model_arguments(run)
    merged = load_whole(folder, arguments, device_map="cpu")
    exact = check.predict(merged, exactly=True)
    if share := check.share_lost(exact):  # No other type would mend that, though a coarser one might hide it.
        fault = f"it has lost {share:.0%} of the adapter's effect"
        raise RunError(f"{run.merged} was not written: {fault}. Use the adapter in {run.final}.")
    if gpus := range(torch.cuda.device_count()):  # What does not fit, with room to compute in, stays on the host.
        limits = dict.fromkeys(gpus, budget * 2 // 3) if budget else {}
        merged = load_whole(folder, arguments, max_memory=get_max_memory() | limits)
    if gap := check.fault_in(exact, check.predict(merged, exactly=False)):
        raise _Diverged(f"in {str(merged.dtype).removeprefix('torch.')} {gap}")
    return mean_loss(example_losses(for_scoring(merged), rows)) if rows else None
