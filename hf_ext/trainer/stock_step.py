"""Plan the stock step: checkpoint only the layers that memory calls for, and pad little."""

import math
from typing import Any

import torch

from hf_ext.step.head import Request
from hf_ext.step.memory.budget import MB, budget_bytes
from hf_ext.step.memory.footprint import Footprint
from hf_ext.step.parts import causal_lm, check_plain_loss, decoder_layers, is_causal_lm, rope_limit
from hf_ext.step.probe import made_up_examples
from hf_ext.step.rows.examples import Unsupported
from hf_ext.step.rows.microbatch import padded
from hf_ext.step.setbacks import on_trial, setback
from hf_ext.step.stock_model import StockModel
from hf_ext.system.attributes import in_mode
from hf_ext.system.console import say
from hf_ext.system.ranks import gather, in_lockstep, together
from hf_ext.trainer import workload


def regrouping(trainer: Any) -> StockModel | None:
    """What runs a step's examples in batches of like length, if no result depends on which share a batch."""
    model = trainer.bare_model
    passes = StockModel(model, trainer.args.device, workload.autocast_dtype(trainer))
    try:
        with together(setback, trainer.args.world_size):
            trainer._check_settings()
            check_plain_loss(model)
            config = causal_lm(model).config.get_text_config()
            if any(passes.hooks()) or rope_limit(config) < math.inf:
                raise Unsupported("the batches matter")
        examples = made_up_examples(config, [9, 14])
        with in_lockstep(trainer.args.world_size > 1), on_trial(), torch.no_grad(), in_mode(model, False):
            with passes.run(examples, Request()) as scores, passes.autocast():
                own = model(**padded(examples, passes.device, labels=True), use_cache=False)[0]
            agrees = math.isclose(own, -scores["log_probs"].mean(), rel_tol=1e-4)
    except Unsupported:
        return None
    return passes if all(gather(agrees, trainer.args.world_size)) else None


def plan_stock_step(trainer: Any, passes: StockModel | None, warn: bool) -> None:
    """Switch on the checkpointing that is left to us, and size the batches of `passes`. Every rank calls this."""
    model, args = trainer.bare_model, trainer.args
    free = getattr(args, "checkpoints_by_default", trainer.token_weighted)
    free &= workload.chosen(args, "activation_checkpointing") is None
    free &= getattr(model, "supports_gradient_checkpointing", False)
    config = causal_lm(model).config.get_text_config() if is_causal_lm(model) else None
    sized = hasattr(config, "hidden_size") and hasattr(config, "vocab_size") and decoder_layers(model)
    if not sized or args.device.type not in ("cpu", "cuda"):
        if free:
            model.activation_checkpointing_enable()
        return
    longest, _, known = zip(*gather(trainer._example_sizes(trainer.train_dataset), args.world_size), strict=True)
    budget = min(gather(budget_bytes(args.device, getattr(args, "max_memory_MB", None)), args.world_size))
    work = workload.describe_work(trainer, model, max(1, *longest))
    footprint = Footprint(model, work)
    plan = footprint.choose_stock(budget, regroups=bool(passes), checkpoints=free)
    if free and plan.checkpointed_layers:
        model.activation_checkpointing_enable(every_n_layers=footprint.layers // plan.checkpointed_layers)
    if passes:
        passes.plan = plan
    if warn and all(known) and plan.estimated_MB * MB > budget:
        batch = 1 if passes else work.batch
        say(
            f"The stock step needs about {plan.estimated_MB:,} MB for a batch of {batch} x {work.longest:,} tokens, "
            f"and there are {budget // MB:,} MB. If it runs out of memory, try "
            f"{'a smaller per_device_train_batch_size or ' * (batch > 1)}a shorter max_length."
        )
