"""NEFTune (arXiv:2310.05914), with the noise of each example scaled by that example's own length."""

import threading
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from hf_ext.callbacks.caller import calling_trainer
from hf_ext.system.attributes import replaced
from hf_ext.system.errors import UserError


class NEFTuneCallback(TrainerCallback):
    """Add uniform noise of at most alpha / sqrt(length x width) to the embeddings of real tokens, in training only."""

    def __init__(self, alpha: float = 5.0) -> None:
        if not alpha >= 0:
            raise UserError(f"NEFTuneCallback: alpha is {alpha}. It must be 0 or more; 5 is usual.")
        self.alpha = alpha
        self._noise = _Noise(alpha)
        self._installed = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._installed.close()
        self._noise = _Noise(self.alpha)
        for module in model.modules():
            if "neftune_noise_alpha" in vars(module):
                module.neftune_noise_alpha = 0.0  # Silences Trainer's own hooks, those of an interrupted run too.
        trainer = calling_trainer(state)
        if trainer is not None and trainer.neftune_noise_alpha is not None:
            trainer.neftune_hook_handle.remove()  # Or after an interruption, the next Trainer would wake it again.
        if self.alpha == 0:
            return
        config = getattr(model, "config", None)
        # An encoder-decoder's get_input_embeddings() is a shared module that never runs.
        stacks = [model.get_encoder(), model.get_decoder()] if getattr(config, "is_encoder_decoder", 0) else [model]
        embeddings = list(map(_embedding_of, stacks))
        hold = self._installed.enter_context
        for stack, embedding in zip(stacks, embeddings, strict=True):
            ids = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id") if stack is not stacks[0]]
            markers = tuple(i for value in ids if value is not None for i in np.ravel(value).tolist())
            # Wrappers and trainers enter a model at different depths, so every level watches for the mask.
            for module in stack.modules():
                if module is not embedding and embedding in module.modules():
                    hold(module.register_forward_pre_hook(partial(_enter, markers), with_kwargs=True))
                    hold(module.register_forward_hook(_leave, always_call=True))
        for embedding in set(embeddings):
            hold(embedding.register_forward_hook(self._noise))
        self._installed.callback(setattr, self._noise, "on", False)
        if trainer is None:  # Whoever sends the events by hand may send no others.
            self._noise.on = True
        else:
            hold(replaced((trainer, "_run_epoch", partial(self._cleaning_up, trainer._run_epoch))))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _calls.open.clear()  # Ctrl-C in a forward pass skips even the hooks that are always called.
        self._noise.on = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._noise.on = False

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._installed.close()

    def _cleaning_up(self, run_epoch: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer has no event for a train() that raises."""
        try:
            return run_epoch(*args, **kwargs)
        except BaseException:
            self._installed.close()
            raise


class _Noise:
    """The embedding's hook. It acts during a step only, and never in a copy of the model."""

    def __init__(self, alpha: float) -> None:
        self.alpha, self.on = alpha, False

    def __call__(self, module: Any, args: Any, output: torch.Tensor) -> torch.Tensor | None:
        return _add_noise(self.alpha, args, output) if self.on and module.training and output.dim() == 3 else None

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return _Noise, (self.alpha,)


def _embedding_of(model: Any) -> torch.nn.Module:
    with suppress(AttributeError, NotImplementedError):
        if (embedding := model.get_input_embeddings()) is not None:
            return embedding
    raise UserError(
        f"NEFTuneCallback cannot find the token embeddings of this {type(model).__name__}. "
        "Give it a get_input_embeddings() method that returns that module."
    )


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


def _add_noise(alpha: float, args: Any, output: torch.Tensor) -> torch.Tensor:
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
