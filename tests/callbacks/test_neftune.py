import copy
import itertools
import math
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq

import hf_ext
from hf_ext.callbacks import NEFTuneCallback
from hf_ext.callbacks.neftune import count_by_example
from tests.callbacks.stock import TRAINERS, At, stock_trainer, token_rows
from tests.tiny import tiny_model, tiny_tokenizer

ALPHA, WIDTH = 5.0, 64


def watch(embedding, seen):
    """Record (ids, noise) of each call. This hook must come after the callback's."""

    def record(module, args, output):
        seen.append((args[0], (output - module.forward(args[0])).detach()))

    embedding.register_forward_hook(record)


def noise_of(model, **batch):
    seen = []
    NEFTuneCallback(ALPHA).on_train_begin(None, None, None, model=model.train())
    watch(model.get_input_embeddings(), seen)
    torch.manual_seed(0)
    with torch.no_grad():
        model(**batch, use_cache=False)
    return seen[0][1]


def assert_scaled_for(noise, length):
    bound = ALPHA / math.sqrt(length * WIDTH)
    assert len(noise) == length
    assert 0.95 * bound < noise.abs().max() <= bound * 1.001
    assert noise.norm() == pytest.approx(ALPHA / math.sqrt(3), rel=0.12)


def padded(left):
    mask = (torch.arange(2048) < 32).long()[None]
    return {"attention_mask": mask.flip(1) if left else mask}


@pytest.mark.parametrize(
    "width, start, batch",
    [
        (32, 0, {}),
        (2048, 0, padded(left=False)),
        (2048, 2016, padded(left=True)),
        (2048, 500, {"position_ids": torch.cat([torch.arange(n) for n in (500, 32, 1516)])[None]}),
    ],
    ids=["alone", "padded", "left-padded", "packed"],
)
def test_a_32_token_example_gets_the_same_noise_scale_however_it_is_batched(width, start, batch):
    noise = noise_of(tiny_model(num_hidden_layers=1), input_ids=torch.full((1, width), 5), **batch)[0]
    assert_scaled_for(noise[start : start + 32], 32)
    if "attention_mask" in batch:
        assert not noise[batch["attention_mask"][0] == 0].any()


@pytest.mark.parametrize("model_type", ["gpt2", "opt", "gpt_neox", "gemma2"])
@pytest.mark.parametrize("wrapped", [{}, {"trainable_token_indices": [5]}], ids=["lora", "token-rows"])
def test_the_embedding_that_really_runs_is_noised(model_type, wrapped):
    base = tiny_model(model_type, num_key_value_heads=2, ffn_dim=64)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **wrapped))
    mask = (torch.arange(16) < torch.tensor([[4], [16]])).long()
    noise = noise_of(model, input_ids=torch.full((2, 16), 5), attention_mask=mask)
    assert_scaled_for(noise[0, :4], 4)
    assert_scaled_for(noise[1], 16)


def test_lengths_match_a_count_on_random_packed_and_padded_rows():
    rng = random.Random(0)
    for _ in range(50):
        rows = [[rng.randint(1, 6) for _ in range(rng.randint(1, 4))] for _ in range(3)]
        expected, positions = [], []
        for lengths in rows:
            left = rng.randint(0, 24 - sum(lengths))
            right = 24 - sum(lengths) - left
            expected.append([0] * left + [n for n in lengths for _ in range(n)] + [0] * right)
            positions.append([1] * left + list(itertools.chain(*map(range, lengths))) + [rng.randint(0, 1)] * right)
        real = torch.tensor(expected) > 0
        assert (count_by_example(real, torch.tensor(positions)) * real).tolist() == expected


def test_the_noise_reads_no_value_on_the_host():
    # Meta tensors have no values, so whatever a CUDA graph could not capture raises here.
    with torch.device("meta"):
        model = tiny_model().train()
        NEFTuneCallback().on_train_begin(None, None, None, model=model)
        model.model.forward = lambda input_ids, **_: model.model.embed_tokens(input_ids)
        ids = torch.zeros(1, 8, dtype=torch.long)
        for batch in ({"position_ids": ids}, {"position_ids": ids, "labels": ids}, {"attention_mask": ids}):
            assert model.model(input_ids=ids, **batch).grad_fn.name() == "AddcmulBackward0"


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", TRAINERS)
def test_on_stock_trainers_noise_is_per_example_in_training_only_and_not_doubled(tmp_path, kind, lora):
    seen = []

    def start(model, **_):
        stacks = [model.get_encoder(), model.get_decoder()] if kind == "Seq2SeqTrainer" else [model]
        for stack in stacks:
            watch(stack.get_input_embeddings(), seen)

    callbacks = [NEFTuneCallback(ALPHA), At(on_train_begin=start)]
    settings = {"max_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = stock_trainer(kind, tmp_path, callbacks, lora, neftune_noise_alpha=15, **settings)
    trainer.train()
    trainer.model.train()(input_ids=torch.tensor([[5, 6]]), labels=torch.tensor([[5, 6]]))
    calls = 2 if kind == "Seq2SeqTrainer" else 1
    assert len(seen) == 3 * calls
    for _, noise in seen[:calls]:
        for row, length in zip(noise, (4, 9, 17, 32), strict=True):
            assert_scaled_for(row[:length], length)
            assert not row[length:].any()
    assert not any(noise.any() for _, noise in seen[calls:])


def test_trl_padding_free_batches_are_scaled_by_example(tmp_path):
    seen = []
    callbacks = [
        NEFTuneCallback(ALPHA),
        At(on_train_begin=lambda model, **_: watch(model.get_input_embeddings(), seen)),
    ]
    settings = {"padding_free": True, "max_length": None, "pad_to_multiple_of": 70}
    stock_trainer(
        "SFTTrainer", tmp_path, callbacks, max_steps=1, train_sampling_strategy="sequential", **settings
    ).train()
    *examples, padding = seen[0][1][0].split([4, 9, 17, 32, 8])
    for noise in examples:
        assert_scaled_for(noise, len(noise))
    assert not padding.any()


def test_on_the_fast_step_each_example_of_the_flat_row_has_its_own_scale(tmp_path):
    seen, model, rows = [], tiny_model(), token_rows([4, 9, 17, 32])
    callbacks = [NEFTuneCallback(ALPHA), At(on_train_begin=lambda **_: watch(model.get_input_embeddings(), seen))]
    args = hf_ext.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, save_strategy="no", report_to=[])
    trainer = hf_ext.Trainer(model, args, DataCollatorForSeq2Seq(tiny_tokenizer()), rows, callbacks=callbacks)
    trainer.train()
    assert trainer.plan is not None
    [([flat], [noise])] = seen
    for ids in rows["input_ids"]:
        [start] = [at for at in range(len(flat)) if flat[at : at + len(ids)].tolist() == ids]
        assert_scaled_for(noise[start : start + len(ids)], len(ids))


def first_noise(model, folder, callbacks, **settings):
    """That of the longest example, in a new Trainer's first step."""
    seen = []
    callbacks = [*callbacks, At(on_train_begin=lambda model, **_: watch(model.get_input_embeddings(), seen))]
    settings |= {"max_steps": 1, "train_sampling_strategy": "sequential"}
    stock_trainer("Trainer", folder, callbacks, model=model, **settings).train()
    return seen[0][1][-1]


@pytest.mark.parametrize(
    "where, error", [("forward", KeyboardInterrupt), ("on_train_begin", ValueError), ("on_optimizer_step", ValueError)]
)
def test_an_interrupted_run_leaves_no_noise_behind(tmp_path, where, error):
    def fail(*_, **__):
        raise error

    model = tiny_model()
    hook = model.model.layers[0].register_forward_hook(fail if where == "forward" else lambda *_: None)
    callbacks = [NEFTuneCallback(ALPHA), At(**{where: fail})]
    with pytest.raises(error):
        stock_trainer("Trainer", tmp_path, callbacks, model=model, neftune_noise_alpha=15).train()
    hook.remove()
    assert not first_noise(model, tmp_path, []).any()
    assert_scaled_for(first_noise(model, tmp_path, [NEFTuneCallback(ALPHA)]), 32)
    assert_scaled_for(first_noise(model, tmp_path, [], neftune_noise_alpha=ALPHA), 32)


def test_a_copy_made_during_a_step_has_no_noise(tmp_path):
    copies = []
    copying = At(on_optimizer_step=lambda model, **_: copies.append(copy.deepcopy(model)))
    stock_trainer("Trainer", tmp_path, [NEFTuneCallback(ALPHA), copying], max_steps=1).train()
    assert not first_noise(copies[0], tmp_path, []).any()
    assert_scaled_for(first_noise(copies[0], tmp_path, [NEFTuneCallback(ALPHA)]), 32)
