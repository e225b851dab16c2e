"""Try the micro-batches that take the most memory, before training meets one."""

import torch

from hf_ext.step.flat_model import FlatModel
from hf_ext.step.head import Request
from hf_ext.step.memory.footprint import Workload
from hf_ext.step.probe import made_up_examples, undisturbed
from hf_ext.step.rows.examples import IGNORE, Example
from hf_ext.step.rows.plan import KEYS_PER_TOKEN, MIN_PREFIX
from hf_ext.step.setbacks import is_out_of_memory


def survives_worst_steps(flat: FlatModel, request: Request, work: Workload, ballast: int) -> bool:
    """`ballast` is the bytes of gradients and optimizer state that training will hold, and that do not exist yet."""
    whole, rest = divmod(flat.plan.worst_tokens, work.longest)
    trials = [(made_up_examples(flat.parts.config, [work.longest] * whole + [rest] * (rest > 0)), False)]
    if flat.plan.share_prefixes and (sharing := _most_keys(flat, work)):
        trials.append((sharing, True))
    trained = [p for p in flat.model.parameters() if p.requires_grad]
    hooks = [p.register_hook(_forget) for p in trained]
    try:
        state = torch.zeros(ballast, dtype=torch.uint8, device=flat.device)
        for examples, share in trials:
            # The layers' own checkpointing is off in here, and the plan counts those layers in its stead.
            with undisturbed(flat), flat.run(examples, request, share=share) as scores:
                torch.autograd.grad(scores["log_probs"].sum(), trained, allow_unused=True)
        del state
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        for hook in hooks:
            hook.remove()
    return True


def _most_keys(flat: FlatModel, work: Workload) -> list[Example]:
    """Examples that fill a micro-batch with tokens and, by a long common prompt, with keys.

    Flash attention gives each example its own copy of the prompt's keys and values, and of their gradients.
    """
    budget = min(flat.plan.token_budget, flat.plan.worst_tokens)
    # With fewer examples than it takes to reach the limit on keys, each is as long as it can be.
    length = min(work.longest, budget - work.examples, max(budget // 2, KEYS_PER_TOKEN * budget // work.examples))
    if length <= MIN_PREFIX or (count := min(work.examples, KEYS_PER_TOKEN * flat.plan.token_budget // length)) < 2:
        return []
    prompt = max(MIN_PREFIX, length - (budget - length) // (count - 1))
    examples = made_up_examples(flat.parts.config, [length] * count)
    for number, example in enumerate(examples):
        example.ids[:prompt], example.labels[:prompt] = examples[0].ids[:prompt], IGNORE
        example.ids[prompt] = number % 2  # Neighbours part here.
    return examples


def _forget(grad: torch.Tensor) -> torch.Tensor:
    """Training adds each gradient to the accumulated one and frees it. The trial frees it too."""
    return grad.new_zeros(()).expand_as(grad)
