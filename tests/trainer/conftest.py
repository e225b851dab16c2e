from dataclasses import replace

import pytest
import torch

from hf_ext.step.flat_model import FlatModel
from hf_ext.step.memory.footprint import Footprint
from hf_ext.step.rows.plan import row_tokens


@pytest.fixture
def small_passes(monkeypatch):
    """A step takes several micro-batches, which cut across TRL's batches."""
    choose = Footprint.choose
    monkeypatch.setattr(Footprint, "choose", lambda *args: replace(choose(*args), token_budget=128, worst_tokens=128))


@pytest.fixture
def passes(monkeypatch):
    """For each micro-batch but the planner's own: the tokens that are computed, and whether it has a gradient."""
    run, seen = FlatModel.run, []

    def counting(flat, examples, *args, **layout):
        if "largest" in layout:
            ids = [example.ids for example in examples]
            seen.append((row_tokens(ids, [*range(len(ids))], layout["share"]), torch.is_grad_enabled()))
        return run(flat, examples, *args, **layout)

    monkeypatch.setattr(FlatModel, "run", counting)
    return seen
