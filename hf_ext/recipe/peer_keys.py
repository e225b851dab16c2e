"""What the common keys of Axolotl, LLaMA-Factory and `trl sft` mean here. Patterns are those of `fnmatch`."""

from fnmatch import fnmatchcase
from typing import Any

# Each tool's defaults, where they differ from ours and bear on what is learned.
_WHOLE: dict[str, Any] = {"finetune_type": "full", "eval_size": 0, "lora_target_modules": ["q_proj", "v_proj"]}
_AXOLOTL = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "lr_scheduler_type": "cosine", "max_length": 512}
_TRL = {"max_length": 1024, "learning_rate": 2e-5, "lora_dropout": 0.05, "double_quant": False, "train_on": "all"}
DEFAULTS: dict[str, dict[str, Any]] = {
    "Axolotl": _WHOLE | _AXOLOTL | {"warmup_steps": 0.03},
    "LLaMA-Factory": {"finetune_type": "lora", "eval_size": 0, "lora_r": 8, "learning_rate": 5e-5},
    "trl sft": _WHOLE | _TRL,
}
# Defaults that no single value states.
ROUGH = {
    "train_on": "TRL's default is answers for rows of a prompt and a completion, and all for any other.",
    "lora_target_modules": "PEFT's default goes by the model. This is that of Llama, Mistral and Qwen.",
    "warmup_steps": "Axolotl's default is also at most 100 steps.",
}

_RENAMED = {
    "model_name_or_path": "base_model",
    "model_revision": "revision_of_model",
    "tokenizer_name_or_path": "tokenizer_config",
    "adapter_name_or_path": "lora_model_dir",
    "added_tokens": "tokens add_tokens",
    "finetune_type": "adapter finetuning_type",
    "bits": "quantization_bit",
    "quant_type": "quantization_type bnb_4bit_quant_type",
    "double_quant": "double_quantization use_bnb_nested_quant",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target",
    "lora_modules_to_save": "additional_target",
    "use_dora": "peft_use_dora",
    "use_rslora": "peft_use_rslora",
    "dataset": "dataset_name datasets",
    "eval_dataset": "test_datasets",
    "eval_size": "val_set_size val_size test_split_size",
    "train_subset": "max_samples",
    "streaming": "dataset_streaming",
    "objective": "rl",
    "beta": "pref_beta rl_beta dpo_beta",
    "loss_type": "pref_loss",
    "system_prompt": "default_system default_system_message",
    "chat_template": "template chat_template_path chat_template_jinja",
    "max_length": "sequence_len cutoff_len",
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "early_stopping_patience": "early_stopping_steps",
    "run_name": "wandb_name",
}
RENAMED = {theirs: ours for ours, names in _RENAMED.items() for theirs in names.split()}
# What a key sets when it is on. A later entry wins.
SWITCHES: dict[str, dict[str, Any]] = {
    "use_peft": {"finetune_type": "lora"},
    "quantization_bit": {"finetune_type": "qlora"},
    "load_in_4bit": {"finetune_type": "qlora"},
    "load_in_8bit": {"finetune_type": "qlora", "bits": 8},
    "lora_target_linear": {"lora_target_modules": "all-linear"},
    "pure_bf16": {"dtype": "bfloat16"},
    "disable_shuffling": {"train_sampling_strategy": "sequential"},
    "evals_per_epoch": {"eval_strategy": "epoch"},
    "saves_per_epoch": {"save_strategy": "epoch"},
    "wandb_project": {"report_to": ["wandb"]},
    **dict.fromkeys(["fsdp", "fsdp_config"], {"fsdp": True}),
    **dict.fromkeys(["train_on_inputs", "train_on_prompt"], {"train_on": "all"}),
    **dict.fromkeys(["assistant_only_loss", "completion_only_loss"], {"train_on": "answers"}),
    "mask_history": {"train_on": "last_answer"},
}
VALUES: dict[str, dict[str, Any]] = {
    "lora_target_modules": {"all": "all-linear"},
    "chat_template": {"tokenizer_default": None, "jinja": None, "qwen": "qwen2_5", "qwen_25": "qwen2_5"}
    | {"phi_3": "phi3", "qwen3_nothink": "qwen3_instruct_2507"},
    "objective": {"pt": None},  # Plain text is known by its rows.
    "bf16": {"auto": None},
}
# The keys of one data set. A dot leads into a nested object.
SOURCE = {
    **dict.fromkeys(["path", "id", "hf_hub_url", "file_name"], "path"),
    **dict.fromkeys(["name", "config", "subset"], "name"),
    **{name: name for name in ("split", "revision", "weight")},
}
COLUMNS = {"field_messages": "messages", "field_tools": "tools", "field": "text", "text_column": "text"}
COLUMNS |= {"columns.query": "input", "columns.response": "completion", "columns.kto_tag": "desirable"}
COLUMNS |= {
    f"columns.{part}": part for part in ("prompt", "messages", "system", "tools", "history", "chosen", "rejected")
}
COLUMNS |= {"type.field_instruction": "prompt", "type.field_input": "input", "type.field_output": "completion"}
FORMATS = {"alpaca": "alpaca", "completion": "text", "pretrain": "text", "chat_template": None}

SECRETS = "*hub_token hf_token token *auth_token *access_token *api_key *secret* *password* *webhook*"
# Speed, memory, logs and files, which hf_ext settles itself.
NOT_NEEDED = """
    *gradient_checkpointing* activation_offloading attn_implementation flash_att* *sdp_attention xformers_attention tf32
    liger_* *_liger_kernel lora_*_kernel cut_cross_entropy use_unsloth* padding_free pad_to_* fsdp_version ddp_timeout
    dataloader_num_workers dataloader_p* preprocessing_* dataset_num_proc dataset_processes dataset_prepared_path
    overwrite_* remove_unused_columns do_eval *eval_batch_size eval*_packing plot_loss log_level wandb_watch strict
    wandb_log_model model_type tokenizer_type eot_tokens loss_watchdog_* save_first_step bnb_4bit_quant_storage
    auto_resume_from_checkpoints ds_type formatting
"""
# Values that ask for what hf_ext does anyway.
USUAL: dict[str, list[Any]] = {"shuffle_*": [True], "quantization_method": ["bnb"], "roles_to_train": [["assistant"]]}
USUAL["tags.* message_*"] = ["role", "from", "content", "value", "system", "user", "human", "assistant", "gpt"]
# What bears on the model and has no key here.
NO_EQUAL = {
    "packing sample_packing neat_packing": "a step counts examples here, not packed rows. Raise the batch to match",
    "eos_token special_tokens.*": "the tokenizer and the chat template set the special tokens",
    "num_processes accelerate_config": "the launcher sets the number of processes, which multiplies the batch",
    "plugins": "those that only save time or memory are not needed",
    "loraplus_* pissa_* relora* peft* lora_*_pattern lora_target_parameters oft_* freeze_* unfrozen_parameters qat* "
    "use_galore use_apollo use_badam use_muon use_adam_mini use_llama_pro use_*_loss loss_type embedding_lr* cosine_* "
    "lr_groups gptq fp8 quantization_method rope_scaling model_config* dataset_kwargs shuffle_* mix_strategy "
    "interleave_probs tool_format roles* train_on_eo* fraction shards num_samples data_dir "
    "data_files type* columns.* tags.* message_* ranking image_* video_* processor_type reward_model num_labels": "",
}


def matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def peer_hint(name: str) -> str:
    """For one such key in a recipe of ours. Empty if the table does not have it."""
    if name in RENAMED:
        return f' Here it is "{RENAMED[name]}".'
    if name in SWITCHES:
        return f" Here that is {', '.join(f'{key}: {value}' for key, value in SWITCHES[name].items())}."
    if matches(name, NOT_NEEDED):
        return " It is not needed here. Remove it."
    return " hf_ext has no equal of it." if matches(name, " ".join(NO_EQUAL)) else ""
