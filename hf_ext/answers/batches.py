"""Which prompts are answered together, and the start that they share."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_ext.step.parts import rope_limit

MOST_ON_CPU, MOST_ON_GPU = 64, 256  # rows
FREE_PADDING = 1024  # tokens, which cost about as much as the passes of one more batch
WRONG_IN_BATCHES = ("recurrent_gemma", "rwkv")  # Their answers depend on the batch in transformers too.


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
