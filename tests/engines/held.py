"""How much of its base a rank really holds: `python -m tests.engines.held` prints the table of docs/sharding.md."""

import gc
import json
import random
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import deepspeed  # noqa: F401  (once, ahead of the forks)
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

import hf_ext.model
import hf_ext.runner.train
from hf_ext.answers.generate import Answer
from hf_ext.trainer import Trainer
from tests.engines.jobs import run_recipe
from tests.engines.ranks import LAUNCHERS, Jobs
from tests.model.build import saved
from tests.tiny import tiny_model, tiny_tokenizer

RANKS, LAYERS = 4, 24
ENGINES = {"zero3": {"deepspeed": "zero3"}, "fsdp": {"fsdp": True}}
PHASES = ("loading", "step 3", "evaluation", "checkpoint", "final")
# FSDP gathers a layer's adapter in one buffer of bytes with its codes, so a census counts the two together.
SMALL_ADAPTER = {"finetune_type": "qlora", "lora_target_modules": ["v_proj"], "lora_r": 2}
WRAPPERS = ("DTensor", "AsyncCollectiveTensor")
_rng = random.Random(0)
ROWS = [_rng.choices(range(3, 300), k=length) for length in (5, 30, 9, 12, 20, 4, 7, 16, 25, 6, 11, 8)]


class Census(TorchDispatchMode):
    """The most bytes in live storages of integer codes, whoever holds them, after any operator of each phase."""

    def __init__(self):
        super().__init__()
        self.peaks = Counter()

    def begin(self, phase):
        self.phase, self.storages, self.at_most = phase, {}, 0
        self.note([thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)])
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as operators on the shards.
        result = func(*args, **(kwargs or {}))
        self.note([t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)])
        return result

    def note(self, tensors):
        for tensor in tensors:
            if tensor.dtype in (torch.uint8, torch.int8) and tensor.is_cpu and type(tensor).__name__ not in WRAPPERS:
                storage = tensor.untyped_storage()
                # FSDP frees a storage by resizing it.
                ref, size = self.storages.get(storage._cdata) or (StorageWeakRef(storage), 0)
                self.storages[storage._cdata] = ref, storage.nbytes()
                self.at_most += storage.nbytes() - size
        if self.at_most > self.peaks[self.phase]:
            found = ((ref, torch.UntypedStorage._new_with_weak_ptr(ref.cdata)) for ref, _ in self.storages.values())
            self.storages = {ref.cdata: (ref, storage.nbytes()) for ref, storage in found if storage is not None}
            self.at_most = sum(size for _, size in self.storages.values())
            self.peaks[self.phase] = max(self.peaks[self.phase], self.at_most)

    def during(self, phase, function):
        def counted(*args, **kwargs):
            if phase in self.peaks:
                return function(*args, **kwargs)
            self.begin(phase)
            try:
                return function(*args, **kwargs)
            finally:
                self.end()

        return counted


def held_by_phase(folder, stock=False, **settings):
    """A recipe's run under a census. It writes no sample answers, which would take longer than all else."""
    census, train = Census(), hf_ext.runner.train.train

    class ThirdStep(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                census.begin("step 3")

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                census.end()

    def watched(trainer, *args):
        trainer.add_callback(ThirdStep())
        if stock:
            trainer.model.register_forward_hook(lambda *call: None)  # The fast step gives way to a user's hook.
        train(trainer, *args)

    with (
        patch("hf_ext.runner.train.train", watched),
        patch("hf_ext.answers.exam.generate", lambda _, prompts, *__, **___: [Answer([], False)] * len(prompts)),
        patch("hf_ext.runner.start.load_model", census.during("loading", hf_ext.model.build.load_model)),
        patch("hf_ext.runner.train.export_final", census.during("final", hf_ext.runner.train.export_final)),
        patch.object(Trainer, "_save_checkpoint", census.during("checkpoint", Trainer._save_checkpoint)),
        patch.object(Trainer, "example_losses", census.during("evaluation", Trainer.example_losses)),
    ):
        return run_recipe(folder, **settings) | {"held": census.peaks}


def deep_base(folder, width):
    """Saves a random Llama. Returns the number of weights in its layers' matrices."""
    shape = {"num_hidden_layers": LAYERS, "hidden_size": width, "intermediate_size": 4 * width}
    model = tiny_model(vocab_size=len(tiny_tokenizer()), **shape)
    saved(model.bfloat16(), folder)
    return sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)


def settings(home, model, **keys):
    """Three steps of SGD over ROWS."""
    (data := home / "rows.jsonl").write_text("".join(json.dumps({"input_ids": r, "labels": r}) + "\n" for r in ROWS))
    rows = {"dataset": data, "eval_dataset": data, "train_sampling_strategy": "sequential", "examples_per_step": 4}
    steps = {"max_steps": 3, "warmup_steps": 0, "lr_scheduler_type": "constant", "learning_rate": 0.1, "optim": "sgd"}
    plain = {"bf16": False, "lora_dropout": 0, "logging_steps": 1, "eval_on_start": False}
    return {"model_name_or_path": home / model, **rows, **steps, **plain, **keys}


def on_four_ranks(jobs, folder):
    with patch.dict(LAUNCHERS, four=LAUNCHERS["torchrun"].replace("node 2", f"node {RANKS}")):
        return Jobs("four", jobs, folder)


def most_held(jobs, name, whole):
    """In each phase, the largest share of `whole` bytes on any rank."""
    jobs.result(name)
    peaks = [json.loads((jobs.folder / f"{name}.{rank}.json").read_text())["held"] for rank in range(RANKS)]
    return {phase: max(peak[phase] for peak in peaks) / whole for phase in PHASES}


if __name__ == "__main__":
    from tests.engines.held import held_by_phase as job

    cases = {
        "4-bit": {},
        "4-bit, checkpointed": {"activation_checkpointing": True},
        "4-bit, stock step": {"stock": True, "activation_checkpointing": False},
        "4-bit, stock step, checkpointed": {"stock": True, "activation_checkpointing": True},
        "8-bit": {"bits": 8},
    }
    with tempfile.TemporaryDirectory() as folder:
        weights = deep_base((home := Path(folder)) / "deep", 128)
        plan = {
            f"{engine}, {case}": (job, settings(home, "deep", **SMALL_ADAPTER, **keys, **more))
            for case, more in cases.items()
            for engine, keys in ENGINES.items()
        }
        jobs = on_four_ranks(plan, home)
        print("case", *PHASES, sep=" | ")
        for name, (_, keys) in plan.items():
            shares = most_held(jobs, name, weights * keys.get("bits", 4) / 8)
            print(name, *(f"{share:.0%}" for share in shares.values()), sep=" | ")
