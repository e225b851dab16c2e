"""What people's scripts do around a trainer, which must go on working once the import is changed."""

from dataclasses import replace

import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file

import hf_ext
from hf_ext.trainer.workload import chosen
from tests.parity import (
    BeforeSecondStep,
    assert_parity,
    assert_same_steps,
    build,
    pad,
    ragged_rows,
    settings,
    train,
    with_lora,
)
from tests.tiny import tiny_chats, tiny_model, tiny_tokenizer
from tests.trainer.test_evaluation import LABELLED


@pytest.mark.parametrize("extra", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [5, 17]}], ids=str)
def test_evaluation_follows_an_adapter_that_is_disabled_or_merged(extra, tmp_path):
    found = []
    model = with_lora(tiny_model(tie_word_embeddings="trainable_token_indices" in extra), lora_alpha=64, **extra)
    for library in (hf_ext, transformers):
        trainer = train(library, model, tmp_path, LABELLED)
        with trainer.model.disable_adapter():
            disabled = trainer.evaluate()["eval_loss"]
        enabled = trainer.evaluate()["eval_loss"]
        trainer.model.merge_adapter()
        found.append([disabled, enabled, trainer.evaluate()["eval_loss"]])
    assert found[0] == pytest.approx(found[1], rel=1e-5) and found[0][0] != pytest.approx(found[0][1], rel=1e-4)


def test_a_weight_that_a_callback_unfreezes_is_trained(tmp_path):
    class Unfreeze(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.base_model.model.model.layers[0].mlp.up_proj.base_layer.requires_grad_(state.global_step > 0)

    assert assert_parity(with_lora(tiny_model()), tmp_path, options={"callbacks": [Unfreeze()]}).plan


def test_subclasses_that_pass_arguments_on_or_edit_batches_are_obeyed(tmp_path):
    def subclass(library):
        class Edited(library.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        class Masked(library.Trainer):
            def get_batch_samples(self, *args):
                batches, items = super().get_batch_samples(*args)
                batches[0]["labels"][:, ::2] = -100
                return batches, items

        return Edited, Masked

    for ours, stock in zip(subclass(hf_ext), subclass(transformers), strict=True):
        runs = [train(lib, tiny_model(), tmp_path, trainer=cls) for lib, cls in ((hf_ext, ours), (transformers, stock))]
        assert_same_steps(*runs)


def test_a_forward_pass_replaced_on_the_instance_is_used(tmp_path):
    trainer = build(hf_ext, tiny_model(), tmp_path, max_steps=1)
    forward = trainer.model.forward
    trainer.model.forward = lambda **inputs: forward(**inputs)
    trainer.train()
    assert "custom forward" in trainer.stock_reason


def test_a_model_that_comes_compiled_trains(tmp_path):
    trainer = build(hf_ext, with_lora(tiny_model()), tmp_path)
    trainer.model = trainer.model_wrapped = torch.compile(trainer.model, backend="eager")
    trainer.train()
    assert trainer.plan and trainer.state.global_step == 3


def test_rows_that_were_filtered_out_do_not_count(tmp_path):
    rows = Dataset.from_list([*ragged_rows(), {"input_ids": [5] * 2000, "labels": [5] * 2000}]).select(range(11))
    assert train(hf_ext, tiny_model(), tmp_path, rows).plan.worst_tokens < 2000


def test_rope_that_rescales_long_rows_runs_as_stock(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    trainer = assert_parity(tiny_model(rope_parameters=rope, max_position_embeddings=8), tmp_path, max_steps=1)
    assert "RoPE" in trainer.stock_reason


def test_an_odd_evaluation_batch_leaves_training_on_the_fast_step(tmp_path):
    def collate(rows):
        return pad(rows) | ({"note": torch.ones(len(rows))} if len(rows) > 2 else {})

    assert train(hf_ext, tiny_model(), tmp_path, LABELLED, collate, eval_strategy="steps", eval_steps=1).plan


@pytest.mark.parametrize("arguments", ["TrainingArguments", "SFTConfig"])
@pytest.mark.parametrize("choice", [None, False, True])
def test_copied_arguments_keep_what_was_unset_and_suit_sft_trainer(arguments, choice, tmp_path):
    args = getattr(hf_ext, arguments)(**settings(tmp_path, bf16=False, activation_checkpointing=choice, max_steps=1))
    trainer = hf_ext.SFTTrainer(
        tiny_model(), replace(args), train_dataset=Dataset.from_list(tiny_chats(4)), processing_class=tiny_tokenizer()
    )
    trainer.train()
    assert chosen(trainer.args, "activation_checkpointing") is choice and chosen(trainer.args, "torch_compile") is None
    assert trainer.plan.checkpointed_layers == (2 if choice else 0)


def test_a_hook_that_needs_the_usual_outputs_gets_them(tmp_path):
    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.register_forward_hook(lambda module, args, output: print(output.logits.shape))

    assert assert_parity(tiny_model(), tmp_path, options={"callbacks": [Watch()]}).plan is None


def test_a_frozen_weight_that_a_callback_edits_is_read_again(tmp_path):
    class Edit(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.data.mul_(3)

    assert assert_parity(with_lora(tiny_model()), tmp_path, options={"callbacks": [Edit()]}).plan.pack_weights


def test_an_override_under_a_librarys_decorator_is_seen(tmp_path):
    class Decorated(hf_ext.Trainer):
        @torch.enable_grad()
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    assert "compute_loss" in train(hf_ext, tiny_model(), tmp_path, trainer=Decorated, max_steps=1).stock_reason


@pytest.mark.parametrize("late", [False, True], ids=["before", "from a callback"])
@pytest.mark.parametrize("place", ["head", "before the head", "model", "before the model"])
def test_a_hook_on_the_head_or_the_model_gets_what_it_gets_under_stock(place, late, tmp_path):
    def seen_under(library):
        trainer, seen = build(library, with_lora(tiny_model()), tmp_path, max_steps=2), []
        model, head = trainer.model, trainer.model.get_output_embeddings()
        register = {
            "head": lambda: head.register_forward_hook(lambda m, args, output: seen.append(output[0])),
            "before the head": lambda: head.register_forward_pre_hook(lambda m, args: seen.append(args[0])),
            "model": lambda: model.register_forward_hook(lambda m, args, output: seen.append(output[1])),
            "before the model": lambda: model.register_forward_pre_hook(
                lambda m, args, kwargs: seen.append(kwargs["input_ids"]), with_kwargs=True
            ),
        }[place]

        trainer.add_callback(BeforeSecondStep(register)) if late else register()
        trainer.train()
        trainer.evaluate()
        return seen

    torch.testing.assert_close(seen_under(hf_ext), seen_under(transformers), atol=1e-4, rtol=1e-4)


def test_a_plain_module_trains_evaluates_saves_and_resumes_as_under_stock(tmp_path):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(3, 1)

        def forward(self, x, labels):
            return {"loss": (self.line(x)[:, 0] - labels).square().mean(), "logits": self.line(x)}

    model, rows = Plain(), [{"x": torch.randn(3), "labels": float(number)} for number in range(12)]
    outcomes = []
    for library in (hf_ext, transformers):
        folder = tmp_path / library.__name__
        changes = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
        trainer = train(library, model, folder, rows, None, load_best_model_at_end=True, **changes)
        trainer.save_model(folder / "saved")
        resumed = build(library, model, folder, rows, None, **changes)
        resumed.train(str(folder / "checkpoint-2"))
        weights = load_file(folder / "saved/model.safetensors")
        figures = trainer.evaluate()["eval_loss"], trainer.predict(rows).predictions
        outcomes.append([weights, resumed.model.state_dict(), *figures])
    torch.testing.assert_close(*outcomes)
