"""Build the model that a recipe trains."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import set_seed
from transformers import utils as upstream

from hf_ext.model.adapters import attach_adapter, starts_from_weights
from hf_ext.model.anatomy import towers
from hf_ext.model.classes import as_adapted, as_text_class, has_text_class
from hf_ext.model.pretrained import (
    adapter_files,
    download_weights,
    fetch,
    from_config,
    known_tokens,
    load_config,
    load_weights,
)
from hf_ext.model.quantize import (
    EXPANDED,
    import_bitsandbytes_offline,
    keep_4bit_trainable,
    quantization_config,
    quantizes_experts,
    stored_as,
)
from hf_ext.model.sharded import (
    FSDP_SPLITS_INTEGERS,
    gather_what_layers_read,
    hand_to_zero3,
    shard_token_rows,
    splitting,
)
from hf_ext.model.vocabulary import extend_vocabulary, stop_on, untrained_tokens
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system.console import say
from hf_ext.system.errors import RunError, UserError
from hf_ext.system.ranks import from_rank_zero, however_long


def load_model(
    model: ModelArguments,
    tokenizer: Any,
    args: Any,
    *,
    stop_token_ids: Sequence[int] = (),
    trained_special_ids: Sequence[int] = (),
    checkpoint: Path | None = None,
    knows_parts: bool = True,
) -> Any:
    """The plain or PEFT model, in training mode. Every rank calls this.

    `args` are the TrainingArguments, which give the device, the precision, the seed and the engine. The ids are those
    of the prepared data, whose template has already added its tokens to `tokenizer`. The `checkpoint` that is to be
    resumed settles the class and the adapted modules. Without `knows_parts`, towers are trained and experts left whole.
    """
    set_seed(args.seed)
    compute = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    zero3 = args.hf_deepspeed_config if args.deepspeed and args.hf_deepspeed_config.is_zero3() else None
    config = _config(model, tokenizer)
    if checkpoint and model.finetune_type != "full":
        as_adapted(config, checkpoint)
    elif checkpoint and not knows_parts:
        file = checkpoint / "config.json"
        if not file.exists() or json.loads(file.read_bytes())["model_type"] != config.model_type:
            as_text_class(config)
    # DeepSpeed keeps the fp32 copy of trained weights itself, and wants the model in the compute type.
    dtype = compute if args.deepspeed else _weight_dtype(model, compute)
    options = {"dtype": dtype, **_attention(model, config, args.device, compute)}
    method = stored_as(config) or ("bitsandbytes" if model.finetune_type == "qlora" else None)
    quantized = method is not None
    experts = knows_parts and quantizes_experts(model, config)
    split = bool(zero3 or (args.fsdp and FSDP_SPLITS_INTEGERS)) and (method == "bitsandbytes" or experts)
    # FSDP hands out rank 0's weights shard by shard.
    empty = args.fsdp and args.fsdp_config.get("cpu_ram_efficient_loading") and args.process_index > 0 and not quantized

    with however_long():
        if not empty:
            download_weights(model)
    with nullcontext() if zero3 else however_long():  # ZeRO-3's ranks read in step, a weight at a time.
        if empty:
            with init_empty_weights(include_buffers=False):
                base = from_config(model, config, **options)
            base.tie_weights()
        elif model.from_scratch:
            base = from_config(model, config, **options)
        elif split:
            with splitting(zero3, at_once=not starts_from_weights(model)):
                base = _pretrained(
                    model, config, compute, experts, {**options, "device_map": "cpu", "quantize_on": args.device}
                )
        else:
            if not zero3 and (method not in (None, *EXPANDED) or not (args.fsdp or args.device.type == "cpu")):
                options["device_map"] = {"": args.device}
            base = _pretrained(model, config, compute, experts, options)

    known = known_tokens(model, tokenizer)
    token_ids = [] if model.from_scratch else extend_vocabulary(base, tokenizer, known)
    stop_on(base, tokenizer, stop_token_ids)
    if model.finetune_type == "full":
        return (_with_frozen_towers(base) if knows_parts else base).train()
    # Under FSDP, rank 0 alone has weights to look at.
    untrained = from_rank_zero(untrained_tokens(base, {*stop_token_ids, *trained_special_ids} - set(token_ids)))
    if model.adapter_name_or_path:  # It brings the rows of the tokens that its own tokenizer added.
        token_ids = [i for i in token_ids if i >= known]
    if token_ids := sorted({*token_ids, *untrained}):
        names = ", ".join(tokenizer.convert_ids_to_tokens(token_ids[:5])) + (", ..." if len(token_ids) > 5 else "")
        say(f"The adapter also trains the embeddings of {names}, which the model has not learned.")
    set_seed(args.seed)  # Loading draws random numbers under some engines and not under others.
    adapted = attach_adapter(base, model, tokenizer, token_ids, zero3, checkpoint)
    if zero3:
        if split:
            hand_to_zero3(adapted, zero3, args.device, compute)
        gather_what_layers_read(adapted)
    elif args.fsdp:
        shard_token_rows(adapted, compute, args.fsdp_config.get("cpu_offload", False))
    return adapted.train()


def empty_model(model: ModelArguments, tokenizer: Any, compute: torch.dtype = torch.float32) -> Any:
    """The model's shapes and types on the meta device, without downloading weights. QLoRA's base is not quantized."""
    known = known_tokens(model, tokenizer)
    with torch.device("meta"):
        base = from_config(model, _config(model, tokenizer), dtype=_weight_dtype(model, compute))
        token_ids = extend_vocabulary(base, tokenizer, known)
        if model.finetune_type == "full":
            return _with_frozen_towers(base)
        return attach_adapter(base, model, tokenizer, [] if model.adapter_name_or_path else token_ids)


def _config(model: ModelArguments, tokenizer: Any) -> Any:
    config = load_config(model)
    if model.from_scratch:
        text = config.get_text_config()
        text.vocab_size = max(text.vocab_size, len(tokenizer))
        vars(config).pop("quantization_config", None)
    elif stored_as(config) not in (None, *EXPANDED) and model.finetune_type == "full":
        raise UserError(
            f'model_name_or_path "{model.model_name_or_path}" is quantized, so its weights cannot be trained. '
            'Set finetune_type to "qlora", or name the unquantized model.'
        )
    elif stored_as(config) in EXPANDED and model.finetune_type == "qlora" and not _has_experts(config):
        raise UserError(
            f'model_name_or_path "{model.model_name_or_path}" is stored as {stored_as(config)}, which qlora cannot '
            'quantize again. Name the unquantized model, or set finetune_type to "lora".'
        )
    if (adapter := model.adapter_name_or_path) and has_text_class(config):
        folder = adapter_files(model, weights=True)
        fetch("adapter_name_or_path", adapter, lambda: as_adapted(config, folder))
    return config


def _has_experts(config: Any) -> bool:
    return any(value and "expert" in key for key, value in config.get_text_config().to_dict().items())


def _with_frozen_towers(base: Any) -> Any:
    for name in towers(base):
        base.get_submodule(name).requires_grad_(False)
    return base


def _weight_dtype(model: ModelArguments, compute: torch.dtype) -> torch.dtype:
    if model.dtype is not None:
        return getattr(torch, model.dtype)
    return torch.float32 if model.finetune_type == "full" else compute


def _pretrained(
    model: ModelArguments, config: Any, compute: torch.dtype, experts: bool, options: dict[str, Any]
) -> Any:
    if (method := stored_as(config)) in EXPANDED:
        kind = str(options["dtype"]).removeprefix("torch.")
        say(f"{model.model_name_or_path} is stored as {method}, which cannot be trained on, so it is read as {kind}.")
    elif method:
        import_bitsandbytes_offline()
        say(f"{model.model_name_or_path} is already quantized, so it keeps its own bits and quant_type.")
    elif model.finetune_type == "qlora":
        options = {**options, "quantization_config": quantization_config(model, compute)}
    try:
        base = load_weights(model, config, quantize_experts=experts, **options)
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"The weights of {model.model_name_or_path} do not fit on the device. "
            'Set finetune_type to "qlora", or shard them with deepspeed "zero3" or fsdp.'
        ) from error
    keep_4bit_trainable(base)
    whole = sum(p.nbytes for p in base.parameters() if p.ndim == 3 and p.is_floating_point())
    if model.finetune_type == "qlora" and 2 * whole > base.get_memory_footprint():
        say(f"{whole / 2**20:,.0f} MB of experts stay whole. Quantizing them takes bits 4 and an unquantized base.")
    return base


def _attention(model: ModelArguments, config: Any, device: torch.device, compute: torch.dtype) -> dict[str, Any]:
    """The recipe's attention kernel if it can run here, else transformers' default for the model."""
    wanted = model.attn_implementation
    if wanted is None:
        return {}
    flash = wanted.startswith("flash_attention_")
    installed = getattr(upstream, f"is_flash_attn_{wanted.removeprefix('flash_attention_')}_available", None)
    if flash and installed and (device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8):
        lack = "it needs an Ampere GPU or newer"
    elif flash and installed and not installed():
        lack = "its package is not installed"
    elif flash and installed and compute == torch.float32:
        lack = "it needs bf16 or fp16"
    else:
        try:
            # The trial gets a config of its own, since it marks the one that it is given.
            with torch.device("meta"):
                from_config(model, load_config(model), attn_implementation=wanted, dtype=compute)
            return {"attn_implementation": wanted}
        except (ValueError, ImportError) as error:
            if "is not supported. The only possible arguments" in str(error):
                raise UserError(f"attn_implementation: {error}") from error
            lack = f"{config.model_type} models do not have it"
    say(f"attn_implementation {wanted} cannot be used: {lack}. Using PyTorch's attention instead.")
    return {}
