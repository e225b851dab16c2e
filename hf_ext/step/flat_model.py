"""Run the user's own model on flat micro-batches.

For the length of a step, a few module instances get another `forward`. Their hooks still fire, so wrappers and
sharding engines work as ever, and between steps callbacks see the model untouched.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_ext.step.compiling import compiled, vary
from hf_ext.step.head import Head, head_loss
from hf_ext.step.layers import attention
from hf_ext.step.layers.lora import FusedLora
from hf_ext.step.parts import find_parts, has_users_hook, outer_modules
from hf_ext.step.rows.microbatch import MicroBatch
from hf_ext.step.rows.plan import Plan
from hf_ext.system.attributes import replaced


class FlatModel:
    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        """`dtype` is the one to autocast to, if any."""
        self.model, self.device, self.autocast_dtype = model, device, dtype
        self.parts = find_parts(model)
        self.dtype = dtype or next(self.parts.causal.get_input_embeddings().parameters()).dtype
        self.lora = FusedLora(model)
        self.plan = Plan()
        self._compiling = self._user_checkpoints = False
        self._checkpointed = 0
        self._batch: MicroBatch
        self._adapted = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
        self._state = self._read_state()

    def is_stale(self) -> bool:
        """Whether adapters have been switched, merged, scaled or hooked since this was made, or the head hooked."""
        return self._state != self._read_state() or any(layer.frozen.is_stale() for layer in self.lora.layers)

    def is_hooked(self) -> bool:
        """Whether a hook of the user's expects the batch and its logits, which the fast step does not have."""
        return has_users_hook(outer_modules(self.model))

    def _read_state(self) -> list[Any]:
        state: list[Any] = [self.parts.causal.get_output_embeddings(), self.is_hooked()]
        for m in self._adapted:
            base, scaling = m.get_base_layer(), getattr(m, "scaling", {})
            trained = [p.requires_grad for p in base.parameters(recurse=False)]
            state += [
                m.disable_adapters,
                m.merged,
                *m.active_adapters,
                *scaling.values(),
                trained,
                len(base._forward_hooks),
            ]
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
        return replaced((self, "plan", replace(plan, fused_lora=fused, compile=False, **sizes)))

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

    def adds_noise(self) -> bool:
        """Whether a hook such as NEFTune's may be changing the embeddings, differently for each example."""
        hooks = (h for m in self.parts.causal.get_input_embeddings().modules() for h in m._forward_hooks.values())
        return self.model.training and any("require_grad" not in getattr(hook, "__name__", "") for hook in hooks)

    @contextmanager
    def flat(self) -> Iterator[None]:
        """Hold this around the forward and backward passes of a step."""
        # Compiling again for evaluation would take longer than it saves.
        self._compiling = self.plan.compile and torch.is_grad_enabled()
        self._user_checkpoints = any(layer.gradient_checkpointing for layer in self.parts.layers)
        forwards: dict[nn.Module, Callable[..., Any]] = {self.model: self._forward, self.parts.head: self._head}
        if self.plan.fused_lora:
            forwards |= self.lora.forwards
        changes: list[tuple[Any, str, Any]] = [(self.parts.config, "_attn_implementation_internal", attention.NAME)]
        for index, layer in enumerate(self.parts.layers):
            own = layer._gradient_checkpointing_func if layer.gradient_checkpointing else None
            forwards[layer] = partial(self._layer, layer, index, own)
            changes.append((layer, "gradient_checkpointing", False))
        with replaced(*changes, *((module, "forward", forward) for module, forward in forwards.items())):
            yield

    @contextmanager
    def run(
        self, batch: MicroBatch, wrapped: nn.Module | None = None, largest: int = 0
    ) -> Iterator[tuple[Tensor, Tensor, attention.Row]]:
        """Yield the summed loss and each label's statistics. Run the backward pass before leaving.

        `largest` is the most tokens that any rank has now. ZeRO-3 gathers a checkpointed layer's weights once more,
        so all ranks must checkpoint the same layers.
        """
        self._batch, tokens = batch, batch.input_ids.shape[1]
        planned = self.plan.layers_to_checkpoint(len(self.parts.layers), max(tokens, largest))
        self._checkpointed = 0 if self._user_checkpoints else planned
        if self.plan.fused_lora and (keys := self.lora.draw(tokens, self._compiling)) is not None and self._compiling:
            vary(keys, 0, self.plan.token_budget)
        keep = self.plan.keep_attention and torch.is_grad_enabled() and tokens <= self.plan.worst_tokens
        with attention.attending(batch.layout, self.device, keep) as row:
            outer = self.model if wrapped is None else wrapped
            loss, statistics = outer(input_ids=batch.input_ids, position_ids=batch.position_ids)
            yield loss, statistics, row

    def _forward(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        with self.autocast():
            hidden = self.parts.causal.base_model(input_ids=input_ids, position_ids=position_ids, use_cache=False)[0]
            return self.parts.causal.get_output_embeddings()(hidden[0].index_select(0, self._batch.sources))

    def _head(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        head = Head(self.parts.logit_scale, self.parts.logit_softcap, self.plan.head_rows, self.plan.compile)
        return head_loss(hidden, *self.parts.head_weights(), self._batch.targets, head)

    def _layer(self, layer: nn.Module, index: int, own: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`own` is the checkpointing function that the user chose for this layer, if any."""
        forward = partial(self._compiled_layer if self._compiling else _call, layer, **kwargs)
        if not torch.is_grad_enabled():
            return forward(hidden, *args)
        if not hidden.requires_grad and (own or self._compiling):
            # Reentrant checkpointing needs this, and with it the first layer compiles to the same graph as the rest.
            hidden = hidden.detach().requires_grad_()
        if own:
            return own(forward, hidden, *args)
        if index < self._checkpointed:
            return checkpoint(forward, hidden, *args, use_reentrant=False)
        return forward(hidden, *args)

    def _compiled_layer(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        tokens = args[0].shape[1]
        for value in (*args, *kwargs.values()):
            for tensor in value if isinstance(value, tuple) else (value,):
                if torch.is_tensor(tensor) and tensor.ndim > 1 and tensor.shape[1] == tokens:
                    vary(tensor, 1, self.plan.token_budget)
        return _compiled_call()(layer, *args, **kwargs)


def _call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@cache
def _compiled_call() -> Callable[..., Any]:
    """The layer is an argument, so that all layers of a kind share one graph."""
    return compiled(_call)
