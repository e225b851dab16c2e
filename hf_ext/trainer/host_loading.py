"""Read a checkpoint's adapter into the host's memory. PEFT reads it onto "cuda", which is GPU 0 for every rank."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import transformers
from peft import PeftModel

from hf_ext.system.attributes import replaced


class HostLoading(transformers.Trainer):
    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _reading_to_host(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with _reading_to_host(self.model):
            super()._load_best_model()


def _reading_to_host(model: Any) -> AbstractContextManager[None]:
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PeftModel):
        return nullcontext()
    return replaced((model, "load_adapter", partial(model.load_adapter, torch_device="cpu")))
