import os
import subprocess
import sys

import pytest

from hf_ext.system.kernel_caches import bound_kernel_caches
from tests.runner.faults import SayCapacity
from tests.runner.forked import run

NAMES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
BOUND = "from hf_ext.system.kernel_caches import bound_kernel_caches; bound_kernel_caches()"
MANY_SHAPES = """
import psutil, torch
x, weight = torch.zeros(2048, 64).bfloat16(), torch.zeros(64, 64).bfloat16()
{first}
from hf_ext.step.memory.budget import Watermark
held = lambda: psutil.Process().memory_info().rss
start = held()
watermark, peak = Watermark(start + {room} * 2**20), 0
for rows in range(32, 1400):
    x[:rows] @ weight
    peak = max(peak, held())
    if rows % 32 == 0:
        watermark.check()
print((peak - start) // 2**20)
"""


@pytest.mark.parametrize("first, room, limit", [(BOUND, 10**6, 620), ("", 480, 480)], ids=["bounded", "evicted"])
def test_matmuls_of_many_shapes_do_not_pile_up(first, room, limit):
    """Unbounded, they take about 820 MB where oneDNN has bf16 kernels."""
    environment = {name: value for name, value in os.environ.items() if name not in NAMES}
    program = MANY_SHAPES.format(first=first, room=room)
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) < limit


def test_the_users_own_capacities_win(monkeypatch):
    monkeypatch.setattr(os, "environ", {"DNNL_PRIMITIVE_CACHE_CAPACITY": "7", NAMES[1]: "9"})
    bound_kernel_caches()
    assert [os.environ[name] for name in NAMES] == ["7", "9"]


@pytest.mark.parametrize("budget, expected", [(None, "None"), (4000, "704")])
def test_only_a_run_with_a_budget_has_smaller_caches(model_dir, chat_file, tmp_path, budget, expected):
    settings = {"model_name_or_path": model_dir, "dataset": chat_file, "max_steps": 1, "output_dir": tmp_path}
    assert f"capacity {expected}" in run(settings | {"max_memory_MB": budget}, SayCapacity()).ok().output
