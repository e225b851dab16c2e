"""Read a config, a tokenizer or weights from a folder or the Hub, with retries and plain messages."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from hf_ext.errors import RunError, UserError
from hf_ext.model.quantize import quantizable_layers
from hf_ext.recipe.arguments import ModelArguments
from hf_ext.retry import describe, is_transient, with_retries


def fetch(key: str, name: str, load: Callable[[], Any]) -> Any:
    """Call `load`, which reads what the recipe's `key` names."""
    try:
        return with_retries(load, f"Downloading {name}")
    except Exception as error:
        if is_transient(error):
            raise RunError(
                f'{key} "{name}": the download failed ({describe(error)}). Check the connection and run again, '
                "or name a local folder."
            ) from error
        if not isinstance(error, OSError | ValueError | SafetensorError):
            raise
        if "trust_remote_code" in str(error):
            raise UserError(
                f'{key} "{name}" comes with its own Python code. If you trust it, set trust_remote_code to true.'
            ) from error
        raise UserError(f'{key} "{name}" cannot be loaded. {" ".join(str(error).split())}') from error


def load_config(model: ModelArguments) -> Any:
    name = model.model_name_or_path
    if (Path(name) / "adapter_config.json").is_file() and not (Path(name) / "config.json").is_file():
        raise UserError(
            f'model_name_or_path "{name}" holds an adapter. Give it as adapter_name_or_path, '
            "and its base model as model_name_or_path."
        )
    config = fetch("model_name_or_path", name, lambda: AutoConfig.from_pretrained(name, **_source(model)))
    custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not custom:
        raise UserError(
            f'model_name_or_path "{name}" is a {config.model_type} model, which is no causal language model. '
            "Recipes train those only; hf_ext.Trainer trains any model."
        )
    return config


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, if it has such a limit."""
    text = config.get_text_config()
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)


def load_tokenizer(model: ModelArguments) -> Any:
    """The tokenizer with the recipe's tokens added. It always has a pad token."""
    key, name = _tokenizer_source(model)
    source = _source(model) if key == "model_name_or_path" else _source(model) | {"revision": None}
    try:
        tokenizer = fetch(key, name, lambda: AutoTokenizer.from_pretrained(name, **source))
    except UserError as error:
        raise UserError(f"{error} If it holds no tokenizer, name one with tokenizer_name_or_path.") from error
    # Without tokenizer files, transformers builds the architecture's tokenizer around an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f'{key} "{name}" holds no tokenizer. Name one with tokenizer_name_or_path.')
    # Ids from here on are new to the model, even where its padded embedding already has rows for them.
    tokenizer.first_new_id = len(tokenizer)
    tokenizer.add_tokens(model.added_tokens or [])
    if model.pad_token is not None:
        tokenizer.add_special_tokens({"pad_token": model.pad_token})
    elif tokenizer.pad_token is None:
        # Padding is masked by position, so EOS can serve, and the embedding need not grow.
        tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token or "[PAD]"})
    return tokenizer


def load_weights(model: ModelArguments, **options: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained` of the recipe's model."""
    name = model.model_name_or_path
    # On a GPU transformers would download kernels from the Hub, and fail on a machine that cannot reach it.
    options |= {**_source(model), "output_loading_info": True, "use_kernels": False}
    with quantizable_layers() if "quantization_config" in options else nullcontext():
        loaded, found = fetch("model_name_or_path", name, lambda: AutoModelForCausalLM.from_pretrained(name, **options))
    # transformers draws what is missing at random, and only warns.
    if missing := sorted(found["missing_keys"]):
        raise UserError(
            f'model_name_or_path "{name}" lacks {len(missing)} of the weights of a {type(loaded).__name__}, such as '
            f"{missing[0]}. Name a whole causal language model, or set from_scratch to draw new weights."
        )
    return loaded


def _source(model: ModelArguments) -> dict[str, Any]:
    return {
        "revision": model.model_revision,
        "cache_dir": model.cache_dir,
        "trust_remote_code": model.trust_remote_code,
    }


def _tokenizer_source(model: ModelArguments) -> tuple[str, str]:
    if model.tokenizer_name_or_path:
        return "tokenizer_name_or_path", model.tokenizer_name_or_path
    if adapter := model.adapter_name_or_path:
        # An adapter's own tokenizer has the tokens and the template that it was trained with.
        def find_tokenizer() -> str | None:
            return cached_file(
                adapter, "tokenizer_config.json", cache_dir=model.cache_dir, _raise_exceptions_for_missing_entries=False
            )

        if fetch("adapter_name_or_path", adapter, find_tokenizer):
            return "adapter_name_or_path", adapter
    return "model_name_or_path", model.model_name_or_path
