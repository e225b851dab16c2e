import numpy as np
import pytest
import torch
from transformers import AttentionInterface

from hf_ext.step.layers import attention
from hf_ext.step.layers.running import Row, running
from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.microbatch import flatten
from tests.parity import relative_error
from tests.step.rows.test_plan import branching_rows

KERNELS = [
    pytest.param("cpu", torch.float32, 1e-5),
    pytest.param("cpu", torch.bfloat16, 1.5e-2),
    pytest.param("cuda", torch.float32, 1e-5, marks=pytest.mark.gpu),
    pytest.param("cuda", torch.bfloat16, 1.5e-2, marks=pytest.mark.gpu),
    pytest.param("cuda", torch.float16, 2e-3, marks=pytest.mark.gpu),
]


def case(device, dtype, rows=None):
    torch.manual_seed(0)
    rows = rows or sorted(branching_rows(np.random.default_rng(1), 9), key=list)
    layout = flatten([Example(row, row) for row in rows], torch.device(device), share=True).layout
    return layout, [torch.randn(1, heads, len(layout.reach), 64).to(device, dtype) for heads in (4, 2, 2)]


def attend(layout, inputs, grad, **options):
    inputs = [t.detach().requires_grad_() for t in inputs]
    with running(Row(layout, inputs[0].device)):
        out = AttentionInterface()[attention.NAME](torch.nn.Identity(), *inputs, None, **options)[0]
        return out.detach(), *torch.autograd.grad(out, inputs, grad.to(out))


def one_example_at_a_time(layout, inputs, grad, sliding_window=10**6, softcap=None):
    q, k, v = inputs = [t.double().cpu().requires_grad_() for t in inputs]
    out = torch.zeros_like(q)
    for path in map(torch.from_numpy, layout.paths):
        scores = q[:, :, path] @ k[:, :, path].repeat_interleave(2, 1).mT / 8
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        hidden = ~torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - sliding_window)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        out = out.index_copy(2, path, weights @ v[:, :, path].repeat_interleave(2, 1))
    return out.transpose(1, 2).detach(), *torch.autograd.grad(out.transpose(1, 2), inputs, grad.double())


@pytest.mark.parametrize("device, dtype, tolerance", KERNELS)
@pytest.mark.parametrize("options", [{}, {"sliding_window": 37}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize("rows", [None, [np.full(1024, n) for n in range(2)]], ids=["tree", "even"])
def test_attention_matches_the_formula(device, dtype, tolerance, options, rows):
    layout, inputs = case(device, dtype, rows)
    grad = torch.randn(inputs[0].transpose(1, 2).shape)
    expected = one_example_at_a_time(layout, inputs, grad, **options)
    for found, wanted in zip(attend(layout, inputs, grad, **options), expected, strict=True):
        assert relative_error(found, wanted) < tolerance


def test_large_scores_are_not_rounded_to_16_bits():
    layout, (q, k, v) = case("cpu", torch.bfloat16)
    q[..., 0] = k[..., 0] = 64  # adds 512 to every score, where bf16 counts in fours
    grad = torch.randn(q.transpose(1, 2).shape)
    assert relative_error(attend(layout, (q, k, v), grad)[0], one_example_at_a_time(layout, (q, k, v), grad)[0]) < 0.015


@pytest.mark.parametrize("device, dtype, tolerance", KERNELS[:1] + KERNELS[-1:])
def test_dropout_is_unbiased_and_the_backward_pass_sees_the_same_mask(device, dtype, tolerance):
    layout, (q, k, v) = case(device, dtype)
    out, _, _, grad_v = attend(layout, (q, k, torch.ones_like(v)), torch.ones_like(q).transpose(1, 2), dropout=0.3)
    assert out.float().mean().item() == pytest.approx(1, abs=0.02) and out.float().std() > 0.05
    # The output is linear in the values, so at values of 1 its sum is its gradient's.
    assert grad_v.double().sum().item() == pytest.approx(out.double().sum().item(), rel=1e-4)


@pytest.mark.gpu
def test_rows_of_one_length_take_cudnns_kernel_from_hopper_on():
    layout, (q, _, v) = case("cuda", torch.bfloat16, [np.full(1024, n) for n in range(2)])
    with running(Row(layout, q.device)):
        kernel = attention.kernel(q[0].transpose(0, 1), v[0].transpose(0, 1), attention.Scoring(0.125, 0, 0.0, 0.0))
    hopper = torch.cuda.get_device_capability()[0] >= 9
    assert isinstance(kernel, attention.EvenAttention if hopper else attention.FlashAttention)
