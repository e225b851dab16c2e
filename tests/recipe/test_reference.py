import json

import jsonschema
import pytest

from hf_ext.recipe.catalog import SCHEMA, bundled_path, bundled_recipes
from hf_ext.recipe.load import load_recipe
from hf_ext.recipe.upstream import OWN_KEYS
from tests.recipe.generated import PAGE, page_text, schema_text


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(SCHEMA.read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_and_the_keys_page_are_up_to_date():
    advice = "Run python -m tests.recipe.generated"
    assert SCHEMA.read_text() == schema_text(), advice
    assert PAGE.read_text() == page_text(), advice


def test_the_schema_accepts_the_bundled_recipes_and_source_objects(editor):
    for name in bundled_recipes():
        editor.validate(json.loads(bundled_path(name).read_text()))
    editor.validate({"dataset": ["a/b", {"path": "c/d", "weight": 2}], "max_steps": -1, "lr": 1e-4})


@pytest.mark.parametrize(
    "recipe",
    [{"lora_rank": 8}, {"lora_r": "eight"}, {"lora_r": 0}, {"eval_size": -1}, {"optim": "x"}, {"dataset": [{}]}],
)
def test_the_schema_rejects_a_bad_recipe(editor, recipe):
    assert not editor.is_valid(recipe)


def test_help_shows_our_keys_in_groups_before_upstreams(capsys):
    with pytest.raises(SystemExit, match="0"):
        load_recipe(["--help"])
    ours, upstream = capsys.readouterr().out.split("From TrainingArguments:")
    assert ours.index("Model:") < ours.index("Data:") < ours.index("Run:")
    assert all(f"--{name}\n" in ours for name in OWN_KEYS)
    assert "--weight_decay\n" in upstream


def test_the_manuals_example_recipe_loads(write):
    example = (PAGE.parent / "recipes.md").read_text().split("```yaml\n")[1].split("```")[0]
    recipe = load_recipe([write("my.yaml", example)])
    assert (recipe.model.finetune_type, recipe.model.lora_r, recipe.training["learning_rate"]) == ("qlora", 32, 1e-4)
