"""Read from a Trainer what the step needs to know: whether it may run, and how much work it will be given."""

import re
from collections.abc import Mapping
from typing import Any

import datasets
import numpy as np
import pyarrow.compute
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor

from hf_ext.engines.configs import GATHERED_LAYERS
from hf_ext.step.hooks import is_from_libraries
from hf_ext.step.memory.footprint import Footprint, Workload
from hf_ext.step.memory.state import Engine, Optimizer
from hf_ext.step.memory.weight_sizes import weights_of
from hf_ext.step.parts import causal_lm, context_of, decoder_layers
from hf_ext.step.rows.examples import Unsupported
from hf_ext.trainer.arguments import PlannerArguments, is_chosen

_STEP_METHODS = (
    "compute_loss",
    "training_step",
    "get_batch_samples",
    "_get_num_items_in_batch",
    "_prepare_input",
    "_prepare_inputs",
    "compute_loss_context_manager",
    "autocast_smart_context_manager",
)


def overrides(trainer: Any, method: str) -> bool:
    """Whether the user's code has replaced `method`: in a subclass, on the instance or in upstream's class."""
    versions = [vars(cls)[method] for cls in type(trainer).__mro__ if method in vars(cls)]
    return method in vars(trainer) or not all(map(is_from_libraries, versions))


def chosen(args: Any, name: str) -> bool | None:
    """What the user set a flag to, if anything. In upstream's own arguments, False is the same as unset."""
    flag = getattr(args, name)
    return flag if flag or (isinstance(args, PlannerArguments) and is_chosen(flag)) else None


def check_settings(trainer: Any) -> None:
    """Raise Unsupported if the trainer is set to do something that the fast step does not."""
    args, accelerator = trainer.args, trainer.accelerator
    parallel = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
    fsdp1 = trainer.is_fsdp_enabled and accelerator.state.fsdp_plugin.fsdp_version == 1
    obstacles = {f"{method} is overridden": overrides(trainer, method) for method in _STEP_METHODS} | {
        "compute_loss_func is set": trainer.compute_loss_func is not None,
        "several GPUs are driven by one process": args.n_gpu > 1,
        "the model is parallel within each example": parallel or trainer.is_distributed_loading_by_transformers,
        "FSDP1 is in use": fsdp1,
        "fp8 is in use": accelerator.mixed_precision == "fp8",
    }
    check_arguments(args, args.world_size, args.device.type, obstacles)


def check_arguments(args: Any, ranks: int, device: str, obstacles: dict[str, Any]) -> None:
    """The part of `check_settings` that a recipe can bring about, after the other `obstacles`."""
    obstacles = obstacles | {
        "label smoothing is on": args.label_smoothing_factor,
        "average_tokens_across_devices is off": ranks > 1 and not args.average_tokens_across_devices,
        "the optimizer steps inside the backward pass": "lomo" in args.optim or "layerwise" in args.optim,
        f"it has no kernels for {device}": device not in ("cpu", "cuda"),
    }
    for reason, found in obstacles.items():
        if found:
            raise Unsupported(reason)


def autocast_dtype(trainer: Any) -> torch.dtype | None:
    precisions = {"bf16": torch.bfloat16, "fp16": torch.float16}
    # FSDP2 casts the weights itself and accelerate autocasts too. DeepSpeed holds 16-bit weights, and does neither.
    return precisions.get(trainer.accelerator.mixed_precision) if trainer.accelerator.native_amp else None


def example_lengths(dataset: Any, column: str = "input_ids") -> np.ndarray | None:
    """Where they can be had without running the user's code."""
    if isinstance(dataset, datasets.Dataset) and len(dataset) and dataset.format["type"] != "custom":
        if column in dataset.column_names:
            lengths = pyarrow.compute.list_value_length(dataset.data.column(column)).to_numpy()
            return lengths if dataset._indices is None else lengths[dataset._indices.column(0).to_numpy()]
    elif isinstance(dataset, list) and dataset and all(isinstance(r, Mapping) and column in r for r in dataset):
        return np.array([len(row[column]) for row in dataset])
    return None


def example_sizes(trainer: Any, model: nn.Module, dataset: Any) -> tuple[int, float, bool]:
    """The longest example's tokens, the mean, and whether those are known and not guessed."""
    lengths, context = example_lengths(dataset), context_of(model)
    # Rows longer than the model's context are presumably cut by the collator.
    if lengths is not None and lengths.max() <= context:
        return int(lengths.max()), float(lengths.mean()), True
    guess = min(context, trainer.max_example_tokens or getattr(trainer.args, "max_length", None) or 2048)
    return guess, guess / 4, False


def describe_work(trainer: Any, model: nn.Module, longest: int) -> Workload:
    args, state = trainer.args, trainer.accelerator.state
    deepspeed = state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else None
    fsdp = None
    if trainer.is_fsdp_enabled:
        offload = state.fsdp_plugin.cpu_offload  # FSDP2's policy, or FSDP1's
        fsdp = {
            "cpu_offload": isinstance(offload, CPUOffloadPolicy) or getattr(offload, "offload_params", False),
            "reshard_after_forward": state.fsdp_plugin.reshard_after_forward,
        }
    engine = describe_engine(model, args.world_size, deepspeed, fsdp)
    held_out = trainer.eval_dataset if trainer.token_weighted or args.eval_strategy != "no" else None
    autocast, gpu = autocast_dtype(trainer), args.device.type == "cuda"
    dtype = autocast or next(causal_lm(model).get_input_embeddings().parameters()).dtype
    return build_workload(args, model, engine, longest, held_out, gpu=gpu, dtype=dtype, autocasts=bool(autocast))


def build_workload(args: Any, model: nn.Module, engine: Engine, longest: int, held_out: Any, **device: Any) -> Workload:
    """For the run and for `hf-ext check`. `held_out` is a data set or several by name; `device`, the other fields."""
    checkpointed = sum(bool(layer.gradient_checkpointing) for layer in decoder_layers(model))
    name = str(getattr(args.optim, "value", args.optim))
    extras = re.findall(r"(?i)\b(?:momentum *= *[\d.]*[1-9]|centered *= *(?:true|1|yes))", args.optim_args or "")
    lengths = map(example_lengths, held_out.values() if isinstance(held_out, dict) else [held_out])
    return Workload(
        longest=longest,
        examples=args.per_device_train_batch_size * args.gradient_accumulation_steps,
        optimizer=Optimizer(name, len(extras) if name in ("sgd", "rmsprop") else 0),
        engine=engine,
        checkpointed=checkpointed if checkpointed or chosen(args, "activation_checkpointing") is not None else None,
        batch=args.per_device_train_batch_size,
        held_out=min(context_of(model), max((int(e.max()) for e in lengths if e is not None), default=0)) / longest,
        **device,
    )


def describe_engine(
    model: nn.Module,
    ranks: int,
    deepspeed: Mapping[str, Any] | None,
    fsdp: Mapping[str, Any] | None,
    bits: int | None = None,
) -> Engine:
    """From DeepSpeed's configuration or `fsdp_config`, whichever is in use. `bits` is a quantization to come."""
    if fsdp is not None:
        offloads, reshards = bool(fsdp.get("cpu_offload")), str(fsdp.get("reshard_after_forward")).lower() != "false"
        return Engine("fsdp", ranks, 3, offloads, offloads, reshards)
    if deepspeed is None:
        return Engine("ddp", ranks)
    zero = {key.removeprefix("stage3_"): value for key, value in deepspeed.get("zero_optimization", {}).items()}
    stage, width = int(zero.get("stage", 0)), causal_lm(model).config.get_text_config().hidden_size
    weights = weights_of(model, bits)
    layer = max((sum(weights[p].stored for p in each.parameters()) for each in decoder_layers(model)), default=0)
    zero = {key: layers * layer for key, layers in GATHERED_LAYERS.items()} | zero  # as `limit_gathered` will

    def elements(key: str, default: float = 0, auto: float = 0) -> int:
        """With DeepSpeed's default, and what Trainer makes of "auto"."""
        return int(auto if zero.get(key) == "auto" else float(zero.get(key, default)))

    def offloaded(key: str) -> bool:
        return (zero.get(key) or {}).get("device", "none") != "none"

    return Engine(
        "deepspeed",
        ranks,
        stage,
        offloads_optimizer=offloaded("offload_optimizer"),
        offloads_weights=offloaded("offload_param") and stage == 3,
        accumulates_in_fp32=deepspeed.get("data_types", {}).get("grad_accum_dtype") == "fp32",
        overlaps=bool(zero.get("overlap_comm")),
        bucket=elements("reduce_bucket_size", 5e8, width**2),
        persistent=elements("param_persistence_threshold", 1e5, 10 * width),
        prefetch=min(elements("prefetch_bucket_size", 5e7, 0.9 * width**2), elements("max_live_parameters")),
        reuse_distance=elements("max_reuse_distance"),
        sub_group=elements("sub_group_size", 1e9),
    )


def state_held(trainer: Any, footprint: Footprint) -> int:
    """The bytes of the footprint's gradients and optimizer that this rank's device holds before the first step."""
    optimizer = trainer.optimizer
    if optimizer is None:
        return 0
    values = [value for state in getattr(optimizer, "state", {}).values() for value in state.values()]
    tensors = [value.to_local() if isinstance(value, DTensor) else value for value in values if torch.is_tensor(value)]
    resumed = sum(tensor.nbytes for tensor in tensors if tensor.device.type == trainer.args.device.type)
    return resumed + footprint.state.prepared * (trainer.model_wrapped is not trainer.model)
