"""KILLS=200 makes the long version that docs/outputs.md reports."""

import os

import pytest

from tests.runner.faults import KillAtFileOperation
from tests.runner.forked import assert_same_weights, run
from tests.runner.kills import kill_and_rerun

ENGINES = {
    "one": ({}, 1, 6),
    "ddp": ({}, 2, 2),
    "zero3": ({"deepspeed": "zero3"}, 2, 2),
    "zero3_offload": ({"deepspeed": "zero3_offload"}, 2, 0),
    "fsdp": ({"fsdp": True}, 2, 0),
}


@pytest.mark.parametrize("engine", [name for name, (*_, kills) in ENGINES.items() if kills or "KILLS" in os.environ])
def test_killed_run_ends_with_the_weights_of_a_straight_run(base, tmp_path, engine):
    settings, ranks, kills = ENGINES[engine]
    settings = base | settings | {"max_steps": 9, "save_steps": 2, "save_total_limit": 1}
    tolerance = 5e-4 if "offload" in engine else 0.0
    done = kill_and_rerun(settings, tmp_path, int(os.environ.get("KILLS", kills)), ranks, tolerance)
    print(engine, dict(done))
    assert done["inside a save"]


def test_kill_during_the_export_leaves_no_final_and_costs_no_step(base, straight, stopped):
    settings = base | {"output_dir": stopped}
    assert run(settings, KillAtFileOperation(count=4, part=".final.partial")).status == -9
    assert not (stopped / "final").exists()
    assert "checkpoint-12" in run(settings).ok().output
    assert_same_weights(stopped / "final", straight / "final")
