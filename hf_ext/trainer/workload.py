"""Read from a Trainer what the step needs to know: whether it may run, and how much work it will be given."""

from collections.abc import Mapping
from typing import Any

import datasets
import numpy as np
import pyarrow.compute
import torch
from accelerate import DistributedType

from hf_ext.step.examples import Unsupported
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.memory import Workload
from hf_ext.step.parts import is_from_libraries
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
        "label smoothing is on": args.label_smoothing_factor,
        "average_tokens_across_devices is off": args.world_size > 1 and not args.average_tokens_across_devices,
        "the optimizer steps inside the backward pass": "lomo" in args.optim or "layerwise" in args.optim,
        "several GPUs are driven by one process": args.n_gpu > 1,
        "the model is parallel within each example": parallel or trainer.is_distributed_loading_by_transformers,
        "FSDP1 is in use": fsdp1,
        "fp8 is in use": accelerator.mixed_precision == "fp8",
        f"it has no kernels for {args.device.type}": args.device.type not in ("cpu", "cuda"),
    }
    for reason, found in obstacles.items():
        if found:
            raise Unsupported(reason)


def autocast_dtype(trainer: Any) -> torch.dtype | None:
    precisions = {"bf16": torch.bfloat16, "fp16": torch.float16}
    # FSDP2 casts the weights itself and accelerate autocasts too. DeepSpeed holds 16-bit weights, and does neither.
    return precisions.get(trainer.accelerator.mixed_precision) if trainer.accelerator.native_amp else None


def example_lengths(dataset: Any) -> np.ndarray | None:
    """Where they can be had without running the user's code."""
    if isinstance(dataset, datasets.Dataset) and len(dataset) and dataset.format["type"] != "custom":
        if "input_ids" in dataset.column_names:
            lengths = pyarrow.compute.list_value_length(dataset.data.column("input_ids")).to_numpy()
            return lengths if dataset._indices is None else lengths[dataset._indices.column(0).to_numpy()]
    elif isinstance(dataset, list) and dataset and all(isinstance(r, Mapping) and "input_ids" in r for r in dataset):
        return np.array([len(row["input_ids"]) for row in dataset])
    return None


def example_sizes(trainer: Any, dataset: Any, context: int) -> tuple[int, float, bool]:
    """The longest example's tokens, the mean, and whether those are known and not guessed."""
    lengths = example_lengths(dataset)
    # Rows longer than the model's context are presumably cut by the collator.
    if lengths is not None and lengths.max() <= context:
        return int(lengths.max()), float(lengths.mean()), True
    guess = min(context, getattr(trainer.args, "max_length", None) or 2048)
    return guess, guess / 4, False


def describe_work(trainer: Any, flat: FlatModel, longest: int) -> Workload:
    args, ranks = trainer.args, trainer.args.world_size
    deepspeed = trainer.accelerator.distributed_type == DistributedType.DEEPSPEED
    stage = trainer.accelerator.state.deepspeed_plugin.zero_stage if deepspeed else 3 * trainer.is_fsdp_enabled
    offloaded = deepspeed and trainer.accelerator.state.deepspeed_plugin.hf_ds_config.is_offload()
    offloaded = offloaded or (trainer.is_fsdp_enabled and bool(args.fsdp_config.get("cpu_offload")))
    gpu = args.device.type == "cuda"
    checkpointed = sum(bool(layer.gradient_checkpointing) for layer in flat.parts.layers)
    return Workload(
        longest=longest,
        examples=args.per_device_train_batch_size * args.gradient_accumulation_steps,
        gpu=gpu,
        dtype=flat.dtype,
        offloaded=offloaded and gpu,
        optimizer=str(getattr(args.optim, "value", args.optim)),
        state_shards=ranks if stage else 1,
        weight_shards=ranks if stage == 3 else 1,
        sharded=stage == 3,
        checkpointed=checkpointed if checkpointed or chosen(args, "activation_checkpointing") is not None else None,
    )
