"""Attention within each example of a flat row, registered with transformers' AttentionInterface."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from hf_ext.step.layers.attention_blocks import BlockAttention, Scoring
from hf_ext.step.layers.attention_even import EvenAttention
from hf_ext.step.layers.attention_flash import FlashAttention
from hf_ext.step.layers.running import compute_dtype, current_row
from hf_ext.step.rows.examples import Unsupported

NAME = "hf_ext_flat"

# Models hand these on to every attention function, and they do not change its result.
_PASSED_ON = {"position_ids", "use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}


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
    s_aux: Tensor | None = None,  # each head's sink: a score that takes probability and has no value
    attention_chunk: int = 0,  # This and the next come from `Mixers`.
    query_scales: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    dtype = compute_dtype(value)
    if others.get("indices") is not None and others.get("cu_seq_lens_q") is not None and attention_mask is not None:
        # An indexer has chosen each query's keys, within its example.
        inputs = (t.to(dtype) for t in (query, key, value, attention_mask))
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, dropout, scale=scaling, enable_gqa=True)
        current_row().calls.append("attention")
        return out.transpose(1, 2), None
    for name, setting in {"a mask": attention_mask, **others}.items():
        if setting is not None and name not in _PASSED_ON:
            raise Unsupported(f"the model's attention takes {name}")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Unsupported("the model's attention is not causal")
    query = query if query_scales is None else query * query_scales[..., None]
    q, k, v = (t.squeeze(0).transpose(0, 1).to(dtype).contiguous() for t in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else s_aux.float()
    out = _attend(q, k, v, sinks, scale, sliding_window or 0, softcap or 0.0, dropout, attention_chunk)[0]
    return out.unsqueeze(0), None


def kernel(q: Tensor, v: Tensor, scoring: Scoring) -> BlockAttention | FlashAttention | EvenAttention:
    row = current_row()
    if not FlashAttention.supports(q, v, scoring) or 0 < scoring.chunk <= row.layout.positions.max():
        return row.table(BlockAttention, row.keep)
    even = row.table(EvenAttention)
    return even if even.supports(q, v, scoring) else row.table(FlashAttention)


@torch.library.custom_op("hf_ext::attend", mutates_args=())
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
    dropout: float,
    chunk: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, heads, head size] in and out; also a statistic for each query, and dropout's random state."""
    scoring = Scoring(scale, window, softcap, dropout, chunk, sinks is not None)
    current_row().calls += ["attention", "window"] if window else ["attention"]
    with torch.autocast(q.device.type, enabled=False):
        out, statistic, state = kernel(q, v, scoring).forward(q, k, v, scoring)
    return out if sinks is None else out.mul_(_beside_sink(statistic, sinks)), statistic, state


def _beside_sink(log_sums: Tensor, sinks: Tensor) -> Tensor:
    """[tokens, heads, 1]: the probability that is left for the keys."""
    return (log_sums.t() - sinks).sigmoid()[..., None]


@_attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, _ = q.shape
    statistic = q.new_empty(heads, tokens, dtype=torch.float32)
    return q.new_empty(tokens, heads, v.shape[-1]), statistic, q.new_empty(2, dtype=torch.int64)


@torch.library.custom_op("hf_ext::attend_backward", mutates_args=())
def _attend_backward(
    grad: Tensor,
    saved: list[Tensor],
    scale: float,
    window: int,
    softcap: float,
    dropout: float,
    chunk: int,
    sinks: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    scoring = Scoring(scale, window, softcap, dropout, chunk, sinks)
    q, k, v, out, statistic, state = saved
    with torch.autocast(q.device.type, enabled=False):
        return kernel(q, v, scoring).backward(grad, q, k, v, out, statistic, state, scoring)


@_attend_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], *scoring: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(t) for t in saved[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.scoring = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, out, statistic, state = ctx.saved_tensors
    grad_sinks = None
    if sinks is not None:
        # A kernel subtracts the sum of `grad * out` from each key's share, so with `grad` scaled it needs no change.
        share = _beside_sink(statistic, sinks)
        grad_sinks, grad = (grad.float() * out * (share - 1)).sum((0, 2)), (grad * share).to(grad.dtype)
    grads = _attend_backward(grad.contiguous(), [q, k, v, out, statistic, state], *ctx.scoring, sinks is not None)
    return *grads, grad_sinks, *(None for _ in ctx.scoring)


_attend.register_autograd(_differentiate, setup_context=_save)
AttentionInterface.register(NAME, _flat_attention)
