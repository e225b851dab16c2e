"""Run `hf-ext` in real processes that cost no imports: each is forked from one preloaded server."""

import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from tqdm import tqdm

from tests.engines.ranks import free_ports

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.runner.preloaded"])


@dataclass
class Result:
    statuses: list
    output: str

    @property
    def status(self):
        assert len(set(self.statuses)) == 1, f"{self.statuses}\n{self.output}"
        return self.statuses[0]

    def ok(self):
        assert self.status == 0, self.output
        return self


def flags(settings):
    words = {key: value if isinstance(value, str | Path) else json.dumps(value) for key, value in settings.items()}
    return [word for key, value in words.items() if value != "null" for word in (f"--{key}", str(value))]


def run(settings, *faults, ranks=1, cwd=None, env=None, recipe=None, gpu=False):
    argv = [*([recipe] if recipe else []), *flags(settings if gpu else {**settings, "use_cpu": True})]
    return command(["run", *argv], *faults, ranks=ranks, cwd=cwd, env=env, gpu=gpu)


def command(argv, *faults, ranks=1, cwd=None, env=None, gpu=False):
    """Each of `faults` is called in the new processes before the command. Like a launcher, this ends survivors."""
    # So wide that no line is wrapped, however long the paths in it.
    env = {**os.environ, "COLUMNS": "10000", **(env or {})}
    if gpu:  # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
    else:
        context, env["CUDA_VISIBLE_DEVICES"] = CONTEXT, ""
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            forkserver.ensure_running()
    if ranks > 1:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
        env |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)}
    with tempfile.NamedTemporaryFile("r") as log:
        processes = []
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            arguments = (argv, faults, env | own, str(cwd or Path.cwd()), log.name)
            processes.append(context.Process(target=_main, args=arguments))
            processes[-1].start()
        _wait(processes)
        return Result([process.exitcode for process in processes], log.read())


def _wait(processes):
    deadline = time.monotonic() + 280
    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        if any(process.exitcode == -9 for process in processes):
            break
        if processes[0].exitcode:
            deadline = min(deadline, time.monotonic() + 1)
        time.sleep(0.01)
    for process in processes:
        process.kill()
        process.join()


def _main(argv, faults, env, cwd, log):
    from huggingface_hub import constants

    from hf_ext.cli import main

    os.environ.update(env)
    sys.argv[1:] = argv
    if "HF_ENDPOINT" in env:  # The client read its environment when the server imported it.
        constants.ENDPOINT, constants.HF_HUB_DISABLE_XET = env["HF_ENDPOINT"], True
        constants.HF_HUB_OFFLINE = env.get("HF_HUB_OFFLINE") == "1"
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leave behind.
    for fault in faults:
        fault()
    sys.exit(main(argv))


def read(path):
    return json.loads(Path(path).read_text())


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def snapshot(folder):
    """The bytes of every file, locks and listings aside."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in (".lock", ".hf_ext"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(folder).glob("checkpoint-*"))


def logged(folder, key):
    return {row["step"]: row[key] for row in read(Path(folder, "trainer_state.json"))["log_history"] if key in row}
