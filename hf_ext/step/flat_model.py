"""Run the user's own model on flat micro-batches.

For the length of a pass, a few module instances get another `forward`. Their hooks still fire, so wrappers and
sharding engines work as ever, and between steps callbacks see the model untouched.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from hf_ext.step.balance import collecting, routing_sums
from hf_ext.step.compiling import compiled, vary
from hf_ext.step.head import Head, Request, Scores, head_scores
from hf_ext.step.layers import attention
from hf_ext.step.layers.experts import grouping_experts
from hf_ext.step.layers.lora import FusedLora
from hf_ext.step.layers.mixers import Mixers
from hf_ext.step.layers.running import Row, running
from hf_ext.step.parts import find_head, find_parts
from hf_ext.step.rows.examples import Example, Unsupported
from hf_ext.step.rows.microbatch import TILE, flatten
from hf_ext.step.rows.plan import Plan, plan_step
from hf_ext.step.stock_model import StockModel
from hf_ext.system.attributes import replaced


class FlatModel(StockModel):
    def __init__(self, model: nn.Module, device: torch.device, autocast_dtype: torch.dtype | None = None) -> None:
        super().__init__(model, device, autocast_dtype)
        self.parts = find_parts(model)
        self.dtype = autocast_dtype or next(self.parts.causal.get_input_embeddings().parameters()).dtype
        self.lora, self.plan = FusedLora(model), Plan()
        self.mixers, self.experts = Mixers(self.parts, device), grouping_experts(model)
        self._adapted = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
        self._state = self._read_state()

    def is_stale(self) -> bool:
        """Whether the plan is out of date: adapters have been switched, merged, scaled or hooked, or weights edited."""
        return self._state != self._read_state() or any(layer.frozen.is_stale() for layer in self.lora.layers)

    def _read_state(self) -> list[Any]:
        state: list[Any] = [self.parts.causal.get_output_embeddings(), self.hooks().obstacle]
        for m in self._adapted:
            base, scaling = m.get_base_layer(), getattr(m, "scaling", {})
            state += [m.disable_adapters, m.merged, *m.active_adapters, *scaling.values(), len(base._forward_hooks)]
            state += [p.requires_grad for p in base.parameters(recurse=False)]
        return state

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        self.lora.hold_weights(self.dtype, plan.keep_dequantized, plan.pack_weights)

    def release(self) -> None:
        """Give up the copies of frozen weights. The plan still runs without them."""
        self.lora.hold_weights(self.dtype, dequantize=False, pack=False)

    def sized_for_fp32(self, unfused: bool) -> AbstractContextManager[None]:
        """For evaluating inside `in_fp32`, where each token takes twice the room and 16-bit copies are of no use."""
        plan, shrink = self.plan, 4 // self.dtype.itemsize
        sizes: Any = {"token_budget": plan.token_budget // shrink, "head_rows": plan.head_rows // shrink}
        fused = plan.fused_lora and shrink == 1 and not unfused
        plan = replace(plan, fused_lora=fused, grouped_experts=plan.grouped_experts and not unfused, compile=False)
        return replaced((self, "plan", replace(plan, **sizes)))

    def taking(self, examples: Sequence[Example]) -> StockModel:
        fits = all(len(example.ids) <= self.parts.longest for example in examples)
        return self if fits else StockModel(self.model, self.device, self.autocast_dtype)

    def shares_prefixes(self, longest: int) -> bool:
        return self.plan.share_prefixes and not self.mixers.selects(longest)

    def deal(self, rows: Sequence[np.ndarray], ranks: int, share: bool) -> list[list[list[int]]]:
        return plan_step(rows, self.plan.token_budget, ranks, share)

    def needs_whole_examples(self) -> bool:
        return self.model.training and self.hooks().inside

    @contextmanager
    def run(
        self, examples: Sequence[Example], request: Request, wrapped: nn.Module | None = None, **layout: Any
    ) -> Iterator[Scores]:
        """In the `layout`, `share` overrules the plan on prefixes. `largest` is the most tokens that any rank has, and
        `longest` any rank's longest example: under ZeRO-3 all ranks must call, and checkpoint, the same modules.
        """
        plan, parts, training = self.plan, self.parts, torch.is_grad_enabled()
        selecting = self.mixers.selects(max([layout.get("longest", 0), *(len(e.ids) for e in examples)]))
        batch = flatten(examples, self.device, layout.get("share", plan.share_prefixes) and not selecting)
        tokens = batch.input_ids.shape[1]
        # Compiling again for evaluation would take longer than it saves.
        compiling = plan.compile and training and not selecting
        head, weights = find_head(parts.causal)
        router_logits: list[Tensor] | None = [] if request.routing else None

        def model_forward(**inputs: Tensor) -> Scores:
            options = self.mixers.model_inputs(batch, selecting)
            options |= (
                {"output_router_logits": request.routing} if hasattr(parts.config, "output_router_logits") else {}
            )
            with self.autocast():
                output = parts.backbone(**inputs, **options, use_cache=False)
                scores = parts.causal.get_output_embeddings()(output[0][0].index_select(0, batch.sources))
            if request.routing:
                if not router_logits:
                    raise Unsupported("the model gives no router logits for its balancing loss")
                paths = batch.layout.paths[: len(examples)]
                scores["routing"] = routing_sums(router_logits, parts.config.num_experts_per_tok, paths)
            return scores

        def head_forward(hidden: Tensor) -> Scores:
            weight, bias = weights()
            if weight.shape[1] != hidden.shape[1]:
                raise Unsupported("the model has layers between its decoder and its output head")
            settings = Head(parts.logit_scale, parts.logit_softcap, plan.head_rows, plan.compile)
            return head_scores(hidden, weight, bias, batch.targets, settings, request)

        def swapped(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = partial(self._compiled_layer, tokens) if compiling and layer not in self.mixers.eager else _call
            with replaced(*self.mixers.changes(selecting)), collecting(router_logits):
                return call(layer, *args, **kwargs)

        forwards: dict[nn.Module, Callable[..., Any]] = {self.model: model_forward, head: head_forward}
        if plan.fused_lora:
            # A pass with the adapter off may run inside one with it on, whose stand-ins and masks are still in place.
            fused = self.lora.forwards()
            forwards |= {f.module: fused.get(f.module) or partial(_call, f.module) for f in self.lora.layers}
            if fused and (keys := self.lora.draw(tokens, compiling)) is not None and compiling:
                vary(keys, 0, plan.token_budget)
        changes: list[tuple[Any, str, Any]] = [(parts.config, "_attn_implementation_internal", attention.NAME)]
        largest = max(tokens, -(-layout.get("largest", 0) // TILE) * TILE)
        if plan.grouped_experts:
            changes += self.experts
        for layer, kind, saving in zip(parts.layers, parts.kinds, self._checkpointing(largest), strict=True):
            forward = partial(swapped, layer, **self.mixers.layer_inputs(layer, kind, batch))
            forwards[layer] = partial(_layer, forward, compiling, saving)
            changes.append((layer, "gradient_checkpointing", False))
        changes += [(module, "forward", forward) for module, forward in forwards.items()]
        keep = plan.keep_attention and training and tokens <= plan.worst_tokens
        with replaced(*changes), running(Row(batch.layout, self.device, keep)):
            outer = self.model if wrapped is None else wrapped
            yield outer(input_ids=batch.input_ids, position_ids=batch.position_ids)

    def _checkpointing(self, tokens: int) -> list[Any]:
        """For each layer, the function that checkpoints it, if any. The user's choice overrules the plan's."""
        layers = self.parts.layers
        if any(layer.gradient_checkpointing for layer in layers):
            return [layer.gradient_checkpointing and layer._gradient_checkpointing_func for layer in layers]
        count = self.plan.layers_to_checkpoint(len(layers), tokens)
        return [index < count and partial(checkpoint, use_reentrant=False) for index in range(len(layers))]

    def _compiled_layer(self, tokens: int, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            # The tokens follow a batch of one, but for keys that an earlier layer has left, which have heads between.
            for dim in range(1, tensor.ndim):
                if tensor.shape[dim] == tokens and 1 in tensor.shape[max(0, dim - 2) : dim]:
                    vary(tensor, dim, self.plan.token_budget)
                    break
        return _compiled_call()(layer, *args, **kwargs)


def _layer(forward: Callable[..., Any], compiling: bool, saving: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    forward = partial(forward, **kwargs)
    if not (torch.is_grad_enabled() and (saving or compiling)):
        return forward(hidden, *args)
    if not hidden.requires_grad:
        # Reentrant checkpointing needs this, and with it the first layer compiles to the same graph as the rest.
        hidden = hidden.detach().requires_grad_()
    return saving(forward, hidden, *args) if saving else forward(hidden, *args)


def _call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@cache
def _compiled_call() -> Callable[..., Any]:
    """The layer is an argument, so that all layers of a kind share one graph."""
    return compiled(_call)
