"""Matmuls in which each expert's weight meets only that expert's rows. Rows lie in order of their experts."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_ext.step.layers.frozen import held_weight

# A CPU builds a kernel for each shape, so an expert's rows are filled up to a tile, and taken in pieces.
CPU_TILE, _MOST_ROWS = 32, 512


@torch.library.custom_op("hf_ext::grouped_matmul", mutates_args=())
def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor, flip: bool, width: int, addend: Tensor | None) -> Tensor:
    """`weights` is [experts, inputs, `width`], or with `flip` its transposes. Rows past the last of `ends` give 0.

    A QuantizedStack comes as its stand-in, and is never kept in 16 bits for the backward pass.
    """
    stored = held.reader() if (held := held_weight(weights)) else weights.__getitem__

    def read(which: int | slice) -> Tensor:
        return (stored(which).mT if flip else stored(which)).to(x.dtype)

    with torch.autocast(x.device.type, enabled=False):
        if _has_kernel(x, width):
            out = functional.grouped_mm(x, read(slice(None)), offs=ends)
            return out if addend is None else out.add_(addend)
        out = x.new_empty(len(x), width)
        out[int(ends[-1]) :] = 0
        for expert, rows in _pieces(ends):
            if addend is None:
                torch.mm(x[rows], read(expert), out=out[rows])
            else:  # The addend joins the matmul's fp32 sum, so that a small update is not rounded away.
                torch.addmm(addend[rows], x[rows], read(expert), out=out[rows])
    return out


@grouped_matmul.register_fake
def _(x: Tensor, weights: Tensor, ends: Tensor, flip: bool, width: int, addend: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], width)


@torch.library.custom_op("hf_ext::grouped_outer", mutates_args=())
def _grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """For each expert, its rows of `a`, transposed, times its rows of `b`."""
    with torch.autocast(a.device.type, enabled=False):
        if _has_kernel(a, b.shape[1]):
            out = functional.grouped_mm(a.t(), b, offs=ends)
            return out.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
        out = a.new_zeros(len(ends), a.shape[1], b.shape[1])
        for expert, rows in _pieces(ends):
            out[expert].addmm_(a[rows].t(), b[rows])
    return out


@_grouped_outer.register_fake
def _(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(ends.shape[0], a.shape[1], b.shape[1])


def _pieces(ends: Tensor) -> Iterator[tuple[int, slice]]:
    start, most = 0, _MOST_ROWS if ends.is_cpu else 2**31
    for expert, end in enumerate(ends.tolist()):
        yield from ((expert, slice(row, min(row + most, end))) for row in range(start, end, most))
        start = end


def _has_kernel(x: Tensor, width: int) -> bool:
    return x.is_cuda and x.dtype == torch.bfloat16 and x.shape[1] % 8 == width % 8 == 0 and _from_ampere(x.device)


@cache
def _from_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, ends, ctx.flip = inputs[:4]
    ctx.inputs = x.shape[1]
    ctx.save_for_backward(x if weights.requires_grad else None, weights, ends)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, ends = ctx.saved_tensors
    grad, needed = grad.contiguous(), ctx.needs_input_grad
    grad_x = grouped_matmul(grad, weights, ends, not ctx.flip, ctx.inputs, None) if needed[0] else None
    grad_weights = _grouped_outer(*((grad, x) if ctx.flip else (x, grad)), ends) if needed[1] else None
    return grad_x, grad_weights, None, None, None, grad if any(needed[5:]) else None


grouped_matmul.register_autograd(_differentiate, setup_context=_save)
