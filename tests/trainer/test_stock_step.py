"""Where the fast step cannot run, the stock step pads little and checkpoints only what memory calls for."""

import numpy as np
import pytest
import transformers

import hf_ext
from hf_ext.step.rows.plan import plan_padded
from tests.parity import BeforeSecondStep, assert_same_steps, build, train
from tests.tiny import tiny_model


def rows(length, count=4):
    return [{"input_ids": [5] * length, "labels": [5] * length}] * count


def watching_shapes(trainer):
    """Not by a hook, which would keep the batches as they are."""
    embedding, shapes = trainer.model.get_input_embeddings(), []
    embedding.forward = lambda ids, forward=embedding.forward: shapes.append(tuple(ids.shape)) or forward(ids)
    return shapes


def test_examples_of_like_length_share_a_batch_and_the_gradient_is_stocks(tmp_path):
    model, whole = tiny_model("falcon", alibi=True), {"per_device_train_batch_size": 11}
    ours = build(hf_ext, model, tmp_path, **whole)
    shapes = watching_shapes(ours)
    ours.train()
    assert "ALiBi" in ours.stock_reason
    assert_same_steps(ours, train(transformers, model, tmp_path, **whole))
    real = sum(len(row["input_ids"]) for row in ours.train_dataset)
    assert sum(count * width for count, width in shapes[2:]) < 1.15 * real  # The first two are the check's.


def test_a_hook_that_is_added_later_sees_stocks_batches(tmp_path):
    seen = {}
    for library in (hf_ext, transformers):
        trainer, shapes = build(library, tiny_model("falcon", alibi=True), tmp_path), seen.setdefault(library, [])

        def add_hook(model=trainer.model, shapes=shapes):
            model.lm_head.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))

        trainer.add_callback(BeforeSecondStep(add_hook))
        trainer.train()
    assert seen[hf_ext] == seen[transformers] != []


@pytest.mark.parametrize("ranks", [1, 3])
def test_each_row_is_dealt_once_and_little_padded(ranks):
    rng = np.random.default_rng(0)
    for count in range(40):
        lengths = rng.integers(1, 700, count).tolist()
        dealt = plan_padded(lengths, 512, ranks)
        parts = [part for own in dealt for part in own]
        assert len({*map(len, dealt)}) == 1 and dealt[0] and sorted(sum(parts, [])) == [*range(count)]
        for sizes in ([lengths[index] for index in part] for part in parts if len(part) > 1):
            assert len(sizes) * max(sizes) <= 512 and 3 * max(sizes) <= 4 * min(sizes)


def test_a_recipe_checkpoints_more_layers_as_its_memory_shrinks(tmp_path):
    model, counts = tiny_model("falcon", alibi=True, num_hidden_layers=8, hidden_size=256), []
    for max_memory_MB in range(1500, 800, -50):
        trainer = build(hf_ext, model, tmp_path, rows(2000, 1), max_memory_MB=max_memory_MB)
        trainer.token_weighted = True
        trainer._plan_step(trainer.train_dataset, 1)
        counts.append(sum(layer.gradient_checkpointing for layer in trainer.model.transformer.h))
    assert counts == sorted(counts) and {*counts} == {0, 2, 4, 8}


def test_a_stock_step_that_looks_too_large_says_once_what_to_try(tmp_path, capsys):
    settings = {"per_device_train_batch_size": 4, "max_steps": 2, "label_smoothing_factor": 0.1}
    train(hf_ext, tiny_model(), tmp_path, rows(64), **settings)
    assert "The stock step needs" not in capsys.readouterr().err
    train(hf_ext, tiny_model(), tmp_path, rows(64), max_memory_MB=700, **settings)
    printed = capsys.readouterr().err
    assert printed.count("for a batch of 4 x 64 tokens") == 1 and "a smaller per_device_train_batch_size" in printed
