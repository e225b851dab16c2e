import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_ext.data.words import WordTokenizer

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
]
GPT4 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(BITS, k=rng.randint(1, 30))) for _ in range(count)]


def build(kind):
    bpe = Tokenizer(models.BPE())
    own_pattern = kind in ("gpt4 pattern", "tokens of several words")
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space", use_regex=not own_pattern)
    if kind == "gpt4 pattern":
        bpe.normalizer = normalizers.NFC()
        bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(GPT4), "isolated"), bpe.pre_tokenizer])
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(texts(0, 300), trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet))
    bpe.add_special_tokens([AddedToken("<end>", lstrip=kind == "token that strips")])
    bpe.add_tokens(["   "])
    return PreTrainedTokenizerFast(tokenizer_object=bpe)


@pytest.mark.parametrize(
    ("kind", "by_word"),
    [
        ("gpt2", True),
        ("gpt4 pattern", True),
        ("prefix space", True),
        ("tokens of several words", False),
        ("token that strips", False),
    ],
)
def test_ids_and_spans_equal_the_tokenizers_own(kind, by_word):
    tokenizer, rng = build(kind), random.Random(0)
    words = WordTokenizer(tokenizer)
    for encoded in words.encode(texts(1, 1000)):
        own = tokenizer(encoded.text, return_offsets_mapping=True)
        assert encoded.ids.tolist() == own["input_ids"]
        start, end = sorted(rng.sample(range(len(encoded.text) + 1), 2))
        (found,) = words.overlapping(encoded, [(start, end)])
        overlap = [i for i, (left, right) in enumerate(own["offset_mapping"]) if left < end and right > start]
        assert list(range(found.start, found.stop)) == overlap
    assert bool(words.known) == by_word


def test_truncation_left_on_the_tokenizer_cuts_nothing(tokenizer):
    whole = tokenizer("zq" * 20)["input_ids"]
    words = WordTokenizer(tokenizer)
    tokenizer("a", truncation=True, max_length=2, padding="max_length")
    assert words.encode(["zq" * 20])[0].ids.tolist() == whole
