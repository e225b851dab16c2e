import numpy as np
import pytest
import torch

from hf_ext.step.rows.examples import Example
from hf_ext.step.rows.microbatch import flatten
from hf_ext.step.rows.plan import plan_step, shared_prefix_share


def branching_rows(rng, count):
    """Each row continues some stretch of an earlier one, so prefixes nest, and a row may repeat another."""
    rows = [rng.integers(1, 50, 60)]
    while len(rows) < count:
        stem = rows[rng.integers(len(rows))]
        rows.append(np.r_[stem[: rng.choice([2, 20, 40, 999])], rng.integers(1, 50, rng.choice([0, 1, 30, 200]))])
    return rows


@pytest.mark.parametrize("seed", range(40))
def test_every_example_runs_once_within_the_budget_and_ranks_keep_step(seed):
    rng = np.random.default_rng(seed)
    rows, budget, ranks, share = branching_rows(rng, rng.integers(1, 30)), 256, rng.integers(1, 5), bool(seed % 2)
    plan = plan_step(rows, budget, ranks, share)
    assert len(plan) == ranks and len({len(rank) for rank in plan}) == 1
    assert sorted(i for rank in plan for part in rank for i in part) == list(range(len(rows)))
    for part in (part for rank in plan for part in rank if len(part) > 1):
        batch = flatten([Example(rows[i], rows[i]) for i in part], torch.device("cpu"), share)
        assert batch.input_ids.shape[1] <= budget


@pytest.mark.parametrize("seed", range(20))
def test_each_label_is_predicted_from_exactly_its_own_history(seed):
    rng = np.random.default_rng(seed)
    rows = sorted(branching_rows(rng, 8), key=list)
    examples = [Example(row, np.where(rng.random(len(row)) < 0.5, row, -100)) for row in rows]
    batch = flatten(examples, torch.device("cpu"), share=True)
    ids, reach = batch.input_ids[0].tolist(), batch.layout.reach
    found = []
    for source, target in zip(batch.sources.tolist(), batch.targets.tolist(), strict=True):
        seen = [j for j in range(source + 1) if reach[j] > source]
        assert batch.position_ids[0, seen].tolist() == list(range(len(seen)))
        found.append([ids[j] for j in seen] + [target])
    assert found == [e.ids[: n + 1].tolist() for e in examples for n in range(1, len(e.ids)) if e.labels[n] != -100]


def test_ranks_get_equal_work_from_unequal_rows():
    rows = [np.full(length, n) for n, length in enumerate([900, 100, 800, 100, 50, 50])]
    assert [sum(len(rows[i]) for part in rank for i in part) for rank in plan_step(rows, 512, 2)] == [1000, 1000]


def test_the_share_in_common_prefixes():
    assert shared_prefix_share([[[1] * 90 + [n] * 10 for n in range(2, 6)]]) == pytest.approx(270 / 400)
