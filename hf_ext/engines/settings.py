"""Turn a recipe into the keywords of TrainingArguments, for this machine and launcher."""

import dataclasses
import importlib.util
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers

from hf_ext.engines.configs import allow_fsdp_on_cpu, read_deepspeed, reconcile, set_up_fsdp, stated_precision
from hf_ext.engines.devices import find_device, join_ranks
from hf_ext.model.precision import choose_precision
from hf_ext.model.pretrained import load_config
from hf_ext.model.quantize import import_bitsandbytes_offline
from hf_ext.recipe.fields import ModelArguments, Recipe
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.system.kernel_caches import bound_kernel_caches
from hf_ext.system.launcher import is_launched, rank_count
from hf_ext.system.ranks import gather, however_long

# The fast step cuts its own micro-batches. This bounds the memory of a model that needs the stock step.
LARGEST_BATCH = 4


def settle_settings(recipe: Recipe, rows: Iterable[Mapping[str, Any]] = ()) -> dict[str, Any]:
    """`machine_settings` in full, with the process group started. Every rank calls this, before loading the model.

    The first few of the training `rows` decide an automatic precision.
    """
    settings = machine_settings(recipe)
    if settings.get("max_memory_MB"):
        bound_kernel_caches()  # before the trial of the precision
    device = find_device(settings)
    join_ranks(settings)
    if "bf16" not in settings:
        # Ranks on unlike hardware may choose differently. All of them have fp32.
        with however_long():
            choice = choose_precision(recipe.model, rows, device)
        choices = set(gather(choice))
        settings.update(bf16=choices == {torch.bfloat16}, fp16=choices == {torch.float16})
    if recipe.model.dtype == "float16" and recipe.model.finetune_type == "full" and not settings.get("deepspeed"):
        raise UserError('Updates to float16 weights underflow. Remove dtype, or set it to "bfloat16".')
    if settings.get("deepspeed") or any(word in settings.get("optim", "") for word in ("bit", "bnb", "paged")):
        import_bitsandbytes_offline()
    if settings.get("optim") == "adam_torch":
        settings["optim"] = "adamw_torch"  # optimizer_override replaces it
    if is_launched():
        _fit_engine_to_model(settings, recipe.model)
    if settings.get("fsdp") and device.type == "cpu":
        allow_fsdp_on_cpu(settings)
    return settings


def machine_settings(recipe: Recipe) -> dict[str, Any]:
    """`recipe.training` fitted to the hardware and the launcher, with a line for each change. It starts nothing.

    bf16 and fp16 are both present, or both absent and left to `choose_precision`.
    """
    settings = {**_accelerate_launch_settings(recipe.training), **recipe.training}
    device, processes = find_device(settings), rank_count()
    if device.type == "cpu":
        settings["use_cpu"] = True
    if recipe.run.scale_lr_by_processes:
        settings["learning_rate"] = _with_defaults(settings)["learning_rate"] * processes
    if recipe.run.examples_per_step:
        share = math.ceil(recipe.run.examples_per_step / processes)
        even = max(size for size in range(1, LARGEST_BATCH + 1) if share % size == 0)
        batch = min(share, settings.get("per_device_train_batch_size", even))
        settings.update(per_device_train_batch_size=batch, gradient_accumulation_steps=math.ceil(share / batch))
    if settings.get("deepspeed"):
        _set_up_deepspeed(settings, processes)
    if settings.get("fsdp"):
        set_up_fsdp(settings)
    _drop_what_is_lacking(settings, device)
    return _with_both_precisions(settings)


def examples_per_step(recipe: Recipe, settings: Mapping[str, Any]) -> int:
    """The examples of an optimizer step over all ranks. Batch x accumulation x ranks may round the recipe's up."""
    share = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
    return recipe.run.examples_per_step or share * rank_count()


def optimizer_override(recipe: Recipe, args: Any) -> tuple[type, dict[str, Any]] | None:
    """Trainer's `optimizer_cls_and_kwargs`, for the one optimizer that it has no name for."""
    if recipe.training.get("optim") != "adam_torch":
        return None
    betas = (args.adam_beta1, args.adam_beta2)
    return torch.optim.Adam, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon, "fused": True}


def _with_both_precisions(settings: dict[str, Any]) -> dict[str, Any]:
    return {"bf16": False, "fp16": False, **settings} if {"bf16", "fp16"} & set(settings) else settings


def _with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    fields = dataclasses.fields(transformers.TrainingArguments)
    return {**{field.name: field.default for field in fields if field.name not in ("bf16", "fp16")}, **settings}


def _accelerate_launch_settings(training: Mapping[str, Any]) -> dict[str, Any]:
    """The precision and engine of `accelerate launch`'s own configuration, where the recipe names none."""
    env, settings = os.environ, dict[str, Any]()
    if env.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16") and not {"bf16", "fp16"} & set(training):
        settings[env["ACCELERATE_MIXED_PRECISION"]] = True
    if training.get("deepspeed") or training.get("fsdp") or not is_launched():
        return settings
    if env.get("ACCELERATE_USE_FSDP") == "true":
        offload = env.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true"
        settings.update(fsdp=True, fsdp_config={"cpu_offload": offload})
    elif env.get("ACCELERATE_USE_DEEPSPEED") == "true":
        stage = int(env.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2"))
        offload = stage > 1 and env.get("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "none") != "none"
        settings["deepspeed"] = env.get(
            "ACCELERATE_DEEPSPEED_CONFIG_FILE", f"zero{max(1, stage)}{'_offload' * offload}"
        )
    return settings


def _set_up_deepspeed(settings: dict[str, Any], processes: int) -> None:
    value = settings.pop("deepspeed")
    config = read_deepspeed(value)
    precision = stated_precision(config)
    name = f'"{value}"' if isinstance(value, str) else "in the recipe"
    config = reconcile(
        config, name, _with_defaults(_with_both_precisions(settings)), processes if is_launched() else None
    )
    if not {"bf16", "fp16"} & set(settings) and (any(precision.values()) or len(precision) == 2):
        settings.update(precision)
    if not is_launched():
        say("DeepSpeed needs a launcher, so one process trains without it. To use it: deepspeed --module hf_ext.run")
    elif importlib.util.find_spec("deepspeed") is None:
        raise UserError('The recipe sets deepspeed, which is not installed. Run: pip install "hf_ext[deepspeed]"')
    else:
        settings["deepspeed"] = config


def _drop_what_is_lacking(settings: dict[str, Any], device: torch.device) -> None:
    before_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    lacking = {
        "fp16": device.type == "cpu",
        "bf16": before_ampere,
        "tf32": device.type != "cuda" or before_ampere,
    }
    here = "a CPU" if device.type == "cpu" else "this GPU"
    for key in (key for key, lacks in lacking.items() if lacks and settings.get(key)):
        del settings[key]
        if key in ("bf16", "fp16"):
            settings.pop("bf16" if key == "fp16" else "fp16", None)
            say(f"{key} is not available on {here}, so the precision is chosen automatically.")
        else:
            say(f"{key} is not available on {here}, so it is off.")
    if device.type == "cpu" and settings.get("fsdp") and settings["fsdp_config"].pop("cpu_offload", False):
        say("FSDP's cpu_offload is not available on a CPU, so it is off.")
    if device.type == "cpu" and settings.get("ddp_backend") not in (None, "gloo"):
        say(f"ddp_backend {settings.pop('ddp_backend')} is not available on a CPU, so gloo is used.")


def _fit_engine_to_model(settings: dict[str, Any], model: ModelArguments) -> None:
    config = load_config(model)
    settings.setdefault("ddp_find_unused_parameters", _may_leave_weights_unused(config))
    if settings.get("fsdp"):
        # Accelerate ties the embeddings again after handing out rank 0's weights, which fails once PEFT wraps them.
        tied_adapter = model.finetune_type != "full" and getattr(config, "tie_word_embeddings", False)
        settings["fsdp_config"].setdefault("cpu_ram_efficient_loading", not tied_adapter)


def _may_leave_weights_unused(config: Any) -> bool:
    """Whether DDP must search each pass's graph for them: under experts, dropped layers, towers or indexers."""
    signs = ("expert", "layerdrop", "cross_attention", "vision", "audio", "index", "kv_shared")
    return any(value and any(sign in key for sign in signs) for key, value in config.to_dict().items()) or (
        config.get_text_config() is not config
    )
