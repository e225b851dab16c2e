"""PyTorch's own variable-length flash attention, on Ampere and later GPUs.

This calls the operators behind `torch.nn.attention.varlen`, which on torch 2.11 has neither grouped heads nor
dropout. An example's queries are its own tokens, and its keys are those with its shared prefix in front. The kernel
aligns the causal mask at the last key, which is just what that needs.
"""

from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_ext.step.layers.attention_blocks import Scoring
from hf_ext.step.rows.microbatch import Layout, upload


class _Bounds(NamedTuple):
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


class FlashAttention:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device

    @staticmethod
    def supports(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
        size = q.shape[-1]
        shapes = size == v.shape[-1] and size % 8 == 0 and size <= (192 if scoring.dropout else 256)
        return _has_flash(q.device) and q.dtype != torch.float32 and shapes and not scoring.softcap

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        out, log_sums, state, *_ = torch.ops.aten._flash_attention_forward(
            q, *self._gathered(k, v), *self._bounds, scoring.dropout, True, False, **_options(scoring)
        )
        return out, log_sums, state.view(torch.int64)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, state: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        random = state.view(torch.uint64), q.new_empty(0)
        grad_q, *grads = torch.ops.aten._flash_attention_backward(
            grad,
            q,
            *self._gathered(k, v),
            out,
            sums,
            *self._bounds,
            scoring.dropout,
            True,
            *random,
            **_options(scoring),
        )
        if self._keys is not None:
            grads = [torch.zeros_like(k, dtype=torch.float32).index_add_(0, self._keys, g.float()) for g in grads]
        return grad_q, grads[0].to(k.dtype), grads[1].to(k.dtype)

    def _gathered(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return (k, v) if self._keys is None else (k.index_select(0, self._keys), v.index_select(0, self._keys))

    @cached_property
    def _keys(self) -> Tensor | None:
        keys = np.concatenate(self.layout.paths)
        return None if len(keys) == len(self.layout.reach) else upload(keys, self.device)

    @cached_property
    def _bounds(self) -> _Bounds:
        queries, keys = np.diff(self.layout.ends, prepend=0), np.array([len(path) for path in self.layout.paths])
        starts = (upload(np.r_[0, sizes.cumsum()].astype(np.int32), self.device) for sizes in (queries, keys))
        return _Bounds(next(starts), next(starts), int(queries.max()), int(keys.max()))


@cache
def _has_flash(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return (
        nvidia
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def _options(scoring: Scoring) -> dict[str, Any]:
    return {"scale": scoring.scale, "window_size_left": scoring.window - 1, "window_size_right": 0}
