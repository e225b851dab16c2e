"""Run many jobs on the ranks of one real launcher.

Importing the libraries takes far longer than a tiny job, so each rank imports once and forks for each job. The fork
also gives every job a new process group and clean global state.
"""

import gc
import importlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS_A_JOB = 240  # DeepSpeed may have to compile an extension.
LAUNCHERS = {
    "torchrun": "torch.distributed.run --master_addr 127.0.0.1 --master_port {port} --nproc_per_node 2 -m",
    "deepspeed": "deepspeed.launcher.runner --master_addr 127.0.0.1 --master_port {port} --num_accelerators 2 --module",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port} -m",
}


def free_ports(count):
    """From below the range that the system hands to other sockets, since a job may wait minutes for its turn."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports += [port] * (port not in ports)
    return ports


def start(launcher, module, *arguments, **options):
    """Two CPU ranks of `module`."""
    command = [sys.executable, "-m", *LAUNCHERS[launcher].format(port=free_ports(1)[0]).split(), module]
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "offline",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
    }
    return subprocess.Popen([*command, *map(str, arguments)], cwd=ROOT, env=environment, **options)


class Jobs:
    """The outcome of `jobs`: {name: (function, keyword arguments)}. Each function also gets a `folder` of its own."""

    def __init__(self, launcher, jobs, folder):
        self.folder = folder
        plan = [
            {"name": name, "function": [function.__module__, function.__name__], "arguments": arguments, "port": port}
            for (name, (function, arguments)), port in zip(jobs.items(), free_ports(len(jobs)), strict=True)
        ]
        (folder / "jobs.json").write_text(json.dumps(plan, default=str))
        launch = start(launcher, __name__, folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output = launch.communicate()[0]
        assert launch.returncode == 0, output

    def printed(self, name, rank=0):
        return (self.folder / f"{name}.{rank}.log").read_text()

    def result(self, name, rank=0):
        """What the job's function returned. The job must have succeeded on both ranks."""
        files = [self.folder / f"{name}.{i}.json" for i in range(2)]
        assert all(file.exists() for file in files), "\n---\n".join(self.printed(name, i)[-5000:] for i in range(2))
        return json.loads(files[rank].read_text())


def _run(job, function, folder):
    stem = f"{folder}/{job['name']}.{os.environ['RANK']}"
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    os.environ["MASTER_PORT"] = str(job["port"])
    signal.alarm(SECONDS_A_JOB)
    try:
        Path(f"{stem}.json").write_text(json.dumps(function(folder / job["name"], **job["arguments"])))
    except BaseException:
        traceback.print_exc()
        (folder / f"{job['name']}.failed").touch()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    folder = Path(sys.argv[-1])
    for job in json.loads((folder / "jobs.json").read_text()):
        module, name = job["function"]
        function = getattr(importlib.import_module(module), name)
        gc.freeze()
        if (child := os.fork()) == 0:
            _run(job, function, folder)
        while os.waitpid(child, os.WNOHANG)[0] == 0:
            time.sleep(0.02)
            if (folder / f"{job['name']}.failed").exists():  # This rank may wait for the other for ever.
                time.sleep(1)
                os.kill(child, signal.SIGKILL)
