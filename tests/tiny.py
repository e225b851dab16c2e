"""Tiny models, a tokenizer and chats, all made offline."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB = 384
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "the", "near", "river", "hill"]
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def tiny_chats(count, seed=0):
    """Rows of very unequal length whose answer is the question reversed."""
    rng = random.Random(seed)
    questions = [rng.choices(WORDS, k=rng.choice([2, 3, 5, 20])) + [str(i)] for i in range(count)]
    return [
        {"messages": [{"role": "user", "content": " ".join(q)}, {"role": "assistant", "content": " ".join(q[::-1])}]}
        for q in questions
    ]


def tiny_tokenizer():
    """Byte-level BPE with a ChatML template: pad is 0, <|im_start|> 1 and <|im_end|> (EOS) 2."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([" ".join(WORDS), "system user assistant", *WORDS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=CHATML
    )


def tiny_model(model_type="llama", seed=0, **settings):
    """A two-layer fp32 causal LM of any architecture, the same for the same seed."""
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**SHAPE, **settings}))
