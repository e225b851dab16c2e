"""Token ids in, the model's answer out. Chat, predictions, scores and the report all generate here."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin, StopStringCriteria

from hf_ext.answers.batches import Batches
from hf_ext.answers.branches import Branches
from hf_ext.answers.folding import folded
from hf_ext.model.pretrained import context_length
from hf_ext.step.layers.experts import grouping_experts
from hf_ext.step.memory.budget import Watermark, budget_bytes, spare_bytes
from hf_ext.system.attributes import replaced


@dataclass(frozen=True)
class Answer:
    ids: list[int]  # without the token that ended it
    cut: bool  # by the limit or the end of the context, before the model ended it
    log_probability: float = field(default=0.0, compare=False)  # the model's, of these tokens and the one that ended it
    ending: list[int] = field(default_factory=list, compare=False)  # that token, if there was one


def generate(
    model: Any,
    prompts: Sequence[list[int]],
    limit: int,
    *,
    stops: Sequence[int] = (),
    pad: int | None = None,
    temperature: float = 0.0,
    sampling: Mapping[str, Any] | None = None,
    synced_gpus: bool = False,
    max_memory_MB: int | None = None,
    tokenizer: Any = None,
    streamer: Any = None,
    on_answer: Callable[[int, Answer], None] = lambda index, answer: None,
) -> list[Answer]:
    """Answer each prompt as transformers would answer it alone: greedily, unless there is a `temperature`.

    `stops` default to the model's own, and its stop strings need the `tokenizer`. With `synced_gpus` every rank of a
    sharded model calls this, each with any prompts. A `streamer` takes one prompt. To sample several answers, repeat
    the prompt, which is still read once. `sampling` holds more of GenerationConfig's settings, such as `top_p`.
    """
    config, answers = model.generation_config, {}
    stops = list(stops) or [stop for stop in np.ravel(config.eos_token_id).tolist() if stop is not None]
    ends = StopStringCriteria(tokenizer, config.stop_strings) if tokenizer and config.stop_strings else None
    settings: dict[str, Any] = {"max_new_tokens": limit, "eos_token_id": stops or None, "pad_token_id": pad or 0}
    settings |= {"do_sample": temperature > 0, "temperature": temperature or None, "num_return_sequences": 1}
    settings |= {"num_beams": 1, "use_cache": True, "cache_implementation": None, "stop_strings": None}
    settings |= sampling or {}

    def answer_all(inner: Any, *_: Any, **__: Any) -> None:
        decoder = _Decoder(inner, settings, synced_gpus, ends, streamer)
        watermark = Watermark(budget_bytes(torch.device("cpu"), max_memory_MB if inner.device.type == "cpu" else None))
        batches = Batches(inner, prompts, limit, decoder.cache_of)
        for batch in batches.within(spare_bytes(inner.device, max_memory_MB)):
            for row, answer in decoder.answer([prompts[index] for index in batch], batches):
                answers[batch[row]] = answer
                on_answer(batch[row], answer)
                watermark.check()  # Each number of rows has matmul kernels of its own.
        decoder.wait_for_ranks()

    # The head gets a slice of the last layer's output, for which a CPU would copy its weight once for each row.
    compact = model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    # With a cache, transformers fails on the balancing loss that a config may ask for.
    mixture = replaced((model.config.get_text_config(), "output_router_logits", False), *grouping_experts(model))
    # PEFT and FSDP make a model ready in its `generate`, so all batches run inside one call of that.
    with compact, mixture, nullcontext() if synced_gpus else folded(model, max_memory_MB):
        model.generate(input_ids=torch.tensor([[0]], device=model.device), custom_generate=answer_all, **settings)
    return [answers[index] for index in range(len(prompts))]


@dataclass
class _Decoder:
    """transformers' loop keeps every row until the last has ended. This one drops each as it ends."""

    model: Any
    settings: dict[str, Any]
    synced: bool
    ends: Any
    streamer: Any

    def answer(self, prompts: list[list[int]], batches: Batches) -> Iterator[tuple[int, Answer]]:
        """Yields each row's number and its answer."""
        sources = list(range(len(prompts)))  # for each row, the number of its prompt among those that are read
        if batches.drops_rows:
            numbers: dict[tuple[int, ...], int] = {}
            sources = [numbers.setdefault(tuple(prompt), len(numbers)) for prompt in prompts]
        distinct = [*dict(zip(sources, prompts, strict=True)).values()]
        ids, any_rules, inputs = self._prepared(distinct)
        # Each prompt has its own, such as a repetition penalty, since a batch's would count the padding.
        rules = [self._prepared([prompt])[1] for prompt in distinct] if any_rules else []
        context, stops = context_length(self.model.config) or sys.maxsize, self.settings["eos_token_id"] or []
        rows, width, totals = list(range(len(prompts))), ids.shape[1], torch.zeros(len(prompts), device=ids.device)
        running, limit = set(rows), self.settings["max_new_tokens"]
        if self.streamer:
            self.streamer.put(ids.cpu())
        logits, branches = self._forward(ids, width - batches.fill(inputs.get("cache"), distinct), inputs, True), None
        if len(distinct) < len(prompts):
            ids, logits = ids[sources], logits[sources]
            if Branches.suit(self.model, inputs, width, limit, sources):
                branches = Branches(self.model, inputs, [*map(len, distinct)], sources)
            else:
                _select_rows(inputs, ids.new_tensor(sources))
        while running:
            if ids.shape[1] > width and branches:
                self.model._has_unfinished_sequences(False, self.synced, ids.device)
                logits = branches.logits(rows, ids[:, -1]).to(ids.device, torch.float32)
            elif ids.shape[1] > width:
                logits = self._forward(ids, 1, inputs, first=False)
            scores = logits.clone() if rules else logits
            for source in {sources[row] for row in rows} if rules else ():
                own = [at for at, row in enumerate(rows) if sources[row] == source]
                scores[own] = rules[source](ids[own, width - len(distinct[source]) :], scores[own])
            tokens = _drawn(scores) if self.settings["do_sample"] else scores.max(-1, keepdim=True).indices
            totals += logits.log_softmax(-1).gather(1, tokens)[:, 0]
            ids = torch.cat([ids, tokens], 1)
            if self.streamer:
                self.streamer.put(tokens[0].cpu())
            count = ids.shape[1] - width
            ended = self.ends(ids, None).tolist() if self.ends else [False] * len(rows)
            for at, (row, token) in enumerate(zip(rows, tokens[:, 0].tolist(), strict=True)):
                stopped = token in stops
                full = count >= min(limit, context - len(prompts[row]))
                if row in running and (stopped or ended[at] or full):
                    running.remove(row)
                    written = ids[at, width : width + count - stopped].tolist()
                    yield row, Answer(written, not (stopped or ended[at]), totals[at].item(), [token] * stopped)
            if 0 < len(running) < len(rows) and batches.drops_rows:
                kept = torch.tensor([at for at, row in enumerate(rows) if row in running], device=ids.device)
                rows, ids, totals = sorted(running), ids[kept], totals[kept]
                if not branches:
                    _select_rows(inputs, kept)
        if self.streamer:
            self.streamer.end()

    def cache_of(self, prompt: list[int]) -> Any:
        ids, _, inputs = self._prepared([prompt])
        self._forward(ids, len(prompt), inputs, first=True)
        return inputs.get("cache")

    def wait_for_ranks(self) -> None:
        """A rank that has no more to answer must still lend its shards to each pass of the others."""
        while self.model._has_unfinished_sequences(True, self.synced, self.model.device):
            self.model(input_ids=torch.tensor([[0]], device=self.model.device), use_cache=False)

    def _prepared(self, prompts: list[list[int]]) -> tuple[torch.Tensor, Any, dict[str, Any]]:
        """What transformers would hand its own loop: the padded ids, the logits processors and the other inputs."""

        def handed(_: Any, ids: torch.Tensor, **inputs: Any) -> Any:
            del inputs["stopping_criteria"], inputs["generation_config"]
            return ids, inputs.pop("logits_processor"), inputs

        width, pad = max(map(len, prompts)), self.settings["pad_token_id"]
        ids = torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts], device=self.model.device)
        mask = ids.new_tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts])
        return GenerationMixin.generate(self.model, ids, attention_mask=mask, custom_generate=handed, **self.settings)

    def _forward(self, ids: torch.Tensor, unread: int, inputs: dict[str, Any], first: bool) -> torch.Tensor:
        """The logits [rows, vocabulary] after the last `unread` tokens. `inputs` become those of the next pass."""
        model = self.model
        model._has_unfinished_sequences(False, self.synced, ids.device)
        given = model.prepare_inputs_for_generation(
            ids, next_sequence_length=unread, is_first_iteration=first, **inputs
        )
        outputs = model(**given, return_dict=True)
        inputs |= model._update_model_kwargs_for_generation(outputs, inputs)
        return outputs.logits[:, -1].to(ids.device, torch.float32)


def _drawn(scores: torch.Tensor) -> torch.Tensor:
    """`multinomial` draws a number for each entry of the vocabulary, which on a CPU takes ten times as long."""
    odds = scores.softmax(-1)
    if not odds.is_cpu or odds[:, 0].isnan().any():  # It also refuses what is no distribution.
        return odds.multinomial(1)
    sums = odds.double().cumsum(1)
    return torch.searchsorted(sums, torch.rand_like(sums[:, -1:]) * sums[:, -1:], right=True)


def _select_rows(inputs: dict[str, Any], rows: torch.Tensor) -> None:
    inputs["cache"].reorder_cache(rows)
    for name in ("attention_mask", "position_ids"):  # [..., rows, tokens]
        if inputs.get(name) is not None:
            inputs[name] = inputs[name].index_select(-2, rows)
