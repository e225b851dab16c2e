"""TrainingArguments' fields as recipe keys: their limits, the runner's defaults, and the ones that it cannot honour."""

from dataclasses import fields
from enum import Enum
from functools import cache
from typing import Any, Literal, get_args

from hf_ext.recipe.fields import DataArguments, ModelArguments, ObjectiveArguments, RunArguments
from hf_ext.recipe.keys import Key, keys_of

GROUPS = {"Model": ModelArguments, "Data": DataArguments, "Objective": ObjectiveArguments, "Run": RunArguments}
OWN_KEYS = {name: key for arguments in GROUPS.values() for name, key in keys_of(arguments).items()}

DEFAULTS = {"logging_steps": 10, "report_to": ["tensorboard"], "save_total_limit": 2}
# Upstream's defaults for these go into recipe.json, so that a run means the same after an upgrade.
RECORDED = (  # noqa: SIM905
    "num_train_epochs per_device_train_batch_size gradient_accumulation_steps lr_scheduler_type warmup_steps optim "
    "weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed"
).split()

# Each key with the values that describe what the runner does anyway, under the reason why no other can be honoured.
FIXED: dict[str, dict[str, tuple]] = {
    "batches come straight from the token cache, without loader processes": {
        "dataloader_num_workers": (0,),
        "dataloader_pin_memory": (True, False),
        "dataloader_persistent_workers": (False,),
        "dataloader_prefetch_factor": (),
        "dataloader_multiprocessing_context": (),
        "dataloader_in_order": (True,),
    },
    "hf_ext picks the columns itself; `columns` names them": {
        "remove_unused_columns": (True, False),
        "label_names": (["labels"],),
        "length_column_name": ("length",),
    },
    "micro-batches are sized for you, within max_memory_MB": {"auto_find_batch_size": (False,)},
    "the loss is always divided by the trained tokens of the whole step": {"average_tokens_across_devices": (True,)},
    "a loss that is not finite is always reported": {"logging_nan_inf_filter": (False,)},
    "SIGTERM always saves a checkpoint at the end of the step": {"enable_jit_checkpoint": (True, False)},
    "a resumed run always goes on exactly where it stopped": {
        "ignore_data_skip": (False,),
        "restore_callback_states_from_checkpoint": (True, False),
    },
    "a run always trains; `hf-ext eval` only evaluates": {"do_train": (True,), "do_predict": (False,)},
    "held-out data is evaluated before and after training; eval_size 0 holds none out": {"do_eval": (True,)},
    "evaluation computes the loss alone, in the precision of training": {
        "bf16_full_eval": (False,),
        "fp16_full_eval": (False,),
        "prediction_loss_only": (True,),
        "batch_eval_metrics": (False,),
        "include_for_metrics": ([],),
        "eval_accumulation_steps": (),
        "eval_do_concat_batches": (True,),
        "eval_use_gather_object": (False,),
    },
    "training keeps no attention cache": {"use_cache": (False,)},
    "pushes go to the main branch, one at a time": {"hub_revision": ("main",), "hub_always_push": (False,)},
    "the nodes share one output folder": {"save_on_each_node": (False,)},
    "only rank 0 prints": {"log_on_each_node": (False,)},
    "the work is split by examples, under DDP, `fsdp` or `deepspeed`": {
        "accelerator_config": (),
        "parallelism_config": (),
    },
}

_POSITIVE = (  # noqa: SIM905
    "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps num_train_epochs max_steps "
    "adam_epsilon logging_steps eval_steps save_steps torch_empty_cache_steps ddp_timeout ddp_bucket_cap_mb"
).split()
_LIMITS: dict[str, dict[str, float]] = {
    **dict.fromkeys(_POSITIVE, {"gt": 0}),
    **dict.fromkeys(["warmup_steps", "weight_decay", "max_grad_norm", "eval_delay", "save_total_limit"], {"ge": 0}),
    **dict.fromkeys(["adam_beta1", "adam_beta2", "label_smoothing_factor"], {"ge": 0, "lt": 1}),
    **dict.fromkeys(["seed", "data_seed"], {"ge": 0, "lt": 2**32}),
    "learning_rate": {"ge": 0},
}
_TYPES: dict[str, Any] = {
    "debug": str,
    "fsdp": bool,
    "include_num_input_tokens_seen": Literal["no", "all", "non_padding"],
    "parallelism_config": dict,
    "report_to": list[str],
    "train_sampling_strategy": Literal["random", "sequential", "group_by_length"],
}
# The first two update weights inside the backward pass, which runs once for each micro-batch. The rest are for TPUs
# and NPUs.
_UNUSABLE_OPTIMIZERS = ("layerwise", "lomo", "xla", "npu")
# Deprecated spellings, which old_names.py translates, and what the launcher passes.
_NOT_KEYS = ("gradient_checkpointing", "gradient_checkpointing_kwargs", "local_rank")


@cache
def training_keys() -> dict[str, Key]:
    """The keys that reach hf_ext.TrainingArguments. This imports torch, but not Trainer, which takes far longer."""
    from transformers import TrainingArguments

    keys = {}
    for f in fields(TrainingArguments):
        if not f.init or f.name in OWN_KEYS or f.name in _NOT_KEYS:
            continue
        annotation = TrainingArguments.__annotations__[f.name]
        enums = [member for member in get_args(annotation) if isinstance(member, type) and issubclass(member, Enum)]
        choices = [choice.value for choice in enums[0]] if enums else list(f.metadata.get("choices", []))
        if f.name == "optim":
            choices = ["adam_torch", *(name for name in choices if not any(u in name for u in _UNUSABLE_OPTIMIZERS))]
        annotation = _TYPES.get(f.name, Literal[tuple(choices)] if choices else annotation)
        text = f.metadata.get("help", "").replace("%%", "%")
        keys[f.name] = Key(f.name, annotation, DEFAULTS.get(f.name, f.default), text, _LIMITS.get(f.name, {}))
    budget = "The memory for each device to stay within. Default: what is free."
    return {**keys, "max_memory_MB": Key("max_memory_MB", int, None, budget, {"gt": 0})}


def all_keys() -> dict[str, Key]:
    return {**OWN_KEYS, **training_keys()}
