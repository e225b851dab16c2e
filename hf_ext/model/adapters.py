"""Attach a new or an existing LoRA adapter."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.utils.integrations import gather_params_ctx
from transformers.pytorch_utils import Conv1D

from hf_ext.model.anatomy import drop_encoders, towers
from hf_ext.model.classes import CAUSAL, auto_name
from hf_ext.model.pretrained import adapter_files, fetch
from hf_ext.model.quantize import import_bitsandbytes_offline, keep_bias_in_fp32
from hf_ext.model.quantized_experts import adapting_quantized_experts
from hf_ext.model.sharded import token_rows_at_hand
from hf_ext.model.targets import check_names, choose_targets, matches, saved_targets
from hf_ext.model.vocabulary import token_tables, without_spare_copies
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system.console import say
from hf_ext.system.errors import UserError


def attach_adapter(
    base: Any,
    model: ModelArguments,
    tokenizer: Any,
    token_ids: list[int],
    zero3: Any = None,
    checkpoint: Path | None = None,
) -> Any:
    """Freeze `base` under an adapter that also trains the rows of `token_ids`. `zero3` is DeepSpeed's config, if on.

    The `checkpoint` that is to be resumed settles which modules are adapted.
    """
    import_bitsandbytes_offline()
    if model.adapter_name_or_path:
        config = _saved_config(base, model, tokenizer, token_ids)
    else:
        config = _new_config(base, model, token_ids, checkpoint)
    beside = towers(base)
    try:
        sharded_rows = zero3 and getattr(config, "trainable_token_indices", None)
        with (
            token_rows_at_hand(token_tables(base)) if sharded_rows else nullcontext(),
            adapting_quantized_experts(base),
        ):
            adapted = get_peft_model(base, config, revision=model.model_revision)
    except (ValueError, TypeError) as error:
        key = "adapter_name_or_path" if model.adapter_name_or_path else "lora_target_modules"
        raise UserError(f"{key} does not suit {model.model_name_or_path}. {' '.join(str(error).split())}") from error
    _add_dropout(adapted, model.lora_dropout)
    if auto_name(base.config.to_dict()) != CAUSAL:
        config.task_type = None  # PEFT then saves the base's class, and its Auto classes load that one.
    _set_towers_aside(base, beside)
    if model.dtype == "bfloat16":
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()
    elif not zero3:  # which keeps an fp32 copy itself, and runs the model without autocast
        hold_in_fp32(adapted, lambda parameter: parameter.requires_grad)
    if model.adapter_name_or_path and base.device.type != "meta":
        _load_saved_weights(adapted, model, model.adapter_name_or_path)
    return adapted


def _add_dropout(adapted: Any, share: float) -> None:
    """PEFT refuses a config that has both dropout and experts, also when it loads one."""
    layers = [layer for layer in adapted.modules() if isinstance(layer, LoraLayer)] if share else []
    plain = [layer for layer in layers if not isinstance(layer, ParamWrapper)]
    for layer in plain:
        layer.lora_dropout["default"] = torch.nn.Dropout(share)
    if len(plain) < len(layers):
        say("PEFT has no dropout for experts, so lora_dropout applies to the other layers.")
    elif layers:
        adapted.active_peft_config.lora_dropout = share


def _set_towers_aside(base: Any, names: list[str]) -> None:
    """Except those in which an existing adapter has weights."""
    unused = [name for name in names if not any(".default" in key for key in base.get_submodule(name).state_dict())]
    for name in unused:
        base.get_submodule(name).requires_grad_(False)  # lora_bias may have named their biases.
    drop_encoders(base, unused)


def starts_from_weights(model: ModelArguments) -> bool:
    """Whether attaching the adapter reads the base's weights, as DoRA does."""
    if not model.adapter_name_or_path:
        return model.use_dora
    config = _read_config(model)
    return getattr(config, "use_dora", True) or config.init_lora_weights not in (True, False, "gaussian")


def _read_config(model: ModelArguments) -> Any:
    name = str(model.adapter_name_or_path)
    return fetch("adapter_name_or_path", name, lambda: PeftConfig.from_pretrained(str(adapter_files(model))))


def _new_config(base: Any, model: ModelArguments, token_ids: list[int], checkpoint: Path | None) -> Any:
    chosen = saved_targets(checkpoint) if checkpoint else choose_targets(base, model)
    whole = list(model.lora_modules_to_save or [])
    check_names(base, "lora_modules_to_save", [] if checkpoint else whole, [])
    tables = _table_names(base)
    tied = len(token_tables(base)) == 1
    rows = {name: token_ids for name in tables[: 1 if tied else 2] if token_ids and not matches(name, whole)}
    # Tied tables trained apart would be tied again on loading, and one would overwrite the other.
    if keep_tied := tied and any(matches(name, whole) for name in tables):
        # PEFT ties them only if it knows one by name, and "wte", for one, it does not.
        rows, whole = {}, [*whole, *(name for name in tables if not matches(name, whole))]
    adapted = [name for name in tables if matches(name, chosen.get("target_modules", []))]
    if adapted and keep_tied:
        raise UserError(
            f"lora_target_modules adapts {adapted[0]}, which lora_modules_to_save trains in full: the embedding and "
            "the head are one matrix in this model. Leave it out of one of the two."
        )
    if adapted and rows:
        raise UserError(
            f"lora_target_modules adapts {adapted[0]}, whose rows for new or untrained tokens must be trained in full. "
            "Move it to lora_modules_to_save, or leave it out."
        )
    if plain := model.use_dora and chosen.get("target_parameters"):
        say("PEFT has no DoRA for an adapter with experts, so this is plain LoRA. For DoRA, name only other layers.")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=model.lora_r,
        lora_alpha=model.lora_alpha,
        **chosen,
        modules_to_save=whole or None,
        bias=model.lora_bias,
        use_rslora=model.use_rslora,
        use_dora=model.use_dora and not plain,
        trainable_token_indices=rows or None,
        ensure_weight_tying=keep_tied,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
    )


def _saved_config(base: Any, model: ModelArguments, tokenizer: Any, token_ids: list[int]) -> Any:
    name, config = model.adapter_name_or_path, _read_config(model)
    config.inference_mode, config.task_type = False, "CAUSAL_LM"
    if hasattr(config, "lora_dropout"):
        config.lora_dropout = 0.0
    config.base_model_name_or_path = model.model_name_or_path
    rows = getattr(config, "trainable_token_indices", None) or []
    trained = {i for ids in rows.values() for i in ids} if isinstance(rows, dict) else set(rows)
    whole = any(matches(table, getattr(config, "modules_to_save", None) or []) for table in _table_names(base))
    if not whole and (frozen := sorted(set(token_ids) - trained)):
        raise UserError(
            f'adapter_name_or_path "{name}" does not train the embeddings of '
            f"{', '.join(tokenizer.convert_ids_to_tokens(frozen[:5]))}, which are new or untrained in this model. "
            "Keep to the adapter's own tokens and template, or merge it and start a new adapter on the result."
        )
    return config


def _load_saved_weights(adapted: Any, model: ModelArguments, name: str) -> None:
    folder = str(adapter_files(model, weights=True))
    saved = fetch("adapter_name_or_path", name, lambda: load_peft_weights(folder, "cpu"))
    trained = {key: parameter for key, parameter in adapted.named_parameters() if parameter.requires_grad}
    unsuited = f'adapter_name_or_path "{name}" was not made for {model.model_name_or_path}'
    try:
        with gather_params_ctx([*trained.values(), *(table.weight for table in token_tables(adapted))]):
            result = set_peft_model_state_dict(adapted, saved)
    except (RuntimeError, KeyError) as error:
        raise UserError(f"{unsuited}. {' '.join(str(error).split())[:300]}") from error
    # PEFT only warns, and an adapter that is partly random or partly dropped would train without complaint.
    missing = [key for key in result.missing_keys if key in trained and "lora_" in key]
    if odd := missing + without_spare_copies(result.unexpected_keys):
        raise UserError(f"{unsuited}: only one of them has {odd[0]}. Name the adapter's own base model.")


def hold_in_fp32(adapted: Any, is_trained: Callable[[Any], bool]) -> None:
    """PEFT does this for the LoRA matrices, but not for biases or `modules_to_save`."""
    for module in adapted.modules():
        own = [p for p in module.parameters(recurse=False) if type(p) is torch.nn.Parameter]
        if any(map(is_trained, own)):
            for parameter in own:
                # A norm's weight must have the type of its bias.
                if is_trained(parameter) or parameter.ndim == 1:
                    parameter.data = parameter.data.float()
            keep_bias_in_fp32(module)


def _table_names(base: Any) -> list[str]:
    names = {module: name for name, module in base.named_modules()}
    return [names[base.get_input_embeddings()], names[base.get_output_embeddings()]]
