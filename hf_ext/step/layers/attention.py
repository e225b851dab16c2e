"""Attention within each example of a flat row, registered with transformers' AttentionInterface.

It is one custom operator, so a compiled layer holds a single opaque call whatever the row's layout and kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from hf_ext.step.layers.attention_blocks import BlockAttention, Scoring
from hf_ext.step.layers.attention_even import EvenAttention
from hf_ext.step.layers.attention_flash import FlashAttention
from hf_ext.step.rows.examples import Unsupported
from hf_ext.step.rows.microbatch import Layout

NAME = "hf_ext_flat"

# Models hand these on to every attention function, and they do not change its result.
_PASSED_ON = {"position_ids", "use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}


class RowAttention:
    """The kernels for one layout. Their tables are built once and serve every layer, forward and backward."""

    def __init__(self, layout: Layout, device: torch.device, keep: bool) -> None:
        self.blocks, self.flash = BlockAttention(layout, device, keep), FlashAttention(layout, device)
        self.even = EvenAttention(layout)
        self.windows: list[int] = []

    def kernel(self, q: Tensor, v: Tensor, scoring: Scoring) -> BlockAttention | FlashAttention | EvenAttention:
        if not FlashAttention.supports(q, v, scoring):
            return self.blocks
        return self.even if self.even.supports(q, v, scoring) else self.flash


# Not a context variable: CUDA's backward pass runs on a thread of its own.
_rows: list[RowAttention] = []


@contextmanager
def attending(layout: Layout, device: torch.device, keep: bool = False) -> Iterator[None]:
    """Hold this around a micro-batch's forward and backward pass."""
    _rows.append(RowAttention(layout, device, keep))
    try:
        yield
    finally:
        _rows.pop()


def windows_so_far() -> list[int]:
    """The sliding window of each call in the present pass, for the probe."""
    return _rows[-1].windows


def _flat_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, setting in {"a mask": attention_mask, **others}.items():
        if setting is not None and name not in _PASSED_ON:
            raise Unsupported(f"the model's attention takes {name}")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Unsupported("the model's attention is not causal")
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else value.dtype
    q, k, v = (t.squeeze(0).transpose(0, 1).to(dtype).contiguous() for t in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _attend(q, k, v, scale, sliding_window or 0, softcap or 0.0, dropout)[0].unsqueeze(0), None


@torch.library.custom_op("hf_ext::attend", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float, dropout: float
) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, heads, head size] in and out; also a statistic for each query, and dropout's random state."""
    scoring = Scoring(scale, window, softcap, dropout)
    _rows[-1].windows.append(window)
    with torch.autocast(q.device.type, enabled=False):
        return _rows[-1].kernel(q, v, scoring).forward(q, k, v, scoring)


@_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, _ = q.shape
    statistic = q.new_empty(heads, tokens, dtype=torch.float32)
    return q.new_empty(tokens, heads, v.shape[-1]), statistic, q.new_empty(2, dtype=torch.int64)


@torch.library.custom_op("hf_ext::attend_backward", mutates_args=())
def _attend_backward(
    grad: Tensor, saved: list[Tensor], scale: float, window: int, softcap: float, dropout: float
) -> tuple[Tensor, Tensor, Tensor]:
    scoring = Scoring(scale, window, softcap, dropout)
    q, k, v, out, statistic, state = saved
    with torch.autocast(q.device.type, enabled=False):
        return _rows[-1].kernel(q, v, scoring).backward(grad, q, k, v, out, statistic, state, scoring)


@_attend_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], *scoring: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(t) for t in saved[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.scoring = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(grad.contiguous(), list(ctx.saved_tensors), *ctx.scoring), None, None, None, None


_attend.register_autograd(_differentiate, setup_context=_save)
AttentionInterface.register(NAME, _flat_attention)
