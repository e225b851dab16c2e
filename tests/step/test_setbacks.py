"""What leads to the stock step, and what keeps its traceback."""

import pytest
import torch
import transformers

import hf_ext
from hf_ext.step.probe import for_scoring
from tests.parity import assert_parity, build, with_lora
from tests.tiny import tiny_model


def fail(*args, **kwargs):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize(
    "name",
    [
        "step.flat_model.head_scores",
        "step.flat_model.flatten",
        "step.layers.lora.frozen_matmul",
        "step.layers.attention_blocks.BlockAttention.backward",
        "step.planner.Footprint",
        "step.flat_model.plan_step",
    ],
)
def test_a_bug_in_the_step_keeps_its_traceback(name, monkeypatch, tmp_path):
    monkeypatch.setattr(f"hf_ext.{name}", fail)
    with pytest.raises(ZeroDivisionError) as caught:
        build(hf_ext, with_lora(tiny_model()), tmp_path).train()
    assert caught.traceback[-1].name == "fail"


def test_a_bug_is_not_hidden_where_a_merge_is_scored_or_the_stock_step_estimated(monkeypatch, tmp_path):
    monkeypatch.setattr("hf_ext.step.flat_model.head_scores", fail)
    monkeypatch.setattr("hf_ext.trainer.stock_step.Footprint", fail)
    with pytest.raises(ZeroDivisionError):
        for_scoring(tiny_model())
    with pytest.raises(ZeroDivisionError):
        build(hf_ext, tiny_model(), tmp_path, label_smoothing_factor=0.1).train()


def test_an_error_from_a_users_hook_ends_training(tmp_path):
    trainer, errors = build(hf_ext, tiny_model(), tmp_path), [KeyError("once")]

    def check(*_):
        if trainer.state.global_step == 1 and errors:
            raise errors.pop()

    trainer.model.model.layers[1].register_forward_hook(check)
    with pytest.raises(KeyError, match="once"):
        trainer.train()


@pytest.mark.parametrize(
    "architecture, settings, reason",
    [
        ("mpt", {}, "AttentionInterface"),
        (
            "electra",
            {"is_decoder": True, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
            "between its decoder and its output head",
        ),
    ],
)
def test_an_architecture_that_fails_on_a_flat_row_trains_as_under_stock(architecture, settings, reason, tmp_path):
    assert reason in assert_parity(tiny_model(architecture, **settings), tmp_path, max_steps=1).stock_reason


def test_a_model_too_short_for_the_probe_trains_as_under_stock(tmp_path):
    model = tiny_model("gpt2", max_position_embeddings=8, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    rows = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}] * 4
    assert "IndexError" in assert_parity(model, tmp_path, rows=rows).stock_reason


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny_model()

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids, attention_mask, labels=labels)


class Remote(transformers.PreTrainedModel):
    """As a repository's own code: none of the usual parts can be found."""

    def __init__(self):
        super().__init__(transformers.PreTrainedConfig())
        self.inner = tiny_model()

    forward = Wrapper.forward


@pytest.mark.parametrize("kind", [Wrapper, Remote])
@pytest.mark.parametrize("name", ["Mine", "LlamaForCausalLM"])
def test_a_users_own_class_trains_as_under_stock_whatever_its_name(kind, name, tmp_path):
    model = type(name, (kind,), {"__module__": __name__})()
    assert assert_parity(model, tmp_path, max_steps=1).plan is None


def test_a_model_that_names_no_decoder_trains_as_under_stock(tmp_path):
    model = tiny_model()
    model.base_model_prefix = "language_model"  # as Mllama's does
    assert assert_parity(model, tmp_path, max_steps=1).plan
