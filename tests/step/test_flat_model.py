"""Both ways to each label's log-probability, against plain autograd on the model's own logits."""

import copy

import pytest
import torch

from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.plan import Plan
from hf_ext.step.stock_model import StockModel
from tests.parity import ragged_rows, with_lora
from tests.step.test_head import STATISTICS, by_formula
from tests.tiny import tiny_model

CPU = torch.device("cpu")
# Neighbours share 20 and 40 tokens, and one has no label.
EXAMPLES = [Example.of(row) for row in ragged_rows()[1:7]]
PLAN = Plan(head_rows=40, checkpointed_layers=1, fused_lora=True, share_prefixes=True)


def make(kind):
    if kind == "softcap":
        return tiny_model("gemma2", num_key_value_heads=2, head_dim=16, final_logit_softcapping=0.5)
    model = tiny_model("phi")
    torch.nn.init.normal_(model.lm_head.bias)
    if kind == "bias":
        return model
    model = with_lora(model, modules_to_save=["lm_head"] if kind == "adapter and head" else None)
    for parameter in model.get_output_embeddings().parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    return model


def passes(way, model):
    if way is StockModel:
        return StockModel(model, CPU)
    flat = FlatModel(model, CPU)
    flat.follow(PLAN)
    return flat


def plainly(model, temperature=1.0):
    logits, targets = [], []
    for example in EXAMPLES:
        labels = torch.tensor(example.labels[1:])
        logits.append(model(torch.tensor(example.ids)[None]).logits[0, :-1][labels != -100])
        targets.append(labels[labels != -100])
    return by_formula(torch.cat(logits) / temperature, torch.cat(targets))


def preference(log_probs, reference):
    """Of each example over the next, and a term that is not linear in any token."""
    each = torch.stack([part.sum() for part in (log_probs - reference).split([e.labelled for e in EXAMPLES])])
    return -torch.nn.functional.logsigmoid(0.1 * each.diff()).sum() + (log_probs - reference).exp().mean()


def gradients(loss, model):
    found = torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return torch.cat([gradient.flatten() for gradient in found])


@pytest.mark.parametrize("way", [FlatModel, StockModel])
@pytest.mark.parametrize("kind", ["softcap", "bias", "adapter", "adapter and head"])
def test_any_function_of_the_log_probabilities_has_autograds_gradient(way, kind):
    model = make(kind)
    expected = plainly(model, temperature=0.7)
    reference = expected["log_probs"].detach() + 0.3 * torch.randn(len(expected["log_probs"]))
    with passes(way, model).run(EXAMPLES, Request(STATISTICS, temperature=0.7)) as scores:
        found = gradients(preference(scores["log_probs"], reference), model)
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-4)
    wanted = gradients(preference(expected["log_probs"], reference), model)
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("way", [FlatModel, StockModel])
@pytest.mark.parametrize("kind", ["adapter", "adapter and head"])
@pytest.mark.parametrize("second_model", [False, True])
def test_a_reference_pass_runs_between_the_forward_and_the_backward_pass(way, kind, second_model):
    model = make(kind)
    base = copy.deepcopy(model) if second_model else model
    with torch.no_grad(), base.disable_adapter():
        reference = plainly(base)["log_probs"]
    policy = passes(way, model)
    with policy.run(EXAMPLES, Request()) as scores:
        other = passes(way, base) if second_model else policy
        with torch.no_grad(), base.disable_adapter(), other.run(EXAMPLES, Request()) as without:
            torch.testing.assert_close(without, {"log_probs": reference})
        found = gradients(preference(scores["log_probs"], without["log_probs"]), model)
    wanted = gradients(preference(plainly(model)["log_probs"], reference), model)
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("way", [FlatModel, StockModel])
@pytest.mark.parametrize("summed", [False, True])
def test_a_rank_without_examples_has_a_gradient_of_zero(way, summed):
    model = make("bias")
    with passes(way, model).run([], Request(STATISTICS, summed=summed)) as scores:
        assert gradients(scores["log_probs"].sum(), model).abs().max() == 0
