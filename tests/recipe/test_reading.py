import json

import pytest

from hf_ext.recipe.load import load_recipe

CLEAN = {
    "model_name_or_path": "org/model",
    "model_revision": "1234e56",
    "dataset": [{"path": "org/data", "weight": 2}, "org/more"],
    "learning_rate": 2e-5,
    "use_dora": False,
    "save_strategy": "no",
    "lora_target_modules": ["q_proj", "v_proj"],
    "lr_scheduler_type": "polynomial",
    "lr_scheduler_kwargs": {"lr_end": 1e-6},
}
YAML = """\
# a comment
model_name_or_path: org/model
model_revision: 1234e56
dataset:
  - path: org/data
    weight: 2
  - org/more
learning_rate: 2e-5
use_dora: off
save_strategy: no
lora_target_modules: [q_proj, v_proj]
lr_scheduler_type: polynomial
lr_scheduler_kwargs: {lr_end: 1e-6}
eval_dataset:
"""
FLAGS = [
    *("--model-name-or-path=org/model", "--model_revision", "1234e56", "--learning_rate", "2e-5", "--no_use_dora"),
    *("--dataset", '[{"path": "org/data", "weight": 2}, "org/more"]', "--save_strategy", "no"),
    *("--lora_target_modules", "q_proj", "v_proj", "--lr_scheduler_type", "polynomial"),
    *("--lr_scheduler_kwargs", '{"lr_end": 1e-6}'),
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bom.json", "\ufeff" + json.dumps(CLEAN, indent=2).replace("\n", "\r\n")),
        ("quoted.json", json.dumps(CLEAN | {"use_dora": "false", "learning_rate": "2e-5"})),
        ("typed.json", json.dumps(CLEAN | {"lora_target_modules": "q_proj, v_proj", "save_strategy": "No "})),
        ("plain.yaml", YAML),
        ("bom.YML", "\ufeff" + YAML.replace("\n", "\r\n")),
    ],
)
def test_a_file_as_people_save_it_means_the_same_as_the_clean_one(write, name, text):
    settings = load_recipe([write(name, text)]).settings
    assert settings == load_recipe([write("clean.json", CLEAN)]).settings
    assert settings.items() >= CLEAN.items()


def test_flags_alone_say_all_that_a_file_can(write):
    assert load_recipe(FLAGS).settings == load_recipe([write("clean.json", CLEAN)]).settings


@pytest.mark.parametrize("launcher", [["--local_rank=1"], ["--local-rank", "1"]])
def test_a_launchers_flag_may_precede_the_recipe(launcher):
    assert load_recipe([*launcher, "sft_qlora"]) == load_recipe(["sft_qlora"])


def test_a_bare_flag_is_true_and_the_last_of_a_repeated_flag_wins(load):
    recipe = load("--merge", "--lora_r", "4", "--lora_r", "8")
    assert (recipe.run.merge, recipe.model.lora_r) == (True, 8)


@pytest.mark.parametrize("name", ["sft_qlora", "sft_qlora.json", "recipes/sft_qlora.json", "./recipes/sft_qlora.json"])
def test_bundled_recipes_are_found_from_any_folder(name, tmp_path):
    (tmp_path / "sft_qlora").mkdir()
    recipe = load_recipe([name])
    assert (recipe.name, recipe.model.finetune_type) == ("sft_qlora", "qlora")


def test_a_file_may_extend_the_bundled_recipe_of_its_own_name(write):
    write("sft_qlora.json", {"extends": "sft_qlora.json", "lora_r": 4})
    model = load_recipe(["sft_qlora.json"]).model
    assert (model.finetune_type, model.lora_r) == ("qlora", 4)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"seed": 1, "seed": 2}', 'a.json: "seed" is set twice'),
        ("a.yaml", "seed: 1\nseed: 2", 'a.yaml: "seed" is set twice'),
        ("a.json", '{"columns": {"text": "a", "text": "b"}}', '"text" is set twice'),
        ("a.json", '{\n"seed": 1\n"bits": 4}', "a.json line 3"),
        ("a.yaml", "seed: 1\n\tbits: 4", "a.yaml line 2"),
        ("a.json", "[]", "must hold one object"),
        ("a.json", "\n", "a.json is empty"),
        ("a.json", '{"extends": "a.json"}', "leads back to itself"),
        ("a.json", '{"extends": ["x", "y"]}', "one recipe"),
        ("a.json", '{"extends": "sft_qlor"}', 'Did you mean "sft_qlora"?'),
        ("a.yaml", "a: &a [1]\nb: [*a, *a]", "single value only"),
        pytest.param("a.json", "[" * 50_000, "nested more than 20 deep", id="deep"),
        pytest.param("a.json", " " * 1_000_001, "over 1 MB", id="large"),
    ],
)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(write, refusal, name, text, message):
    assert message in refusal(load_recipe, [write(name, text)])


def test_text_that_is_not_utf8_is_refused(tmp_path, refusal):
    (tmp_path / "a.json").write_text("{}", encoding="utf-16")
    assert "Save it as UTF-8" in refusal(load_recipe, ["a.json"])


def test_a_stray_word_is_refused(refusal):
    assert "belong to no flag" in refusal(load_recipe, ["sft_qlora", "lora_r=8"])


def test_a_repeated_flag_does_not_lose_its_first_value_in_silence(load, capsys):
    assert load("--dataset", "a/b", "--dataset", "c/d").data.dataset == "c/d"
    assert "--dataset is given more than once" in capsys.readouterr().err
