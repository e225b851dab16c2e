"""The fastest precision that the hardware has natively and that keeps the model's predictions."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from math import isfinite
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hf_ext.model.pretrained import context_length, load_config, load_weights
from hf_ext.model.quantize import import_bitsandbytes_offline, keep_4bit_trainable
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system.console import say

NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
SAMPLE_TOKENS = 128
# In nats a token. The KL divergence from the fp32 predictions is the rise in loss that rounding is expected to cause.
LARGEST_DIVERGENCE = 0.02
# A model this wide that is published in bf16 was trained in it, and reading it once more would take a while.
TRUSTED_HIDDEN_SIZE = 2048


def native_dtypes(device: torch.device) -> list[torch.dtype]:
    """The 16-bit types that beat fp32 on this device. bf16 comes first, since it needs no loss scaling."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return [torch.bfloat16, torch.float16] if major >= 8 else [torch.float16] if major == 7 else []
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return [torch.bfloat16] if features.get("avx512_bf16") or features.get("amx_bf16") else []
    return []


def choose_precision(model: ModelArguments, rows: Iterable[Mapping[str, Any]], device: torch.device) -> torch.dtype:
    """The compute type for a recipe that sets neither bf16 nor fp16. No timing or random draw enters it."""
    if model.dtype == "bfloat16":
        return torch.bfloat16
    candidates = [torch.float16] if model.dtype == "float16" else native_dtypes(device)
    if not candidates or (model.dtype == "float16" and device.type == "cpu"):
        return torch.float32
    if model.from_scratch or model.dtype == "float16":
        return candidates[0]
    config = load_config(model)
    wide = getattr(config.get_text_config(), "hidden_size", 0) >= TRUSTED_HIDDEN_SIZE
    if wide and config.dtype == candidates[0] == torch.bfloat16:
        return torch.bfloat16

    size = min(SAMPLE_TOKENS, context_length(config) or SAMPLE_TOKENS)
    tokens = list(islice((token for row in rows for token in row["input_ids"]), size))
    try:
        return _first_faithful(_predictor(model, config, tokens, device), candidates)
    except RuntimeError as error:  # such as an operation without a 16-bit kernel
        say(f"Using fp32, because a trial in 16 bits failed: {str(error).splitlines()[0]}")
        return torch.float32
    finally:
        torch.cuda.empty_cache()


def kl_divergence(exact: torch.Tensor, other: torch.Tensor) -> float:
    """In nats a token, between log-probabilities [tokens, vocabulary]. Some models rule tokens out with -inf."""
    return (exact.exp() * (exact - other)).where(exact != -torch.inf, 0).sum(-1).mean().item()


def _first_faithful(predict: Callable[[torch.dtype], torch.Tensor], candidates: list[torch.dtype]) -> torch.dtype:
    exact = predict(torch.float32)
    for dtype in candidates:
        divergence = kl_divergence(exact, predict(dtype))
        if divergence <= LARGEST_DIVERGENCE:
            return dtype
        harm = f"would raise this model's loss by about {divergence:.2f}" if isfinite(divergence) else "overflows"
        say(f"Not using {NAMES[dtype]}: it {harm}. Set {NAMES[dtype]} to insist.")
    return torch.float32


def _predictor(
    model: ModelArguments, config: Any, tokens: list[int], device: torch.device
) -> Callable[[torch.dtype], torch.Tensor]:
    """A function from a compute type to the log-probabilities [tokens, vocabulary] that the model gives in it."""
    if hasattr(config, "quantization_config"):
        import_bitsandbytes_offline()
    # In the checkpoint's own type, the weights stay mapped from their files and are not copied.
    with torch.random.fork_rng(devices=[]):
        loaded = load_weights(model, config, dtype="auto")
    keep_4bit_trainable(loaded)
    for module in loaded.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    known = loaded.get_input_embeddings().weight.shape[0]
    input_ids = torch.tensor([[token for token in tokens if token < known] or [0]], device=device)

    def predict(dtype: torch.dtype) -> torch.Tensor:
        autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
        with torch.no_grad(), autocast, _WeightsAs(device, dtype):
            logits = loaded(input_ids=input_ids, use_cache=False).logits
        return logits[0].float().log_softmax(-1).cpu()

    return predict


class _WeightsAs(TorchFunctionMode):
    """Hands each operation its weights on `device` in `dtype`, so that one converted matrix exists at a time."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map(self._convert, args), **{key: self._convert(value) for key, value in (kwargs or {}).items()})

    def _convert(self, value: Any) -> Any:
        if type(value) is torch.nn.Parameter and value.is_floating_point():
            return value.to(self.device).to(self.dtype)
        return value
