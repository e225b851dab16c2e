"""torch.compile as the step uses it: whole graphs, with the number of tokens as the only size that varies."""

from collections.abc import Callable
from typing import Any

import torch


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # A graph break is an error: the planner then runs uncompiled, which beats a layer compiled in fragments.
    # Mixed-order reductions are valid only for thousands of tokens, and would need a second graph for fewer.
    return torch.compile(function, fullgraph=True, dynamic=False, options={"triton.mix_order_reduction": False})


def vary(tensor: torch.Tensor, dim: int, typical: int) -> torch.Tensor:
    """Compile once for every size of `dim`, tuned for `typical` although the probe's first call is small."""
    torch._dynamo.mark_dynamic(tensor, dim, hint_override=typical)
    return tensor
