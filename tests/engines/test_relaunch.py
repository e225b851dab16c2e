import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from hf_ext.engines import relaunch as launch
from hf_ext.recipe.load import load_recipe
from tests.engines.ranks import ROOT, start
from tests.runner.forked import flags


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def python(code):
    return [sys.executable, "-c", f"import os, pathlib, signal, sys, time\nrank = os.environ['RANK']\n{code}"]


def test_several_gpus_and_no_launcher_start_a_process_on_each(model_dir, chat_file, monkeypatch):
    argv = flags({"model_name_or_path": model_dir, "dataset": chat_file})
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr(launch, "launch", lambda command, processes: (command, processes))
    assert launch.relaunch_if_needed(load_recipe(argv), argv) == ([sys.executable, "-m", "hf_ext.run", *argv], 4)
    assert launch.relaunch_if_needed(load_recipe([*argv, "--use_cpu"]), argv) is None
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert launch.relaunch_if_needed(load_recipe(argv), argv)[1] == 1


def test_the_first_rank_to_fail_gives_the_status_and_ends_the_others():
    assert launch.launch(python("time.sleep(600) if rank == '0' else sys.exit(2)"), 2) == 2
    assert launch.launch(python("assert os.environ['WORLD_SIZE'] == '3'"), 3) == 0


def test_a_stop_signal_reaches_every_rank(tmp_path):
    code = f"""
def stop(*_):
    pathlib.Path({str(tmp_path)!r}, rank + ".stopped").touch()
    while len(os.listdir({str(tmp_path)!r})) < 4: time.sleep(0.01)
    sys.exit(143)
signal.signal(signal.SIGUSR1, stop)
pathlib.Path({str(tmp_path)!r}, rank).touch()
time.sleep(600)
"""

    def signal_when_ready():
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=signal_when_ready).start()
    assert launch.launch(python(code), 2) == 143
    assert len(list(tmp_path.glob("*.stopped"))) == 2


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed", "own"])
def test_ranks_do_not_outlive_a_killed_launcher(launcher, tmp_path):
    if launcher == "own":
        rank = [sys.executable, "-m", "tests.engines.waiting_rank", str(tmp_path)]
        process = subprocess.Popen(
            [sys.executable, "-c", f"import hf_ext.engines.relaunch as l; l.launch({rank}, 2)"], cwd=ROOT
        )
    else:
        process = start(launcher, "tests.engines.waiting_rank", tmp_path)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    started = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()

    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    try:
        wait_until(lambda: not any(map(running, started)))
    finally:
        for survivor in filter(running, started):
            survivor.kill()
