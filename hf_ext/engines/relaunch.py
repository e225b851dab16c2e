"""Start one process on each GPU, and refuse copies that would each train alone."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import torch

from hf_ext.recipe.fields import Recipe
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.system.launcher import OWN_LAUNCHER, is_launched
from hf_ext.system.network import free_port

# After one rank has failed, the others may be waiting for it in a collective.
SECONDS_AFTER_FAILURE = 20.0
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def refuse_lone_ranks() -> None:
    """Refuse to be one of several copies that cannot find each other: each would train alone into one folder."""
    counts = ("WORLD_SIZE",) if "WORLD_SIZE" in os.environ else _TASK_COUNTS
    several = next((name for name in counts if int(os.environ.get(name, "1")) > 1), None)
    needed = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    if (several or is_launched()) and (missing := [name for name in needed if name not in os.environ]):
        cause = several or "LOCAL_RANK"
        raise UserError(
            f"{cause} is {os.environ[cause]}, but {', '.join(missing)} is not set, so each process would train alone. "
            "Start the run with torchrun, deepspeed or accelerate launch, once on each node. "
            "For separate runs side by side, set WORLD_SIZE=1 and leave LOCAL_RANK unset."
        )


def relaunch_if_needed(recipe: Recipe, argv: Sequence[str]) -> int | None:
    """With several GPUs and no launcher, run `argv` on each and return the exit status. Otherwise return None."""
    refuse_lone_ranks()
    if (gpus := _gpus_without_ranks(recipe)) < 2:
        return None
    if "WORLD_SIZE" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ:
        # One process was asked for, as by `accelerate launch --num_processes 1`. Only a rank keeps to one GPU.
        gpus = 1
    return launch([sys.executable, "-m", "hf_ext.run", *argv], gpus)


def say_if_gpus_are_idle(recipe: Recipe) -> None:
    """For a user's process, which cannot be started again."""
    if (gpus := _gpus_without_ranks(recipe)) > 1:
        say(f"Training on the first of {gpus} GPUs. To use all, run a script with: torchrun --nproc_per_node {gpus}")


def _gpus_without_ranks(recipe: Recipe) -> int:
    return 0 if is_launched() or recipe.training.get("use_cpu") else torch.cuda.device_count()


def launch(command: Sequence[str], processes: int) -> int:
    """Run `command` as the ranks of one machine. Unlike torchrun, pass on every stop signal and the exit status."""
    shared = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes)),
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        OWN_LAUNCHER: str(os.getpid()),
    }
    # In sessions of their own, the ranks get a Ctrl-C once, from here, and not from the terminal as well.
    ranks = [
        subprocess.Popen(command, env={**shared, "RANK": str(i), "LOCAL_RANK": str(i)}, start_new_session=True)
        for i in range(processes)
    ]

    def forward(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        return _wait_for(ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait_for(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The status of the first rank to fail, or 0."""
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        codes = [rank.poll() for rank in ranks]
        if not status and (status := next(filter(None, codes), 0)):
            deadline = time.monotonic() + SECONDS_AFTER_FAILURE
            for rank in ranks:
                rank.terminate()
        if None not in codes:
            break
        time.sleep(0.1)
    return status if status >= 0 else 1
