"""A tokenized example as text to read, with its trained parts told apart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from hf_ext.data.pairs import answers_of


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool
    bad: bool = False  # an answer that is trained against


def spans(row: Mapping[str, Any], tokenizer: Any) -> list[Span]:
    """The example's runs of trained and untrained tokens, special tokens included. A rejected answer comes last."""
    found, end, before = [], 0, ""
    for trained, run in groupby(row["labels"], key=lambda label: label != -100):
        end += len(list(run))
        # Decoded alone, a run would lose its leading space to a SentencePiece decoder.
        text = tokenizer.decode(row["input_ids"][:end], clean_up_tokenization_spaces=False)
        found.append(Span(text[len(before) :], bool(trained), bool(trained) and not row.get("desirable", True)))
        before = text
    return found + [replace(spans(rejected, tokenizer)[-1], bad=True) for rejected in answers_of(row)[1:]]


def shorten(text: str, limit: int) -> str:
    """Both ends of a long text: they are where a template or a mask goes wrong."""
    if len(text) <= limit + 40:
        return text
    return f"{text[: limit // 2]} … {len(text) - limit:,} characters … {text[-(limit // 2) :]}"
