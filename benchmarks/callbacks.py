"""What each callback costs on stock Trainer: `python benchmarks/callbacks.py`, from the repository's root.

Two whole runs differ by more than these callbacks take, so the time inside their events and hooks is measured
directly, and set against the time of the steps in the same run. Pushes go to the tests' stand-in Hub on loopback.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from hf_ext.callbacks import HubPushCallback, MinLRCallback, NEFTuneCallback, SavePeftModelCallback, neftune

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.hub import TOKEN, Hub

STEP_EVENTS = ["on_step_begin", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end"]
seconds = defaultdict(float)


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(account, call):
    def wrapper(*args, **kwargs):
        start = now()
        try:
            return call(*args, **kwargs)
        finally:
            seconds[account] += now() - start

    return wrapper


class StepClock(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, *args, **kwargs):
        self.start = now()

    def on_step_end(self, *args, **kwargs):
        self.steps.append(now() - self.start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument(
        "--save_steps", type=int, default=500, help="the interval that a checkpoint's cost is spread over"
    )
    options = parser.parse_args()

    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    ids = torch.randint(base.config.vocab_size, (8, 128), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in ids]
    callbacks = [NEFTuneCallback(), MinLRCallback(), SavePeftModelCallback(), HubPushCallback("me/model", token=TOKEN)]
    names = [type(callback).__name__ for callback in callbacks]
    for name, callback in zip(names, callbacks, strict=True):
        for event in [*STEP_EVENTS, "on_save"]:
            setattr(callback, event, timed((name, event == "on_save"), getattr(callback, event)))
    hooks = {name: timed((names[0], False), getattr(neftune, name)) for name in ("_enter", "_leave", "_add_noise")}

    clock = StepClock()
    with Hub() as hub, tempfile.TemporaryDirectory() as folder, patch.multiple(neftune, **hooks):
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        args = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            save_steps=options.steps // 2 + 1,
            use_cpu=not torch.cuda.is_available(),
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model, args, train_dataset=rows, callbacks=[clock, *callbacks])
        trainer.remove_callback(PrinterCallback)
        with patch.multiple(constants, ENDPOINT=hub.url, HF_HUB_DISABLE_XET=True, HF_HUB_OFFLINE=False):
            trainer.train()
        hub.shutdown()

    step = min(clock.steps)
    print(f"{options.model}, LoRA, 2 x 128 tokens a step, {args.device}: the fastest step took {step * 1000:.0f} ms")
    print(f"{'':24}{'ms a step':>12}{'ms a save':>12}{'share':>10}")
    for name in names:
        # Trainer saves after the last step too. The push callback leaves that one to its push at the end.
        each_step, each_save = seconds[name, False] / options.steps, seconds[name, True] / (1 if "Hub" in name else 2)
        share = (each_step + each_save / options.save_steps) / step
        print(f"{name:24}{each_step * 1000:12.3f}{each_save * 1000:12.1f}{share:10.3%}")


if __name__ == "__main__":
    main()
