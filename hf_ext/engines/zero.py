"""DeepSpeed's configuration: the bundled files, and a user's own held against the recipe."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from hf_ext.engines.config_file import read_object
from hf_ext.system.bundled import DS_CONFIGS
from hf_ext.system.errors import UserError

_GATHER = "stage3_gather_16bit_weights_on_model_save"
# Prefetching runs ahead up to the first. The second keeps a checkpointed layer from its replay to its backward pass.
GATHERED_LAYERS = {"max_live_parameters": 1.5, "max_reuse_distance": 2}
_SCHEDULES = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine",),
}


def deepspeed_file(name: str) -> str:
    """The path for a bundled name such as `zero3` or `ds_configs/zero3.json`. Anything else is returned as it is."""
    bundled = {
        spelling: str(path)
        for path in DS_CONFIGS.glob("*.json")
        for spelling in (path.stem, path.name, f"ds_configs/{path.name}")
    }
    return bundled[name] if name in bundled and not Path(name).is_file() else name


def read_deepspeed(value: str | Mapping[str, Any]) -> dict[str, Any]:
    """A private copy of the configuration that the recipe's `deepspeed` names or holds."""
    if isinstance(value, str) and not Path(value := deepspeed_file(value)).is_file():
        names = ", ".join(sorted(path.stem for path in DS_CONFIGS.glob("*.json")))
        raise UserError(f'deepspeed "{value}": there is no such file. Name a JSON file or one of {names}.')
    return read_object("deepspeed", value)


def lasting_settings(value: str | Mapping[str, Any]) -> dict[str, Any]:
    """What a resumed run must keep. Sizes of buckets and the like may be tuned, and the rest follows the recipe."""
    zero = read_deepspeed(value).get("zero_optimization", {})
    offload = {key: zero.get(key, {}).get("device", "none") for key in ("offload_optimizer", "offload_param")}
    return {"stage": zero.get("stage", 0), **offload, **stated_precision(read_deepspeed(value))}


def stated_precision(config: Mapping[str, Any]) -> dict[str, bool]:
    """The values of bf16 and fp16 that the configuration does not leave to the recipe."""
    values = {key: config.get(key, {}).get("enabled", "auto") for key in ("bf16", "fp16")}
    return {key: value for key, value in values.items() if value != "auto"}


def reconcile(config: dict[str, Any], name: str, training: Mapping[str, Any], processes: int | None) -> dict[str, Any]:
    """Refuse what contradicts `training`, whose defaults are filled in, and leave all else of that kind to Trainer.

    With `processes` None, no launcher is running, so the batch that the file was written for is unknown.
    """
    if conflicts := list(_conflicts(config, training, processes)):
        raise UserError("\n  ".join([f"deepspeed {name} contradicts the recipe:", *conflicts]))
    # An optimizer that agrees with the recipe's gives way to it, which also spares biases and norms from decay.
    config.pop("optimizer", None)
    config.pop("scheduler", None)
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    for key in (
        "gradient_accumulation_steps",
        "gradient_clipping",
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
    ):
        config[key] = "auto"
    for key in ("bf16", "fp16"):
        config[key] = {**config.get(key, {}), "enabled": "auto"}
    zero = config.setdefault("zero_optimization", {"stage": 0})
    # Without either, ZeRO-1 and 2 would apply a gradient that is not finite.
    config["bf16"]["check_grad_overflow"] = True
    zero.pop("compute_grad_norm", None)
    if zero.get("stage") == 3:
        # "auto" would mean false, and a saved model without weights.
        zero[_GATHER] = True
    return config


def limit_gathered(config: dict[str, Any], model: nn.Module) -> None:
    """Size the limits that a ZeRO-3 `config` leaves open by the model's layers. DeepSpeed's own are 1e9 weights."""
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    sizes = [sum(getattr(p, "ds_numel", p.numel()) for p in layer.parameters()) for stack in stacks for layer in stack]
    zero = config["zero_optimization"]
    for key, layers in GATHERED_LAYERS.items():
        if sizes and key not in zero:
            zero.setdefault(f"stage3_{key}", int(layers * max(sizes)))


def _is_recipes_schedule(scheduler: Mapping[str, Any], training: Mapping[str, Any]) -> bool:
    ours = {"warmup_min_lr": 0, "warmup_max_lr": training["learning_rate"], "warmup_type": "linear"}
    ours |= {"warmup_num_steps": training["warmup_steps"], "total_num_steps": training["max_steps"]}
    same_kind = training["lr_scheduler_type"] in _SCHEDULES.get(scheduler.get("type", ""), ())
    return same_kind and all(value in ("auto", ours.get(key)) for key, value in scheduler.get("params", {}).items())


def _conflicts(config: Mapping[str, Any], training: Mapping[str, Any], processes: int | None) -> Iterator[str]:
    if "scheduler" in config and not _is_recipes_schedule(config["scheduler"], training):
        yield (
            f"its scheduler {config['scheduler'].get('type')} would replace lr_scheduler_type "
            f'"{training["lr_scheduler_type"]}". Remove "scheduler".'
        )
    optim, optimizer = training["optim"], config.get("optimizer", {})
    adamw = optim in ("adamw_torch", "adamw_torch_fused")
    params = optimizer.get("params", {})
    # DeepSpeed's "Adam" is AdamW unless told otherwise.
    same = adamw and str(optimizer.get("type")).lower() in ("adam", "adamw") and params.get("adam_w_mode", True)
    if optimizer and not same:
        yield f'its optimizer {optimizer.get("type")} would replace optim "{optim}". Remove "optimizer".'
    if config.get("zero_force_ds_cpu_optimizer") and not adamw:
        yield f'zero_force_ds_cpu_optimizer would replace optim "{optim}" with Adam. Set it to false.'
    if config.get("zero_optimization", {}).get(_GATHER) is False:
        yield f"{_GATHER} is false, so a saved model would hold no weights. Set it to true."

    batch, accumulation = training["per_device_train_batch_size"], training["gradient_accumulation_steps"]
    pairs = [
        ("optimizer.params.lr", params.get("lr"), "learning_rate", training["learning_rate"]),
        ("optimizer.params.eps", params.get("eps"), "adam_epsilon", training["adam_epsilon"]),
        ("optimizer.params.weight_decay", params.get("weight_decay"), "weight_decay", training["weight_decay"]),
        ("optimizer.params.betas", params.get("betas"), "betas", [training["adam_beta1"], training["adam_beta2"]]),
        ("gradient_clipping", config.get("gradient_clipping"), "max_grad_norm", training["max_grad_norm"]),
        ("gradient_accumulation_steps", config.get("gradient_accumulation_steps"), "accumulation", accumulation),
        ("train_micro_batch_size_per_gpu", config.get("train_micro_batch_size_per_gpu"), "batch size", batch),
        *((f"{key}.enabled", on, key, training.get(key, on)) for key, on in stated_precision(config).items()),
    ]
    if processes is not None:
        pairs.append(
            ("train_batch_size", config.get("train_batch_size"), "step size", batch * accumulation * processes)
        )
    for its_key, its_value, our_key, our_value in pairs:
        if its_value not in (None, "auto", our_value):
            yield (
                f"{its_key} is {json.dumps(its_value)}, but the recipe's {our_key} is {json.dumps(our_value)}. "
                'Set it to "auto".'
            )
