"""The scan against its recurrence, a token at a time in fp64."""

import numpy as np
import pytest
import torch

from hf_ext.step.layers.recurrence import along_examples
from hf_ext.step.layers.running import Row, running
from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.microbatch import flatten
from tests.parity import relative_error
from tests.step.rows.test_plan import branching_rows

CPU = torch.device("cpu")
RATES = torch.tensor([1e-3, 0.1, 2.0, 12.0])  # of each head's decay: from a long memory to next to none


def case(seed, delta):
    torch.manual_seed(seed)
    rows = sorted(branching_rows(np.random.default_rng(seed), 5), key=list)
    layout = flatten([Example(row, row) for row in rows], CPU, share=True).layout
    tokens = len(layout.reach)
    q, k = torch.nn.functional.normalize(torch.randn(2, tokens, 2, 8), dim=-1)
    inputs = [torch.randn(tokens, 4, 6), q, k, -RATES * (0.5 + torch.rand(tokens, 4)), *[torch.rand(tokens, 4)] * delta]
    return layout, inputs, torch.randn(tokens, 4, 6)


def token_by_token(layout, inputs, grad):
    v, q, k, decay, *beta = inputs = [each.double().requires_grad_() for each in inputs]
    q, k = q.repeat_interleave(2, 1), k.repeat_interleave(2, 1)
    states = {-1: v.new_zeros(4, 8, 6)}
    for token, parent in enumerate(layout.parents):
        state = states[parent] * decay[token].exp()[:, None, None]
        u = beta[0][token, :, None] * (v[token] - (k[token, :, :, None] * state).sum(1)) if beta else v[token]
        states[token] = state + k[token, :, :, None] * u[:, None]
    out = (q[..., None] * torch.stack([*states.values()][1:])).sum(2)
    return out.detach(), *torch.autograd.grad(out, inputs, grad.double())


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("delta", [False, True], ids=["mamba2", "delta rule"])
@pytest.mark.parametrize("seed", range(2))
def test_each_heads_result_and_gradients_are_the_recurrences(seed, delta, dtype, tolerance):
    layout, inputs, grad = case(seed, delta)
    inputs = [(each.to(dtype) if each.ndim == 3 else each).requires_grad_() for each in inputs]
    with running(Row(layout, CPU, keep=bool(seed))):
        out = along_examples("scan", inputs)
        found = out.detach(), *torch.autograd.grad(out, inputs, grad.to(dtype))
    for ours, exact in zip(found, token_by_token(layout, [each.detach() for each in inputs], grad), strict=True):
        assert max(map(relative_error, ours.unbind(1), exact.unbind(1))) < tolerance
