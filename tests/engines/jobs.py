"""What the engine tests run on each rank. Everything is imported here, once, ahead of the forks."""

import os
import time
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FSDPModule
from transformers import TrainerCallback

import hf_ext.runner.deliver
import hf_ext.runner.inputs
import hf_ext.runner.start
import hf_ext.runner.train
from hf_ext.callbacks import MinLRCallback, NEFTuneCallback, SavePeftModelCallback
from hf_ext.engines.configs import allow_fsdp_on_cpu
from hf_ext.engines.devices import join_ranks
from hf_ext.model.quantize import import_bitsandbytes_offline
from hf_ext.run import main
from tests.runner.forked import flags

import_bitsandbytes_offline()
if "CROSS_RANK" in os.environ:
    import deepspeed  # noqa: F401


class Witness(TrainerCallback):
    """Notes the engine from the objects that train, and the learning rate that the innermost optimizer applies."""

    def __init__(self):
        self.seen = {"applied_lr": []}

    def watch(self, trainer):
        self.trainer = trainer
        trainer.add_callback(self)

    def on_train_begin(self, args, state, control, **kwargs):
        self.seen |= {
            "engine": engine_of(self.trainer.model_wrapped),
            "fast": bool(getattr(self.trainer, "plan", None)),
        }
        optimizer = self.trainer.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        self.seen["optimizer"] = type(optimizer).__name__
        applied = {}

        def note(optimizer, *_):
            # ZeRO with offload steps once for each parameter group.
            applied[state.global_step] = optimizer.param_groups[0]["lr"]
            self.seen["applied_lr"] = list(applied.values())

        optimizer.register_step_pre_hook(note)

    def on_train_end(self, args, state, control, **kwargs):
        rows = [row for row in state.log_history if "loss" in row]
        self.seen |= {key: [row[key] for row in rows] for key in ("loss", "grad_norm", "learning_rate")}
        self.seen["eval_loss"] = [row["eval_loss"] for row in state.log_history if "eval_loss" in row]


def engine_of(model):
    if hasattr(model, "zero_optimization_stage"):
        offload = model.zero_offload_optimizer() is not None
        return f"zero{int(model.zero_optimization_stage())}{'_offload' * offload}"
    if isinstance(model, FSDPModule):
        # The root, and a unit for each decoder layer.
        layers = [m for m in model.modules() if isinstance(m, FSDPModule) and "Layer" in type(m).__name__]
        return "fsdp" if len(layers) >= 2 else "fsdp as one unit"
    return "ddp" if isinstance(model, torch.nn.parallel.DistributedDataParallel) else "alone"


def run_recipe(folder, recipe=None, **settings):
    """The runner, as the command line starts it."""
    witness, train, prepare = Witness(), hf_ext.runner.train.train, hf_ext.runner.inputs.prepare

    def watched_train(trainer, *args):
        witness.watch(trainer)
        witness.seen["weightless"] = all(
            p.is_meta or not p.numel() for n, p in trainer.model.named_parameters() if "lora" not in n
        )
        train(trainer, *args)

    def watched_prepare(recipe, earlier):
        assert not dist.is_initialized(), "other ranks could time out while the data is prepared"
        return prepare(recipe, earlier)

    with patch("hf_ext.runner.train.train", watched_train), patch("hf_ext.runner.inputs.prepare", watched_prepare):
        assert main([*filter(None, [recipe]), *flags({"output_dir": folder, **settings})]) == 0
    return witness.seen | {"local_ranks": os.environ.get("LOCAL_WORLD_SIZE")}


def join_late(folder):
    time.sleep(4 if os.environ["RANK"] == "0" else 0)
    join_ranks({"ddp_timeout": 2})
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


def callbacks_on_stock_trainer(folder, model_dir, **settings):
    """LoRA on rows of 32 tokens padded to 128. The arguments set no `use_cpu`."""
    if settings.get("fsdp"):
        allow_fsdp_on_cpu(settings)
    args = hf_ext.TrainingArguments(folder, per_device_train_batch_size=1, gradient_accumulation_steps=2, **settings)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", modules_to_save=["lm_head"]))
    ids, real = torch.arange(3, 131), torch.arange(128) < 32
    rows = [{"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}] * 16
    clean, noise = [], []

    class NoiseMeter(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            embedding = model.get_input_embeddings()
            embedding.register_forward_hook(lambda *call: clean.append(call[-1].detach().clone()), prepend=True)
            embedding.register_forward_hook(lambda *call: noise.append(call[-1].detach() - clean[-1]))

    callbacks = [NEFTuneCallback(5), MinLRCallback(4e-3), SavePeftModelCallback(), NoiseMeter()]
    trainer, witness = transformers.Trainer(model, args, train_dataset=rows, callbacks=callbacks), Witness()
    witness.watch(trainer)
    trainer.train()
    largest = torch.cat(noise).abs().amax((0, 2))
    with torch.no_grad():
        trainer.model_wrapped.eval()
        logits = trainer.model_wrapped(input_ids=ids[None, :8]).logits
    return witness.seen | {
        "noise": [largest[real].max().item(), largest[~real].max().item()],
        "logits": logits.tolist(),
    }
