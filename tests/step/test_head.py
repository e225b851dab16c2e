import pytest
import torch

from hf_ext.step import head as loss
from hf_ext.step.head import Head, head_loss
from tests.parity import relative_error
from tests.step.layers.test_attention import KERNELS


@pytest.mark.parametrize("device, dtype, tolerance", KERNELS)
@pytest.mark.parametrize("scale, softcap", [(1.0, 0.0), (0.5, 0.0), (2.0, 3.0)])
def test_the_chunked_head_matches_the_formula(device, dtype, tolerance, scale, softcap):
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) * 0.5).to(device, dtype).requires_grad_() for shape in [(101, 16), (9000, 16), 9000]]
    hidden, weight, bias = exact = [t.detach().double().requires_grad_() for t in inputs]
    logits = (hidden @ weight.t() + bias) * scale
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    targets = torch.where(torch.arange(101, device=device) % 2 == 0, logits.argmax(1), logits.argmin(1))
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    total, statistics = head_loss(*inputs, targets, Head(scale, softcap, rows=70, compile=False))
    found = [*statistics[:2], *torch.autograd.grad(total * 0.25, inputs)]
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    expected = [losses, entropy, *torch.autograd.grad(losses.sum() * 0.25, exact)]
    assert max(map(relative_error, found, expected)) < 3 * tolerance
    assert statistics[2, ::2].mean() > 0.9 and not statistics[2, 1::2].any()


@pytest.mark.parametrize("compile", [False, True])
def test_a_tie_goes_to_the_lowest_id(compile, monkeypatch):
    monkeypatch.setattr(loss, "_compiled_softmax", lambda: torch.compile(loss._softmax, backend="aot_eager"))
    torch.manual_seed(0)
    hidden, weight = torch.randint(-1, 2, (200, 2)).bfloat16(), torch.randint(-1, 2, (20, 2)).bfloat16()
    hidden[:50], hidden[50] = 0, torch.nan  # as from a dead model
    logits = hidden @ weight.t()
    targets = torch.where(torch.arange(200) % 2 == 0, logits.argmax(1), 19 - logits.flip(1).argmax(1))
    expected = (logits.argmax(1) == targets) & ~logits.isnan().any(1)
    correct = head_loss(hidden, weight, None, targets, Head(1.0, 0.0, rows=256, compile=compile))[1][2]
    assert correct.tolist() == expected.tolist() and 0.4 < correct.mean() < 0.7
