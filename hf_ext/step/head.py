"""The output head and the cross-entropy in one piece: in chunks, on labelled positions only.

Each chunk's gradient is taken while its logits exist, so they are never stored or computed twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_ext.step.compiling import compiled, vary
from hf_ext.step.exact import project

# The rows of the statistics that come with the loss, each with a value for every label.
LOSS, ENTROPY, CORRECT = range(3)

_ALIGN = 16


@dataclass(frozen=True)
class Head:
    """What a model does to its logits before the softmax, and how to run that."""

    scale: float
    softcap: float
    rows: int
    compile: bool


def head_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head
) -> tuple[Tensor, Tensor]:
    """The summed loss of `hidden` [labels, width], and the statistics [3, labels]."""
    kind = hidden.device.type
    dtype = weight.dtype if torch.is_grad_enabled() else torch.promote_types(hidden.dtype, weight.dtype)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
    # A CPU multiplies an odd number of 16-bit rows at half the speed.
    hidden = torch.nn.functional.pad(hidden.to(dtype), (0, 0, 0, -len(hidden) % _ALIGN))
    with torch.autocast(kind, enabled=False):
        return _HeadLoss.apply(hidden, weight, bias, targets, head, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, training: bool
    ) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weight, grad_bias = ctx.grads = [
            torch.zeros_like(t, dtype=torch.float32) if training and needed else None
            for t, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        # The loss scaler's factor arrives only in the backward pass, and small probabilities underflow in fp16.
        ctx.gain = 1024.0 if hidden.dtype == torch.float16 else 1.0
        if training or weight.itemsize >= hidden.itemsize:
            weight = weight.to(hidden.dtype)
        statistics = hidden.new_empty(3, len(targets), dtype=torch.float32)
        chunks = max(1, -(-len(hidden) // head.rows))
        room = hidden.new_empty(-(-len(hidden) // (chunks * _ALIGN)) * _ALIGN, len(weight))
        for start in range(0, len(hidden), max(1, len(room))):
            rows = slice(start, start + len(room))
            logits = project(hidden[rows], weight, room[: len(hidden[rows])])
            if bias is not None:
                logits += bias
            real = logits[: len(targets[rows])]
            _cross_entropy(real, targets[rows], statistics[:, rows], head, ctx.gain)
            if grad_hidden is not None:
                grad_hidden[rows] = logits @ weight
            if grad_weight is not None and logits.is_cuda and logits.dtype != torch.float32:
                torch.addmm(grad_weight, logits.t(), hidden[rows], out_dtype=torch.float32, out=grad_weight)
            elif grad_weight is not None:
                # In slices, so that each product is added while it is still in the cache.
                for into, part in zip(grad_weight.split(4096), logits.split(4096, 1), strict=True):
                    into += part.t() @ hidden[rows]
            if grad_bias is not None:
                grad_bias += real.sum(0, dtype=torch.float32)
        ctx.mark_non_differentiable(statistics)
        return statistics[LOSS].sum(), statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if g is None else g.mul_(grad / ctx.gain) for g in grads), None, None, None


def _cross_entropy(logits: Tensor, targets: Tensor, statistics: Tensor, head: Head, gain: float) -> None:
    """Fill in `statistics`, and replace `logits` with `gain` times the loss's gradient."""
    # The fp32 copies must stay in a CPU's cache, and be small beside the logits on a GPU. Compiled for one, none exist.
    elements = (2**40 if head.compile else 2**25) if logits.is_cuda else (2**21 if head.compile else 2**19)
    step = min(len(logits), max(1, elements // logits.shape[1]))
    for start in range(0, len(logits), step):
        # Detached, a slice is a tensor of its own to the compiler, which then does not specialize on its base.
        part, wanted = logits[start : start + step].detach(), targets[start : start + step, None]
        chosen = _transform(part.gather(1, wanted), head.scale, head.softcap)
        if head.compile and len(part) > 1:
            softmax, part = _compiled_softmax(), vary(part, 0, head.rows)
        else:
            softmax = _softmax
        peak, best, log_sum, entropy = softmax(part, head.scale, head.softcap, gain)
        loss = log_sum - (chosen - peak)
        part.scatter_(1, wanted, (loss.neg().expm1() * _slope(chosen, head.scale, head.softcap, gain)).to(part.dtype))
        statistics[:, start : start + step] = torch.cat([loss, entropy, (best == wanted) & ~loss.isnan()], 1).t()


def _softmax(logits: Tensor, scale: float, softcap: float, gain: float) -> tuple[Tensor, ...]:
    scores = _transform(logits, scale, softcap)
    slope = _slope(scores, scale, softcap, gain)
    peak = scores.amax(1, keepdim=True)
    best = _first_highest(scores, peak)
    scores = scores.sub_(peak)
    weights = scores.exp()
    total = weights.sum(1, keepdim=True)
    entropy = total.log() - scores.mul_(weights).sum(1, keepdim=True) / total
    logits.copy_(weights.mul_(slope / total))
    return peak, best, total.log(), entropy


def _first_highest(scores: Tensor, peak: Tensor) -> Tensor:
    """`argmax`, which gives a tie to the lowest id, as greedy decoding and TRL do. PyTorch's is slow on a CPU."""
    if torch.compiler.is_compiling():
        ids = torch.arange(scores.shape[1], device=scores.device, dtype=torch.float32)
        return torch.where(scores == peak, ids, torch.inf).amin(1, keepdim=True)
    return (torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1))[:, None]


@cache
def _compiled_softmax() -> Callable[..., tuple[Tensor, ...]]:
    return compiled(_softmax)


def _transform(logits: Tensor, scale: float, softcap: float) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    if softcap:
        return scores.mul_(scale / softcap).tanh_().mul_(softcap)
    return scores if scale == 1 else scores.mul_(scale)


def _slope(scores: Tensor, scale: float, softcap: float, gain: float) -> Tensor | float:
    """`gain` times the derivative of `_transform` where it gave `scores`."""
    return gain * scale * (1 - (scores / softcap).square()) if softcap else gain * scale
