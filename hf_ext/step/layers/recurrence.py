"""The operator for a convolution or a scan along each example of a flat row, in plain PyTorch.

Its backward pass computes again what it needs, unless there is memory to keep that.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_ext.step.layers.running import current_row
from hf_ext.step.layers.scan import Scan
from hf_ext.step.rows.microbatch import Layout, upload


class _Convolution:
    """`x` is [tokens, channels] and `taps` [channels, reach], with the last for the token itself.

    A plain convolution of the row is right but for the few tokens whose past does not lie just before them.
    """

    def __init__(self, x: Tensor, taps: Tensor) -> None:
        self.x, self.taps = x, taps
        self.rows, self.past, self.real = current_row().table(_ancestors, taps.shape[1])

    def result(self) -> Tensor:
        mended = (self.x[self.past].where(self.real, 0).float() * self.taps.t()).sum(1)
        return _sliding(self.x, self.taps)[: len(self.x)].index_copy_(0, self.rows, mended.to(self.x.dtype))

    def gradients(self, grad: Tensor, of_taps: bool) -> list[Tensor]:
        x, reach = self.x, self.taps.shape[1]
        odd, plain = grad[self.rows, None].where(self.real, 0), grad.index_fill(0, self.rows, 0)
        grad_x = _sliding(plain, self.taps.flip(1))[reach - 1 :]
        grad_x.index_put_((self.past,), odd * self.taps.t(), accumulate=True)
        if not of_taps:
            return [grad_x.clone(), torch.zeros_like(self.taps)]
        sums = torch.stack([(plain[back:] * x[: len(x) - back]).sum(0) for back in reversed(range(reach))])
        return [grad_x.clone(), (sums + (odd * x[self.past]).sum(0)).t()]


def _sliding(x: Tensor, taps: Tensor) -> Tensor:
    """With channels last, as `x` lies in memory, and with zeros beyond both of its ends."""
    channels, reach = taps.shape
    out = functional.conv2d(
        x[None, None].permute(0, 3, 1, 2), taps[:, None, None], None, 1, (0, reach - 1), 1, channels
    )
    return out.permute(0, 2, 3, 1).flatten(0, 2)


def _ancestors(layout: Layout, device: torch.device, reach: int) -> tuple[Tensor, ...]:
    """The tokens near the start of a branch; for each, its last `reach` ancestors, itself last; and which exist."""
    parents, past = np.append(layout.parents, -1), [np.arange(len(layout.parents))]
    while len(past) < reach:
        past.insert(0, parents[past[0]])
    table = np.stack(past, 1)
    rows = np.flatnonzero((table != table[:, -1:] + np.arange(1 - reach, 1)).any(1))
    return tuple(upload(array, device) for array in (rows, table[rows].clip(0), table[rows, :, None] >= 0))


def along_examples(kind: str, inputs: list[Tensor]) -> Tensor:
    """A "convolution" or a "scan" of the row that is running. The result has the shape of the first input."""
    return _forward(kind, inputs)[0]


@torch.library.custom_op("hf_ext::along_examples", mutates_args=())
def _forward(kind: str, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """An operator's outputs have fixed shapes, so what is kept waits in the row, under the second one's address."""
    row, ticket = current_row(), inputs[0].new_empty(1)
    row.calls.append(kind)
    with torch.autocast(ticket.device.type, enabled=False):
        mixer = Scan(*inputs) if kind == "scan" else _Convolution(*inputs)
        row.tables[ticket.data_ptr()] = mixer if row.keep and kind == "scan" else None
        return mixer.result().contiguous(), ticket


@_forward.register_fake
def _(kind: str, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(inputs[0].shape), inputs[0].new_empty(1)


@torch.library.custom_op("hf_ext::along_examples_backward", mutates_args=())
def _backward(kind: str, inputs: list[Tensor], ticket: Tensor, grad: Tensor, of_second: bool) -> list[Tensor]:
    with torch.autocast(grad.device.type, enabled=False):
        if kind == "scan":
            grads = (current_row().tables.pop(ticket.data_ptr(), None) or Scan(*inputs)).gradients(grad)
        else:
            grads = _Convolution(*inputs).gradients(grad, of_second)
    return [each.contiguous() for each in grads]


@_backward.register_fake
def _(kind: str, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in inputs]


def _save(ctx: Any, inputs: tuple[str, list[Tensor]], output: tuple[Tensor, Tensor]) -> None:
    ctx.kind, ctx.of_second = inputs[0], inputs[1][1].requires_grad
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[1])


def _differentiate(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[None, list[Tensor]]:
    ticket, *inputs = ctx.saved_tensors
    return None, _backward(ctx.kind, inputs, ticket, grad.contiguous(), ctx.of_second)


_forward.register_autograd(_differentiate, setup_context=_save)
