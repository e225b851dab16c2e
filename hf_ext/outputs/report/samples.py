"""The held-out examples that the report shows: answers before and after training, and the highest losses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from hf_ext.console import say
from hf_ext.outputs.folder import OutputFolder

PROMPTS = 3
HARDEST = 5
TEXT_PROMPT_TOKENS = 48


class Samples(TrainerCallback):
    """Writes samples.json. Every rank takes part, because a sharded model needs them all."""

    def __init__(self, trainer: Any, tokenizer: Any, data: Any, folder: OutputFolder) -> None:
        self.trainer, self.tokenizer, self.data, self.folder = trainer, tokenizer, data, folder

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0:
            with never_fatal("sample answers"):
                pass

    def finish(self, losses: Mapping[str, Sequence[Any]]) -> None:
        """Add the trained model's answers. `losses` is trainer.example_losses() of each held-out source."""


@contextmanager
def never_fatal(what: str) -> Iterator[None]:
    """The report is an extra: whatever goes wrong in it, the run goes on."""
    try:
        yield
    except Exception as error:
        say(f"Could not write the {what} ({type(error).__name__}: {error}). The model is not affected.")
