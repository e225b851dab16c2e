"""Which prompts are answered together, and the keys that they share: a common start, or a whole prompt."""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_ext.step.parts import rope_limit
from hf_ext.system.attributes import replaced

MOST_ON_CPU, MOST_ON_GPU = 64, 256  # rows
FREE_PADDING = 1024  # tokens, which cost about as much as the passes of one more batch
WRONG_IN_BATCHES = ("recurrent_gemma", "rwkv")  # Their answers depend on the batch in transformers too.
_PROMPT, _NOBODY, _FILLER = -1, -2, -3
_NAME = "hf_ext_branches"


class Batches:
    """`cache_of` reads some tokens and returns their cache."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], limit: int, cache_of: Callable[..., Any]) -> None:
        self.prompts, self.limit, self.config = prompts, limit, model.config.get_text_config()
        most = MOST_ON_CPU if model.device.type == "cpu" else MOST_ON_GPU
        self.rows = 1 if self.config.model_type in WRONG_IN_BATCHES else min(most, len(prompts))
        switch = rope_limit(self.config)  # One row past it changes the frequencies of its whole batch.
        if self.config.model_type == "gpt_neo":  # Its mask is as wide as its context, padding and all.
            switch = self.config.max_position_embeddings
        if getattr(self.config, "attn_temperature_tuning", False):  # Llama 4 scales by a count that includes padding.
            switch = min(switch, self.config.floor_scale - 1)
        # Without positions, a model may count its padding as text.
        self.widest_padded = switch - limit if "position_ids" in inspect.signature(model.forward).parameters else 0
        cache = cache_of(prompts[0][:1]) if self.rows > 1 else None  # It shows what a row holds.
        self.shared, self.layers = 0, getattr(cache, "layers", [])
        self.drops_rows = type(cache) is DynamicCache  # or repeats them
        # A recurrent state cannot be moved behind padding.
        if self.drops_rows and set(map(type, self.layers)) <= {DynamicLayer, DynamicSlidingWindowLayer}:
            windows = [layer.sliding_window for layer in self.layers if layer.is_sliding]
            prefix = commonprefix(prompts)[: min([*map(len, prompts), *windows]) - 1]
            if len(prefix) > 1 and max(map(len, prompts)) + limit <= switch:
                self.shared, self.layers = len(prefix), cache_of(prefix).layers

    def within(self, room: int) -> Iterator[list[int]]:
        """The prompts' indices, longest first, in batches of like lengths that take at most half of `room` bytes."""
        order = deque(sorted((-len(ids), index) for index, ids in enumerate(self.prompts)))
        while order:
            batch: list[int] = []
            width, left = -order[0][0], room // 2
            padding = FREE_PADDING if width <= self.widest_padded else 0
            while order and len(batch) < self.rows:
                prompt = self.prompts[order[0][1]]
                read = not (batch and self.drops_rows and prompt == self.prompts[batch[-1]])
                padding, left = padding - read * (width - len(prompt)), left - self._row_bytes(width, read)
                if batch and min(padding, left) < 0:
                    break
                batch.append(order.popleft()[1])
            yield batch

    def fill(self, cache: Any, prompts: list[list[int]]) -> int:
        """Put the shared prefix into the empty cache of a left-padded batch, and return how many columns it fills.

        A row's padding pushes the end of its prefix past those columns, so that much of it is read again.
        """
        padding = torch.tensor([len(prompts[0]) - len(ids) for ids in prompts])
        places = (torch.arange(self.shared) - padding[:, None]).clamp(min=0)  # [rows, columns]
        for number, layer in enumerate(self.layers):
            if self.shared and layer.is_initialized:
                cache.update(*(held[0][:, places].transpose(0, 1) for held in (layer.keys, layer.values)), number)
        return self.shared

    def _row_bytes(self, width: int, read: bool) -> int:
        """Its cache, its logits, and one layer's activations if the prompt is `read` for it."""
        keyed = [layer for layer in self.layers if getattr(layer, "keys", None) is not None]
        token = sum(layer.keys.nbytes + layer.values.nbytes for layer in keyed) // max(self.shared, 1)
        states = [state for layer in self.layers for state in getattr(layer, "recurrent_states", {}).values()]
        sizes = [state.nbytes for state in states if state is not None]
        attention = 8 * getattr(self.config, "num_attention_heads", 0) * width
        active = 128 * self.config.hidden_size + attention + max(sizes, default=0)
        reading = active * (width - self.shared if read else 1)
        return token * (width + self.limit) + sum(sizes) + 16 * self.config.vocab_size + reading


class Branches:
    """Several answers to a prompt in one row of the cache, so that each pass reads the prompt's keys once.

    A pass adds a token of each answer to its prompt's row. A mask shows it the prompt and its own answer.
    """

    def __init__(self, model: Any, inputs: dict[str, Any], lengths: list[int], sources: list[int]) -> None:
        """`inputs` are as reading the prompts left them. `sources` holds the number of each answer's prompt."""
        self.model, self.cache, self.sources = model, inputs["cache"], sources
        self.prompts, self.positions = [*range(len(lengths))], torch.tensor(lengths, device=model.device)[:, None]
        padding = torch.arange(max(lengths), device=model.device) < max(lengths) - self.positions
        self.owners = torch.where(padding, _NOBODY, _PROMPT)  # [prompts, keys]

    @staticmethod
    def suit(model: Any, inputs: dict[str, Any], width: int, limit: int, sources: list[int]) -> bool:
        """Every token is also compared with the other answers' keys, which pays only while the prompt is long."""
        most = max(map(sources.count, set(sources)))
        plain = all(type(layer) is DynamicLayer for layer in inputs["cache"].layers)
        masks = model._supports_attention_backend and model.config.get_text_config()._attn_implementation == "sdpa"
        return plain and masks and getattr(inputs.get("position_ids"), "ndim", 0) == 2 and most * limit <= 8 * width

    def logits(self, rows: list[int], tokens: Tensor) -> Tensor:
        """After `tokens` [rows], of the answers with these numbers."""
        places = defaultdict(list)
        for place, row in enumerate(rows):
            places[self.sources[row]].append(place)
        prompts, width = sorted(places), max(map(len, places.values()))
        if prompts != self.prompts:
            kept = tokens.new_tensor([self.prompts.index(prompt) for prompt in prompts])
            self.cache.reorder_cache(kept)
            self.prompts, self.owners, self.positions = prompts, self.owners[kept], self.positions[kept]
        grid = tokens.new_tensor([places[prompt] + [-1] * (width - len(places[prompt])) for prompt in prompts])
        writers = tokens.new_tensor([*rows, _FILLER])[grid]
        self.owners = torch.cat([self.owners, writers], 1)
        keys = self.owners[:, None, None]
        mask = (keys == writers[:, None, :, None]) | (keys == _PROMPT)
        positions, self.positions = self.positions.expand_as(grid), self.positions + 1
        inputs = {"input_ids": tokens[grid], "attention_mask": mask, "position_ids": positions, "cache": self.cache}
        with replaced((self.model.config.get_text_config(), "_attn_implementation_internal", _NAME)):
            logits = self.model(**inputs, use_cache=True).logits.flatten(0, 1)
        return logits[grid.flatten().argsort()[-len(rows) :]]


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any) -> Any:
    """Heads that share keys go in as more tokens of one head. Under a mask, transformers would copy the keys."""
    if attention_mask.shape[1] > 1 or kwargs.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    rows, heads, tokens, width = query.shape
    sharing = heads // key.shape[1]
    query, mask = query.reshape(rows, -1, sharing * tokens, width), attention_mask.repeat(1, 1, sharing, 1)
    out = sdpa_attention_forward(nn.Identity(), query, key, value, mask, **kwargs)[0]
    return out.unflatten(1, (sharing, tokens)).permute(0, 2, 3, 1, 4).flatten(2, 3), None


AttentionInterface.register(_NAME, _attention)
