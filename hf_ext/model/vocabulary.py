"""New tokens and their embedding rows, rows that pretraining never reached, and the tokens that stop generation."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx

from hf_ext.system.errors import UserError

ROWS_AT_ONCE = 4096
# As shares of the typical distance between a row and the mean of all rows.
ZERO_NORM = 0.01
DUPLICATE_DISTANCE = 0.1  # SmolLM2-135M has <|im_end|> at 0.02 before instruction tuning, and at 0.2 after


def add_tokens(tokenizer: Any, tokens: Sequence[str], key: str, special: bool = False) -> None:
    """Add those that the recipe's `key` asks for, and refuse one that would not decode as it is written.

    A decoder takes some characters for its own code: a byte-level one reads "ø" as a byte, and SentencePiece's "▁" as
    a space. Most tokenizer classes build their decoder anew when they are loaded, so mending it would not last.
    """
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens(list(tokens), special_tokens=special)
    for token in (token for token in tokens if token and token not in known):
        # Twice, since a decoder may strip the first token's space.
        ids = [tokenizer.convert_tokens_to_ids(token)] * 2
        if not tokenizer.decode(ids, clean_up_tokenization_spaces=False).endswith(token):
            raise UserError(
                f'{key}: this tokenizer would decode a token "{token}" as "{tokenizer.decode(ids[:1])}". Spell the '
                "token in plain ASCII, or leave it out: text needs no token of its own to be learned."
            )


def token_tables(model: Any) -> list[torch.nn.Module]:
    """The input embedding and, unless it is tied to that, the head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [embedding] if head.weight is embedding.weight else [embedding, head]


def extend_vocabulary(model: Any, tokenizer: Any, known: int) -> list[int]:
    """Start the rows of the ids from `known` on at the mean of the others, and return those ids. No table shrinks."""
    rows = model.get_input_embeddings().num_embeddings
    known = min(rows, known)
    if len(tokenizer) > rows:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if len(tokenizer) > known:
        for parameter in (p for table in token_tables(model) for p in table.parameters()):
            with gather_params_ctx(parameter), torch.no_grad():
                total = sum(chunk.float().sum(0) for chunk in parameter[:known].split(ROWS_AT_ONCE))
                parameter[known : len(tokenizer)] = total / known
    return list(range(known, len(tokenizer)))


def untrained_tokens(model: Any, token_ids: Iterable[int]) -> list[int]:
    """Those whose embedding or head row is zero or all but equal to another: the model cannot read or write them.

    Base models often reserve their chat tokens like this. An adapter that left them frozen would never stop.
    """
    ids = sorted(set(token_ids))
    untrained: set[int] = set()
    for table in token_tables(model) if ids else []:
        with gather_params_ctx(table.weight, modifier_rank=None), torch.no_grad():
            if not table.weight.is_meta:
                untrained.update(i for i, blank in zip(ids, _blank_rows(table.weight, ids), strict=True) if blank)
    return sorted(untrained)


def without_spare_copies(keys: Iterable[str]) -> list[str]:
    """Of an adapter's unexpected keys, those that matter.

    Once the vocabulary has grown, PEFT saves a table in `modules_to_save` under two names, and loads it by one.
    """
    return [key for key in keys if not key.endswith((".modules_to_save.weight", ".modules_to_save.bias"))]


def stop_on(model: Any, tokenizer: Any, stop_token_ids: Sequence[int]) -> None:
    """Make plain `generate` stop at the tokens that end a trained answer, as well as where it stopped before."""
    generation = model.generation_config
    before = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    ids = [i for i in dict.fromkeys([*stop_token_ids, tokenizer.eos_token_id, *before]) if i is not None]
    generation.eos_token_id = ids or None
    generation.pad_token_id = tokenizer.pad_token_id


def _blank_rows(table: torch.Tensor, ids: list[int]) -> list[bool]:
    spread_sample = table[:: max(1, len(table) // ROWS_AT_ONCE)].float()
    centre = spread_sample.mean(0)
    spread = (spread_sample - centre).norm(dim=1).median()
    rows = table[ids].float()
    chunks = (chunk.float() - centre for chunk in table.split(ROWS_AT_ONCE))
    # [ids, vocabulary]
    distances = torch.cat([torch.cdist(rows - centre, c, compute_mode="use_mm_for_euclid_dist") for c in chunks], dim=1)
    distances[range(len(ids)), ids] = torch.inf
    return ((rows.norm(dim=1) < ZERO_NORM * spread) | (distances.amin(1) < DUPLICATE_DISTANCE * spread)).tolist()
