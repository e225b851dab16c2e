"""NEFTune (arXiv:2310.05914), with the noise of each example scaled by that example's own length."""

import threading
from functools import partial
from typing import Any

import torch
from transformers import TrainerCallback

from hf_ext.errors import UserError


class NEFTuneCallback(TrainerCallback):
    """Add uniform noise of at most alpha / sqrt(length x width) to the embeddings of real tokens, in training only."""

    def __init__(self, alpha: float = 5.0) -> None:
        if not alpha >= 0:
            raise UserError(f"NEFTuneCallback: alpha is {alpha}. It must be 0 or more; 5 is usual.")
        self.alpha = alpha
        self._hooks: list[Any] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._remove_hooks()  # A train() that raised never reached on_train_end.
        for module in model.modules():
            if "neftune_noise_alpha" in vars(module):
                module.neftune_noise_alpha = 0.0  # Silences the hook that Trainer has just installed.
        if self.alpha == 0:
            return
        # An encoder-decoder's get_input_embeddings() is a shared module that never runs.
        two_stacks = getattr(model.config, "is_encoder_decoder", False)
        stacks = [model.get_encoder(), model.get_decoder()] if two_stacks else [model]
        for stack in stacks:
            markers = _pad_and_eos_ids(model.config) if stack is not stacks[0] else ()
            # Wrappers and trainers enter a model at different depths, so every level watches for the mask.
            embedding = stack.get_input_embeddings()
            for module in stack.modules():
                if module is not embedding and embedding in module.modules():
                    self._hooks += [
                        module.register_forward_pre_hook(partial(_enter, markers), with_kwargs=True),
                        module.register_forward_hook(_leave, always_call=True),
                    ]
        for embedding in {stack.get_input_embeddings() for stack in stacks}:
            self._hooks.append(embedding.register_forward_hook(partial(_add_noise, self.alpha)))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._remove_hooks()

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def count_by_example(flags: torch.Tensor, position_ids: torch.Tensor | None) -> torch.Tensor:
    """For each token of [B, T], the number of flags set in its example. An example starts where positions restart.

    Shapes are fixed and nothing is read on the host, because this runs inside CUDA graphs.
    """
    starts = torch.zeros_like(flags)
    if position_ids is not None:
        starts[:, 1:] = position_ids[:, 1:] <= position_ids[:, :-1]
    example = starts.cumsum(1)
    return torch.zeros_like(example).scatter_add_(1, example, flags.long()).gather(1, example)


class _Calls(threading.local):
    """The forward calls in progress around the embedding, outermost first. DataParallel runs a thread for each GPU."""

    def __init__(self) -> None:
        self.open: list[tuple[dict[str, Any], tuple[int, ...]]] = []


_calls = _Calls()


def _enter(markers: tuple[int, ...], module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    _calls.open.append((kwargs, markers))


def _leave(module: Any, args: Any, output: Any) -> None:
    del _calls.open[-1:]


def _add_noise(alpha: float, module: Any, args: Any, output: torch.Tensor) -> torch.Tensor | None:
    if not module.training or output.dim() != 3:
        return None
    mask, position_ids, labels = (_passed(name, output) for name in ("attention_mask", "position_ids", "labels"))
    if mask is not None:
        real = mask.bool()
    elif position_ids is not None and labels is not None:
        real = count_by_example(labels != -100, position_ids) > 0  # A packed row is padded with unlabelled examples.
    else:
        real = torch.ones_like(output[..., 0], dtype=torch.bool)
        # A decoder gets no mask. Its row is a start token and the labels, in which EOS is followed only by padding.
        for marker in _calls.open[-1][1] if _calls.open else ():
            real[:, 1:] &= args[0][:, 1:] != marker
    lengths = count_by_example(real, position_ids)
    bound = alpha * (lengths.clamp(min=1) * output.size(-1)).rsqrt() * real
    return torch.addcmul(output, torch.empty_like(output).uniform_(-1, 1), bound.to(output.dtype).unsqueeze(-1))


def _passed(name: str, embedded: torch.Tensor) -> torch.Tensor | None:
    """The innermost argument of that name that has one value for each token."""
    batch, width = embedded.shape[:2]
    for kwargs, _ in reversed(_calls.open):
        value = kwargs.get(name)
        if isinstance(value, torch.Tensor) and value.shape in ((batch, width), (1, width)):
            return value.to(embedded.device).expand(batch, width)
    return None


def _pad_and_eos_ids(config: Any) -> tuple[int, ...]:
    ids = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    return tuple(i for value in ids if value is not None for i in (value if isinstance(value, list) else [value]))
