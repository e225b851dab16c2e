"""The held-out examples that the report shows: answers before and after training, and the highest losses."""

import heapq
import json
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from hf_ext.answers.generate import generate
from hf_ext.data import PreparedData
from hf_ext.outputs.folder import OutputFolder
from hf_ext.report.excerpts import spans
from hf_ext.system.atomic import write_text
from hf_ext.system.console import is_rank_zero, say
from hf_ext.system.errors import RunError
from hf_ext.system.ranks import from_rank_zero, gather, in_lockstep, together

PROMPTS = 3
HIGHEST = 5
CANDIDATES = 16  # of each source's first rows, the shortest become the prompts
TEXT_PROMPT = 48  # tokens, where all of an example is trained
FEWEST_TOKENS, MOST_TOKENS = 6, 256
PROMPT_TOKENS_EACH = 16  # reading this many costs about as much as writing one


@dataclass(frozen=True)
class Prompt:
    source: str
    ids: list[int]
    reference: list[int]


class Samples(TrainerCallback):
    """Writes samples.json. Every rank takes part, because a sharded model needs them all."""

    def __init__(self, trainer: Any, tokenizer: Any, data: PreparedData, folder: OutputFolder) -> None:
        self.trainer, self.tokenizer, self.data, self.folder = trainer, tokenizer, data, folder
        self.prompts: list[Prompt] = []
        self.before: list[dict[str, Any]] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with _on_all_ranks("sample answers"):
            prompts = choose_prompts(self.data.eval, PROMPT_TOKENS_EACH * answer_budget(state.max_steps))
            # What is kept here decides later gathers, so all ranks keep it or none.
            self.prompts = from_rank_zero(prompts)
            if state.global_step == 0:
                self.before = from_rank_zero(self._answers())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Until now the folder may have been an earlier run's.
        if self.before is not None and self.trainer.records.owns_folder:
            with _on_all_ranks("sample answers"):
                self._save(before=self.before)
            self.before = None

    def finish(self, losses: Mapping[str, Sequence[Any]]) -> None:
        """Add the trained model's side. `losses` has trainer.example_losses() of each held-out source."""
        with _on_all_ranks("highest losses"):
            self._save(highest_loss=self._highest(losses))
        with _on_all_ranks("sample answers"):
            self._save(after=self._answers())

    def _highest(self, losses: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
        means = (
            (loss.loss_sum / loss.labelled, source, index)
            for source, found in losses.items()
            for index, loss in enumerate(found)
            if loss.labelled
        )
        return [
            {
                "source": source,
                "loss": mean,
                "spans": [asdict(span) for span in spans(self.data.eval[source][index], self.tokenizer)],
            }
            for mean, source, index in heapq.nlargest(HIGHEST, means)
        ]

    def _answers(self) -> list[dict[str, Any]]:
        if not self.prompts:
            return []
        prompts, pad = [prompt.ids for prompt in self.prompts], self.tokenizer.pad_token_id
        stops = [stop for stop in (*self.data.stop_token_ids, self.tokenizer.eos_token_id) if stop is not None]
        limit = answer_limit(self.prompts, self.trainer.state.max_steps, self.data.summary.max_length)
        sharded = self.trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled()
        gather(None)  # A rank that has failed by now says so here, while the others can still hear it.
        with in_lockstep(sharded), evaluating(self.trainer.model), self.trainer.accelerator.autocast():
            # Ranks that stopped at different tokens would leave the others waiting for their shards.
            answers = generate(self.trainer.model, prompts, limit, stops=stops, pad=pad, synced_gpus=sharded)
        return [{"text": self.tokenizer.decode(answer.ids), "cut": answer.cut} for answer in answers]

    def _save(self, **parts: Any) -> None:
        if not is_rank_zero() or not self.prompts:
            return
        prompts = [
            {
                "source": prompt.source,
                "prompt": self.tokenizer.decode(prompt.ids),
                "reference": self.tokenizer.decode(prompt.reference, skip_special_tokens=True),
            }
            for prompt in self.prompts
        ]
        path = self.folder.samples
        saved = json.loads(path.read_bytes()) if path.exists() and "before" not in parts else {}
        write_text(path, json.dumps(saved | {"prompts": prompts} | parts, indent=2, ensure_ascii=False))


def choose_prompts(held_out: Mapping[str, Any], tokens: int) -> list[Prompt]:
    """Short examples from each source in turn, up to their first answer: as many as fit `tokens`, or one."""
    ranked = []
    for source, dataset in held_out.items():
        rows = sorted(dataset.take(min(CANDIDATES, len(dataset))), key=lambda row: row["length"])
        ranked += [(rank, _prompt(source, row)) for rank, row in enumerate(rows)]
    prompts = [prompt for _, prompt in sorted(ranked, key=lambda pair: pair[0])[:PROMPTS]]
    while len(prompts) > 1 and len(prompts) * max(len(prompt.ids) for prompt in prompts) > tokens:
        prompts.pop()
    return prompts


def _prompt(source: str, row: Mapping[str, Any]) -> Prompt:
    ids, labels = row["input_ids"], row["labels"]
    start = next(i for i, label in enumerate(labels) if label != -100)
    if start <= 1:  # plain text: the model continues its opening
        start = max(1, min(TEXT_PROMPT, len(ids) // 2))
    return Prompt(source, ids[:start], list(takewhile(lambda label: label != -100, labels[start:])))


def answer_limit(prompts: list[Prompt], steps: int, max_length: int) -> int:
    useful = max(len(prompt.reference) for prompt in prompts) * 5 // 4 + FEWEST_TOKENS
    return min(answer_budget(steps), useful, max_length - max(len(prompt.ids) for prompt in prompts))


def answer_budget(steps: int) -> int:
    """The most tokens in an answer. Each is a forward pass, and a trial of a few steps must not wait for hundreds."""
    return min(max(steps * steps // 64, FEWEST_TOKENS), MOST_TOKENS)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode, after which the model and the random state are as they were."""
    modes = [(module, module.training) for module in model.modules()]
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        model.eval()
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training
                if hasattr(module, "reshard"):  # FSDP2 keeps its root's weights gathered after a forward pass
                    module.reshard()


@contextmanager
def never_fatal(what: str) -> Iterator[None]:
    """The report is an extra: whatever goes wrong in it, the run goes on."""
    try:
        yield
    except Exception as error:
        say(error if isinstance(error, _NotWritten) else _not_written(what, error))


@contextmanager
def _on_all_ranks(what: str) -> Iterator[None]:
    with never_fatal(what), together(partial(_not_written, what)):
        yield


class _NotWritten(Exception):
    pass


def _not_written(what: str, error: Exception) -> _NotWritten:
    """Anything but a refusal, or a lack of disk or memory, is a bug and shows its traceback."""
    message = f"Could not write the {what} ({type(error).__name__}: {error}). The model is not affected."
    known = isinstance(error, RunError | OSError | torch.OutOfMemoryError)
    return _NotWritten(message if known else f"{''.join(traceback.format_exception(error))}{message}")
