"""A run that goes on from an adapter, or from a checkpoint of stock Trainer, goes on as that began."""

import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from hf_ext.cli import main
from hf_ext.runner.starting_point import load_with_origins
from hf_ext.system.errors import UserError
from tests.runner.forked import flags, logged, read, run, weights
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def other_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    tiny_model(seed=1, num_key_value_heads=2).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def recipe(other_base, chat_file, tmp_path):
    path = tmp_path / "my.yaml"
    path.write_text(f"extends: sft_lora\nmodel_name_or_path: {other_base}\ndataset: {chat_file}\nbf16: false\n")
    return str(path)


def train_stock(model_dir, folder, adapter, **arguments):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **adapter)) if adapter else model
    args = transformers.TrainingArguments(folder, max_steps=6, save_steps=3, logging_steps=1, use_cpu=True, **arguments)
    transformers.Trainer(model, args, train_dataset=[{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8).train()
    return folder / "checkpoint-3"


@pytest.fixture(scope="module")
def stock(model_dir, tmp_path_factory):
    adapter = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "q_proj"]}
    return train_stock(model_dir, tmp_path_factory.mktemp("stock"), adapter, learning_rate=1e-3, warmup_steps=2)


def test_a_continued_adapter_keeps_its_base_and_scale_and_may_change_its_dropout(recipe, straight, model_dir, tmp_path):
    out, held_out = tmp_path / "out", {"eval_size": 8, "max_steps": 1, "lora_dropout": 0.25}
    run({"adapter_name_or_path": straight / "final", "output_dir": out} | held_out, recipe=recipe).ok()
    assert read(out / "metrics.json")["initial_eval_loss"] == pytest.approx(
        read(straight / "metrics.json")["eval_loss"]
    )
    config = read(out / "final/adapter_config.json")
    assert (config["base_model_name_or_path"], config["lora_alpha"], config["lora_dropout"]) == (
        str(model_dir),
        32,
        0.25,
    )


def test_an_adapter_brings_its_revision_and_dropout_unless_the_user_names_others(recipe, other_base, tmp_path):
    LoraConfig(base_model_name_or_path="me/base", revision="abc", lora_dropout=0.1).save_pretrained(tmp_path)

    def loaded(**more):
        model = load_with_origins([recipe, *flags({"adapter_name_or_path": tmp_path} | more)]).model
        return model.model_name_or_path, model.model_revision, model.lora_dropout

    assert loaded() == loaded(model_name_or_path="me/base") == ("me/base", "abc", 0.1)
    assert loaded(model_revision="def", lora_dropout=0) == ("me/base", "def", 0)
    assert loaded(model_name_or_path=other_base) == (str(other_base), None, 0.1)


def test_an_adapter_whose_base_is_gone_is_not_put_on_the_recipes(recipe, tmp_path):
    LoraConfig(base_model_name_or_path=str(tmp_path / "gone")).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="--model_name_or_path"):
        load_with_origins([recipe, "--adapter_name_or_path", str(tmp_path)])


def test_stock_trainers_checkpoint_goes_on_with_its_adapter_base_and_schedule(recipe, stock, model_dir, tmp_path):
    out = tmp_path / "out"
    settings = {"resume_from_checkpoint": stock, "output_dir": out, "logging_steps": 1}
    assert "learning rate 0.001 (linear)" in run(settings, recipe=recipe).ok().output
    assert logged(out, "learning_rate") == logged(stock.with_name("checkpoint-6"), "learning_rate")
    config = read(out / "final/adapter_config.json")
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (8, 8, str(model_dir))
    assert weights(out / "final").keys() == weights(stock).keys()
    assert "already trained" in run(settings, recipe=recipe).ok().output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_alpha": 32}, "lora_alpha was 8 and is now 32"),
        ({"learning_rate": 0.01}, "learning_rate was 0.001 and is now 0.01"),
        ({"num_train_epochs": 2}, "a schedule of 6 steps"),
        ({"finetune_type": "full"}, "finetune_type is full"),
        ({"added_tokens": "<note>"}, "trainable_token_indices"),
    ],
)
def test_a_setting_that_contradicts_stock_trainers_checkpoint_is_refused(change, message, recipe, stock, tmp_path):
    result = run({"resume_from_checkpoint": stock, "output_dir": tmp_path / "out"} | change, recipe=recipe)
    assert result.status == 2 and message in result.output, result.output


def test_stock_trainers_full_checkpoint_resumes_as_full_tuning_only(recipe, model_dir, tmp_path):
    checkpoint = train_stock(model_dir, tmp_path / "stock", None, lr_scheduler_type="constant", weight_decay=0.1)
    settings = {"resume_from_checkpoint": checkpoint, "output_dir": tmp_path / "out"}
    assert "is not an adapter" in run(settings, recipe=recipe).output
    run(settings | {"finetune_type": "full"}, recipe=recipe).ok()
    assert {"learning_rate": 5e-5, "weight_decay": 0.1}.items() <= read(tmp_path / "out/recipe.json").items()


def test_reading_a_checkpoints_arguments_runs_none_of_their_code(recipe, stock, tmp_path):
    class Removal:
        def __reduce__(self):
            return shutil.rmtree, (str(tmp_path / "kept"),)

    (tmp_path / "kept").mkdir()
    checkpoint = shutil.copytree(stock, tmp_path / "checkpoint-3")
    torch.save(Removal(), checkpoint / "training_args.bin")
    assert load_with_origins([recipe, "--resume_from_checkpoint", str(checkpoint)]).training["learning_rate"] == 1e-3
    assert (tmp_path / "kept").exists()


def test_a_copy_of_an_adapter_keeps_its_base_when_another_run_takes_its_folder(recipe, finished, model_dir, other_base):
    copy = shutil.copytree(finished / "final", finished / "final_v1")
    run({"output_dir": finished, "overwrite_output_dir": True, "max_steps": 1}, recipe=recipe).ok()
    for adapter, base in ((copy, model_dir), (finished / "final", other_base)):
        assert load_with_origins([recipe, "--adapter_name_or_path", str(adapter)]).model.model_name_or_path == str(base)


def test_a_continued_adapter_is_scored_after_the_first_has_gone(recipe, finished, tmp_path):
    run(
        {"adapter_name_or_path": finished / "final", "output_dir": tmp_path / "out", "max_steps": 1}, recipe=recipe
    ).ok()
    shutil.rmtree(finished)
    assert main(["eval", str(tmp_path / "out")]) == 0
