"""What training leaves in the process of a notebook or a sweep."""

import ctypes
import gc
import platform
import subprocess
import sys
import weakref

import psutil
import pytest
import torch

import hf_ext
from hf_ext.step.memory.budget import MB
from tests.parity import build, train, with_lora
from tests.tiny import tiny_model


@pytest.mark.parametrize("compile", [False, True])
def test_nothing_keeps_a_finished_trainers_model_alive(compile, tmp_path):
    torch.compiler.reset()
    model = with_lora(tiny_model(num_key_value_heads=2, num_hidden_layers=3), lora_dropout=1e-9)
    trainer = train(hf_ext, model, tmp_path, max_steps=1, torch_compile=compile, neftune_noise_alpha=5.0)
    assert trainer.plan.compile == compile
    parts = [weakref.ref(part) for part in (trainer, *trainer.model.modules(), *trainer.model.parameters())]
    del trainer
    gc.collect()
    assert [type(part()).__name__ for part in parts if part() is not None] == []


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_freed_memory_is_kept_only_while_training_runs_even_if_it_is_interrupted(tmp_path):
    """In a process of its own, since what malloc does depends on all that came before."""
    subprocess.run([sys.executable, "-m", "tests.trainer.test_afterwards", tmp_path], check=True)


def interrupted_training(tmp_path):
    def held_MB():
        return psutil.Process().memory_info().rss / MB

    def takes_from_the_heap(size):
        libc, block = ctypes.CDLL(None), torch.empty(size * MB, dtype=torch.uint8)  # never touched
        libc.sbrk.restype = ctypes.c_void_p
        return block.data_ptr() < libc.sbrk(0)

    def interrupt(*args, **kwargs):
        torch.ones(300 * MB, dtype=torch.uint8)
        seen.extend([held_MB(), takes_from_the_heap(1000)])
        raise KeyboardInterrupt

    trainer, seen = build(hf_ext, tiny_model(), tmp_path), []
    trainer.gradients.on_step_end = interrupt
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert seen[1] and held_MB() < seen[0] - 200 and not takes_from_the_heap(3000)


if __name__ == "__main__":
    interrupted_training(sys.argv[1])
