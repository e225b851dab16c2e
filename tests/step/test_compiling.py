import ctypes
import re

import pytest
import torch

from tests.parity import assert_parity, with_lora
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_compiled_layers_match_stock_and_compile_once(tmp_path):
    # Dropout this rare drops nothing, and still takes the path that makes masks.
    model = with_lora(tiny_model(num_key_value_heads=2, num_hidden_layers=3), lora_dropout=1e-9)
    with torch._dynamo.config.patch(error_on_recompile=True):
        trainer = assert_parity(model, tmp_path, ours={"torch_compile": True})
    assert trainer.plan.compile and trainer.plan.fused_lora


def test_a_machine_without_a_compiler_still_trains(tmp_path, capsys):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        trainer = assert_parity(tiny_model(), tmp_path, ours={"torch_compile": True})
    assert trainer.plan and not trainer.plan.compile
    assert capsys.readouterr().err.count("Compiling is off") == 1


def test_a_broken_compiler_cache_is_named_as_the_cause(tmp_path, capsys, monkeypatch):
    library = tmp_path / ("cache" * 40) / "kernel.so"
    library.parent.mkdir()
    library.write_bytes(b"cut")
    # What the compiler's loader does with a kernel that it finds in its cache.
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *args, **kwargs: ctypes.CDLL(library))
    assert not assert_parity(tiny_model(), tmp_path, ours={"torch_compile": True}, max_steps=1).plan.compile
    assert re.search("Compiling is off, because of OSError: .*kernel.so: file too short", capsys.readouterr().err)
