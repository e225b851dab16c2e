import json
import random
from functools import cache
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hf_ext.data.words import CALL_CHARS, WordTokenizer

BITS = [
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\xa0",
    "red",
    "'s",
    "12",
    "345",
    ".",
    "!\n",
    "😀",
    "中",
    "e\u0301",
    "\u0301",
    "<end>",
    "\0",
    "▁",
]
GPT4 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(BITS, k=rng.randint(1, 30))) for _ in range(count)]


def byte_level(**keys):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False, **keys})


SPACES = normalizers.Replace(" ", "▁")
KINDS = {  # each with its normalizer and pre-tokenizer
    "gpt2": (None, byte_level()),
    "gpt4": (
        normalizers.NFC(),
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(GPT4), "isolated"), byte_level(use_regex=False)]),
    ),
    "prefix space": (None, byte_level(add_prefix_space=True)),
    "token that strips": (None, byte_level()),
    "tokens of several words": (None, byte_level(use_regex=False)),
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None),
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "gemma": (SPACES, None),
    "unigram": (
        normalizers.NFKC(),
        pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]),
    ),
    "normalizer of several words": (normalizers.Replace("red 345 red", "12"), byte_level()),
}


@cache
def build(kind):
    pieces = kind in ("llama2", "mistral", "gemma")
    backend = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE(byte_fallback=pieces))
    backend.normalizer, splitter = KINDS[kind]
    backend.pre_tokenizer = pre_tokenizers.Metaspace() if pieces else splitter  # SentencePiece learns within words.
    if kind == "unigram":
        trainer = trainers.UnigramTrainer(vocab_size=100, unk_token="<unk>", special_tokens=["<unk>"])
    else:
        alphabet = [] if pieces else pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet)
    backend.train_from_iterator(texts(0, 300), trainer)
    backend.pre_tokenizer = splitter
    if pieces:
        state = json.loads(backend.to_str())
        vocabulary = state["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        backend = Tokenizer.from_str(json.dumps(state))
    strips = kind == "token that strips"
    backend.add_special_tokens([AddedToken("<end>", lstrip=strips, rstrip=strips)])
    backend.add_tokens(["   "] if splitter and kind not in ("mistral", "token that strips") else [])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_spans_equal_the_tokenizers_own(kind):
    tokenizer, rng = build(kind), random.Random(0)
    words, samples = WordTokenizer(tokenizer), [*texts(1, 1000), "a red 345 red"]
    for text, encoded in zip(samples, words.encode(samples), strict=True):
        own = tokenizer(text, return_offsets_mapping=True)
        assert encoded.ids.tolist() == own["input_ids"]
        start, end = sorted(rng.sample(range(len(text) + 1), 2))
        overlap = [i for i, (left, right) in enumerate(own["offset_mapping"]) if left < end and right > start]
        if overlap and not (kind == "token that strips" and "<end>" in text):
            (found,) = words.overlapping(encoded, [(start, end)])
            assert list(range(found.start, found.stop)) == overlap
    assert (" red" in words.known) == ("several words" not in kind)


def test_a_token_belongs_to_a_span_that_holds_only_its_space():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(build("gpt2").backend_tokenizer.to_str()))
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    words, before = WordTokenizer(tokenizer), tokenizer.backend_tokenizer.to_str()
    assert list(words.overlapping(words.encode(["red red"])[0], [(0, 4)])) == [slice(0, 2)]
    assert tokenizer.backend_tokenizer.to_str() == before


@pytest.mark.parametrize("kind", ["gpt2", "gpt4", "llama2", "mistral", "unigram"])
def test_a_long_text_without_spaces_is_tokenized_in_windows_and_gives_the_tokens_of_the_whole(kind):
    tokenizer, rng, sizes = build(kind), random.Random(0), []
    # The first two windows end inside a run of digits and a run of one character.
    bits = [bit for bit in BITS if " " not in bit]
    mixed = "".join(rng.choices(bits, k=CALL_CHARS))[: CALL_CHARS - 3001]
    text = mixed + "12345" * 1000 + mixed + "中" * 5000 + mixed
    words = WordTokenizer(tokenizer)
    backend = words.backend
    words.backend = SimpleNamespace(
        **{name: getattr(backend, name) for name in ("no_padding", "no_truncation", "post_processor", "encode")},
        encode_batch=lambda batch: sizes.append(sum(map(len, batch))) or backend.encode_batch(batch),
    )
    (encoded,), own = words.encode([text]), backend.encode(text)
    assert encoded.ids.tolist() == own.ids and max(sizes) <= 2.1 * CALL_CHARS
    (found,) = words.overlapping(encoded, [(70_000, 140_000)])
    overlap = [i for i, (left, right) in enumerate(own.offsets) if left < 140_000 and right > 70_000]
    assert list(range(found.start, found.stop)) == overlap


def test_truncation_left_on_the_tokenizer_cuts_nothing(tokenizer):
    whole = tokenizer("zq" * 20)["input_ids"]
    words = WordTokenizer(tokenizer)
    tokenizer("a", truncation=True, max_length=2, padding="max_length")
    assert words.encode(["zq" * 20])[0].ids.tolist() == whole
