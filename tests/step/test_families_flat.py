"""Every family in a flat row, against its own forward pass on each example alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.probe import Probe
from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.plan import Plan
from tests.families import FAMILIES, adapted, family
from tests.parity import ragged_rows

CPU = torch.device("cpu")
# Prefixes of 20 and 40 tokens are shared, and some examples are longer than a recurrence's chunk.
EXAMPLES = sorted((Example.of(row) for row in ragged_rows()[:8]), key=lambda example: list(example.ids))
PLAN = Plan(head_rows=64, checkpointed_layers=1, fused_lora=True, grouped_experts=True, share_prefixes=True)


def apart(model, examples):
    found = []
    for example in examples:
        logits = model(input_ids=torch.tensor(example.ids)[None], use_cache=False).logits[0, example.sources]
        found.append(logits.log_softmax(1).gather(1, torch.tensor(example.targets)[:, None])[:, 0])
    return torch.cat(found)


def gradients(log_probs, model):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(
        zip(trained, torch.autograd.grad(log_probs.sum(), [*trained.values()], materialize_grads=True), strict=True)
    )


def assert_as_apart(model, examples=EXAMPLES, oracle=None):
    flat = FlatModel(model.train(), CPU)
    Probe(flat, Request(), gradients=True).check(replace(PLAN, checkpointed_layers=0, keep_attention=True))
    flat.follow(PLAN)
    with flat.run(examples, Request()) as scores:
        found = gradients(scores["log_probs"], model)
    expected = apart((oracle or model).train(), examples)
    torch.testing.assert_close(scores["log_probs"], expected, atol=2e-5, rtol=0)
    expected = gradients(expected, oracle or model)
    whole = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * (gradient.norm() + whole / 1000), name
    return flat


def lively(model):
    """As drawn, mixers forget at once or barely mix, and routers are undecided, which would hide a leak."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-5, 0)
        elif "conv" in name or name.endswith(("sinks", "proj_bias", "gate.weight", "router.weight")):
            parameter.data.normal_(std=0.5)
        elif parameter.ndim > 1:
            parameter.data *= 3
    return model


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_flat_row_has_the_gradient_of_its_examples_apart(name, lora):
    model = lively(family(name))
    flat = assert_as_apart(adapted(model) if lora else model)

    changed = [Example(e.ids.copy(), e.labels) for e in EXAMPLES]
    changed[3].ids[-3:] = 5
    with torch.no_grad(), flat.run(EXAMPLES, Request()) as before, flat.run(changed, Request()) as after:
        others = np.repeat(range(len(EXAMPLES)), [e.labelled for e in EXAMPLES]) != 3
        torch.testing.assert_close(before["log_probs"][others], after["log_probs"][others], atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", ["Qwen4", "Qwen4-MoE"])
def test_an_indexer_that_leaves_out_no_key_is_passed_by(name):
    flat = assert_as_apart(lively(family(name, indexer_budget=max(len(e.ids) for e in EXAMPLES) // 4 * 4 + 4)))
    assert flat.shares_prefixes(max(len(e.ids) for e in EXAMPLES))
