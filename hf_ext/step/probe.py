"""Compare the fast step with the model's own forward and backward pass, before relying on it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_ext.step.balance import Balance, own_coefficient
from hf_ext.step.exact import in_fp32
from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.layers.running import current_row
from hf_ext.step.parts import MIXING, find_head
from hf_ext.step.rows.examples import IGNORE, Example, Unsupported
from hf_ext.step.rows.microbatch import padded
from hf_ext.step.rows.plan import MIN_PREFIX, Plan
from hf_ext.step.setbacks import on_trial
from hf_ext.step.stock_model import StockModel
from hf_ext.system.attributes import replaced
from hf_ext.system.errors import RunError

# Config keys that make a causal LM random in training mode.
_RANDOM = re.compile("^(?!classifier|summary).*(drop|jitter)")


class Probe:
    """Three short made-up examples, two with a common prefix. Weights, gradients and random state stay as they were."""

    def __init__(self, flat: FlatModel, request: Request, gradients: bool) -> None:
        """Sharding engines own the backward pass, so under them `gradients` is off and the loss alone is compared."""
        self.flat, self.request, self.has_agreed = flat, replace(request, temperature=1.0), False
        self.balance = 0.0
        self.examples = made_up_examples(flat.parts.config, [9, MIN_PREFIX + 11, MIN_PREFIX + 14])
        self.examples[2].ids[: MIN_PREFIX + 2] = self.examples[1].ids[: MIN_PREFIX + 2]
        self.examples[1].labels[:5] = IGNORE
        trained = [p for p in flat.model.parameters() if p.requires_grad]
        if sum(p.numel() for p in trained) > 2**26:
            # Two copies of them all may not fit. The first layer's gradient has passed through everything above it.
            ends = (flat.parts.layers[0], flat.parts.layers[-1], find_head(flat.parts.causal)[0])
            trained = list({p: None for end in ends for p in end.parameters() if p.requires_grad}) or trained[:8]
        self.watched = trained if gradients else []
        # PEFT keeps a copy of each layer's experts for the backward pass, so those layers are computed again.
        layers = flat.parts.layers if flat.experts else []
        again = replaced(
            *((layer, "forward", partial(checkpoint, layer.forward, use_reentrant=False)) for layer in layers)
        )
        with undisturbed(flat), again, torch.set_grad_enabled(bool(self.watched)), on_trial(any_error=True):
            self.expected = self._outcome(self._stock_loss())

    def check(self, plan: Plan) -> None:
        """Raise Unsupported unless the step under `plan` agrees with the stock one."""
        flat = self.flat
        flat.follow(plan)
        trial, gradients = on_trial(any_error=plan.compile), torch.set_grad_enabled(bool(self.watched))
        with gradients, trial, undisturbed(flat), flat.run(self.examples, self.request) as scores:
            self._check_mixing(Counter(current_row().calls))
            self._check_balance(scores.get("routing"))
            found = self._outcome(-scores["log_probs"].sum())
        exact = flat.dtype == torch.float32 and not getattr(flat.parts.causal, "is_loaded_in_8bit", False)
        exact &= flat.device.type == "cpu" or torch.backends.cuda.matmul.fp32_precision != "tf32"
        # In 16 bits two right answers differ by 3 to 15% in the gradient, and a wrong one by about 100%.
        limits = {"loss": 1e-4, "gradient": 1e-2} if exact else {"loss": 2e-2, "gradient": 0.4}
        for (name, limit), ours, theirs in zip(limits.items(), found, self.expected, strict=True):
            gap = _norm([a.float() - b for a, b in zip(ours, theirs, strict=True)])
            if not gap <= limit * _norm(theirs):
                # In 16 bits, a model that disagrees with the plainest step too may only be sensitive to rounding.
                if name == "gradient" and (exact or self.has_agreed) and self._loss_follows(ours, theirs):
                    raise RunError(  # The stock step is no way out.
                        "The model's own backward pass does not give the gradient of its loss: it is off by "
                        f"{gap / _norm(ours):.0%}. Load it afresh, without any patch or conversion for inference."
                    )
                raise Unsupported(f"the probe's {name} differs from the stock one by {gap / (_norm(theirs) or 1):.1%}")
        self.has_agreed = True

    def _loss_follows(self, ours: list[Tensor], theirs: list[Tensor]) -> bool:
        """Whether the model's own loss, over a short move along the gradients' difference, changes as ours predicts."""
        apart = [a.float() - b for a, b in zip(ours, theirs, strict=True)]
        if not 0 < (scale := _norm(apart) * max(_norm(ours), _norm(theirs))) < math.inf:
            return False
        step, kept = 1e-3 * float(self.expected[0][0]) / scale, [p.data for p in self.watched]
        measured = by_ours = by_theirs = 0.0
        try:
            for sign in (1, -1):
                for parameter, start, direction, a, b in zip(self.watched, kept, apart, ours, theirs, strict=True):
                    parameter.data = (start + sign * step * direction).to(start.dtype)
                    moved = sign * (parameter.data - start).float()
                    by_ours, by_theirs = by_ours + float((moved * a).sum()), by_theirs + float((moved * b).sum())
                with undisturbed(self.flat), in_fp32(self.flat.model, self.flat.device):
                    measured += sign * float(self._stock_loss())
        finally:
            for parameter, start in zip(self.watched, kept, strict=True):
                parameter.data = start
        return abs(measured - by_ours) < abs(by_theirs - by_ours) / 4

    def _check_mixing(self, calls: Counter[str]) -> None:
        """In 16 bits, what leaks from one short example into the next could pass for rounding."""
        parts = self.flat.parts
        due = Counter(call for kind in parts.kinds for call in MIXING[kind])
        due["convolution"] = sum(isinstance(m, torch.nn.Conv1d) for layer in parts.layers for m in layer.modules())
        if calls["attention"] < due["attention"]:
            raise Unsupported("not every layer's attention goes through AttentionInterface")
        if due - calls:
            raise Unsupported("the model has recurrent or convolutional layers that would mix the examples of a row")
        slides = not {"sliding_attention", "attention"}.isdisjoint(parts.kinds)
        if slides and getattr(parts.config, "sliding_window", None) and not calls["window"]:
            raise Unsupported("the model applies its sliding window through a mask")

    def _check_balance(self, routing: Tensor | None) -> None:
        """Its weight is too small for a wrong term to show in the loss."""
        if routing is not None and own_coefficient(self.flat.parts.config):
            ours = Balance(np.zeros(len(routing), int), 1.0).share(routing.detach(), [*range(len(routing))])
            if not abs(ours - self.balance) <= 0.05 * self.balance:
                raise Unsupported("the router's balancing loss is not of the usual kind")

    def _stock_loss(self) -> Tensor:
        """The model's own loss, which may have terms that its logits do not show, less its balancing loss."""
        with self.flat.autocast():
            output = self.flat.model(**padded(self.examples, self.flat.device, labels=True), use_cache=False)
        loss = output[0]
        if (coefficient := own_coefficient(self.flat.parts.config)) and output.get("aux_loss") is not None:
            loss, self.balance = loss - coefficient * output.aux_loss, float(output.aux_loss.detach())
        return loss * sum(e.labelled for e in self.examples)

    def _outcome(self, loss: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        grads = torch.autograd.grad(loss, self.watched, materialize_grads=True) if self.watched else ()
        return [loss.detach()], list(grads)


def for_scoring(model: Any) -> StockModel:
    """Without a trainer. The plan is so small that it fits wherever training did."""
    try:
        flat = FlatModel(model, model.device)
        Probe(flat, Request(), gradients=False).check(Plan(512, head_rows=128, grouped_experts=True))
    except Unsupported:
        return StockModel(model, model.device)
    return flat


def made_up_examples(config: Any, lengths: list[int]) -> list[Example]:
    """Common tokens that repeat. On sheer noise, a trained model magnifies rounding errors."""
    vocabulary = min(config.vocab_size, 1500)
    rng = np.random.default_rng(0)
    rows = [np.resize(rng.integers(vocabulary // 5, vocabulary, 5), length) for length in lengths]
    return [Example(row, row.copy()) for row in rows]


@contextmanager
def undisturbed(flat: FlatModel) -> Iterator[None]:
    """Dropout, noise and the user's checkpointing off, and the random state put back afterwards.

    Modules stay in training mode where they can, so that what is compiled here is what training will run.
    """
    settings = flat.parts.config.to_dict().items()
    random = any(value and isinstance(value, float) for key, value in settings if _RANDOM.search(key))
    embedding = set(flat.parts.causal.get_input_embeddings().modules())
    modes = [(m, "training", not (random or m in embedding or getattr(m, "p", None))) for m in flat.model.modules()]
    changes = [*modes, *((layer, "gradient_checkpointing", False) for layer in flat.parts.layers)]
    with replaced(*changes), torch.random.fork_rng([flat.device] if flat.device.type == "cuda" else []):
        yield


def _norm(tensors: list[Tensor]) -> float:
    return float(sum(float(t.float().norm()) ** 2 for t in tensors) ** 0.5)
