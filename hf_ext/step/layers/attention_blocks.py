"""Attention as batched matmuls over blocks of queries: for CPUs, and wherever flash attention cannot run.

A block meets only the tiles of keys that one of its queries sees. Probabilities are computed again in the backward
pass, unless there is memory to keep them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_ext.step.rows.microbatch import TILE, Layout, upload


class Scoring(NamedTuple):
    scale: float
    window: int  # 0: none
    softcap: float  # 0: none
    dropout: float
    chunk: int = 0  # tokens see only their own stretch of this many; 0: none
    sinks: bool = False  # The statistic must then be the log of the softmax's sum.


class _Block(NamedTuple):
    queries: slice
    keys: list[slice]
    bias: Tensor  # [queries, keys]: 0 where the key is seen, -inf elsewhere

    def grouped(self, x: Tensor, groups: int) -> Tensor:
        """[tokens, heads, size] to [key heads, heads for each * queries, size]."""
        return x[self.queries].transpose(0, 1).reshape(groups, -1, x.shape[-1])

    def place(self, into: Tensor, grouped: Tensor) -> None:
        into[self.queries] = grouped.view(into.shape[1], -1, into.shape[2]).transpose(0, 1)

    def keys_of(self, x: Tensor) -> Tensor:
        """[key heads, tokens, size] to [key heads, keys, size]."""
        return torch.cat([x[:, run] for run in self.keys], 1)

    def add(self, into: Tensor, gathered: Tensor) -> None:
        parts = gathered.split([run.stop - run.start for run in self.keys], 1)
        for run, part in zip(self.keys, parts, strict=True):
            into[:, run].add_(part)


class BlockAttention:
    def __init__(self, layout: Layout, device: torch.device, keep: bool) -> None:
        self.layout, self.device, self.keep = layout, device, keep
        self.firsts = upload(
            np.maximum.accumulate(np.where(layout.parents < 0, np.arange(len(layout.parents)), 0)), device
        )
        # An operator's outputs have fixed shapes, so these wait here, under the address of that call's statistic.
        self.kept: dict[int, list[Tensor]] = {}
        self.tables: dict[tuple[int, int, torch.dtype], list[_Block]] = {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        out, peaks = q.new_empty(*q.shape[:2], v.shape[-1]), self._likely_peaks(q, k, scoring)
        k, v = k.transpose(0, 1), v.transpose(0, 1)
        state = torch.randint(2**62, (2,)) if scoring.dropout else torch.zeros(2, dtype=torch.int64)
        noise, kept = self._generator(state, scoring), []
        for block in self._blocks(scoring, q.dtype):
            queries, keys, peak = block.grouped(q, len(k)), block.keys_of(k), peaks[:, block.queries, None]
            scores = _scores(queries, keys, block, peak, scoring)[0]
            weights = scores.softmax(-1).to(q.dtype)
            if scoring.sinks:
                peak += scores.float().logsumexp(-1).view_as(peak)
            if self.keep and not scoring.softcap:
                kept.append(weights)
            if noise:
                weights = weights * _dropout(weights, scoring, noise)
            block.place(out, weights @ block.keys_of(v))
        self.kept[peaks.data_ptr()] = kept[::-1]
        return out, peaks, upload(state.numpy(), self.device)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, peaks: Tensor, state: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor]:
        kept = self.kept.pop(peaks.data_ptr(), [])
        k, v = k.transpose(0, 1), v.transpose(0, 1)
        grad_q = torch.empty_like(q)
        grad_k, grad_v = (t.new_zeros(t.shape, dtype=torch.float32) for t in (k, v))
        noise = self._generator(state, scoring)
        for block in self._blocks(scoring, q.dtype):
            queries, keys, grads = block.grouped(q, len(k)), block.keys_of(k), block.grouped(grad, len(k))
            if kept:
                weights, capped = kept.pop(), None
            else:
                scores, capped = _scores(queries, keys, block, peaks[:, block.queries, None], scoring)
                weights = scores.softmax(-1).to(q.dtype)
            used, grad_weights = weights, grads @ block.keys_of(v).mT
            if noise:
                mask = _dropout(weights, scoring, noise)
                used, grad_weights = weights * mask, grad_weights * mask
            if scoring.sinks:
                grad_scores = weights * (grad_weights - (grads * block.grouped(out, len(k))).sum(-1, keepdim=True))
            else:
                grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            if capped is not None:
                grad_scores *= 1 - capped.square()
            block.add(grad_v, used.mT @ grads)
            block.add(grad_k, grad_scores.mT @ queries)
            block.place(grad_q, grad_scores @ keys)
        grad_k, grad_v = (t.transpose(0, 1).to(q.dtype).contiguous() for t in (grad_k.mul_(scoring.scale), grad_v))
        return grad_q.mul_(scoring.scale), grad_k, grad_v

    def _likely_peaks(self, q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
        """[heads, tokens]: about each query's highest score, to be taken off inside the matmul.

        A 16-bit matmul rounds its result, so a score of 500 would be off by 1. The higher score of a token's own key
        and its example's first brings those that matter as near to zero as the true peak does.
        """
        if q.dtype == torch.float32 or scoring.softcap:
            return q.new_zeros(q.shape[1], len(q), dtype=torch.float32)
        grouped, keys = (
            q.unflatten(1, (k.shape[1], -1)),
            [k] if scoring.window or scoring.chunk else [k, k[self.firsts]],
        )
        scores = torch.stack([torch.linalg.vecdot(grouped, each[:, :, None]) for each in keys]).amax(0)
        return (scores * scoring.scale).flatten(1).t().float().contiguous()

    def _generator(self, state: Tensor, scoring: Scoring) -> torch.Generator | None:
        return torch.Generator(self.device).manual_seed(int(state[0])) if scoring.dropout else None

    def _blocks(self, scoring: Scoring, dtype: torch.dtype) -> list[_Block]:
        size = len(self.layout.reach)
        if (key := (scoring.window or size, scoring.chunk or size, dtype)) not in self.tables:
            # A CPU wants blocks that stay in its cache, a GPU few launches.
            step = 128 if self.device.type == "cpu" else 1024
            self.tables[key] = [self._block(slice(i, min(i + step, size)), *key) for i in range(0, size, step)]
        return self.tables[key]

    def _block(self, queries: slice, window: int, chunk: int, dtype: torch.dtype) -> _Block:
        reach, positions = self.layout.reach, self.layout.positions
        seen = ((reach > queries.start) & (positions > positions[queries].min() - min(window, chunk)))[: queries.stop]
        tiles = np.logical_or.reduceat(seen, np.arange(0, queries.stop, TILE))
        edges = np.minimum(np.flatnonzero(np.diff(tiles, prepend=False, append=False)) * TILE, queries.stop)
        runs = [slice(int(start), int(stop)) for start, stop in edges.reshape(-1, 2)]
        places = np.arange(queries.stop, dtype=np.int32)
        i, j = places[queries], np.concatenate([places[run] for run in runs])
        hidden = (j > i[:, None]) | (i[:, None] >= reach[j].astype(np.int32))
        if window < len(reach):
            hidden |= positions[i, None] - positions[j] >= window
        if chunk < len(reach):
            hidden |= positions[i, None] // chunk != positions[j] // chunk
        bias = torch.zeros(hidden.shape, dtype=dtype, device=self.device)
        return _Block(queries, runs, bias.masked_fill_(upload(hidden, self.device), -torch.inf))


def _scores(
    queries: Tensor, keys: Tensor, block: _Block, peak: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor | None]:
    """The masked scores less `peak`; and, where they are capped, the tanh for the backward pass."""
    offsets = (block.bias - peak.to(queries.dtype)).reshape(*queries.shape[:2], -1)
    if not scoring.softcap:
        return offsets.baddbmm_(queries, keys.mT, alpha=scoring.scale), None
    capped = (queries @ keys.mT).float().mul_(scoring.scale / scoring.softcap).tanh_()
    return torch.add(offsets, capped, alpha=scoring.softcap), capped


def _dropout(like: Tensor, scoring: Scoring, noise: torch.Generator) -> Tensor:
    keep = 1 - scoring.dropout
    return torch.empty_like(like, dtype=torch.float32).uniform_(generator=noise).lt_(keep).div_(keep).to(like.dtype)
