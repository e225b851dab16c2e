"""Text to token ids, and character spans to token spans."""

import json
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from tokenizers import models, normalizers

BYTES_KEPT = 40_000_000  # of known words
CALL_CHARS = 50_000  # The tokenizer needs up to 700 bytes for each character that it is given.
OVERLAP_CHARS = 1000
START = "\0"  # begins a text's first word, and no other
# A token ends `step` characters after the one before it, so a word's tokens are the same bytes in any place.
TOKEN = np.dtype([("id", "i4"), ("step", "i4"), ("width", "i4")])
# These give a character the same form wherever it stands, or change only a text's ends.
LOCAL = (normalizers.NFC, normalizers.NFKC, normalizers.Precompiled, normalizers.Prepend, normalizers.Strip)


class Text(NamedTuple):
    ids: np.ndarray
    tokens: np.ndarray  # of TOKEN


class WordTokenizer:
    """The tokenizer's own ids, found with one look-up a word where its vocabulary allows that.

    Most of a tokenizer's time goes into splitting text that it has split before. Where no token runs from a character
    into a space, a newline or a number, a word may end there, and has the same ids wherever it stands.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.backend = tokenizer.backend_tokenizer
        self.added = self.backend.get_added_tokens_decoder()
        self.known: dict[str, bytes] = {}
        self.size = 0
        ends = self._word_ends()
        # A word is tokenized after this character, since many tokenizers treat the start of a text differently.
        self.anchor = max(set(string.ascii_letters).intersection(ends.get(" ", "")), default="")
        cuts = {start: re.escape("".join(own)) for start, own in ends.items() if self.anchor in own}
        inner, rest = "|".join(f"(?<![{own}])[{start}]" for start, own in cuts.items()), f"[^{''.join(cuts)}]*+"
        self.word = re.compile(f"(?s).{rest}(?:(?:{inner}){rest})*+") if cuts else None

    def _word_ends(self) -> dict[str, set[str]]:
        """For the characters that may start a word, those after which they do. Empty if texts must be seen whole."""
        model, splitter = self.backend.model, self.backend.pre_tokenizer
        is_bpe = isinstance(model, models.BPE) and not (model.end_of_word_suffix or model.continuing_subword_prefix)
        # Other models look at all that they are given: Unigram settles a tie by the rounding of a running sum.
        if not _is_local(self.backend.normalizer) or not (
            is_bpe or (splitter and splitter.pre_tokenize_str("a b")[1:])
        ):
            return {}
        learned = re.sub("<0x..>", "", "\0".join(self.backend.get_vocab(with_added_tokens=False)))
        # What follows an added token is tokenized as a new text, or loses its spaces to the token.
        tokens = "\0".join([learned, *(token.content + " " for token in self.added.values())])
        # Ġ, ▁ and Ċ are a space and a newline in the byte-level and SentencePiece alphabets.
        ends = set(string.ascii_letters + string.digits + string.punctuation) - _before("[ Ġ▁]", tokens)
        if not is_bpe or any(token.single_word for token in self.added.values()):
            return {" ": ends}
        line_ends = ends - _before("[\nĊ]", tokens)
        if _before("Ċ", learned):  # The pre-tokenizer keeps a newline with the punctuation before it.
            line_ends -= set(string.punctuation)
        return {" ": ends, "\n": line_ends, "0-9": ends - set(string.digits) - _before("[0-9]", tokens)}

    def encode(self, texts: list[str]) -> list[Text]:
        with _bare(self.backend):
            if self.word and texts:
                # A pre-tokenizer's pattern could look across a space, so a sample of every batch is compared.
                sample = texts[0][:10_000]
                if self._by_word([sample])[0].ids.tolist() != self.backend.encode(sample).ids:
                    self.word = None
            return self._by_word(texts)

    def _by_word(self, texts: list[str]) -> list[Text]:
        if self.size > BYTES_KEPT:
            self.known, self.size = {}, 0
        split = [self.word.findall(START + text) if self.word else [START + text] for text in texts]
        new = list(set().union(*split).difference(self.known))
        framed = [word[1:] if word[0] == START else self.anchor + word for word in new]
        anchor = len(self.backend.encode(self.anchor)) * TOKEN.itemsize
        found = list(self._tokenized(framed))
        self.known.update(
            {w: tokens if w[0] == START else tokens[anchor:] for w, tokens in zip(new, found, strict=True)}
        )
        self.size += sum(map(len, found)) + 150 * len(new)  # with Python's own share
        tables = [np.frombuffer(b"".join(map(self.known.__getitem__, words)), TOKEN) for words in split]
        return [Text(table["id"].copy(), table) for table in tables]

    def _tokenized(self, texts: list[str]) -> Iterator[bytes]:
        reached, at = np.cumsum([0, *map(len, texts)]), 0
        while at < len(texts):
            fitting = int(reached.searchsorted(reached[at] + CALL_CHARS, "right")) - 1
            yield from self._call(texts[at:fitting]) if fitting > at else [b"".join(self._stitched(texts[at]))]
            at = max(fitting, at + 1)

    def _call(self, texts: list[str]) -> list[bytes]:
        encodings = self.backend.encode_batch(texts)
        bounds = np.array([0, *accumulate(map(len, encodings))])
        offsets = chain.from_iterable(chain.from_iterable(encoding.offsets for encoding in encodings))
        starts, ends = np.fromiter(offsets, np.int32).reshape(-1, 2).T
        filled = bounds[1:] > bounds[:-1]
        ends[bounds[1:][filled] - 1] = np.fromiter(map(len, texts), np.int32)[filled]  # The steps add up to the text.
        table = np.empty(len(ends), TOKEN)
        table["id"] = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32)
        table["step"], table["width"] = np.diff(ends, prepend=0), ends - starts
        table["step"][bounds[:-1][filled]] = ends[bounds[:-1][filled]]
        packed = table.tobytes()
        return [packed[start:end] for start, end in pairwise((bounds * TOKEN.itemsize).tolist())]

    def _stitched(self, text: str) -> Iterator[bytes]:
        """A long text's tokens, from overlapping windows that are joined where both give the same tokens."""

        def window(start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
            tokens = np.frombuffer(self._call([text[start:end]])[0], TOKEN)
            return tokens, start + tokens["step"].cumsum() - tokens["width"]

        def between(tokens: np.ndarray, starts: np.ndarray, low: int, high: int) -> tuple[bytes, bytes]:
            inside = (low <= starts) & (starts < high)
            return tokens[inside].tobytes(), starts[inside].tobytes()

        start, end, done = 0, CALL_CHARS, 0
        current = window(start, end)
        while end < len(text):
            # Begun at a token, the next window keeps in step through a run of digits or of one character.
            restart = int(current[1].max(initial=start, where=current[1] <= end - OVERLAP_CHARS))
            following = window(restart, end + CALL_CHARS)
            low, high = end - OVERLAP_CHARS * 2 // 3, end - OVERLAP_CHARS // 3
            shared = between(*current, low, high)
            if all(shared) and shared == between(*following, low, high):
                yield between(*current, done, low)[0]
                current, start, end, done = following, restart, end + CALL_CHARS, low
            else:
                end += end - start
                current = window(start, end)
        yield between(*current, done, len(text) + 1)[0]

    def overlapping(self, encoded: Text, spans: list[tuple[int, int]]) -> Iterator[slice]:
        """For each span of characters, the tokens that cover any part of it."""
        ids, tokens = encoded
        ends = np.add.accumulate(tokens["step"], dtype=np.int64)
        starts = ends - tokens["width"]
        for start, end in spans:
            first = ends.searchsorted(start, "right")
            if starts[first] < start and (token := self.added.get(ids[first])) and token.rstrip:
                first += 1  # A header token that swallows the whitespace after it.
            yield slice(first, starts.searchsorted(end))


def _before(pattern: str, tokens: str) -> set[str]:
    return set(re.findall(f"([!-~]){pattern}", tokens))


def _is_local(normalizer: Any) -> bool:
    if isinstance(normalizer, normalizers.Sequence):
        return all(_is_local(normalizer[i]) for i in range(len(normalizer)))
    if isinstance(normalizer, normalizers.Replace):
        rule = json.loads(normalizer.__getstate__())
        return rule["pattern"] in ({"String": " "}, {"Regex": " {2,}"}) and rule["content"] in (" ", "▁")
    return normalizer is None or isinstance(normalizer, LOCAL)


@contextmanager
def _bare(backend: Any) -> Iterator[None]:
    """Without the post-processor, which adds tokens and trims the spaces from offsets."""
    # transformers leaves these set from one call to the next.
    backend.no_padding()
    backend.no_truncation()
    processor, backend.post_processor = backend.post_processor, None
    try:
        yield
    finally:
        backend.post_processor = processor
