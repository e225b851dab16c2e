"""A whole optimizer step, or an evaluation, as a loop over planned micro-batches."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import CORRECT, LOSS
from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.microbatch import TILE, MicroBatch, flatten
from hf_ext.step.rows.plan import plan_step, row_tokens
from hf_ext.system.attributes import replaced
from hf_ext.system.ranks import gather


class ExampleLoss(NamedTuple):
    loss_sum: float
    labelled: int
    correct: int


def train_step(flat: FlatModel, wrapped: nn.Module, accelerator: Accelerator, examples: Sequence[Example]) -> Tensor:
    """Accumulate the gradient of the mean loss of `examples`, which all ranks pass alike.

    Returns this rank's sums of the loss's statistics.
    """
    # Engines average the ranks' gradients.
    weight = accelerator.num_processes / max(1, sum(example.labelled for example in examples))
    # DeepSpeed would divide by its own count of micro-batches.
    deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
    options = {"scale_wrt_gas": False} if deepspeed else {}
    totals = torch.zeros(3, device=flat.device)
    with flat.flat():
        for _, batch, largest, last in _micro_batches(flat, accelerator, examples):
            # DeepSpeed steps its optimizer inside the backward pass that is marked as the last.
            accelerator.sync_gradients = last
            with flat.run(batch, wrapped, largest) as (loss, statistics, _):
                accelerator.backward((contagious(loss) if deepspeed else loss) * weight, **options)
            totals += statistics.sum(1)
    return totals


def contagious(loss: Tensor) -> Tensor:
    """`loss`, with a gradient that is finite only if it is. DeepSpeed looks at the gradient alone to skip a step."""
    return loss * (1 + 0 * loss.detach())


def average_gradients(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Have DDP reduce what passes through `ddp.module` have accumulated, by a pass that adds zero to each gradient.

    Those passes hold no collective, so a rank can fail in one without leaving the others waiting.
    """
    used = [parameter for parameter in ddp.parameters() if parameter.grad is not None]
    with replaced((ddp.module, "forward", lambda _: _Zero.apply(*used))):
        ddp(None).backward()


class _Zero(torch.autograd.Function):
    """A constant function of the parameters, whose gradients take no memory."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        zeros = {dtype: grad.new_zeros((), dtype=dtype) for dtype in {p.dtype for p in ctx.parameters}}
        return tuple(zeros[p.dtype].expand(p.shape) for p in ctx.parameters)


@torch.no_grad()
def score(flat: FlatModel, accelerator: Accelerator, examples: Sequence[Example]) -> dict[int, np.ndarray]:
    """For this rank's share of `examples`, by index, the sums of the loss's statistics."""
    indices, results = [], []
    with flat.flat():
        for chosen, batch, _, _ in _micro_batches(flat, accelerator, examples):
            with flat.run(batch) as (_, statistics, _):
                indices += chosen
                results.append(statistics)
    ends = np.cumsum([examples[index].labelled for index in indices], dtype=np.int64)
    parts = np.split(torch.cat(results, 1).double().cpu().numpy(), ends, axis=1)
    return {index: part.sum(1) for index, part in zip(indices, parts, strict=False)}


@torch.no_grad()
def score_unflattened(model: nn.Module, accelerator: Accelerator, examples: Sequence[Example]) -> dict[int, np.ndarray]:
    """`score` through the model's own forward pass, one example at a time and without the entropy."""
    results = {}
    for first in range(0, len(examples), accelerator.num_processes):
        # A rank with nothing left repeats the last example, because sharded engines run in lockstep.
        index = min(first + accelerator.process_index, len(examples) - 1)
        ids, labels = (
            torch.tensor(a, device=accelerator.device) for a in (examples[index].ids, examples[index].labels)
        )
        with accelerator.autocast():
            logits = model(input_ids=ids[None], use_cache=False).logits[0, -len(ids) : -1]
        results[index] = np.zeros(3)
        for rows, wanted in zip(logits.split(256), labels[1:].split(256), strict=True):
            results[index][LOSS] += float(nn.functional.cross_entropy(rows.float(), wanted, reduction="sum"))
            results[index][CORRECT] += int((rows.argmax(1) == wanted).sum())
    return results


def _micro_batches(
    flat: FlatModel, accelerator: Accelerator, examples: Sequence[Example]
) -> Iterator[tuple[list[int], MicroBatch, int, bool]]:
    """This rank's micro-batches, each with its examples' indices, the most tokens of any rank, and if it is last."""
    # Noise differs from example to example, and its scale depends on each one's whole length.
    noisy = any(gather(flat.adds_noise())) if accelerator.num_processes > 1 else flat.adds_noise()
    share = flat.plan.share_prefixes and not noisy
    indices = [index for index, example in enumerate(examples) if example.labelled]
    used = [examples[index] if noisy else examples[index].trimmed() for index in indices]
    rows = [example.ids for example in used]
    ranks = plan_step(rows, flat.plan.token_budget, accelerator.num_processes, share)
    for number, parts in enumerate(zip(*ranks, strict=True), 1):
        largest = -(-max(row_tokens(rows, part, share) for part in parts) // TILE) * TILE
        mine = parts[accelerator.process_index]
        batch = flatten([used[i] for i in mine], flat.device, share)
        yield [indices[i] for i in mine], batch, largest, number == len(ranks[0])
