import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_ext.model.vocabulary import untrained_tokens
from tests.model.build import load, logits, saved, train
from tests.tiny import tiny_model, tiny_tokenizer

KNOWN = len(tiny_tokenizer())


@pytest.mark.parametrize("rows", [KNOWN, KNOWN + 64])
def test_new_rows_start_at_the_mean_and_a_padded_table_keeps_its_size(tmp_path, rows):
    original = tiny_model(vocab_size=rows)
    model, _ = load(saved(original, tmp_path), finetune_type="full", added_tokens=["<a>"], pad_token="[PAD]")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = original.get_parameter(name)[:KNOWN], model.get_parameter(name)
        assert len(new) == max(rows, KNOWN + 2)
        assert torch.equal(new[:KNOWN], old)
        torch.testing.assert_close(new[KNOWN : KNOWN + 2], old.mean(0).expand(2, -1))


@pytest.mark.parametrize("rows", [KNOWN, KNOWN + 64])
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_trains_and_carries_its_added_tokens(tmp_path, rows, tied):
    folder = saved(tiny_model(vocab_size=rows, tie_word_embeddings=tied), tmp_path / "base")
    model, _ = load(folder, added_tokens=["<a>", "<b>"])
    ids = torch.tensor([[1, KNOWN, 40, KNOWN + 1, 2]])
    train(model, tmp_path, ids, max_steps=20)
    assert logits(model, ids)[0, :-1].argmax(-1)[[0, 2]].tolist() == [KNOWN, KNOWN + 1]
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    base = AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(max(rows, KNOWN + 2))
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base, tmp_path / "adapter"), ids), logits(model, ids))


@pytest.mark.parametrize("table", ["model.embed_tokens.weight", "lm_head.weight"])
def test_zero_and_near_duplicate_rows_count_as_untrained_and_no_others(table):
    model = tiny_model(pad_token_id=None).requires_grad_(False)
    weight = model.get_parameter(table)
    weight += 0.1  # Real tables have a large common offset, which makes all rows look alike by cosine.
    weight[7] = 0
    weight[9] = weight[300] + 1e-4 * torch.randn(64)
    assert untrained_tokens(model, range(20)) == [7, 9]


def test_lora_learns_to_stop_on_a_terminator_that_the_base_never_trained(tmp_path):
    base, terminator = tiny_model(), 5
    with torch.no_grad():
        base.lm_head.weight *= 10  # A frozen head can be confident only if its rows are long.
        base.lm_head.weight[3:9] = base.lm_head.weight[3].clone()
    model, _ = load(saved(base, tmp_path / "base"), stop=[terminator])
    ids = torch.tensor([[1, 40, 41, 42, terminator]])
    train(model, tmp_path, ids, max_steps=30)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert reloaded.generate(ids[:, :2], max_new_tokens=10).tolist() == ids.tolist()
    assert reloaded.generation_config.eos_token_id == [terminator, 2]


def test_a_trained_terminator_stays_frozen(model_dir):
    model, _ = load(model_dir, stop=[2])
    assert all("lora_" in name for name, p in model.named_parameters() if p.requires_grad)
