"""A linear recurrence along each example of a flat row, by matmuls over chunks: Mamba 2, or the gated delta rule.

At each token, state = exp(decay) * state + outer(k, u), and the result is q @ state. In Mamba 2, u is v. In the delta
rule it is `beta` times the part of v that k does not yet read from the state. A shared prefix hands its state on.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from hf_ext.step.layers.running import current_row
from hf_ext.step.rows.microbatch import Layout, upload

CHUNK = 64
_FORGOTTEN = -30.0  # The log of a factor that is as good as 0. A CPU is slow on much smaller ones.


class _Chunks:
    """The row cut into chunks that do not branch, in order of how many come before them."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        parents, size = layout.parents, len(layout.parents)
        jumps = np.flatnonzero(parents != np.arange(size) - 1)
        bounds = np.unique(np.r_[0, jumps, parents[jumps] + 1, size])
        starts = np.concatenate([np.arange(start, end, CHUNK) for start, end in pairwise(bounds)])
        before, depths = np.searchsorted(starts, parents[starts], "right") - 1, np.zeros(len(starts), int)
        for chunk in np.flatnonzero(before >= 0):
            depths[chunk] = depths[before[chunk]] + 1
        order = np.argsort(depths, stable=True)
        tokens, last = starts[order, None] + np.arange(CHUNK), np.append(starts[1:], size)[order, None] - 1
        real = tokens <= last
        self.levels = [slice(*ends) for ends in pairwise([0, *np.bincount(depths).cumsum()])]
        self.parents = upload(np.argsort(order)[before[order]], device)  # The first level's mean nothing.
        self.tokens, self.real = (
            upload(np.minimum(tokens, last).flatten(), device),
            upload(real, device)[:, None, :, None],
        )
        self.places = upload(np.flatnonzero(real)[np.argsort(tokens[real])], device)

    def cut(self, x: Tensor) -> Tensor:
        """[tokens, heads, size] to [chunks, heads, CHUNK, size]. A short chunk is filled up with zeros."""
        x = x.index_select(0, self.tokens).unflatten(0, (-1, CHUNK)).transpose(1, 2)
        return torch.mul(x, self.real.to(x.dtype), out=x.new_empty(x.shape))

    def join(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.places)


class Scan:
    """`v` is [tokens, heads, size], `q` and `k` are [tokens, groups of heads, size], and the others [tokens, heads]."""

    def __init__(self, v: Tensor, q: Tensor, k: Tensor, decay: Tensor, beta: Tensor | None = None) -> None:
        self.chunks = chunks = current_row().table(_Chunks)
        self.u, self.q, self.k = u, q, k = [chunks.cut(x) for x in (v, q, k)]
        logs = chunks.cut(decay[..., None]).cumsum_(2)
        # What is left of a token's share at each later one, of the chunk's first state, and at the chunk's end.
        self.fading = (logs - logs.mT).clamp_(_FORGOTTEN, 0).exp_().tril_()
        since = logs.clamp_(min=_FORGOTTEN).exp_()
        self.since, self.until, self.kept = since.to(u.dtype), self.fading[:, :, -1:].mT.to(u.dtype), since[:, :, -1:]
        self.scores = _times(q @ k.mT, self.fading).to(u.dtype)
        self.queries, self.keys = _times(q, self.since), _times(k, self.until)
        self.beta = None if beta is None else chunks.cut(beta[..., None])
        if self.beta is not None:
            self.overlaps, self.reads = _times((k @ k.mT).tril_(-1), self.fading), _times(k, self.since)
            system = self.overlaps * self.beta, self.beta[..., 0].diag_embed()
            self.writes = torch.linalg.solve_triangular(*system, upper=False, unitriangular=True).to(u.dtype)

        self.starts = u.new_empty(*u.shape[:2], k.shape[-1], u.shape[-1])  # the state before each chunk
        self.starts[chunks.levels[0]] = state = u.new_zeros((), dtype=torch.float32)
        for now, later in zip(chunks.levels, [*chunks.levels[1:], None], strict=True):
            if self.beta is not None:
                unread = _add_product(u[now], self.reads[now], self.starts[now], -1) if now.start else u[now]
                u[now] = self.writes[now] @ unread
            if later:  # In fp32, since a slow decay would be rounded away.
                state = (self.keys[now].mT @ u[now]).float().addcmul_(state, self.kept[now])
                self.starts[later] = state = state.index_select(0, chunks.parents[later] - now.start)

    def result(self) -> Tensor:
        return self.chunks.join(_add_product(self.scores @ self.u, self.queries, self.starts))

    def gradients(self, grad: Tensor) -> list[Tensor]:
        chunks, u, q, k, starts = self.chunks, self.u, self.q, self.k, self.starts
        grad = chunks.cut(grad)
        grad_v, grad_keys, grad_kept = self.scores.mT @ grad, torch.zeros_like(self.keys), torch.zeros_like(self.kept)
        end: Any = None  # the gradient of the state after each chunk of a level
        for now, before in zip(chunks.levels[::-1], [*chunks.levels[-2::-1], None], strict=True):
            if end is not None:
                rounded = end.to(u.dtype)
                _add_product(grad_v[now], self.keys[now], rounded)
                torch.matmul(u[now], rounded.mT, out=grad_keys[now])
                grad_kept[now] = (rounded * starts[now]).sum((2, 3), keepdim=True)
            if self.beta is not None:
                grad_v[now] = self.writes[now].mT @ grad_v[now]
            if before:
                start = self.queries[now].mT @ grad[now]
                start = start if self.beta is None else _add_product(start, self.reads[now].mT, grad_v[now], -1)
                start = start.float() if end is None else start.float().addcmul_(end, self.kept[now])
                # A product sums each chunk's successors in a fixed order, which a GPU's atomic additions would not.
                follows = chunks.parents[now] == torch.arange(before.start, before.stop, device=u.device)[:, None]
                end = torch.tensordot(follows.float(), start, 1)

        def summed(x: Tensor) -> Tensor:
            return x.unflatten(1, (k.shape[1], -1)).sum(2).to(k.dtype)

        grad_scores, grad_queries = grad @ u.mT, grad @ starts.mT
        pairs, written = (grad_scores * self.scores).float(), vecdot(grad_keys, self.keys).float()
        grad_logs = vecdot(grad_queries, self.queries) - written
        grad_logs[..., -1] += written.sum(-1) + (self.kept * grad_kept)[..., 0, 0]
        grad_scores, grad_keys = summed(grad_scores * self.fading), grad_keys.mul_(self.until)
        grad_k, grad_beta = grad_scores.mT @ q, []
        if self.beta is not None:
            against_overlaps, against_reads = (grad_v @ u.mT).tril_(-1), grad_v @ starts.mT
            pairs.addcmul_(against_overlaps, self.overlaps, value=-1)
            grad_logs -= vecdot(against_reads, self.reads)
            grad_keys.addcmul_(against_reads, self.since, value=-1)
            against_overlaps = summed(against_overlaps * self.fading)
            _add_product(grad_k, against_overlaps + against_overlaps.mT, k, -1)
            # Both factors are in proportion to beta.
            grad_beta = [vecdot(grad_v, u)[..., None] / self.beta.clamp(min=1e-12) ** 2]
        grad_q = _add_product(summed(grad_queries.mul_(self.since)), grad_scores, k)
        grad_decay = (grad_logs + pairs.tril_(-1).sum(-1) - pairs.sum(-2)).flip(-1).cumsum(-1).flip(-1)[..., None]
        wide = [chunks.join(x) for x in (grad_v, grad_q, grad_k.add_(summed(grad_keys)))]
        return wide + [chunks.join(x)[..., 0] for x in (grad_decay, *grad_beta)]


def _times(shared: Tensor, each: Tensor) -> Tensor:
    """Of a tensor for each group of heads, and one for each head."""
    return (shared[:, :, None] * each.unflatten(1, (shared.shape[1], -1))).flatten(1, 2)


def _add_product(into: Tensor, a: Tensor, b: Tensor, sign: int = 1) -> Tensor:
    into.view(-1, *into.shape[2:]).baddbmm_(a.flatten(0, 1), b.flatten(0, 1), alpha=sign)
    return into
