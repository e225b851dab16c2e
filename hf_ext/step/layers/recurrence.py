"""Causal convolutions and linear recurrences along each example of a flat row, in plain PyTorch.

The row is a tree, so a token's past is its ancestors. A shared prefix is computed once, and its state is handed on.
Only the inputs are kept for the backward pass, which computes the rest again.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_ext.step.layers.running import current_row
from hf_ext.step.rows.microbatch import Layout, upload

CHUNK = 64  # tokens that are mixed by matmuls, between one state and the next


def _convolve(x: Tensor, taps: Tensor) -> Tensor:
    """`x` is [tokens, channels] and `taps` [channels, reach], with the last for the token itself."""
    channels, reach = taps.shape
    rows, past, real = current_row().table(_ancestors, reach)
    # Channels last, as `x` lies in memory. That is right but for the few tokens whose past is not just before them.
    out = functional.conv2d(
        x[None, None].permute(0, 3, 1, 2), taps[:, None, None], None, 1, (0, reach - 1), 1, channels
    )
    out = out.permute(0, 2, 3, 1).flatten(0, 2)[: len(x)]
    return out.index_copy_(0, rows, (x[past].where(real, 0).float() * taps.t()).sum(1).to(x.dtype))


def _ancestors(layout: Layout, device: torch.device, reach: int) -> tuple[Tensor, ...]:
    """The tokens near the start of a branch; for each, its last `reach` ancestors, itself last; and which exist."""
    parents, past = np.append(layout.parents, -1), [np.arange(len(layout.parents))]
    while len(past) < reach:
        past.insert(0, parents[past[0]])
    table = np.stack(past, 1)
    rows = np.flatnonzero((table != table[:, -1:] + np.arange(1 - reach, 1)).any(1))
    return tuple(upload(array, device) for array in (rows, table[rows].clip(0), table[rows, :, None] >= 0))


class _Chunks(NamedTuple):
    """The row cut into chunks that do not branch, in order of how many come before them."""

    tokens: Tensor  # [chunks, CHUNK]; a short chunk repeats its last
    real: Tensor  # [chunks, 1, CHUNK, 1]
    places: Tensor  # [tokens]: where each lies among those
    sizes: list[int]  # the chunks at each depth
    parents: list[Tensor]  # for each depth but the first: which chunk of the one before each continues


def _chunks(layout: Layout, device: torch.device) -> _Chunks:
    parents, size = layout.parents, len(layout.parents)
    jumps = np.flatnonzero(parents != np.arange(size) - 1)
    bounds = np.unique(np.r_[0, jumps, parents[jumps] + 1, size])
    starts = np.concatenate([np.arange(a, b, CHUNK) for a, b in zip(bounds[:-1], bounds[1:], strict=True)])
    ends = np.append(starts[1:], size)
    before = np.searchsorted(starts, parents[starts], "right") - 1
    depths = np.zeros(len(starts), int)
    for chunk in np.flatnonzero(before >= 0):
        depths[chunk] = depths[before[chunk]] + 1
    levels = [np.flatnonzero(depths == depth) for depth in range(depths.max() + 1)]
    order = np.concatenate(levels)
    tokens, last = starts[order, None] + np.arange(CHUNK), ends[order, None] - 1
    places = np.flatnonzero(tokens <= last)[np.argsort(tokens[tokens <= last])]
    links = [upload(np.searchsorted(a, before[b]), device) for a, b in zip(levels[:-1], levels[1:], strict=True)]
    tables = np.minimum(tokens, last), (tokens <= last)[:, None, :, None], places
    return _Chunks(*(upload(table, device) for table in tables), [*map(len, levels)], links)  # type: ignore[call-arg]


def _scan(v: Tensor, q: Tensor, k: Tensor, decay: Tensor, beta: Tensor | None = None) -> Tensor:
    """At each token, state = exp(decay) * state + outer(k, u), and the result is q @ state.

    In Mamba 2, u is v. In the delta rule it is `beta` times the part of v that k does not yet read from the state.
    `v` is [tokens, heads, size], `q` and `k` are [tokens, groups of heads, size], and the others [tokens, heads].
    """
    chunks, heads, dtype = current_row().table(_chunks), v.shape[1], v.dtype

    def cut(x: Tensor) -> Tensor:
        return x.index_select(0, chunks.tokens.flatten()).unflatten(0, (-1, CHUNK)).transpose(1, 2)

    def times(shared: Tensor, each: Tensor) -> Tensor:
        return (shared[:, :, None] * each.unflatten(1, (shared.shape[1], -1))).flatten(1, 2)

    # What a short chunk repeats neither decays the state nor writes to it.
    v, q, k = cut(v), cut(q).contiguous(), cut(k) * chunks.real
    logs = (cut(decay[..., None]) * chunks.real).cumsum(2)
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=v.device).triu(1)
    fading = (logs - logs.mT).masked_fill(later, -torch.inf).exp()
    since_start, until_end = logs.exp().to(dtype), (logs[:, :, -1:] - logs).exp().to(dtype)
    parts = [v, times(q, since_start), times(q @ k.mT, fading).to(dtype), times(k, until_end), logs[:, :, -1:].exp()]
    if beta is not None:
        beta = cut(beta[..., None])
        system = times(k @ k.mT, fading * beta)
        writes = torch.linalg.solve_triangular(system, beta[..., 0].diag_embed(), upper=False, unitriangular=True)
        parts += [times(k, since_start), writes.to(dtype)]

    outputs: list[Tensor] = []
    state: Any = None
    levels = zip(*(part.flatten(0, 1).split([heads * size for size in chunks.sizes]) for part in parts), strict=True)
    for (u, queries, scores, keys, kept, *delta), parents in zip(levels, [*chunks.parents, None], strict=True):
        start = None if state is None else state.to(dtype)
        if delta:
            u = delta[1] @ (u if start is None else torch.baddbmm(u, delta[0], start, alpha=-1))
        outputs.append(scores @ u if start is None else torch.baddbmm(scores @ u, queries, start))
        if parents is not None:
            state = (keys.mT @ u).float() if state is None else torch.addcmul(keys.mT @ u, state, kept)
            state = state.unflatten(0, (-1, heads)).index_select(0, parents).flatten(0, 1)
    return torch.cat(outputs).unflatten(0, (-1, heads)).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)


_KINDS: dict[str, Any] = {"convolution": _convolve, "scan": _scan}


@torch.library.custom_op("hf_ext::along_examples", mutates_args=())
def along_examples(kind: str, inputs: list[Tensor]) -> Tensor:
    """A "convolution" or a "scan" of the row that is running. The result has the shape of the first input."""
    current_row().calls.append(kind)
    with torch.autocast(inputs[0].device.type, enabled=False):
        return _KINDS[kind](*inputs).contiguous()


@along_examples.register_fake
def _(kind: str, inputs: list[Tensor]) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape)


@torch.library.custom_op("hf_ext::along_examples_backward", mutates_args=())
def _backward(kind: str, inputs: list[Tensor], wanted: list[int], grad: Tensor) -> list[Tensor]:
    def again(*varied: Tensor) -> Tensor:
        return _KINDS[kind](*(dict(enumerate(inputs)) | dict(zip(wanted, varied, strict=True))).values())

    with torch.autocast(grad.device.type, enabled=False):
        return [each.contiguous() for each in torch.func.vjp(again, *(inputs[i] for i in wanted))[1](grad)]


@_backward.register_fake
def _(kind: str, inputs: list[Tensor], wanted: list[int], grad: Tensor) -> list[Tensor]:
    return [inputs[i].new_empty(inputs[i].shape) for i in wanted]


def _save(ctx: Any, inputs: tuple[str, list[Tensor]], output: Tensor) -> None:
    ctx.kind, ctx.wanted = inputs[0], [i for i, tensor in enumerate(inputs[1]) if tensor.requires_grad]
    ctx.save_for_backward(*inputs[1])


def _differentiate(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor | None]]:
    inputs = list(ctx.saved_tensors)
    grads = dict(zip(ctx.wanted, _backward(ctx.kind, inputs, ctx.wanted, grad), strict=True))
    return None, [grads.get(i) for i in range(len(inputs))]


along_examples.register_autograd(_differentiate, setup_context=_save)
