"""cuDNN's attention, for rows whose examples all have one length, as in pretraining.

On an H100 it takes two thirds of flash attention's time.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_ext.step.layers.attention_blocks import Scoring
from hf_ext.step.layers.attention_flash import FlashAttention
from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.microbatch import Layout, flatten

# cuDNN takes a moment to plan each new shape, so it gets only round lengths.
ROUND = 512


class EvenAttention:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.examples, self.length = len(layout.paths), len(layout.paths[0])
        alike = all(len(path) == self.length for path in layout.paths)
        self.even = alike and self.length % ROUND == 0 and self.examples * self.length == len(layout.reach)
        self.rest: list[Any] = []

    def supports(self, q: Tensor, k: Tensor, scoring: Scoring) -> bool:
        """Given that flash attention does."""
        plain = self.even and not (scoring.window or scoring.dropout or scoring.sinks)
        return plain and _agrees_with_flash(q.device, q.dtype, q.shape[1], *k.shape[1:])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        out, sums, *self.rest = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *map(self._batched, (q, k, v)), None, True, 0.0, True, False, scale=scoring.scale
        )
        self.sums_shape = sums.shape
        return self._flat(out), sums.reshape(q.shape[1], -1), q.new_empty(2, dtype=torch.int64)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, state: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        bounds, random = self.rest[:4], self.rest[4:6]
        tensors = *map(self._batched, (grad, q, k, v, out)), sums.view(self.sums_shape)
        grad_q, grad_k, grad_v = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, *random, None, *bounds, 0.0, True, scale=scoring.scale
        )
        return self._flat(grad_q), self._flat(grad_k), self._flat(grad_v)

    def _batched(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (self.examples, self.length)).transpose(1, 2)

    def _flat(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).contiguous()


@cache
def _agrees_with_flash(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> bool:
    """The probe's examples are too short to reach this kernel, so it has a check of its own."""
    if torch.cuda.get_device_capability(device)[0] < 9 or not torch.backends.cuda.cudnn_sdp_enabled():
        return False
    ids, scoring = np.zeros(ROUND, np.int64), Scoring(size**-0.5, 0, 0.0, 0.0)
    layout, seeded = flatten([Example(ids, ids)] * 2, device).layout, torch.Generator(device).manual_seed(0)
    counts = heads, heads, key_heads, key_heads
    grad, q, k, v = (torch.randn(2 * ROUND, n, size, generator=seeded, device=device, dtype=dtype) for n in counts)

    def run(kernel: EvenAttention | FlashAttention) -> list[Tensor]:
        out, sums, state = kernel.forward(q, k, v, scoring)
        return [t.float() for t in (out, *kernel.backward(grad, q, k, v, out, sums, state, scoring))]

    try:
        pairs = zip(run(EvenAttention(layout, device)), run(FlashAttention(layout, device)), strict=True)
        return all((ours - flash).norm() < 0.02 * flash.norm() for ours, flash in pairs)
    except RuntimeError:  # a shape or a build that cuDNN has no kernel for
        return False
