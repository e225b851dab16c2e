"""Text to token ids, and character spans to token spans."""

import bisect
import re
import unicodedata
from array import array
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from tokenizers import decoders, models, normalizers

# A text falls into these wherever a space follows a printable ASCII character.
WORD = re.compile(r" *[^ ]+(?:(?<![!-~]) +[^ ]*)*+| +")
WORDS_KEPT = 200_000
LONGEST_KEPT = 200


class Text(NamedTuple):
    text: str
    ids: np.ndarray
    encoding: Any = None  # the tokenizer's own result, where it has offsets


class WordTokenizer:
    """The tokenizer's own ids, found with one look-up a word where its vocabulary allows that.

    Most of a tokenizer's time goes into splitting text that it has split before. In a byte-level BPE vocabulary with
    no token that runs from a word into the next space, a word has the same ids wherever it stands.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.backend = tokenizer.backend_tokenizer
        self.added = self.backend.get_added_tokens_decoder()
        self.known: dict[str, bytes] = {}
        self.token_bytes = self._token_bytes()

    def _token_bytes(self) -> np.ndarray | None:
        """The size of each token, or None if this vocabulary has to see whole texts."""
        backend = self.backend
        if not (
            isinstance(backend.model, models.BPE)
            and isinstance(backend.decoder, decoders.ByteLevel)
            and isinstance(backend.normalizer, normalizers.NFC | None)
        ):
            return None
        if any(t.lstrip or t.rstrip or t.single_word or re.search("[!-~] ", t.content) for t in self.added.values()):
            return None
        tokens = [backend.id_to_token(number) or "" for number in range(max(backend.get_vocab().values()) + 1)]
        if re.search("[!-~]Ġ", "\n".join(tokens)):  # Ġ is the byte-level alphabet's space.
            return None
        sizes = np.fromiter(map(len, tokens), np.int64)
        sizes[list(self.added)] = [len(token.content.encode()) for token in self.added.values()]
        return sizes

    def encode(self, texts: list[str]) -> list[Text]:
        # transformers leaves these set from one call to the next.
        self.backend.no_padding()
        self.backend.no_truncation()
        if self.token_bytes is not None and texts:
            encoded = self._by_word(texts)
            # A pre-tokenizer's pattern could look across a space, so a sample of every batch is compared.
            sample = texts[0][:10_000]
            if self._by_word([sample])[0].ids.tolist() == self.backend.encode(sample, add_special_tokens=False).ids:
                return encoded
            self.token_bytes = None
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        return [Text(text, np.array(e.ids, np.int32), e) for text, e in zip(texts, encodings, strict=True)]

    def _by_word(self, texts: list[str]) -> list[Text]:
        if len(self.known) > WORDS_KEPT:
            self.known.clear()
        split = [WORD.findall(text) for text in texts]
        new = list(set().union(*split).difference(self.known))
        for word, encoding in zip(new, self.backend.encode_batch_fast(new, add_special_tokens=False), strict=True):
            self.known[word] = array("i", encoding.ids).tobytes()
        ids = [np.frombuffer(b"".join(map(self.known.__getitem__, words)), np.int32) for words in split]
        for word in new:
            if len(word) > LONGEST_KEPT:
                del self.known[word]
        return [Text(*pair) for pair in zip(texts, ids, strict=True)]

    def overlapping(self, encoded: Text, spans: list[tuple[int, int]]) -> Iterator[slice]:
        """For each span of characters, the tokens that cover any part of it."""
        text, ids, encoding = encoded
        if encoding is None and self.token_bytes is not None:
            ends = self.token_bytes[ids].cumsum()
            pieces = pairwise([0, *chain.from_iterable(spans), len(text)])
            *bounds, size = accumulate(len(text[start:end].encode()) for start, end in pieces)
            if ends[-1] == size and unicodedata.is_normalized("NFC", text):  # Else the tokenizer changed the text.
                for start, end in zip(bounds[::2], bounds[1::2], strict=True):
                    yield slice(ends.searchsorted(start, "right"), ends.searchsorted(end) + 1)
                return
        offsets = (encoding or self.backend.encode(text, add_special_tokens=False)).offsets
        for start, end in spans:
            first = bisect.bisect_right(offsets, start, key=itemgetter(1))
            if offsets[first][0] < start and (token := self.added.get(ids[first])) and token.rstrip:
                first += 1  # A header token that swallows the whitespace after it.
            yield slice(first, bisect.bisect_left(offsets, end, key=itemgetter(0)))
