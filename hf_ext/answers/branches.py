"""Several answers to a prompt in one row of the cache, so that each pass reads the prompt's keys once."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_ext.system.attributes import replaced

_PROMPT, _NOBODY, _FILLER = -1, -2, -3
_NAME = "hf_ext_branches"


class Branches:
    """A pass adds a token of each answer to its prompt's row. A mask shows it the prompt and its own answer."""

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
