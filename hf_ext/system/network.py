"""How the ranks of a launcher reach each other."""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from functools import cache
from ipaddress import ip_address

import psutil
import torch.distributed as dist

LONGEST_PREPARATION = timedelta(days=1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@cache
def meeting_store() -> dist.Store:
    """The launcher's key-value store, which needs no process group and works while a collective hangs."""
    store, _, _ = next(dist.rendezvous("env://", timeout=LONGEST_PREPARATION))
    return dist.PrefixStore(f"hf_ext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def name_gloo_interface(store: dist.Store, rank: int, ranks: int) -> None:
    """Have gloo listen on the interface that leads to the first node. Every rank calls this.

    Gloo's own choice is whatever the host's name resolves to, which on Debian and Ubuntu is a loopback address.
    """
    master = _resolved(os.environ["MASTER_ADDR"]) if "MASTER_ADDR" in os.environ else ""
    store.set(f"master/{rank}", master)
    if not master or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if ip_address(master).is_loopback:  # This is the first node, and only the others know its address.
        seen = (value.decode() for value in store.multi_get([f"master/{other}" for other in range(ranks)]))
        master = next((address for address in seen if address and not ip_address(address).is_loopback), master)
    own = _source_address(master)
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _resolved(host: str) -> str:
    """The IPv4 address if there is one. Empty if there is none, as when the group was started without this host."""
    with suppress(socket.gaierror):
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0])
    return ""


def _source_address(target: str) -> str:
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((target, 1))  # This asks the routing table, and sends nothing.
        return route.getsockname()[0]
