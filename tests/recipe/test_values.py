import glob

import pytest

from hf_ext.recipe.catalog import bundled_path
from hf_ext.recipe.fields import Source
from hf_ext.recipe.load import load_recipe


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learning_rat": 1}, 'my.json: unknown key "learning_rat". Did you mean "learning_rate"?'),
        ({"max_memory_mb": 1}, 'Did you mean "max_memory_MB"?'),
        ({"lora_r": "eight"}, 'my.json: lora_r is "eight", but must be a whole number, at least 1.'),
        ({"lora_r": True}, "lora_r is true"),
        ({"lora_r": 2.5}, "a whole number"),
        ({"lora_dropout": 1}, "at least 0, below 1"),
        ({"learning_rate": "nan"}, "a number"),
        ({"learning_rate": "0,001"}, "a number"),
        ({"max_steps": 0}, "above 0"),
        ({"bf16": "maybe"}, "true or false"),
        ({"finetune_type": "qlora", "bits": 3}, "one of 4, 8"),
        ({"lr_scheduler_type": "cosin"}, 'Did you mean "cosine"?'),
        ({"optim": "lomo"}, "must be one of adam_torch"),
        ({"lr_scheduler_kwargs": "{'power': 2}"}, "double quotes"),
        ({"dataset": [{"path": "a/b", "wieght": 2}]}, 'dataset: unknown key "wieght". Did you mean "weight"?'),
        ({"dataset": [{"path": "a/b", "weight": 0}]}, "weight is 0"),
        ({"dataset": [{"split": "train"}]}, 'needs a "path"'),
        ({"dataset": [1]}, "dataset holds 1"),
        ({"dataset": "data/train.jsonl"}, 'dataset "data/train.jsonl" is not in'),
        ({"model_name_or_path": "./model"}, "is not in"),
        ({"chat_template": "chatlm"}, "chatml and alpaca"),
        ({"chat_template": "qwen25"}, 'Did you mean "qwen2_5"?'),
        ({"chat_template": "{{ messages }}"}, "Save it as a .jinja file"),
        ({"dataset": "https://example.org/a.csv"}, "dataset is a URL. Download what it points to, or give a Hub id"),
        ({"deepspeed": "zero4"}, "The bundled ones are"),
        ({"run_name": "${NO_SUCH_VARIABLE}"}, "my.json: run_name needs the environment variable NO_SUCH_VARIABLE"),
    ],
)
def test_a_bad_value_is_refused_with_the_file_the_key_and_the_fix(load, refusal, keys, message):
    assert message in refusal(load, **keys)


def test_variables_fill_in_at_any_depth_and_take_the_keys_type(load, monkeypatch):
    monkeypatch.setenv("TEAM", "acme")
    monkeypatch.setenv("EMPTY", "")
    recipe = load(dataset=[{"path": "${TEAM}/chats"}], lora_r="${EMPTY:-8}", max_steps="${EMPTY:-}", run_name="$${A}$B")
    assert recipe.data.sources == [Source(path="acme/chats")]
    assert (recipe.model.lora_r, recipe.training["run_name"]) == (8, "${A}$B")
    assert "max_steps" not in recipe.training


def test_a_variable_is_needed_only_by_a_key_in_use(load, refusal):
    assert load("--dataset", "a/b", dataset="${NO_SUCH_VARIABLE}").data.dataset == "a/b"
    assert load(hub_model_id="${NO_SUCH_VARIABLE}/x").run.hub_model_id is None
    assert "NO_SUCH_VARIABLE" in refusal(load, "--push_to_hub", hub_model_id="${NO_SUCH_VARIABLE}/x")


def test_null_restores_a_default_except_where_upstream_gives_it_a_meaning(load):
    recipe = load("--lora_r", "null", "--report_to", "none", lora_r=4, save_total_limit=None)
    assert (recipe.model.lora_r, recipe.training["report_to"], recipe.training["save_total_limit"]) == (16, [], None)


def test_a_relative_path_is_found_beside_the_recipe_that_wrote_it_or_in_the_working_folder(write):
    train, held_out = write("team/train [v2].jsonl"), write("held_out.jsonl")
    write("team/base.json", {"model_name_or_path": "a/b", "dataset": "train [v2].jsonl"})
    write("mine/my.json", {"extends": "../team/base.json", "eval_dataset": "held_out.jsonl"})
    data = load_recipe(["mine/my.json"]).data
    assert (data.dataset, data.eval_dataset) == (train, held_out)


def test_a_glob_is_found_beside_a_recipe_in_a_folder_with_brackets(write):
    shard = write("run [1]/part-0.parquet")
    path = write("run [1]/my.json", {"model_name_or_path": "a/b", "dataset": "part-*.parquet"})
    assert glob.glob(load_recipe([path]).data.dataset) == [shard]


def test_two_different_matches_are_refused_with_both_named(write, refusal):
    here, there = write("train.jsonl"), write("team/train.jsonl")
    message = refusal(load_recipe, [write("team/my.json", {"model_name_or_path": "a/b", "dataset": "train.jsonl"})])
    assert here in message and there in message


def test_a_printed_copy_of_a_bundled_recipe_finds_its_sample_data(write):
    assert (
        load_recipe([write("my.json", bundled_path("sft_qlora").read_text())]).data == load_recipe(["sft_qlora"]).data
    )


@pytest.mark.parametrize("name", ["zero3", "zero3.json", "ds_configs/zero3.json"])
def test_a_bundled_deepspeed_file_is_found_from_any_folder(load, name):
    assert load(deepspeed=name).training["deepspeed"] == "zero3"


def test_sources_take_the_recipes_format_and_columns_unless_they_have_their_own(load):
    data = load(
        dataset=["a/b", {"path": "c/d", "format": "text"}], dataset_format="alpaca", columns={"input": "x"}
    ).data
    assert [(source.format, source.columns) for source in data.sources] == [
        ("alpaca", {"input": "x"}),
        ("text", {"input": "x"}),
    ]


def test_a_template_of_trls_is_recorded_by_its_name(load):
    assert load(chat_template="Qwen2_5").settings["chat_template"] == "qwen2_5"


def test_null_in_columns_means_the_same_in_yaml_and_json(write, load):
    path = write("my.yaml", "model_name_or_path: a/b\ndataset: c/d\ncolumns:\n  system: null\n  input: Notes\n")
    expected = {"system": None, "input": "Notes"}
    assert load_recipe([path]).data.columns == load(columns=expected).settings["columns"] == expected
