"""Runs drawn at random, on ranks that differ, against a plain loop in one process.

HF_EXT_DRAWS is how many to run, and HF_EXT_FIRST_SEED the seed of the first. Any 30 seeds in a row cover every engine
with every kind of tuning on 2 and on 3 ranks.
"""

import os
import random

import pytest

from hf_ext.step.rows.plan import Plan
from tests.engines.oracle import ENGINES, LAYERS, Planned, assert_same_update, draw_rows, start_and_oracle
from tests.runner.forked import logged, read, run

FIRST_SEED, DRAWS = int(os.environ.get("HF_EXT_FIRST_SEED", "0")), int(os.environ.get("HF_EXT_DRAWS", "6"))
TUNINGS = ("lora", "qlora", "full")


def draw_checkpointing(rng, seed):
    """The recipe's keys, and the plan if it is not the planner's own."""
    if seed % 7 in (0, 3):
        kwargs = {"every_n_layers": rng.choice([2, 3])}
        return {"activation_checkpointing": True, "activation_checkpointing_kwargs": kwargs}, None
    budget, layers = rng.choice([64, 256, 512]), rng.randrange(1, LAYERS)
    return {}, Plan(budget, 512, 64, layers, share_prefixes=rng.random() < 0.7)


def drawn(seed):
    return [*ENGINES][seed % 5], TUNINGS[seed % 3], 2 + seed % 2


@pytest.mark.parametrize(
    "seed", range(FIRST_SEED, FIRST_SEED + DRAWS), ids=lambda seed: "-".join(map(str, (seed, *drawn(seed))))
)
def test_ranks_that_differ_change_the_weights_as_one_process_does(seed, tmp_path):
    rng, (engine, tuning, ranks) = random.Random(seed), drawn(seed)
    size, clip = rng.randrange(ranks, 8), rng.choice([0, 0.5])
    rows = list(draw_rows(rng, size, ranks, steps=rng.choice([3, 4])))
    shape = {"num_key_value_heads": rng.choice([2, 4]), "tie_word_embeddings": rng.random() < 0.3}
    settings, losses = start_and_oracle(tmp_path, tuning, rows, size, clip, **shape)
    keys, plan = draw_checkpointing(rng, seed)
    run(settings | ENGINES[engine] | keys, Planned(plan=plan), ranks=ranks).ok()

    record = read(tmp_path / "run/run.json")
    assert engine.replace("zero", "zero-") in record["hardware"]["engine"].lower()
    assert 0 < record["plan"]["checkpointed_layers"] < LAYERS
    assert list(logged(tmp_path / "run", "loss").values()) == pytest.approx(losses, rel=1e-4)
    assert_same_update(tmp_path)
