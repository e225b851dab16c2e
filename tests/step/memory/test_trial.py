import pytest
import torch

from hf_ext.step import flat_model
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.memory.footprint import Workload
from hf_ext.step.memory.trial import survives_worst_steps
from hf_ext.step.rows.plan import KEYS_PER_TOKEN, Plan
from hf_ext.step.setbacks import is_out_of_memory
from tests.tiny import tiny_model


@pytest.mark.parametrize(("longest", "examples"), [(500, 64), (100, 64), (2000, 4), (300, 3)])
def test_the_trial_meets_nearly_as_many_keys_as_shared_prefixes_can_bring(longest, examples, monkeypatch):
    flat, layouts, row = FlatModel(tiny_model(), torch.device("cpu"), None), [], flat_model.Row
    flat.follow(Plan(token_budget=512, worst_tokens=max(512, longest), share_prefixes=True))
    monkeypatch.setattr(flat_model, "Row", lambda layout, *rest: layouts.append(layout) or row(layout, *rest))
    assert survives_worst_steps(flat, Request(), Workload(longest, examples, False, torch.float32), ballast=0)
    most_keys = min(KEYS_PER_TOKEN * 512, examples * min(longest, 512))
    assert 0.95 * most_keys <= sum(map(len, layouts[-1].paths)) <= 1.05 * most_keys
    assert 0.9 * 512 <= len(layouts[-1].reach) <= 512


def test_the_cpus_refusal_to_allocate_is_known_for_what_it_is():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(refusal.value) and not is_out_of_memory(RuntimeError("shapes differ"))
