"""Read a config, a tokenizer or weights from a folder or the Hub, with retries and plain messages."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError, RevisionResolutionError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.base import get_keys_to_not_convert

from hf_ext.model.anatomy import left_alone
from hf_ext.model.classes import auto_class, continues_text
from hf_ext.model.download import ADAPTER_WEIGHTS, WEIGHTS, download, weights_in
from hf_ext.model.quantize import EXPANDED, quantizable_layers, stored_as
from hf_ext.model.quantized_experts import quantizing_experts
from hf_ext.model.vocabulary import add_tokens
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system.errors import RunError, UserError, is_disk_full
from hf_ext.system.retry import describe, is_transient, response_of, with_retries

_MODEL_FILES = r"(generation_)?config\.json"
_TOKENIZER_FILES = (
    r"(config|tokenizer|tokenizer_config|added_tokens|special_tokens_map)\.json|(additional_)?chat_template.*\.j\w+"
)


def fetch(key: str, name: str, load: Callable[[], Any]) -> Any:
    """Call `load`, which reads what the recipe's `key` names."""
    with _explained(key, name):
        return with_retries(load, f"Downloading {name}")


def base_folder(model: ModelArguments) -> Path:
    """The folder with the base's config, tokenizer, generation and processor files, at its revision. Only read it."""
    return _folder(model, "model_name_or_path", "config.json")


def tokenizer_files(model: ModelArguments) -> Path:
    """The folder that the run's tokenizer is loaded from."""
    return _folder(model, _tokenizer_key(model), _TOKENIZER_FILES)


def adapter_files(model: ModelArguments, *, weights: bool = False) -> Path:
    """The folder of `adapter_name_or_path`."""
    return _folder(model, "adapter_name_or_path", "adapter_config.json", ADAPTER_WEIGHTS if weights else ())


def load_config(model: ModelArguments) -> Any:
    name = model.model_name_or_path
    if (Path(name) / "adapter_config.json").is_file() and not (Path(name) / "config.json").is_file():
        raise UserError(
            f'model_name_or_path "{name}" holds an adapter. Give it as adapter_name_or_path, '
            "and its base model as model_name_or_path."
        )
    source = _source(model, base_folder(model))
    config = fetch("model_name_or_path", name, lambda: AutoConfig.from_pretrained(name, **source))
    if not continues_text(config):
        raise UserError(
            f'model_name_or_path "{name}" is a {config.model_type} model, which is no causal language model. '
            "Recipes train those only; hf_ext.Trainer trains any model."
        )
    if stored_as(config) in EXPANDED:
        config.quantization_config["dequantize"] = True
    return config


def from_config(model: ModelArguments, config: Any, **options: Any) -> Any:
    with _needing_packages(model.model_name_or_path):
        return auto_class(config).from_config(config, trust_remote_code=model.trust_remote_code, **options)


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, if it has such a limit."""
    text = config.get_text_config()
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)


def _published_tokenizer(model: ModelArguments) -> Any:
    key = _tokenizer_key(model)
    name, folder = getattr(model, key), tokenizer_files(model)
    options: dict[str, Any] = {"trust_remote_code": model.trust_remote_code, "cache_dir": model.cache_dir}
    with suppress(OSError, ValueError):  # A tokenizer needs no config. With one, a few are known by the model's name.
        options["config"] = config = AutoConfig.from_pretrained(folder, **options)
        config.name_or_path = name
    try:
        tokenizer = fetch(key, name, lambda: AutoTokenizer.from_pretrained(folder, **options))
    except UserError as error:
        raise UserError(f"{error} If it holds no tokenizer, name one with tokenizer_name_or_path.") from error
    # Without tokenizer files, transformers builds the architecture's tokenizer around an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f'{key} "{name}" holds no tokenizer. Name one with tokenizer_name_or_path.')
    if not tokenizer.chat_template and (file := folder / "chat_template.json").is_file():  # a processor's
        tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer


def load_tokenizer(model: ModelArguments, trained: bool = False) -> Any:
    """The tokenizer with the recipe's tokens added, and always a pad token. Once `trained`, no token is refused."""
    tokenizer = _published_tokenizer(model)
    if trained:
        tokenizer.add_tokens(model.added_tokens or [])
    else:
        add_tokens(tokenizer, model.added_tokens or [], "added_tokens")
    if model.pad_token is not None:
        if not trained and model.pad_token not in tokenizer.get_added_vocab():
            add_tokens(tokenizer, [model.pad_token], "pad_token", special=True)
        tokenizer.add_special_tokens({"pad_token": model.pad_token})
    elif tokenizer.pad_token is None:
        # Padding is masked by position, so EOS can serve, and the embedding need not grow.
        tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token or "[PAD]"})
    return tokenizer


def known_tokens(model: ModelArguments, tokenizer: Any) -> int:
    """How many of the tokenizer's ids the model came with. A padded embedding may have rows for the others too."""
    if len(tokenizer) - 1 not in tokenizer.added_tokens_decoder:  # New tokens come last, so there are none.
        return len(tokenizer)
    return len(_published_tokenizer(model))


def download_weights(model: ModelArguments) -> None:
    if not model.from_scratch:
        _folder(model, "model_name_or_path", _MODEL_FILES, WEIGHTS)
    if model.adapter_name_or_path:
        adapter_files(model, weights=True)


def load_weights(
    model: ModelArguments, config: Any = None, quantize_on: Any = None, quantize_experts: bool = False, **options: Any
) -> Any:
    """`from_pretrained` of the recipe's model, in the class that `config` names."""
    name, config = model.model_name_or_path, config or load_config(model)
    folder = _folder(model, "model_name_or_path", _MODEL_FILES, WEIGHTS)
    # Code, or an adapter's base, may lie in another repo. Otherwise the Hub would only be asked for what it lacks.
    elsewhere = model.trust_remote_code or (folder / "adapter_config.json").exists()
    options["local_files_only"] = not elsewhere and any((folder / file).exists() for file in WEIGHTS)
    # On a GPU transformers would download kernels from the Hub, and fail on a machine that cannot reach it.
    options |= {**_source(model, folder), "output_loading_info": True, "use_kernels": False}
    if quantization := options.get("quantization_config"):
        with torch.device("meta"):
            shapes = from_config(model, copy.deepcopy(config))
        quantization.llm_int8_skip_modules = get_keys_to_not_convert(shapes) + left_alone(shapes)
    experts = quantizing_experts(model.quant_type, model.double_quant) if quantize_experts else nullcontext()
    layers = quantizable_layers(quantize_on) if quantization or quantize_experts else nullcontext()
    with layers, experts, _needing_packages(name):
        load = partial(auto_class(config).from_pretrained, name, config=config, **options)
        loaded, found = fetch("model_name_or_path", name, load)
    # transformers draws what is missing at random, and only warns.
    if missing := sorted(found["missing_keys"]):
        raise UserError(
            f'model_name_or_path "{name}" lacks {len(missing)} of the weights of a {type(loaded).__name__}, such as '
            f"{missing[0]}. Name a whole causal language model, or set from_scratch to draw new weights."
        )
    if conversions := getattr(loaded, "_weight_conversions", None):
        # Under ZeRO-3 transformers keeps the unused ones too, and undoing those would save wrong names.
        loaded._weight_conversions = [each for each in conversions if each.was_used()]
    return loaded


def load_converted(model: Any, checkpoint: Path) -> bool:
    """Load a whole model's checkpoint if saving renamed or split its tensors, and say whether that was so.

    Trainer matches them by name alone, and would go on with a warning and the weights that it has.
    """
    if not isinstance(model, PreTrainedModel) or getattr(model, "is_quantized", False):
        return False
    stored = {name for file in weights_in(checkpoint) for name in load_state_dict(file, "meta")}
    if stored <= model.state_dict().keys() or not get_model_conversion_mapping(model, add_legacy=False):
        return False
    saved = type(model).from_pretrained(checkpoint, config=model.config, dtype=model.dtype, use_kernels=False)
    model.load_state_dict(saved.state_dict(), strict=False)
    return True


def _source(model: ModelArguments, folder: Path) -> dict[str, Any]:
    """For loading by name, which the model and its adapter then record, what `folder` holds."""
    commit = None if folder == Path(model.model_name_or_path) else folder.name
    return {"revision": commit, "cache_dir": model.cache_dir, "trust_remote_code": model.trust_remote_code}


def _folder(model: ModelArguments, key: str, needed: str, weights: tuple[str, ...] = ()) -> Path:
    name = getattr(model, key)
    if Path(name).exists():
        return Path(name)
    revision = model.model_revision if key == "model_name_or_path" else None
    with _explained(key, name):
        return download(name, revision, model.cache_dir, needed, weights)


def _tokenizer_key(model: ModelArguments) -> str:
    if model.tokenizer_name_or_path:
        return "tokenizer_name_or_path"
    # An adapter's own tokenizer has the tokens and the template that it was trained with.
    key, file = "adapter_name_or_path", "tokenizer_config.json"
    return key if model.adapter_name_or_path and (_folder(model, key, file) / file).exists() else "model_name_or_path"


@contextmanager
def _needing_packages(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        reason = " ".join(str(error).split())
        raise UserError(f'model_name_or_path "{name}" needs a package that is missing. {reason}') from error


@contextmanager
def _explained(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_transient(error):
            raise RunError(
                f'{key} "{name}": the download failed ({describe(error)}). Check the connection and run again, '
                "or name a local folder."
            ) from error
        if is_disk_full(error):
            raise RunError(f'{key} "{name}": the disk is full. Make room, or set "cache_dir".') from error
        if not isinstance(error, OSError | ValueError | SafetensorError | RevisionResolutionError):
            raise
        if "trust_remote_code" in str(error):
            raise UserError(
                f'{key} "{name}" comes with its own Python code. If you trust it, set trust_remote_code to true.'
            ) from error
        if isinstance(error, HFValidationError) or response_of(error) is not None:
            raise UserError(
                f'{key} "{name}" cannot be loaded. It is no folder, and the Hub does not give it ({describe(error)}). '
                "Check the name and the revision; a private or gated model needs `hf auth login`."
            ) from error
        raise UserError(f'{key} "{name}" cannot be loaded. {" ".join(str(error).split())}') from error
