"""DeepSpeed's and FSDP2's own configurations: the bundled files, and a user's held against the recipe."""

import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from accelerate import DistributedType, PartialState
from torch import nn

from hf_ext.recipe.catalog import DS_CONFIGS
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.system.launcher import is_launched

_GATHER = "stage3_gather_16bit_weights_on_model_save"
# Prefetching runs ahead up to the first. The second keeps a checkpointed layer from its replay to its backward pass.
GATHERED_LAYERS = {"max_live_parameters": 1.5, "max_reuse_distance": 2}
_SCHEDULES = {
    "WarmupLR": ("constant", "constant_with_warmup"),
    "WarmupDecayLR": ("linear",),
    "WarmupCosineLR": ("cosine",),
}
# What Trainer reads for FSDP2. It passes over any other key in silence.
FSDP_KEYS = (
    "activation_checkpointing",
    "auto_wrap_policy",
    "cpu_offload",
    "cpu_ram_efficient_loading",
    "min_num_params",
    "reshard_after_forward",
    "state_dict_type",
    "transformer_layer_cls_to_wrap",
    "version",
)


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


def set_up_fsdp(settings: dict[str, Any]) -> None:
    """Check `fsdp_config`, and take FSDP out of `settings` if there is no launcher."""
    given = read_object("fsdp_config", settings.pop("fsdp_config", None) or {})
    config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
    if unknown := sorted(set(config) - set(FSDP_KEYS)):
        raise UserError(f'fsdp_config: FSDP2 has no setting "{unknown[0]}". It has: {", ".join(FSDP_KEYS)}.')
    if str(config.get("version", 2)) != "2":
        raise UserError('fsdp_config: recipes run on FSDP2. Remove "version".')
    # Accelerate's own checkpointing draws new dropout masks for the backward pass, so the model's is used.
    if str(config.pop("activation_checkpointing", False)).lower() == "true":
        settings["activation_checkpointing"] = True
    if is_launched():
        settings["fsdp_config"] = config
    else:
        del settings["fsdp"]
        say("FSDP needs a launcher, so one process trains without it. To use it: torchrun -m hf_ext.run")


def allow_fsdp_on_cpu(settings: dict[str, Any]) -> None:
    """FSDP2 runs on gloo, but Accelerate silently uses DDP unless it believes that the ranks have accelerators."""
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    settings["accelerator_config"] = {"use_configured_state": True}


def read_object(key: str, value: str | Mapping[str, Any]) -> dict[str, Any]:
    """A private copy of `value`, or of the JSON object in the file that it names."""
    if not isinstance(value, str):
        return copy.deepcopy(dict(value))
    try:
        config = json.loads(Path(value).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f'{key} "{value}" cannot be read as JSON: {error}.') from error
    if not isinstance(config, dict):
        raise UserError(f'{key} "{value}" must hold one JSON object.')
    return config
