"""How a recipe would run on this machine or on another, and in how much memory, found without weights."""

import io
import math
from contextlib import nullcontext, redirect_stderr
from dataclasses import asdict, replace
from typing import Any

import torch

from hf_ext.commands.findings import Memory
from hf_ext.engines.configs import read_deepspeed, read_object, stated_precision
from hf_ext.engines.settings import machine_settings, settle_settings
from hf_ext.model.precision import NAMES, native_dtypes
from hf_ext.recipe.fields import Recipe
from hf_ext.runner.inputs import in_even_batches
from hf_ext.runner.start import training_arguments
from hf_ext.step.layers.lora import is_plain_lora
from hf_ext.step.memory.budget import MB, budget_bytes
from hf_ext.step.memory.footprint import Footprint, Workload
from hf_ext.step.memory.state import Engine
from hf_ext.step.parts import causal_lm, find_parts
from hf_ext.step.rows.examples import Unsupported
from hf_ext.trainer.workload import build_workload, check_arguments, describe_engine

ASSUMED_GPU_MB = 80_000


class Machine:
    def __init__(self, recipe: Recipe, gpus: int | None) -> None:
        """`gpus` is the number of another machine's, which has a launcher."""
        self.recipe, self.gpus, training = recipe, gpus, recipe.training
        # With no launcher, a run starts one process on each GPU.
        self.processes = gpus or (1 if training.get("use_cpu") else max(1, torch.cuda.device_count()))
        launched = bool(gpus) or self.processes > 1
        recipe = in_even_batches(recipe, self.processes)
        size = recipe.run.examples_per_step
        one = replace(recipe, run=replace(recipe.run, examples_per_step=size and math.ceil(size / self.processes)))
        # What this one process lacks, such as a launcher, says nothing about the processes of the run.
        with redirect_stderr(io.StringIO()) if launched else nullcontext():
            settings = machine_settings(one)
        #: Those of one process. An automatic precision is left off, since choosing it reads the weights.
        fitted = replace(one, training={"bf16": False, "fp16": False} | settings)
        self.args = training_arguments(recipe, "outputs", settle_settings(fitted))
        batch = self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps
        self.examples_per_step = size or batch * self.processes // recipe.settings.get("num_generations", 1)

        self.deepspeed = read_deepspeed(training["deepspeed"]) if launched and training.get("deepspeed") else None
        fsdp = read_object("fsdp_config", training.get("fsdp_config") or {})
        fsdp = {key.removeprefix("fsdp_"): value for key, value in fsdp.items()}
        self.fsdp = fsdp if launched and training.get("fsdp") else None
        if gpus:
            stated = stated_precision(self.deepspeed or {})
            settings = {**(stated if any(stated.values()) or len(stated) == 2 else {}), **training}
        self.dtype = _likely_dtype(recipe, settings, [torch.bfloat16] if gpus else native_dtypes(self.args.device))

    def footprint(self, model: Any, longest: int, held_out: Any) -> Footprint:
        """`model` is the recipe's, on the meta device."""
        args, gpu = self.args, bool(self.gpus) or self.args.device.type == "cuda"
        if args.activation_checkpointing and model.supports_gradient_checkpointing:
            every = (args.activation_checkpointing_kwargs or {}).get("every_n_layers", 1)
            model.activation_checkpointing_enable(every_n_layers=every)
        bits, double_quant = _quantization(self.recipe, model)
        engine = describe_engine(model, self.processes, self.deepspeed, self.fsdp, bits)
        device = {"gpu": gpu, "dtype": self.dtype, "autocasts": engine.name != "deepspeed"}
        work = build_workload(args, model, engine, longest, held_out, **device)
        return Footprint(model, work, bits=bits, double_quant=double_quant)

    def memory(self, model: Any, longest: int, held_out: Any) -> Memory:
        footprint = self.footprint(model, longest, held_out)
        work, engine, limit = footprint.work, footprint.work.engine, self.args.max_memory_MB
        budget = (limit or ASSUMED_GPU_MB) * MB if self.gpus else budget_bytes(self.args.device, limit)
        reference = self._reference_bytes(model, engine)
        if reason := self._stock_reason(model, work):
            regroups = not self.args.label_smoothing_factor
            free = work.checkpointed is None and model.supports_gradient_checkpointing
            plan = footprint.choose_stock(budget, regroups, free)
            estimate = footprint.estimate_stock(plan.checkpointed_layers, plan.worst_tokens)
        else:
            plain_lora = any(map(is_plain_lora, model.modules())) and _quantization(self.recipe, model)[0] != 8
            plan = footprint.choose(work.techniques(plain_lora), budget - reference)
            estimate = footprint.estimate(plan)
        estimate = replace(estimate, weights=estimate.weights + reference)
        host = footprint.state.host
        host_budget = budget_bytes(torch.device("cpu")) // self.processes if host and not self.gpus else None
        return Memory(
            device="GPU" if work.gpu else "CPU",
            devices=self.processes,
            precision=NAMES[self.dtype],
            parts_MB={part: round(size / MB) for part, size in asdict(estimate).items()},
            estimated_MB=-(-estimate.total // MB),
            budget_MB=budget // MB,
            fits=estimate.total <= budget and host <= (host_budget or host),
            token_budget=plan.token_budget,
            checkpointed_layers=plan.checkpointed_layers,
            engine=_name(engine),
            stock_reason=reason,
            host_MB=-(-host // MB),
            host_budget_MB=host_budget and host_budget // MB,
        )

    def _reference_bytes(self, model: Any, engine: Engine) -> int:
        """Full tuning that is held to its start keeps a second copy of the model."""
        if self.recipe.model.finetune_type != "full" or not self.recipe.settings.get("beta"):
            return 0
        size = (
            model.num_parameters() * self.dtype.itemsize if engine.name == "deepspeed" else model.get_memory_footprint()
        )
        return size // (engine.ranks if engine.stage == 3 else 1)

    def _stock_reason(self, model: Any, work: Workload) -> str | None:
        """What shows without weights. The run's probe may find more."""
        try:
            check_arguments(self.args, self.processes, "cuda" if work.gpu else self.args.device.type, {})
            find_parts(model).check_length(work.longest)
        except Unsupported as error:
            return str(error)
        return None


def _likely_dtype(recipe: Recipe, settings: dict[str, Any], native: list[torch.dtype]) -> torch.dtype:
    if settings.keys() & {"bf16", "fp16"}:
        return next((dtype for dtype, name in NAMES.items() if settings.get(name)), torch.float32)
    return torch.bfloat16 if recipe.model.dtype == "bfloat16" else next(iter(native), torch.float32)


def _quantization(recipe: Recipe, model: Any) -> tuple[int | None, bool]:
    """The base's bits, and whether its scales are quantized too. A published quantization overrules the recipe's."""
    if published := getattr(causal_lm(model).config, "quantization_config", None):
        bits = 4 if published.get("load_in_4bit") else 8 if published.get("load_in_8bit") else published.get("bits")
        return bits, bool(published.get("bnb_4bit_use_double_quant"))
    return recipe.model.bits if recipe.model.finetune_type == "qlora" else None, recipe.model.double_quant


def _name(engine: Engine) -> str:
    names = {"deepspeed": f"DeepSpeed ZeRO-{engine.stage}", "fsdp": "FSDP2"}
    name = names.get(engine.name, "DDP" if engine.ranks > 1 else "One process")
    return name + " with offload" * (engine.offloads_optimizer or engine.offloads_weights)
