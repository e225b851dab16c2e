"""Hooks that are not linear in the gradient give stock's result."""

from functools import partial

import pytest
import torch
import transformers

import hf_ext
from tests.parity import BeforeSecondStep, assert_same_steps, build
from tests.tiny import tiny_model

clamp = partial(torch.clamp, min=-2e-5, max=2e-5)


def clamp_in_place(parameter):
    parameter.grad.copy_(clamp(parameter.grad))


def clamp_output(module, inputs, output):
    output.register_hook(clamp)


HOOKS = {
    "tensor": lambda layer: layer.weight.register_hook(clamp),
    "torch's own function": lambda layer: layer.weight.register_hook(partial(torch.nn.functional.normalize, dim=1)),
    "accumulated": lambda layer: layer.weight.register_post_accumulate_grad_hook(clamp_in_place),
    "module": lambda layer: layer.register_full_backward_hook(lambda m, inputs, outputs: (clamp(inputs[0]),)),
    "before module": lambda layer: layer.register_full_backward_pre_hook(lambda m, outputs: (clamp(outputs[0]),)),
    "activation": lambda layer: layer.register_forward_hook(clamp_output),
}


@pytest.mark.parametrize("late", [False, True], ids=["before", "from a callback"])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_on_a_gradient_has_the_effect_that_it_has_under_stock(kind, late, tmp_path):
    def run(library):
        trainer = build(library, tiny_model(), tmp_path, max_steps=2)
        register = partial(HOOKS[kind], trainer.model.model.layers[0].mlp.down_proj)

        trainer.add_callback(BeforeSecondStep(register)) if late else register()
        trainer.train()
        return trainer

    ours = run(hf_ext)
    assert_same_steps(ours, run(transformers))
    assert (ours.stock_reason is None) == (kind == "activation")
