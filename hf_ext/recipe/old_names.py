"""The flags of the scripts that hf_ext replaces, and the names of transformers 4, in today's keys."""

from dataclasses import dataclass
from typing import Any

from hf_ext.recipe.keys import Key, Problem, from_text
from hf_ext.recipe.values import expand
from hf_ext.system.errors import UserError


@dataclass(frozen=True)
class Switch:
    """An old true-or-false flag, and the value that each side gives today's key."""

    key: str
    on: Any
    off: Any


@dataclass(frozen=True)
class Retired:
    """A flag without a purpose. If the run would differ from what it asks for, it is refused."""

    instead: str
    harmless: tuple | None = None  # the values that change nothing; None for all


OLD_NAMES: dict[str, str | Switch | Retired] = {
    # The NEFTune script
    "accumulation_steps": "gradient_accumulation_steps",
    "act_checkpointing": "activation_checkpointing",
    "batch_size": "per_device_train_batch_size",
    "checkpoint_path": "output_dir",
    "data_path": "dataset",
    "dont_save_opt": "save_only_model",
    "hack": Switch("dtype", "bfloat16", None),
    "init_checkpoint_path": Retired("weights are sharded as they load, from model_name_or_path", ()),
    "keep_old_checkpoints": Switch("save_total_limit", 0, 1),
    "lr": "learning_rate",
    "model_config_path": "model_name_or_path",
    "neftune_alpha": "neftune_noise_alpha",
    "port": Retired("the launcher picks the port, or takes --master_port"),
    "resume": Retired("a run resumes by itself, and overwrite_output_dir starts again", (True,)),
    "sample_seed": "data_seed",
    "wandb": Switch("report_to", ["wandb"], ["tensorboard"]),
    "wb_name": "run_name",
    "wb_project": "wandb_project",
    "wrapped_class_name": Retired("FSDP finds the layer class itself"),
    # The QLoRA script
    "adam8bit": Switch("optim", "paged_adamw_8bit", "paged_adamw_32bit"),
    "dataset_names": "dataset",
    "do_tratn": "do_train",
    "log_with": "report_to",
    "lora_all_modules": Retired("lora_target_modules names the layers, and all-linear is its default", (True,)),
    "lora_task_type": Retired("the model is always a causal language model", ("CAUSAL_LM",)),
    "model_max_length": "max_length",
    "num_proc": "dataset_num_proc",
    "stage": "objective",
    # transformers 4 and its TRL
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "group_by_length": Switch("train_sampling_strategy", "group_by_length", "random"),
    "logging_dir": Retired("TensorBoard's files go to OUTPUT_DIR/runs"),
    "max_seq_length": "max_length",
    "no_cuda": "use_cpu",
    "predict_with_generate": Retired("report.html shows answers from before and after training", (False,)),
    "save_safetensors": Retired("weights are always saved as safetensors", (True,)),
    "tokenizer": "tokenizer_name_or_path",
    "torch_dtype": "dtype",
    "warmup_ratio": "warmup_steps",
}

OLD_VALUES: dict[str, dict[Any, Any]] = {
    "dtype": {"auto": None, "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"},
    "finetune_type": {"full_finetune": "full", "full finetune": "full"},
    "fsdp": {"full_shard": True, "full_shard auto_wrap": True},
    "hub_strategy": {"checkpoint": "every_save", "all_checkpoints": "every_save"},
    "include_num_input_tokens_seen": {True: "all", False: "no"},
    "optim": {"adamw_hf": "adamw_torch"},
    "resume_from_checkpoint": {True: None},
}


def todays_name(name: str) -> str:
    meaning = OLD_NAMES.get(name, name)
    return meaning if isinstance(meaning, str) else getattr(meaning, "key", name)


def translate(values: dict[str, Any], where: str, mistakes: list[Problem], notes: list[str]) -> dict[str, Any]:
    """One layer's values under today's names, without those that are added to `mistakes`."""
    today: dict[str, Any] = {}
    written_as: dict[str, str] = {}
    for old, value in values.items():
        try:
            for name, new in _translate_one(old, value, where, notes).items():
                if name in today and from_text(today[name]) != from_text(new):
                    raise UserError(f'{where}: "{written_as[name]}" and "{old}" both set {name}. Keep one.')
                today[name], written_as[name] = new, old
        except UserError as error:
            mistakes.append((todays_name(old), str(error)))
    # The QLoRA script asks for an unquantized base with 16 or 32 bits.
    if from_text(today.get("bits")) in (16, 32) and today.setdefault("finetune_type", "lora") != "qlora":
        del today["bits"]
    return today


def _translate_one(name: str, value: Any, where: str, notes: list[str]) -> dict[str, Any]:
    meaning = OLD_NAMES.get(name, name)
    if name == "added_tokens" and type(from_text(value)) is int:
        meaning = Retired("added_tokens lists the tokens themselves, and pad_token adds the padding token", (0, 1))
    if isinstance(meaning, Retired):
        if meaning.harmless is not None and from_text(value) not in meaning.harmless:
            raise UserError(f"{where}: {name} is gone: {meaning.instead}. Remove it.")
        notes.append(f"{where}: {name} is no longer needed: {meaning.instead}.")
        return {}
    if isinstance(meaning, Switch):
        on = Key(name, bool).parse(expand(value, f"{where}: {name}"), where)
        return {meaning.key: meaning.on if on else meaning.off}
    if name == "dataset_names" and isinstance(value, str):
        names = expand(value, f"{where}: {name}").split("#")
        value = ["Open-Orca/OpenOrca" if entry == "orca" else entry for entry in names]
    if name == "warmup_ratio":
        # From 1 up, warmup_steps would read the ratio as a count.
        value = Key(name, float, limits={"ge": 0, "lt": 1}).parse(expand(value, f"{where}: {name}"), where)
    if isinstance(value, str | bool):
        value = OLD_VALUES.get(meaning, {}).get(from_text(value) if value in ("true", "True") else value, value)
    return {meaning: value}
