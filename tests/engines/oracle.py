"""A recipe, and what a plain loop in one process makes of it, for runs on several ranks to be compared with."""

import json
import signal
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_ext.model.quantize import import_bitsandbytes_offline
from hf_ext.runner import start
from hf_ext.step.rows.plan import Plan
from tests.model.build import saved
from tests.runner.faults import Fault
from tests.runner.forked import weights
from tests.tiny import tiny_model, tiny_tokenizer

ENGINES = {
    "zero3": {"deepspeed": "zero3"},
    "fsdp": {"fsdp": True},
    "ddp": {},
    "zero2": {"deepspeed": "zero2"},
    "zero1": {"deepspeed": "zero1"},
}
LAYERS, RATE, SECONDS_A_RUN = 4, 0.5, 200


@dataclass
class Planned(Fault):
    """Follows `plan`, as on a machine with little memory. A rank that hangs is killed."""

    plan: Plan | None = None

    def install(self):
        signal.alarm(SECONDS_A_RUN)
        if self.plan:
            start.RunTrainer.saved_plan = property(lambda _: vars(self.plan), lambda *_: None)


def draw_rows(rng, size, ranks, steps):
    """Whole steps, and then one with fewer examples than ranks. Some rows share their start."""
    opening = rng.choices(range(3, 300), k=40)
    for _ in range(size * (steps - 1) + rng.randrange(1, ranks)):
        ids = opening * (rng.random() < 0.3) + rng.choices(range(3, 300), k=rng.choice([3, 8, 40, 150, 450]))
        prompt = rng.choice([1, len(ids) // 2, len(ids) - 1])
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def load_base(folder, tuning):
    import_bitsandbytes_offline()
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": four_bits, "device_map": "cpu"} if tuning == "qlora" else {}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def plain_loop(model, rows, size, clip):
    """Train `model` by SGD, and return each step's loss."""
    trained, losses = [p for p in model.train().parameters() if p.requires_grad], []
    for first in range(0, len(rows), size):
        step = rows[first : first + size]
        scores = torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1] for row in step])
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor([i for row in step for i in row["labels"][1:]]))
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(trained, clip or torch.inf)
        torch.optim.SGD(trained, RATE).step()
        model.zero_grad()
    return losses


def start_and_oracle(folder, tuning, rows, size, clip, **shape):
    """Write the model, an adapter to go on from and the rows. Returns the recipe, and the plain loop's losses."""
    saved(tiny_model(vocab_size=len(tiny_tokenizer()), num_hidden_layers=LAYERS, **shape), folder / "base")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model_name_or_path": folder / "base", "dataset": folder / "rows.jsonl", "output_dir": folder / "run"}
    settings |= {"finetune_type": tuning, "examples_per_step": size, "num_train_epochs": 1, "eval_size": 0}
    settings |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "warmup_steps": 0}
    settings |= {"max_grad_norm": clip, "weight_decay": 0, "bf16": False, "train_sampling_strategy": "sequential"}
    settings |= {"logging_steps": 1, "report_to": "none", "max_length": 512}
    model = load_base(folder / "base", tuning)
    if tuning != "full":
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.02)
        settings["adapter_name_or_path"] = folder / "before"
    model.save_pretrained(folder / "before")
    losses = plain_loop(model, rows, size, clip)
    model.save_pretrained(folder / "expected")
    return settings, losses


def assert_same_update(folder):
    before, expected, found = (weights(folder / name) for name in ("before", "expected", "run/final"))
    assert found.keys() == expected.keys()
    update, error = (torch.cat([(other[k] - expected[k]).flatten() for k in expected]) for other in (before, found))
    assert error.norm() < 1e-4 * update.norm()
