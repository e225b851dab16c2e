"""Estimate a step's memory from the model's shapes, and choose the fastest plan that fits. No weights are needed."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from hf_ext.step.budget import MB
from hf_ext.step.microbatch import TILE
from hf_ext.step.parts import causal_lm, decoder_layers
from hf_ext.step.plan import Plan

# Python, the libraries and their buffers on a CPU; cuBLAS's workspaces on a GPU.
_RUNTIME = {False: 600 * MB, True: 100 * MB}
# What a CPU run comes to hold on top of that: a matmul kernel for each shape, and the heap's high-water mark.
_GROWTH = 200 * MB
# Allocators hold more than is live, in blocks that they cannot reuse.
# glibc's holds far more between the many temporaries of uncompiled layers.
_SLACK, _EAGER_CPU_SLACK = 1.15, 1.75


@dataclass(frozen=True)
class Workload:
    """What one device will be asked to do."""

    longest: int  # tokens of the longest example
    examples: int  # a step
    gpu: bool
    dtype: torch.dtype  # of the computation
    optimizer: str = "adamw_torch"
    state_shards: int = 1  # over how many devices gradients and optimizer state are spread
    weight_shards: int = 1
    sharded: bool = False  # an engine gathers each weight only while its module runs
    offloaded: bool = False  # gradients and optimizer state live on the host
    checkpointed: int | None = None  # layers, where the user has decided


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device at a step's peak."""

    weights: int  # with the runtime, and copies in the compute dtype
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


class Footprint:
    """The sizes that decide a model's memory."""

    def __init__(self, model: nn.Module, work: Workload, held: int | None = None, bits: int | None = None) -> None:
        """`held` is what the process is measured to hold now; `bits`, a quantization that is still to come."""
        self.work, size = work, work.dtype.itemsize
        config = causal_lm(model).config.get_text_config()
        layers = decoder_layers(model) or [model]
        self.heads = getattr(config, "num_attention_heads", 1)
        self.layers, self.width, self.vocabulary = len(layers), config.hidden_size, config.vocab_size
        parameters = list(model.parameters())
        trained = [p for p in parameters if p.requires_grad]
        stored = sum(_count(p) * p.element_size() for p in parameters) // work.weight_shards
        self.held = stored + _RUNTIME[work.gpu] if held is None else held
        self.gradients = sum(_count(p) * p.element_size() for p in trained) // work.state_shards * (not work.offloaded)
        self.optimizer = int(self.gradients * _state_for_each_gradient(work.optimizer))

        inside = [p for layer in layers for p in layer.parameters()]
        self.casts = size * sum(_count(p) for p in inside if p.element_size() > size) // work.weight_shards
        self.gathered = 2 * size * sum(map(_count, inside)) // self.layers if work.sharded else 0
        head = causal_lm(model).get_output_embeddings()
        # A trained head has a cast copy, and a gradient of its own while the accumulated one exists.
        trains_head = head is not None and any(p.requires_grad for p in head.parameters())
        self.head = self.vocabulary * self.width * (4 + size) * trains_head
        self.trains_matrices = sum(map(_count, trained)) > sum(map(_count, inside)) // 4

        matrices = [m for layer in layers for name, m in layer.named_modules() if _is_matrix(name, m)]
        self.matrices = size * sum(_sides(m)[0] * _sides(m)[1] for m in matrices)
        self.dequantized = size * sum(_sides(m)[0] * _sides(m)[1] for m in matrices if type(m).__name__ == "Linear4bit")
        if bits:
            frozen = [m.weight for m in matrices]
            self.held -= int(
                sum(_count(w) * (w.element_size() - (bits + 0.15) / 8) for w in frozen) / work.weight_shards
            )
            self.dequantized = self.matrices * (bits == 4)
        experts = getattr(config, "num_experts_per_tok", None) or 1
        sides = sum(sum(_sides(m)) for m in matrices) + experts * sum(
            sum(_shape(p)[1:]) for p in inside if len(_shape(p)) == 3
        )
        # A layer keeps about one value for each input and output of its matrices.
        self.kept = sides * size * (1.25 if self.trains_matrices else 1.1) / self.layers
        adapted = [m for layer in layers for m in layer.modules() if getattr(m, "lora_A", None)]
        self.adapter_inputs = sum(m.in_features for m in adapted) * size / self.layers
        self.dora_outputs = sum(m.out_features for m in adapted if m.lora_variant) * 8 / self.layers

    def estimate(self, plan: Plan) -> Estimate:
        size, tokens = self.work.dtype.itemsize, plan.worst_tokens
        # Unfused, each adapter keeps its own copy of its input and its dropout mask.
        copies = 0 if plan.fused_lora else 2.5
        layer = tokens * (self.kept * (0.7 if plan.compile else 1) + copies * self.adapter_inputs + self.dora_outputs)
        layer += plan.keep_attention * tokens * self.heads * (self.work.longest // 2 + 128) * size
        boundaries = plan.checkpointed_layers * tokens * self.width * (4 if self.trains_matrices else size)
        stored = (self.layers - plan.checkpointed_layers) * layer + boundaries
        head = self.head + min(plan.head_rows, tokens) * self.vocabulary * size + tokens * self.width * 16
        head += 2**25 * 8 if self.work.gpu and not plan.compile else 0
        # The peak is at the head, or in the backward pass through a layer that is being computed again.
        passing = max(head, layer * (2 if plan.checkpointed_layers else 1))
        extra = self.dequantized if plan.keep_dequantized else 2 * self.dequantized // self.layers
        extra += 2 * self.matrices * plan.pack_weights
        extra += 0 if self.work.gpu else _GROWTH
        weights = self.held + self.casts + self.gathered + extra
        slack = _SLACK if self.work.gpu or plan.compile else _EAGER_CPU_SLACK
        return Estimate(weights, self.gradients, self.optimizer, int((stored + passing) * slack))

    def choose(self, techniques: Plan, budget: int) -> Plan:
        """The fastest plan within `budget`, or else the smallest there is. Its `estimated_MB` tells which."""
        plans = [self._least_checkpointing(plan, budget) for plan in self._candidates(techniques)]
        fitting = [plan for plan in plans if self.estimate(plan).total <= budget]
        best = min(fitting, key=self._cost) if fitting else min(plans, key=lambda plan: self.estimate(plan).total)
        if not (self.work.gpu or best.checkpointed_layers):
            # Packing gains 2% in bf16 and a third in fp32, where it also brings oneDNN's kernels in place of MKL's.
            packs = best.fused_lora and self.work.dtype == torch.float32 and torch.backends.mkldnn.is_available()
            for roomy in (replace(best, keep_attention=True), replace(best, keep_attention=True, pack_weights=packs)):
                best = roomy if 2 * self.estimate(roomy).total <= budget else best
        return replace(best, estimated_MB=-(-self.estimate(best).total // MB), budget_MB=budget // MB)

    def _candidates(self, techniques: Plan) -> list[Plan]:
        work = self.work
        # Beyond these sizes a GPU gains nothing, and a CPU loses its cache.
        most = max(4096, 2 ** (25 + self.trains_matrices) // self.width) if work.gpu else 4096
        budgets = [size for power in range(6, 17) for size in (2**power, 3 * 2 ** (power - 1)) if size <= most]
        return [
            replace(
                techniques,
                token_budget=tokens,
                worst_tokens=-(-max(work.longest, min(tokens, work.longest * work.examples)) // TILE) * TILE,
                head_rows=max(TILE, min(tokens // share, 8192 if work.gpu else 512)),
                keep_dequantized=keep,
                keep_attention=False,
                pack_weights=False,
            )
            for tokens in budgets
            for share in (1, 4)
            for keep in ((True, False) if self.dequantized and techniques.fused_lora else (False,))
        ]

    def _least_checkpointing(self, plan: Plan, budget: int) -> Plan:
        counts = range(self.layers + 1) if self.work.checkpointed is None else [self.work.checkpointed]
        plans = [replace(plan, checkpointed_layers=count) for count in counts]
        return next((plan for plan in plans if self.estimate(plan).total <= budget), plans[-1])

    def _cost(self, plan: Plan) -> float:
        """Time for each token, where the plain forward and backward pass takes 1."""
        again = plan.layers_to_checkpoint(self.layers, plan.token_budget) / self.layers
        # What a micro-batch costs whatever its size, in tokens: launches, and passes over the weights.
        fixed = (2**20 / self.width if self.work.gpu else 48) + 150 * self.trains_matrices
        if self.dequantized and not plan.keep_dequantized:
            fixed += (400 if self.work.gpu else 150) * (1 + again / 2)
        return 1 + again / (3 if self.trains_matrices else 2) + fixed / plan.token_budget + 8 / plan.head_rows


def estimate_memory(model: nn.Module, work: Workload, budget: int, bits: int | None = None) -> tuple[Plan, Estimate]:
    """What a run would plan, for a model that may be on the meta device."""
    footprint = Footprint(model, work, bits=bits)
    adapters = [module for module in model.modules() if getattr(module, "lora_A", None)]
    fused = bool(adapters) and not (any(module.lora_variant for module in adapters) or work.sharded or bits == 8)
    plan = footprint.choose(Plan(fused_lora=fused, share_prefixes=True), budget)
    return plan, footprint.estimate(plan)


def _state_for_each_gradient(optimizer: str) -> float:
    if "8bit" in optimizer or "4bit" in optimizer:
        return 0.5
    return 0 if optimizer in ("sgd", "adafactor") else 2


def _shape(parameter: Any) -> tuple[int, ...]:
    """The whole shape, although ZeRO-3 leaves an empty tensor in a parameter's place."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def _count(parameter: Any) -> int:
    return int(torch.Size(_shape(parameter)).numel())


def _is_matrix(name: str, module: nn.Module) -> bool:
    return "lora_" not in name and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")


def _sides(module: Any) -> tuple[int, ...]:
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else _shape(module.weight)
