import json

import pytest

from hf_ext.recipe.load import load_recipe

TEMPLATE = "Costs $${price}, not ${HOME}: samples/{name}.txt"


def flags(*more):
    return ["--model_name_or_path", "org/model", "--dataset", "org/data", *more]


@pytest.mark.parametrize("in_a_source", [False, True])
def test_a_template_reaches_the_data_and_the_record_as_written(in_a_source, tmp_path):
    source = json.dumps({"path": "org/data", "prompt_template": TEMPLATE})
    recipe = load_recipe(flags(*(["--dataset", source] if in_a_source else ["--prompt_template", TEMPLATE])))
    assert recipe.data.sources[0].prompt_template == TEMPLATE
    (tmp_path / "again.json").write_text(json.dumps(recipe.settings))
    again = load_recipe([str(tmp_path / "again.json")])
    assert (again.data.sources, again.unexpanded) == (recipe.data.sources, {})


def test_a_new_dataset_drops_inherited_templates(tmp_path):
    settings = load_recipe(flags("--prompt_template", "{a}", "--answer_template", '{"b": "{b}"}')).settings
    (tmp_path / "my.json").write_text(json.dumps(settings))
    assert load_recipe([str(tmp_path / "my.json")]).data.answer_template == '{"b": "{b}"}'
    (source,) = load_recipe([str(tmp_path / "my.json"), "--dataset", "org/other"]).data.sources
    assert (source.prompt_template, source.answer_template) == (None, None)


def test_yaml_gives_lists_of_columns_and_typed_template_variables(tmp_path):
    (tmp_path / "my.yaml").write_text("columns: {prompt: [a, b]}\nchat_template_kwargs: {enable_thinking: false}\n")
    data = load_recipe([str(tmp_path / "my.yaml"), *flags()]).data
    assert (data.columns, data.chat_template_kwargs) == ({"prompt": ["a", "b"]}, {"enable_thinking": False})
