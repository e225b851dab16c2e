import re
from functools import partial

import pytest
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model

import hf_ext
from tests.parity import assert_parity, assert_same_steps, build, losses, pad, ragged_rows, train, with_lora
from tests.tiny import VOCAB, tiny_model

GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, **GROUPED}
FLAT = {
    "llama": GROUPED,
    "qwen3": GROUPED,
    "gpt_neox": {},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "opt": {"dropout": 0.0, "ffn_dim": 128, "word_embed_proj_dim": 64},
    "falcon": {},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 3.0, **GROUPED},
    "mistral": {"sliding_window": 50, **GROUPED},
    "mixtral": EXPERTS,
    "hyperclovax": {"logits_scaling": 0.9, **GROUPED},
    "granite": {"logits_scaling": 4.0, **GROUPED},
}


def llama():
    return tiny_model("llama", **GROUPED)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", FLAT)
def test_fast_step_matches_stock(architecture, lora, tmp_path):
    model = tiny_model(architecture, **FLAT[architecture])
    trainer = assert_parity(with_lora(model) if lora else model, tmp_path)
    assert trainer.stock_reason is None
    assert trainer.plan.share_prefixes
    assert trainer.plan.fused_lora == lora


@pytest.mark.parametrize(
    "adapter",
    [
        {"use_dora": True},
        {"use_rslora": True, "bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [5, 17, 300]},
    ],
    ids=lambda adapter: next(iter(adapter)),
)
def test_adapter_options_match_stock(adapter, tmp_path):
    model = tiny_model(attention_bias=True, tie_word_embeddings="trainable_token_indices" in adapter, **GROUPED)
    assert assert_parity(with_lora(model, **adapter), tmp_path).plan


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "architecture, settings, reason",
    [
        ("jamba", {"attn_layer_offset": 1, "num_experts": 1, "num_key_value_heads": 2}, "AttentionInterface|recurrent"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("bloom", {}, "AttentionInterface"),
    ],
)
def test_models_that_a_flat_row_would_change_fall_back(architecture, settings, reason, lora, tmp_path):
    model = tiny_model(architecture, **settings)
    trainer = assert_parity(with_lora(model) if lora else model, tmp_path)
    assert trainer.plan is None
    assert re.search(reason, trainer.stock_reason)


def test_layers_that_hold_layers_train_as_under_stock(tmp_path):
    kinds = {
        "layers_block_type": ["linear_attention", "hybrid"],
        "n_mamba_heads": 2,
        "mamba_d_state": 8,
        "chunk_size": 16,
    }
    assert_parity(tiny_model("zamba2", **kinds), tmp_path, max_steps=1)


def test_t5_and_a_classifier_train_as_under_stock(tmp_path):
    torch.manual_seed(0)
    t5 = transformers.T5Config(vocab_size=VOCAB, d_model=32, d_ff=32, d_kv=8, num_layers=1, decoder_start_token_id=0)
    bert = transformers.BertConfig(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    for model, collator in [
        (transformers.T5ForConditionalGeneration(t5), pad),
        (transformers.BertForSequenceClassification(bert), lambda r: pad(r) | {"labels": torch.arange(len(r)) % 2}),
    ]:
        assert "not a causal" in assert_parity(model, tmp_path, collator=collator).stock_reason


def test_batch_and_accumulation_do_not_change_the_weights(tmp_path):
    runs = [
        train(hf_ext, llama(), tmp_path, ragged_rows(40), per_device_train_batch_size=b, gradient_accumulation_steps=a)
        for b, a in [(16, 1), (4, 4), (1, 16)]
    ]
    for run in runs:
        assert run.plan
        assert all(map(torch.equal, run.model.parameters(), runs[0].model.parameters()))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "collator",
    [partial(pad, side="left"), transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)],
    ids=["left-padded", "packed"],
)
def test_the_layout_of_a_batch_does_not_matter(architecture, collator, tmp_path):
    model = tiny_model(architecture, **FLAT[architecture])
    ours = train(hf_ext, model, tmp_path, collator=collator)
    assert ours.plan
    assert_same_steps(ours, train(transformers, model, tmp_path))


def causal_4d(rows):
    batch = pad(rows)
    width = batch["input_ids"].shape[1]
    return batch | {"attention_mask": torch.ones(len(rows), 1, width, width, dtype=torch.bool).tril()}


@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"collator": causal_4d}, "attention_mask"),
        ({"collator": lambda rows: pad(rows) | {"weights": torch.ones(len(rows))}}, "unknown key weights"),
        ({"collator": lambda rows: (batch := pad(rows)) | {"labels": batch["input_ids"]}}, "labels on its padding"),
        ({"label_smoothing_factor": 0.1}, "label smoothing"),
        ({"options": {"compute_loss_func": lambda out, *_, **__: out.logits.square().mean()}}, "compute_loss_func"),
    ],
)
def test_what_the_fast_step_cannot_honour_runs_as_stock(changes, reason, tmp_path, capsys):
    trainer = assert_parity(llama(), tmp_path, **changes)
    assert trainer.plan is None
    assert reason in trainer.stock_reason
    assert capsys.readouterr().err.count("Using the stock step") == 1


def test_an_overridden_loss_is_used(tmp_path):
    class Doubled(hf_ext.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    doubled = train(hf_ext, llama(), tmp_path, trainer=Doubled, max_steps=1)
    assert "compute_loss" in doubled.stock_reason
    assert losses(doubled) == pytest.approx([2 * losses(train(transformers, llama(), tmp_path, max_steps=1))[0]])


def test_prompt_tuning_runs_as_stock(tmp_path):
    model = get_peft_model(llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert "prompt tuning" in assert_parity(model, tmp_path).stock_reason


def test_the_probe_catches_what_no_rule_foresaw(tmp_path):
    def leak(module, args, output):
        return output + output.roll(1, 1)

    model = llama()
    model.model.layers[0].mlp.register_forward_hook(leak)
    assert "probe" in assert_parity(model, tmp_path).stock_reason


def test_token_weighting_holds_for_a_model_that_ignores_the_token_count(tmp_path):
    class Weighted(hf_ext.Trainer):
        token_weighted = True

    class WithoutKwargs(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            return super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)

    model = llama()
    stock = train(transformers, model, tmp_path)
    model.__class__ = WithoutKwargs
    ours = train(
        hf_ext, model, tmp_path, trainer=Weighted, per_device_train_batch_size=1, gradient_accumulation_steps=4
    )
    assert ours.plan is None and not ours.model_accepts_loss_kwargs
    assert_same_steps(ours, stock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_checkpointing_is_kept(reentrant, tmp_path):
    changes = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert assert_parity(with_lora(llama()), tmp_path, **changes).plan.checkpointed_layers == 2


def test_planning_leaves_the_model_and_the_random_state_alone(tmp_path):
    class Look(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            self.seen = torch.get_rng_state(), [p.detach().clone() for p in model.parameters()]

    looks = [Look(), Look()]
    model = with_lora(tiny_model(attention_dropout=0.1), lora_dropout=0.1)
    for library, look in zip((transformers, hf_ext), looks, strict=True):
        trainer = train(library, model, tmp_path, max_steps=1, options={"callbacks": [look]})
    assert trainer.plan.fused_lora
    assert torch.equal(looks[0].seen[0], looks[1].seen[0])
    assert all(map(torch.equal, looks[0].seen[1], looks[1].seen[1]))
    assert not any("forward" in vars(module) for module in trainer.model.modules())
    assert trainer.model.config._attn_implementation == model.config._attn_implementation


def test_neftune_is_scaled_for_each_example_and_stops_prefix_sharing(tmp_path):
    model, rows = llama(), [{"input_ids": [7] * length, "labels": [7] * length} for length in (32, 128)]
    trainer = build(hf_ext, model, tmp_path, rows, neftune_noise_alpha=5.0, learning_rate=0.0)
    seen = []
    trainer.model.model.layers[0].register_forward_pre_hook(lambda module, args: seen.append(args[0].detach()))
    trainer.train()
    noise = (seen[-1][0] - model.model.embed_tokens.weight[7]).abs().amax(1)
    assert trainer.plan and len(noise) == 160
    bounds = [5 / (length * 64) ** 0.5 for length in (128, 32)]
    assert [noise.sort().values[127].item(), noise.max().item()] == pytest.approx(bounds, rel=0.01)


def test_a_checkpoints_adapter_is_never_read_onto_the_first_gpu(tmp_path, monkeypatch):
    changes = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    straight = train(hf_ext, with_lora(llama()), tmp_path, **changes)
    resumed = build(hf_ext, with_lora(llama()), tmp_path, **changes)
    # What PEFT infers on any rank of a machine with GPUs. Here, reading onto it fails.
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cuda:99")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict())
    resumed.state.best_model_checkpoint = str(tmp_path / "checkpoint-1")
    resumed._load_best_model()
    assert not all(map(torch.equal, resumed.model.parameters(), straight.model.parameters()))


def test_a_label_at_the_start_of_a_packed_example_is_trained_as_under_stock(tmp_path):
    def pack(rows):
        ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
        positions = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])[None]
        return {"input_ids": ids, "labels": ids, "position_ids": positions}

    rows = [
        {"input_ids": row["input_ids"][-length:]} for row, length in zip(ragged_rows(), [3, 1, 4, 2] * 2, strict=False)
    ]
    model = tiny_model(use_cache=False, **GROUPED)
    ours, stock = (train(library, model, tmp_path, rows, pack) for library in (hf_ext, transformers))
    assert ours.plan
    assert_same_steps(ours, stock)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)


def test_the_planner_is_told_the_length_of_rows_that_it_cannot_measure(tmp_path):
    trainer = build(hf_ext, llama(), tmp_path, torch.utils.data.Subset(ragged_rows(), range(4)))
    trainer.max_example_tokens = 192
    trainer.train()
    assert trainer.plan.worst_tokens <= 4 * 192
