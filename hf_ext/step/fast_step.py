"""Supervised training and evaluation, as functions of the labels' log-probabilities in planned micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from hf_ext.step.balance import Balance
from hf_ext.step.head import Request
from hf_ext.step.rows.examples import IGNORE, Example
from hf_ext.step.rows.plan import plan_groups, row_tokens
from hf_ext.step.stock_model import StockModel
from hf_ext.system.attributes import replaced
from hf_ext.system.ranks import gather


class ExampleLoss(NamedTuple):
    loss_sum: float
    labelled: int
    correct: int


def mean_loss(losses: Sequence[ExampleLoss]) -> float:
    """Each labelled token has the same weight."""
    return sum(each.loss_sum for each in losses) / sum(each.labelled for each in losses)


def train_step(
    model: StockModel,
    wrapped: nn.Module,
    accelerator: Accelerator,
    examples: Sequence[Example],
    request: Request,
    balance: Balance | None = None,
) -> Tensor:
    """Accumulate the gradient of the mean loss of `examples`, which all ranks pass alike.

    Returns this rank's sums: of the log-probabilities, of each statistic, and of its share of the balancing loss.
    """
    rank, ranks, request = accelerator.process_index, accelerator.num_processes, replace(request, routing=bool(balance))
    labels = max(1, sum(example.labelled for example in examples))
    # DeepSpeed would divide by its own count of micro-batches.
    deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
    options = {"scale_wrt_gas": False} if deepspeed else {}
    totals = torch.zeros(2 + len(request.statistics), device=model.device)
    batches, whole = [*micro_batches(model, examples, rank, ranks, balance.groups if balance else None)], None
    if balance and any(gather(any(balance.is_cut([*mine]) for mine, *_ in batches), ranks)):
        # The gradient needs the whole group's choices, so a pass without gradients counts them first.
        unlabelled = [Example(e.ids, np.full_like(e.labels, IGNORE)) for e in examples]
        whole = torch.from_numpy(example_sums(model, unlabelled, (), rank, ranks, True)[:, 1:]).to(totals)
    for mine, layout, last in batches:
        # DeepSpeed steps its optimizer inside the backward pass that is marked as the last.
        accelerator.sync_gradients = last
        with model.run([*mine.values()], request, wrapped, **layout) as scores:
            loss = scores["log_probs"].sum() * (-ranks / labels)  # Engines average the ranks' gradients.
            if balance:
                share = balance.share(scores.pop("routing"), [*mine], whole)
                loss = loss + share * (balance.weight * ranks)
                totals[-1] += share.detach()
            accelerator.backward(contagious(loss) if deepspeed else loss, **options)
        totals[:-1] += torch.stack([values.detach().sum() for values in scores.values()])
    return totals


def contagious(loss: Tensor) -> Tensor:
    """`loss`, with a gradient that is finite only if it is. DeepSpeed looks at the gradient alone to skip a step."""
    return loss * (1 + 0 * loss.detach())


def reducing_later(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    """`model`, if it is DDP's and `average_gradients` can serve it. A static graph must reduce in every pass."""
    return model if isinstance(model, nn.parallel.DistributedDataParallel) and not model.static_graph else None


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
def example_sums(
    model: StockModel,
    examples: Sequence[Example],
    statistics: tuple[str, ...],
    rank: int = 0,
    ranks: int = 1,
    routing: bool = False,
) -> np.ndarray:
    """For each example: its sum of log-probabilities, of each statistic, and any `routing_sums`. All ranks get all."""
    model, indices, tables, routes = model.taking(examples), list[int](), [], []
    for mine, layout, _ in micro_batches(model, examples, rank, ranks, np.arange(len(examples)) if routing else None):
        with model.run([*mine.values()], Request(statistics, routing=routing), **layout) as scores:
            indices += mine
            routes += [scores.pop("routing")] if routing else []
            tables.append(torch.stack([*scores.values()], 1).to(model.device))
    sums = np.zeros((len(examples), 1 + len(statistics) + (routes[0].shape[1] if routing else 0)))
    owners = np.repeat(np.array(indices, int), [examples[index].labelled for index in indices])
    np.add.at(sums[:, : 1 + len(statistics)], owners, torch.cat(tables).cpu().double().numpy())
    if routing:
        sums[indices, 1 + len(statistics) :] = torch.cat(routes).cpu().numpy()
    return np.sum(gather(sums, ranks), 0)


def example_losses(model: StockModel, rows: Iterable[Any], rank: int = 0, ranks: int = 1) -> list[ExampleLoss]:
    """For rows of `input_ids` and `labels`."""
    examples = [Example.of(row) for row in rows]
    sums = example_sums(model, examples, ("is_top1",), rank, ranks).tolist()
    return [ExampleLoss(-total, e.labelled, int(top)) for e, (total, top) in zip(examples, sums, strict=True)]


def micro_batches(
    model: StockModel, examples: Sequence[Example], rank: int, ranks: int, groups: np.ndarray | None = None
) -> Iterator[tuple[dict[int, Example], dict[str, Any], bool]]:
    """For each of this rank's: its examples by their indices, the layout to `run` them in, and whether it is last.

    With the `groups` of a balancing loss, every token counts, and groups stay whole where they can.
    """
    whole = any(gather(model.needs_whole_examples(), ranks))
    used = [*enumerate(examples)]
    if groups is None:
        used = [(index, e if whole else e.trimmed()) for index, e in used if e.labelled]
    rows = [example.ids for _, example in used]
    longest = max(map(len, rows), default=0)
    budget, share = model.plan.token_budget, model.shares_prefixes(longest) and not whole
    dealt = model.deal(rows, ranks, share) if groups is None else plan_groups(rows, groups, budget, ranks, share)
    for number, parts in enumerate(zip(*dealt, strict=True), 1):
        layout = {"share": share, "longest": longest, "largest": max(row_tokens(rows, part, share) for part in parts)}
        yield dict(used[i] for i in parts[rank]), layout, number == len(dealt[0])
