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
                faults = [KillAtFileOperation(rank=0, count=rng.randint(1, 90))]
            if kills and not done["kills"]:  # so that even a few kills have one inside a save
                faults = [KillAtFileOperation(rank=0, count=1, part="manifest.json.partial")]
            result = run(settings | {"output_dir": output_dir}, *faults, ranks=ranks)
            if -9 not in result.statuses:
                break
            done["kills"] += 1
            # The folder cannot tell: a rank that outlives the killed one may clear what was staged.
            done["inside a save"] += f"Killed at {output_dir / '.saving'}" in result.output
        result.ok()
        assert_same_weights(output_dir / "final", folder / "straight/final", tolerance)
        done["runs"] += 1
        # The first run of all may have paid for warming up.
        training_seconds = min(training_seconds, read(output_dir / "metrics.json")["train_runtime"])
    return done
