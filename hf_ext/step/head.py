"""The output head and the softmax in one piece: in chunks, on labelled positions only. Logits are never stored.

A chunk's gradient is taken while its logits exist, and the backward pass only scales it. That is enough for a frozen
head, whose gradient has a row for each label, and for a sum. Otherwise the logits are computed a second time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_ext.step.compiling import compiled, vary
from hf_ext.step.exact import project

#: "log_probs", which carries the gradient, and then the statistics that were asked for. Each is [labels], in fp32.
Scores = dict[str, Tensor]

_ALIGN = 16


@dataclass(frozen=True)
class Request:
    """What a pass is to give."""

    statistics: tuple[str, ...] = ()  # by TRL's names: entropy, is_top1, mean_logits, log_sum_sq_probs
    temperature: float = 1.0
    summed: bool = False  # "log_probs" is [1], their sum
    routing: bool = False  # also "routing": the `routing_sums` of the examples, all of whose tokens count


@dataclass(frozen=True)
class Head:
    """What a model does to its logits before the softmax, and how to run that."""

    scale: float = 1.0
    softcap: float = 0.0
    rows: int = 256
    compile: bool = False


def head_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, request: Request
) -> Scores:
    """`hidden` is [labels, width]."""
    kind = hidden.device.type
    dtype = weight.dtype if torch.is_grad_enabled() else torch.promote_types(hidden.dtype, weight.dtype)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
    # A CPU multiplies an odd number of 16-bit rows at half the speed.
    hidden = torch.nn.functional.pad(hidden.to(dtype), (0, 0, 0, -len(hidden) % _ALIGN))
    head = replace(head, scale=head.scale / request.temperature, softcap=head.softcap / request.temperature)
    log_probs, statistics = _LogProbs.apply(hidden, weight, bias, targets, head, request, torch.is_grad_enabled())
    return {"log_probs": log_probs, **dict(zip(request.statistics, statistics, strict=True))}


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.head, request, training = arguments
        ctx.needed = [training and needed for needed in ctx.needs_input_grad[:3]]
        ctx.again = any(ctx.needed[1:]) and not request.summed
        if ctx.again:
            ctx.save_for_backward(*tensors)
        table, ctx.grads, ctx.gain = _sweep(tensors, ctx.head, request.statistics, [] if ctx.again else ctx.needed)
        statistics = table[1:]
        ctx.mark_non_differentiable(statistics)
        return -(table[0].sum(0, keepdim=True) if request.summed else table[0]), statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if ctx.again:
            # The loss scaler's factor would overflow in fp16, so only the labels' shares of the largest go in.
            largest = torch.nn.functional.pad(grad.abs(), (0, 1), value=1e-30).amax(0, keepdim=True)
            grads, grad = _sweep(ctx.saved_tensors, ctx.head, (), ctx.needed, grad / largest)[1], largest
        if len(grad) != 1:
            grad = torch.nn.functional.pad(grad, (0, -len(grad) % _ALIGN))[:, None]
        return *(None if g is None else g.mul_(grad / -ctx.gain) for g in grads), None, None, None, None


def _sweep(
    tensors: Sequence[Any], head: Head, statistics: tuple[str, ...], needed: list[bool], shares: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None], float]:
    """The table of `cross_entropy`; the `needed` gradients of the losses' sum, weighted by `shares`; and their gain."""
    hidden, weight, bias, targets = tensors
    grads = [torch.zeros_like(tensors[i], dtype=torch.float32) if needed and needed[i] else None for i in range(3)]
    grad_hidden, grad_weight, grad_bias = grads
    # The loss scaler's factor arrives only in the backward pass, and small probabilities underflow in fp16.
    gain = 1024.0 if hidden.dtype == torch.float16 else 1.0
    if any(needed) or weight.itemsize >= hidden.itemsize:
        weight = weight.to(hidden.dtype)
    table = hidden.new_empty(1 + len(statistics), len(targets), dtype=torch.float32)
    chunks = max(1, -(-len(hidden) // head.rows))
    room = hidden.new_empty(-(-len(hidden) // (chunks * _ALIGN)) * _ALIGN, len(weight))
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), max(1, len(room))):
            rows = slice(start, start + len(room))
            logits = project(hidden[rows], weight, room[: len(hidden[rows])])
            if bias is not None:
                logits += bias
            real = logits[: len(targets[rows])]
            cross_entropy(real, targets[rows], table[:, rows], head, statistics, gain)
            if shares is not None:
                real *= shares[rows, None]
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
    return table, grads, gain


def cross_entropy(
    logits: Tensor, targets: Tensor, table: Tensor, head: Head, statistics: tuple[str, ...], gain: float = 1.0
) -> None:
    """Fill `table` with a row of losses and one for each statistic. `logits` become `gain` times the gradient."""
    # The fp32 copies must stay in a CPU's cache, and be small beside the logits on a GPU. Compiled for one, none exist.
    elements = (2**40 if head.compile else 2**25) if logits.is_cuda else (2**21 if head.compile else 2**19)
    step = max(1, elements // logits.shape[1])
    for start in range(0, len(logits), step):
        # Detached, a slice is a tensor of its own to the compiler, which then does not specialize on its base.
        part, wanted = logits[start : start + step].detach(), targets[start : start + step, None]
        chosen = _transform(part.gather(1, wanted), head.scale, head.softcap)
        if head.compile and len(part) > 1:
            softmax, part = _compiled_softmax(), vary(part, 0, head.rows)
        else:
            softmax = _softmax
        found = softmax(part, head.scale, head.softcap, gain, statistics)
        loss = found["log_sum"] - (chosen - found["peak"])
        part.scatter_(1, wanted, (loss.neg().expm1() * _slope(chosen, head.scale, head.softcap, gain)).to(part.dtype))
        if "is_top1" in statistics:
            found["is_top1"] = (found["best"] == wanted) & ~loss.isnan()
        table[:, start : start + step] = torch.cat([loss, *(found[name] for name in statistics)], 1).t()


def _softmax(logits: Tensor, scale: float, softcap: float, gain: float, statistics: tuple[str, ...]) -> Scores:
    scores = _transform(logits, scale, softcap)
    slope = _slope(scores, scale, softcap, gain)
    found = {"peak": scores.amax(1, keepdim=True)}
    if "is_top1" in statistics:
        found["best"] = _first_highest(scores, found["peak"])
    if "mean_logits" in statistics:
        found["mean_logits"] = scores.mean(1, keepdim=True)
    scores = scores.sub_(found["peak"])
    weights = scores.exp()
    total = weights.sum(1, keepdim=True)
    found["log_sum"] = total.log()
    if "entropy" in statistics:
        found["entropy"] = total.log() - scores.mul_(weights).sum(1, keepdim=True) / total
    if "log_sum_sq_probs" in statistics:
        found["log_sum_sq_probs"] = weights.square().sum(1, keepdim=True).log() - 2 * total.log()
    logits.copy_(weights.mul_(slope / total))
    return found


def _first_highest(scores: Tensor, peak: Tensor) -> Tensor:
    """`argmax`, which gives a tie to the lowest id, as greedy decoding and TRL do. PyTorch's is slow on a CPU."""
    if torch.compiler.is_compiling():
        ids = torch.arange(scores.shape[1], device=scores.device, dtype=torch.float32)
        return torch.where(scores == peak, ids, torch.inf).amin(1, keepdim=True)
    return (torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1))[:, None]


@cache
def _compiled_softmax() -> Callable[..., Scores]:
    return compiled(_softmax)


def _transform(logits: Tensor, scale: float, softcap: float) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    if softcap:
        return scores.mul_(scale / softcap).tanh_().mul_(softcap)
    return scores if scale == 1 else scores.mul_(scale)


def _slope(scores: Tensor, scale: float, softcap: float, gain: float) -> Tensor | float:
    """`gain` times the derivative of `_transform` where it gave `scores`."""
    return gain * scale * (1 - (scores / softcap).square()) if softcap else gain * scale
