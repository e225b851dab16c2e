"""The routers' balancing loss: the experts' count, times the sum of each one's share of choices and of probability.

Those shares are of a group of examples, over all layers, however the group is cut into micro-batches.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.utils import output_capturing

from hf_ext.step.rows.microbatch import upload
from hf_ext.system.attributes import replaced


def own_coefficient(config: Any) -> float:
    """The weight of the term in the loss of a model with this text config."""
    return getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0


@contextmanager
def collecting(router_logits: list[Tensor] | None) -> Iterator[None]:
    """Around a layer's call. transformers' hooks fill an empty list there, so one compiled graph serves all."""
    found: dict[str, list[Tensor]] = {} if router_logits is None else {"router_logits": []}
    collector = output_capturing._active_collector
    with replaced((collector, "compiling", True), (collector, "global_var", found)):
        yield
    if router_logits is not None:
        router_logits += found["router_logits"]


def routing_sums(logits: Sequence[Tensor], top_k: int, paths: list[np.ndarray]) -> Tensor:
    """[examples, 2 * experts]: how often each example's tokens chose each expert, and their probabilities' sums."""
    probabilities = torch.stack(list(logits)).softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1)
    tokens = torch.cat([chosen, probabilities], -1).mean(0, dtype=torch.float32)
    members = np.zeros((len(paths), len(tokens)), np.float32)
    for row, path in zip(members, paths, strict=True):
        row[path] = 1
    with torch.autocast(tokens.device.type, enabled=False):
        return upload(members, tokens.device) @ tokens


class Balance(NamedTuple):
    groups: np.ndarray  # of each example of the step, counted from 0
    weight: float  # of the mean of the groups' losses, in the step's loss

    def is_cut(self, part: list[int]) -> bool:
        """Whether a group has examples both in `part` and outside it."""
        return bool(np.isin(self.groups, self.groups[part]).sum() > len(part))

    def share(self, routing: Tensor, part: list[int], whole: Tensor | None = None) -> Tensor:
        """What the examples in `part` add to the mean. If that `is_cut`, `whole` is the `routing` of all examples."""
        others, table = (self.groups[part], routing.detach()) if whole is None else (self.groups, whole)
        together = upload((self.groups[part, None] == others).astype(np.float32), routing.device)
        chosen, probabilities = (together @ table).chunk(2, 1)
        slopes = chosen.shape[1] * chosen / probabilities.sum(1, keepdim=True) ** 2
        return (slopes * routing.chunk(2, 1)[1]).sum() / (self.groups.max() + 1)
