"""Adding tokens to a vocabulary."""

from collections.abc import Sequence
from typing import Any

from hf_ext.system.errors import UserError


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
