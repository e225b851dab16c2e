"""The estimate's passing parts, against what PyTorch's allocator hands out."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.profiler import profile

import hf_ext
from hf_ext.step.memory import footprint as memory
from hf_ext.step.memory.footprint import Footprint, Workload
from hf_ext.step.memory.state import Engine, Optimizer
from hf_ext.step.memory.weight_sizes import weights_of
from hf_ext.step.rows.plan import Plan
from hf_ext.trainer import workload
from tests.parity import build, with_lora
from tests.tiny import tiny_model

SHAPE = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4}


def peak_of(function):
    with profile(profile_memory=True) as recorded:
        function()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.fixture
def without_slack(monkeypatch):
    """The profiler counts what is alive, and not what an allocator holds beside it."""
    monkeypatch.setattr(memory, "_EAGER_CPU_SLACK", memory._SLACK)


def rows(length, count):
    return [{"input_ids": [5 + row] * length, "labels": [5 + row] * length} for row in range(count)]


@pytest.mark.parametrize("checkpointed", [0, 4])
@pytest.mark.parametrize("architecture, vocabulary", [("llama", 8000), ("bloom", 400), ("mpt", 400)])
def test_the_stock_steps_estimate_covers_its_logits_and_scores(architecture, vocabulary, checkpointed, without_slack):
    model = with_lora(tiny_model(architecture, vocab_size=vocabulary, **SHAPE), lora_dropout=0.05).train()
    if checkpointed:
        model.activation_checkpointing_enable()
    ids = torch.randint(3, 300, (2, 384))
    peak = peak_of(lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.backward())
    estimate = Footprint(model, Workload(384, 2, False, torch.float32, batch=2)).estimate_stock(checkpointed)
    assert peak <= estimate.activations <= 3 * peak


def test_the_stock_steps_estimate_covers_the_states_of_a_recurrence(without_slack):
    model, ids = tiny_model("mamba", **SHAPE).train(), torch.randint(3, 300, (1, 64))
    peak = peak_of(lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.backward())
    estimate = Footprint(model, Workload(64, 1, False, torch.float32)).estimate_stock(0)
    assert peak <= estimate.activations + estimate.gradients <= 3 * peak


def test_a_held_out_row_longer_than_any_trained_one_is_covered_in_fp32(tmp_path, without_slack):
    trainer = build(hf_ext, with_lora(tiny_model(**SHAPE).bfloat16()), tmp_path, rows(32, 8), max_steps=1, bf16=True)
    trainer.eval_dataset, trainer.args.eval_strategy = rows(2000, 1), "epoch"
    trainer.train()
    footprint, peak = trainer._planner.footprint, peak_of(lambda: trainer.example_losses(trainer.eval_dataset))
    assert peak <= footprint.estimate(trainer.plan).activations <= 2.5 * peak


@pytest.mark.parametrize(
    "optim, options",
    [("adamw_torch", None), ("sgd", "momentum=0.9"), ("rmsprop", "centered=true"), ("adafactor", None)]
    + [(name, None) for name in ("adagrad", "adamw_8bit", "paged_adamw_32bit", "lion_8bit", "ademamix")],
)
def test_an_optimizers_state_is_within_a_tenth_and_never_under(optim, options, tmp_path):
    trainer = build(hf_ext, tiny_model(**SHAPE), tmp_path, max_steps=1, optim=optim, optim_args=options)
    trainer.train()
    tensors = [
        value for state in trainer.optimizer.state.values() for value in state.values() if torch.is_tensor(value)
    ]
    held = sum(tensor.nbytes for tensor in tensors if tensor.shape != (256,))  # less the 8-bit levels, which all share
    assert held <= trainer._planner.footprint.optimizer <= 1.1 * held


def test_shared_prefixes_count_their_copied_keys_under_flash_attention():
    shape = {"hidden_size": 4096, "intermediate_size": 1024, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = with_lora(tiny_model(**shape).bfloat16())
    work, plan = Workload(2048, 64, True, torch.bfloat16), Plan(8192, 8192, fused_lora=True, share_prefixes=True)

    def passing(work, plan):
        estimate = Footprint(model, work).estimate
        return estimate(plan).activations - estimate(replace(plan, share_prefixes=False)).activations

    # For 7 x 8,192 more keys: k, v and their gradients on 8 heads, and the gradients on all 32, in bf16.
    copies, layer = 7 * 8192 * 128 * (4 * 8 + 2 * 32) * 2, 8192 * Footprint(model, work).kept
    assert copies - layer < passing(work, plan) < 1.4 * copies
    assert passing(replace(work, examples=4), plan) == passing(replace(work, gpu=False), plan) == 0


def test_deepspeeds_limits_are_read_from_its_configuration():
    with torch.device("meta"):
        model = tiny_model(**SHAPE).bfloat16()

    def gathered(**zero):
        engine = workload.describe_engine(model, 4, {"zero_optimization": {"stage": 3, **zero}}, None)
        return Footprint(model, Workload(64, 1, True, torch.bfloat16, Optimizer(), engine)).gathered

    whole = sum(weight.nbytes for weight in weights_of(model).values())
    assert gathered(stage3_max_reuse_distance=1e9) == whole
    assert gathered(stage3_max_reuse_distance=0, stage3_max_live_parameters=0) < whole / 3
    assert workload.describe_engine(model, 4, None, None) == Engine("ddp", 4)
