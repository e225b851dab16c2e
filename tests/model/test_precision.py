import pytest
import torch

from hf_ext.model import precision
from hf_ext.model.precision import choose_precision
from hf_ext.recipe.fields import ModelArguments
from tests.model.build import saved
from tests.tiny import tiny_model

CPU = torch.device("cpu")
ROWS = [{"input_ids": list(range(start, start + 50))} for start in range(3, 300, 50)]


def choose(monkeypatch, folder, native, rows=ROWS, **settings):
    monkeypatch.setattr(precision, "native_dtypes", lambda device: native)
    return choose_precision(ModelArguments(model_name_or_path=str(folder), **settings), rows, CPU)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """As in Pythia, the logits share a large offset, which leaves bf16 too few bits for their differences."""
    model = tiny_model()
    with torch.no_grad():
        model.lm_head.weight.mul_(10).add_(30 * torch.randn(64))
    return saved(model, tmp_path_factory.mktemp("fragile"))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt", "falcon", "gemma2", "mixtral", "mamba"])
def test_a_model_that_keeps_its_loss_gets_bf16_and_the_random_state_is_untouched(monkeypatch, tmp_path, architecture):
    folder = saved(tiny_model(architecture, num_key_value_heads=2).half(), tmp_path)
    state = torch.get_rng_state()
    assert choose(monkeypatch, folder, [torch.bfloat16]) == torch.bfloat16
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_that_bf16_harms_gets_the_next_type(monkeypatch, fragile, capsys):
    assert choose(monkeypatch, fragile, [torch.bfloat16]) == torch.float32
    assert "Not using bf16" in capsys.readouterr().err
    assert choose(monkeypatch, fragile, [torch.bfloat16, torch.float16]) == torch.float16


def test_new_weights_need_no_check_and_hardware_without_16_bits_gets_fp32(monkeypatch, fragile, model_dir):
    assert choose(monkeypatch, fragile, [torch.bfloat16], from_scratch=True) == torch.bfloat16
    assert choose(monkeypatch, model_dir, []) == torch.float32


def test_the_check_reads_a_short_sample_and_passes_over_added_tokens(monkeypatch, model_dir):
    rows = iter([{"input_ids": [5, 999] * 32}] * 10)
    assert choose(monkeypatch, model_dir, [torch.bfloat16], rows) == torch.bfloat16
    assert len(list(rows)) == 8


@pytest.mark.gpu
def test_a_gpu_uses_fp16_where_bf16_harms(fragile):
    recipe = ModelArguments(model_name_or_path=str(fragile))
    assert choose_precision(recipe, ROWS, torch.device("cuda", 0)) == torch.float16
