"""Kill a run with SIGKILL again and again, and compare what it ends with to an uninterrupted run."""

import random
from collections import Counter

from tests.runner.faults import KillAfter, KillAtFileOperation
from tests.runner.forked import assert_same_weights, read, run


def kill_and_rerun(settings, folder, kills, ranks=1, tolerance=0.0, seed=0):
    """Returns what was done. A run that ends before the kills are used up is followed by another."""
    rng, done = random.Random(seed), Counter()
    run(settings | {"output_dir": folder / "straight"}, ranks=ranks).ok()
    training_seconds = read(folder / "straight/metrics.json")["train_runtime"]
    while done["kills"] < kills:
        output_dir = folder / f"killed-{done['runs']}"
        while True:
            faults = []
            if done["kills"] < kills and done["kills"] % 2:
                faults = [KillAfter(rank=rng.randrange(ranks), seconds=rng.uniform(0, training_seconds))]
            elif done["kills"] < kills:
                early_in_a_save = not done["kills"]  # so that even a few kills leave a staged checkpoint
                faults = [KillAtFileOperation(rank=0, count=5 if early_in_a_save else rng.randint(1, 90))]
            result = run(settings | {"output_dir": output_dir}, *faults, ranks=ranks)
            if -9 not in result.statuses:
                break
            done["kills"] += 1
            done["left a staged checkpoint"] += (output_dir / ".saving").exists()
        result.ok()
        assert_same_weights(output_dir / "final", folder / "straight/final", tolerance)
        done["runs"] += 1
        # The first run of all may have paid for warming up.
        training_seconds = min(training_seconds, read(output_dir / "metrics.json")["train_runtime"])
    return done
