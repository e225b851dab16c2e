import pytest
import torch

from hf_ext.export.merge_check import MergeCheck, sample_answers
from tests.parity import ragged_rows, with_lora
from tests.tiny import tiny_model


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gpt2"])
def test_a_16_bit_model_is_judged_as_its_fp32_copy_would_predict(architecture):
    model = with_lora(tiny_model(architecture, num_key_value_heads=2).bfloat16()).eval()
    check = MergeCheck(model, sample_answers(ragged_rows(), None, 2048))
    torch.testing.assert_close(check.adapter, check.predict(model.float(), exactly=False), atol=1e-6, rtol=0)
    with model.disable_adapter():
        torch.testing.assert_close(check.base, check.predict(model, exactly=False), atol=1e-6, rtol=0)
