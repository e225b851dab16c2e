"""Inside a step the host must not read from the device, or a GPU stands idle while the next kernels are launched."""

import warnings
from contextlib import ExitStack, contextmanager

import pytest
import torch
import transformers
from datasets import Dataset
from torch.utils._python_dispatch import TorchDispatchMode

import hf_ext
from tests.parity import build, losses, ragged_rows, settings, train, with_lora
from tests.tiny import tiny_model, tiny_tokenizer

READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextmanager
def waits_on(device):
    """Yields a list that gets an entry for each wait. A CPU has none, so there it is each operator that would wait."""
    if device == "cpu":
        found = []

        class Reads(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                found.extend([operator] if READING & set(operator.tags) else [])
                return operator(*args, **(kwargs or {}))

        with Reads():
            yield found
        return
    with warnings.catch_warnings(record=True, action="ignore") as found:
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")


def waits_in_second_step(trainer, device):
    with ExitStack() as watching:

        class Watch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 1:
                    self.found = watching.enter_context(waits_on(device))
                else:
                    watching.close()

        watch = Watch()
        trainer.add_callback(watch)
        trainer.train()
    return [str(wait) for wait in watch.found]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["full", "lora", "sft", "stock"])
def test_a_step_never_waits_for_the_device(kind, device, tmp_path):
    model = tiny_model(num_key_value_heads=2)
    model = model if kind == "full" else with_lora(model, lora_dropout=0.1)
    changes = {"max_steps": 2, "logging_steps": 9, "max_grad_norm": 1, "optim": "adamw_torch_fused", "bf16": True}
    changes |= {"use_cpu": device == "cpu", "neftune_noise_alpha": 5 if kind == "full" else None}
    if kind == "sft":
        config, rows = hf_ext.SFTConfig(**settings(tmp_path, **changes)), Dataset.from_list(ragged_rows())
        trainer = hf_ext.SFTTrainer(model, config, train_dataset=rows, processing_class=tiny_tokenizer())
    else:
        trainer = build(transformers if kind == "stock" else hf_ext, model, tmp_path, **changes)
        trainer.remove_callback(trainer.gradients)
    waits = waits_in_second_step(trainer, device)
    if kind == "stock":  # which shows that waits are seen
        assert waits
    else:
        assert trainer.plan and waits == []


@pytest.mark.parametrize("filtered", [True, False])
def test_a_loss_that_is_not_finite_is_logged_as_stock_logs_it(filtered, tmp_path):
    class Spoil(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                model.model.norm.weight.data.fill_(torch.nan)

    changes = {"gradient_accumulation_steps": 1, "max_steps": 4, "logging_steps": 4, "logging_nan_inf_filter": filtered}
    changes |= {"save_strategy": "steps", "save_steps": 3, "options": {"callbacks": [Spoil()]}}
    rows = ragged_rows()[3:]
    stock, ours = (train(library, tiny_model(), tmp_path, rows, **changes) for library in (transformers, hf_ext))
    assert ours.plan and losses(ours) == pytest.approx(losses(stock), rel=1e-4, nan_ok=not filtered)
    saved = torch.load(tmp_path / "checkpoint-3" / "training_args.bin", weights_only=False)
    assert saved.logging_nan_inf_filter == ours.args.logging_nan_inf_filter == filtered
