"""Estimate a step's memory from the model's shapes, and choose the fastest plan that fits. No weights are needed."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch
from torch import nn

from hf_ext.step.memory.budget import MB
from hf_ext.step.memory.state import Engine, Optimizer, lasting_state
from hf_ext.step.memory.weight_sizes import Weight, is_matrix, sides, weights_of
from hf_ext.step.parts import causal_lm, decoder_layers
from hf_ext.step.rows.microbatch import TILE
from hf_ext.step.rows.plan import KEYS_PER_TOKEN, Plan

# Python, the libraries and their buffers on a CPU; cuBLAS's workspaces on a GPU.
_RUNTIME = {False: 600 * MB, True: 100 * MB}
# What a CPU run comes to hold on top of that: a matmul kernel for each shape, and the heap's high-water mark.
_GROWTH = {4: 200 * MB, 2: 310 * MB}  # by the bytes of the compute type
# Allocators hold more than is live, in blocks that they cannot reuse.
# glibc's holds far more between the many temporaries of uncompiled layers.
_SLACK, _EAGER_CPU_SLACK = 1.15, 1.75
# For each token and each channel of a recurrent mixer: what its layer keeps, what its scan may, and what that takes.
_MIXER_VALUES, _KEPT_SCAN_VALUES, _SCAN_VALUES = 3, 5, 16
_STOCK_SCAN_BYTES = 220  # The same on the stock step, for the worst kind: Mamba 1 keeps every token's state.


@dataclass(frozen=True)
class Workload:
    """What one device will be asked to do."""

    longest: int  # tokens of the longest example
    examples: int  # a step
    gpu: bool
    dtype: torch.dtype  # of the computation
    optimizer: Optimizer = field(default_factory=Optimizer)
    engine: Engine = field(default_factory=Engine)
    checkpointed: int | None = None  # layers, where the user has decided
    batch: int = 1  # examples that the stock step takes at once
    held_out: float = 0  # the longest held-out example as a multiple of `longest`, since max_length cuts both
    autocasts: bool = True

    @property
    def sharded(self) -> bool:
        """Whether an engine gathers each weight only while its module runs."""
        return self.engine.stage == 3

    def techniques(self, plain_lora: bool, compile: bool = False) -> Plan:
        """Those worth trying."""
        # Without autocast there is no loss scaling, and PEFT keeps the adapter's small gradients in fp32.
        fused = plain_lora and not self.sharded and (self.autocasts or self.dtype != torch.float16)
        return Plan(fused_lora=fused, share_prefixes=True, compile=compile and not self.sharded)


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device at a step's peak."""

    weights: int  # with the runtime, and copies in the compute dtype
    gradients: int
    optimizer: int
    activations: int  # or what an evaluation or the optimizer's step takes in their place, if that is more

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


class Footprint:
    """The sizes that decide a model's memory."""

    def __init__(
        self,
        model: nn.Module,
        work: Workload,
        held: int | None = None,
        bits: int | None = None,
        double_quant: bool = True,
    ) -> None:
        """`held` is what the process is measured to hold now; `bits`, a quantization that is still to come."""
        self.work, size = work, work.dtype.itemsize
        causal = causal_lm(model)
        config = causal.config.get_text_config()
        layers = decoder_layers(model) or [model]
        kinds = list(config.per_layer_config) if config.is_heterogeneous else [config]
        self.heads = max(getattr(each, "num_attention_heads", 1) for each in kinds)
        self.layers, self.width, self.vocabulary = len(layers), config.hidden_size, config.vocab_size
        weights = weights_of(model, bits, double_quant)
        self.state = lasting_state([*weights.values()], work.engine, work.optimizer, size, work.gpu)
        self.weights = self.state.weights + sum(buffer.nbytes for buffer in model.buffers())
        self.held = self.weights + _RUNTIME[work.gpu] if held is None else held
        self.gradients, self.optimizer = self.state.gradients, self.state.optimizer

        by_layer = [[weights[p] for p in layer.parameters()] for layer in layers]
        inside = [weight for layer in by_layer for weight in layer]
        # Autocast keeps its copies for the backward pass. The other engines hand out weights in the compute type.
        self.casts = size * sum(w.count for w in inside if w.size > size) * (work.engine.name == "ddp")
        self.gathered = _gathered([*weights.values()], by_layer, work)
        head = causal.get_output_embeddings()
        # A trained head has a cast copy, and a gradient of its own while the accumulated one exists.
        trains_head = head is not None and any(p.requires_grad for p in head.parameters())
        self.head = self.vocabulary * self.width * (4 + size) * trains_head
        self.trains_matrices = sum(w.count for w in weights.values() if w.trained) > sum(w.count for w in inside) // 4

        matrices = [sides(m) for layer in layers for name, m in layer.named_modules() if is_matrix(name, m)]
        self.matrices = size * sum(rows * columns for rows, columns in matrices)
        self.dequantized = size * sum(w.count for w in inside if w.size < 1 and not w.is_stack)
        # Room to dequantize: two layers, or two matrices under the engines that neither fuse nor compile.
        largest = size * max((w.count for w in inside if w.size < 1 and not w.is_stack), default=0)
        stacks = [weight for weight in inside if weight.is_stack]
        self.dequantizing = 2 * (largest if work.sharded else self.dequantized // self.layers)
        # A GPU dequantizes all experts of a stack at once.
        self.stack = size * max((weight.count for weight in stacks if weight.size < 1), default=0)
        chosen = max(getattr(c, "num_experts_per_tok", None) or getattr(c, "top_k_experts", None) or 1 for c in kinds)
        dense = sum(rows * columns for rows, columns in matrices)
        idle = sum(weight.count - chosen * weight.count // weight.shape[0] for weight in stacks)
        #: The weights that a token meets, and how many times as many a micro-batch reads.
        self.active = dense + sum(weight.count for weight in stacks) - idle + self.vocabulary * self.width
        self.sparsity = 1 + max(0, idle) / self.active
        mixed = [m.in_channels for layer in layers for m in layer.modules() if isinstance(m, nn.Conv1d)]
        self.channels = sum(mixed) / self.layers
        self.scanning = _SCAN_VALUES * size * max(mixed, default=0)
        values = sum(map(sum, matrices)) + chosen * sum(sum(w.shape[1:]) for w in stacks) + _MIXER_VALUES * sum(mixed)
        # A layer keeps about one value for each input and output of its matrices.
        self.kept = values * size * (1.25 if self.trains_matrices else 1.1) / self.layers
        adapted = [m for layer in layers for m in layer.modules() if getattr(m, "lora_A", None)]
        self.adapter_inputs = (
            sum(m.in_features for m in adapted if not hasattr(m, "parameter_name")) * size / self.layers
        )
        self.dora_outputs = sum(m.out_features for m in adapted if m.lora_variant) * 8 / self.layers
        self.key = max(_key_bytes(each, size) for each in kinds)
        self.keeps_scores = causal.config._attn_implementation == "eager" and self.heads > 1

    def estimate(self, plan: Plan) -> Estimate:
        work, size, tokens = self.work, self.work.dtype.itemsize, plan.worst_tokens
        layer = self._layer(plan, tokens)
        layer += plan.keep_attention * tokens * self.heads * (work.longest // 2 + 128) * size
        layer += plan.keep_attention * tokens * self.channels * _KEPT_SCAN_VALUES * size
        head = self.head + min(plan.head_rows, tokens) * self.vocabulary * size + tokens * self.width * 16
        head += 2**25 * 8 if work.gpu and not plan.compile else 0
        # Under flash attention, each example reads its own copy of a shared prefix.
        keys = min(KEYS_PER_TOKEN * plan.token_budget, work.longest * work.examples * work.engine.ranks)
        copied = max(0, keys - tokens) * self.key * (plan.share_prefixes and work.gpu and size == 2)
        # The peak is at the head, or in the backward pass through a layer that is being computed again.
        again = layer * bool(plan.checkpointed_layers)
        passing = max(head, again + max(layer + tokens * self.scanning, copied))
        # Evaluation halves a 16-bit run's micro-batches, and the head's rows.
        scored = max(work.longest * work.held_out, min(tokens, plan.token_budget * size // 4))
        evaluation = self._evaluation(scored) + min(plan.head_rows * size, scored * 4) * self.vocabulary
        evaluation *= work.held_out > 0
        return self._estimate(plan, self._stored(plan, layer, tokens) + passing, evaluation)

    def estimate_stock(self, checkpointed: int, tokens: int = 0) -> Estimate:
        """For the model's own forward pass on a padded batch, where all logits exist at once."""
        work, size, tokens = self.work, self.work.dtype.itemsize, tokens or self.work.batch * self.work.longest
        plan = Plan(checkpointed_layers=checkpointed)
        scores = self.keeps_scores * self.heads * work.longest
        layer = self._layer(plan, tokens) + tokens * scores * (4 + size % 4)  # in fp32, and rounded
        layer += tokens * self.channels * _STOCK_SCAN_BYTES
        # The loss's backward pass holds the log-probabilities and two gradients of their size, all in fp32.
        head = self.head + tokens * self.vocabulary * 12
        passing = max(head, layer * (2 if checkpointed else 1) + tokens * scores * 4)
        scored = work.longest * work.held_out
        evaluation = self._evaluation(scored) + scored * (self.vocabulary + 3 * scores * work.held_out) * 4
        return self._estimate(plan, self._stored(plan, layer, tokens) + passing, evaluation)

    def _layer(self, plan: Plan, tokens: int) -> float:
        # Unfused, each adapter keeps its own copy of its input and its dropout mask.
        copies = 0 if plan.fused_lora else 2.5
        return tokens * (self.kept * (0.7 if plan.compile else 1) + copies * self.adapter_inputs + self.dora_outputs)

    def _stored(self, plan: Plan, layer: float, tokens: int) -> float:
        boundaries = (
            plan.checkpointed_layers * tokens * self.width * (4 if self.trains_matrices else self.work.dtype.itemsize)
        )
        return (self.layers - plan.checkpointed_layers) * layer + boundaries

    def _evaluation(self, tokens: float) -> float:
        """One layer in fp32, the masks of attention in blocks, and the weights that FSDP gathers again in fp32."""
        size = self.work.dtype.itemsize
        regathered = self.work.engine.name == "fsdp" and self.trains_matrices and size < 4
        widened = 4 * max(self.matrices // size // self.layers, self.vocabulary * self.width) * regathered
        return (
            tokens * ((self.kept + self.scanning / 2) * 4 / size + 2 * self.work.longest * self.work.held_out) + widened
        )

    def _estimate(self, plan: Plan, training: float, evaluation: float) -> Estimate:
        extra = self.dequantized if plan.keep_dequantized else self.dequantizing
        extra += 2 * self.matrices * plan.pack_weights + self.stack * self.work.gpu
        extra += 0 if self.work.gpu else _GROWTH[self.work.dtype.itemsize]
        slack = _SLACK if self.work.gpu or plan.compile else _EAGER_CPU_SLACK
        # No weight is cast or gathered while the optimizer steps, and none is cast for an evaluation.
        activations = max(
            training * slack, evaluation * slack - self.casts, self.state.update - self.casts - self.gathered
        )
        return Estimate(
            self.held + self.casts + self.gathered + extra, self.gradients, self.optimizer, int(activations)
        )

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

    def choose_stock(self, budget: int, regroups: bool, checkpoints: bool) -> Plan:
        """As `choose`. Unless the step `regroups` its examples, it takes the user's batches."""
        work = self.work
        sizes = [2**power for power in range(13 if work.gpu else 9, 5, -1)] if regroups else [work.batch * work.longest]
        counts = [work.checkpointed or 0, *(self.layers // every for every in (4, 2, 1) if checkpoints)]
        for count, tokens in product(counts, sizes):
            worst = max(work.longest, min(tokens, work.longest * work.examples))
            if (total := self.estimate_stock(count, worst).total) <= budget:
                break
        return Plan(tokens, worst, checkpointed_layers=count, estimated_MB=-(-total // MB), budget_MB=budget // MB)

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
        if self.stack or (self.dequantized and not plan.keep_dequantized):
            fixed += (400 if self.work.gpu else 150) * (1 + again / 2)
        return (
            1
            + again / (3 if self.trains_matrices else 2)
            + fixed * self.sparsity / plan.token_budget
            + 8 / plan.head_rows
        )


def _key_bytes(config: Any, size: int) -> int:
    """What flash attention's backward pass holds for a key.

    That is the key and the value, their gradients, those again for each query head that shares them, and one in fp32.
    """
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return head_size * (key_heads * (4 * size + 4) + heads * 2 * size * (heads > key_heads))


def _gathered(weights: list[Weight], layers: list[list[Weight]], work: Workload) -> int:
    """The whole weights, and their whole gradients, that a sharding engine holds at once."""
    engine, size = work.engine, work.dtype.itemsize

    def nbytes(part: list[Weight]) -> int:
        return int(sum(weight.count * min(weight.size, size) for weight in part))

    if not work.sharded:
        return 0
    whole, table, layer = nbytes(weights), max(nbytes([w]) for w in weights), max(map(nbytes, layers))
    if engine.name == "deepspeed":
        # A weight stays if it is needed again within the reuse distance, which counts the way there and back.
        element = layer / max(sum(weight.stored for weight in part) for part in layers)
        return min(whole, int(element * (engine.reuse_distance // 2 + engine.prefetch)) + layer + table)
    # The head stays from its forward pass on. A unit arrives in one buffer and is copied out of it, while the one
    # before it still runs, and its gradients leave the same way.
    gradients = 2 * max(nbytes([w for w in part if w.trained]) for part in layers)
    return (table + layer if engine.reshards else whole) + max(table, 2 * layer) + gradients
