import pytest
import torch

from hf_ext.step import head as loss
from hf_ext.step.head import Head, Request, head_scores
from tests.parity import relative_error
from tests.step.layers.test_attention import KERNELS

STATISTICS = ("entropy", "mean_logits", "log_sum_sq_probs", "is_top1")


def by_formula(logits, targets):
    every = logits.log_softmax(1)
    return {
        "log_probs": every.gather(1, targets[:, None])[:, 0],
        "entropy": torch.distributions.Categorical(logits=logits).entropy(),
        "mean_logits": logits.mean(1),
        "log_sum_sq_probs": (2 * every).logsumexp(1),
        "is_top1": (logits.argmax(1) == targets).float(),
    }


@pytest.mark.parametrize("device, dtype, tolerance", KERNELS)
@pytest.mark.parametrize("scale, softcap, temperature", [(1.0, 0.0, 1.0), (0.5, 0.0, 1.5), (2.0, 3.0, 0.7)])
@pytest.mark.parametrize("kind", ["summed", "trained", "frozen", "bias alone"])
def test_the_chunked_head_matches_the_formula(device, dtype, tolerance, scale, softcap, temperature, kind):
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) * 0.5).to(device, dtype).requires_grad_() for shape in [(101, 16), (9000, 16), 9000]]
    hidden, weight, bias = exact = [t.detach().double().requires_grad_() for t in inputs]
    logits = (hidden @ weight.t() + bias) * scale
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    targets = torch.where(torch.arange(101, device=device) % 2 == 0, logits.argmax(1), logits.argmin(1))
    expected = by_formula(logits / temperature, targets)
    trained = {"frozen": [0], "bias alone": [2]}.get(kind, [0, 1, 2])
    inputs = [t.requires_grad_(index in trained) for index, t in enumerate(inputs)]
    request = Request(STATISTICS, temperature, summed=kind == "summed")
    found = head_scores(*inputs, targets, Head(scale, softcap, rows=70), request)
    if request.summed:
        expected["log_probs"] = expected["log_probs"].sum(0, keepdim=True)

    def gradients(scores, tensors):
        weights = torch.linspace(-1, 3, len(scores["log_probs"]), device=device)
        return torch.autograd.grad((weights * scores["log_probs"].square()).sum() / 1000, [tensors[i] for i in trained])

    errors = [*map(relative_error, gradients(found, inputs), gradients(expected, exact))]
    errors += [relative_error(found[name], expected[name]) for name in ("log_probs", *STATISTICS[:3])]
    assert max(errors) < 3 * tolerance
    assert found["is_top1"][::2].mean() > 0.9 and not found["is_top1"][1::2].any()


@pytest.mark.parametrize("compile", [False, True])
def test_a_tie_goes_to_the_lowest_id(compile, monkeypatch):
    monkeypatch.setattr(loss, "_compiled_softmax", lambda: torch.compile(loss._softmax, backend="aot_eager"))
    torch.manual_seed(0)
    hidden, weight = torch.randint(-1, 2, (200, 2)).bfloat16(), torch.randint(-1, 2, (20, 2)).bfloat16()
    hidden[:50], hidden[50] = 0, torch.nan  # as from a dead model
    logits = hidden @ weight.t()
    targets = torch.where(torch.arange(200) % 2 == 0, logits.argmax(1), 19 - logits.flip(1).argmax(1))
    expected = (logits.argmax(1) == targets) & ~logits.isnan().any(1)
    correct = head_scores(hidden, weight, None, targets, Head(compile=compile), Request(("is_top1",)))["is_top1"]
    assert correct.tolist() == expected.tolist() and 0.4 < correct.mean() < 0.7
