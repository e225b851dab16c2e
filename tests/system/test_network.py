"""Several nodes, with made-up routing tables: nothing here leaves this machine."""

import os
import re
import shlex
import socket
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from torch.distributed.run import config_from_args, parse_args

from hf_ext.system import network
from tests.engines.ranks import ROOT

INTERFACES = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "eth1": "192.0.2.7"}


@pytest.fixture
def store(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    return dist.HashStore()


@pytest.mark.parametrize(
    ("here", "there", "interface"),
    [("192.0.2.1", "127.0.1.1", "eth1"), ("127.0.1.1", "192.0.2.7", "eth1"), ("127.0.1.1", "127.0.1.1", "lo")],
    ids=["second node", "first node, whose name is loopback to itself", "one node"],
)
def test_gloo_listens_where_the_other_nodes_can_reach_it(store, monkeypatch, here, there, interface):
    addresses = {name: [SimpleNamespace(address=address)] for name, address in INTERFACES.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: addresses)
    monkeypatch.setattr(network, "_resolved", lambda host: here)
    monkeypatch.setattr(network, "_source_address", lambda to: INTERFACES["eth1" if to.startswith("192") else "lo"])
    store.set("master/1", there)
    network.name_gloo_interface(store, 0, 2)
    assert os.environ["GLOO_SOCKET_IFNAME"] == interface


def test_ranks_that_meet_on_loopback_stay_on_it_and_a_chosen_interface_is_kept(store, monkeypatch):
    network.name_gloo_interface(store, 0, 1)
    assert os.environ["GLOO_SOCKET_IFNAME"] == socket.if_indextoname(1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    network.name_gloo_interface(store, 0, 1)
    assert os.environ["GLOO_SOCKET_IFNAME"] == "ib0"


def test_in_the_slurm_example_torchrun_waits_for_nearly_all_the_notice_that_slurm_gives(monkeypatch):
    script = re.search(r"#SBATCH.*?```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[0].removesuffix("```")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # which torchrun would set
    monkeypatch.setenv(*re.search(r"export (\w+)=(\d+)", script).groups())
    words = shlex.split(re.sub(r"\$\w+", "2", script.partition("srun torchrun")[2].replace("\\\n", "")))
    notice = int(re.search(r"--signal=TERM@(\d+)", script)[1])
    assert notice - 30 <= config_from_args(parse_args(words))[0].shutdown_timeout < notice
