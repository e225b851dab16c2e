"""Weigh the tensors that are alive on a rank, beside the estimate of them."""

import gc
from dataclasses import asdict
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor

from hf_ext.step.rows.plan import Plan
from hf_ext.trainer.workload import state_held
from tests.engines.jobs import run_recipe


def live_bytes(trainer):
    """Every storage that Python can reach, the weights' gradients, and DDP's buckets, which only C++ holds."""
    torch.distributed.barrier()  # gloo's threads hold a collective's tensors for a moment after it
    gc.collect()
    found = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    found += [tensor.grad for tensor in found if tensor.is_leaf and tensor.grad is not None]
    local = [tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in found]
    storages = [tensor.untyped_storage() for tensor in local if tensor.is_cpu]
    total = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    if reducer := getattr(trainer.model_wrapped, "reducer", None):
        total += sum(bucket.buffer().nbytes for bucket in reducer._get_zeros_like_grad_buckets())
    return total


def weigh(folder, **settings):
    """The most that is held at the end of a backward pass in the run's last step, and what is held before its first."""
    seen = {"held": 0}

    def weighed_train(trainer, *args):
        def weighing(function):
            def call(*args, **kwargs):
                if trainer.state.global_step == trainer.state.max_steps - 1:
                    seen["held"] = max(seen["held"], live_bytes(trainer))
                return function(*args, **kwargs)

            return call

        def plan_step(*args):
            plan(*args)
            footprint, engine = trainer._planner.footprint, trainer.model_wrapped
            seen["state"] = [footprint.weights, footprint.gradients, footprint.optimizer]
            seen["gathered"] = footprint.gathered
            seen["before"] = [live_bytes(trainer), footprint.weights + state_held(trainer, footprint)]
            if trainer.is_deepspeed_enabled:
                engine.step = weighing(engine.step)
                if engine.zero_optimization_stage() == 1:  # which reduces as a step ends
                    engine.allreduce_gradients = weighing(engine.allreduce_gradients)
                if engine.zero_optimization_stage() == 2:  # which gives up its buckets as a pass ends
                    engine.optimizer._release_ipg_buffers = weighing(engine.optimizer._release_ipg_buffers)
            else:
                trainer._clip_grad_norm = weighing(trainer._clip_grad_norm)

        # Several micro-batches, and none of the copies that spare memory buys.
        trainer.saved_plan = asdict(Plan(token_budget=32, worst_tokens=32))
        plan, trainer._plan_step = trainer._plan_step, plan_step
        trainer.train(resume_from_checkpoint=trainer.claim.checkpoint and str(trainer.claim.checkpoint))

    with patch("hf_ext.runner.train.train", weighed_train), patch("hf_ext.runner.deliver.deliver"):
        run_recipe(folder, **settings)
    return seen
