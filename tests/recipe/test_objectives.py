import inspect
import re

import pytest
import trl

from hf_ext.recipe.load import load_recipe
from hf_ext.recipe.objectives import OBJECTIVES
from hf_ext.system.errors import UserError

TRL = {"dpo": "DPO", "kto": "KTO", "grpo": "GRPO"}


@pytest.mark.parametrize("name", TRL)
def test_the_keys_defaults_and_losses_are_trls(name):
    objective, config = OBJECTIVES[name], getattr(trl, f"{TRL[name]}Config")(use_cpu=True, bf16=False)
    theirs = {key: getattr(config, key) for key in objective.keys}
    assert theirs == objective.keys | ({"loss_type": ["sigmoid"]} if name == "dpo" else {})
    source = inspect.getsource(getattr(trl, f"{TRL[name]}Trainer"))
    tested = "".join(re.findall(r"if (?:self\.)?loss_type (?:==|in) (.*):", source))
    assert set(re.findall(r'"(\w+)"', tested)) == set(objective.loss_types)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("dpo_lora --loss_type dapo", 'dpo has no loss_type "dapo"'),
        ("kto_lora --loss_type kto,apo_zero_unpaired", "Give kto one"),
        ("dpo_lora --loss_type sigmoid,sft --loss_weights [1]", "one number for each"),
        ("dpo_lora --loss_type exo_pair", "label_smoothing above 0"),
        ("dpo_lora --temperature 0.5", "unless objective is grpo"),
        ("sft_lora --beta 0.1", "unless objective is dpo or kto or grpo"),
        ("kto_lora --train_on all", "unless objective is sft"),
        ("dpo_lora --streaming --max_steps 2", "only with objective sft"),
        ("grpo_lora --eval_steps 2 --metric_for_best_model eval_loss", "Set metric_for_best_model to score"),
    ],
)
def test_a_key_that_does_not_suit_the_objective_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        load_recipe(flags.split())


def test_another_objective_drops_the_inherited_keys_of_the_first_and_brings_its_own_rate():
    settings = load_recipe(["grpo_lora", "--objective", "dpo", "--finetune_type", "full"]).settings
    assert (settings["loss_type"], settings["learning_rate"], settings.get("num_generations")) == (
        "sigmoid",
        1e-6,
        None,
    )


def test_grpo_is_steered_by_its_reward():
    recipe = load_recipe(["grpo_lora", "--early_stopping_patience", "2", "--scale_rewards", "none"])
    assert recipe.steered_by_score and recipe.settings["scale_rewards"] == "none"


def test_dropout_that_is_switched_off_is_named(capsys):
    load_recipe(["dpo_lora", "--lora_dropout", "0.1"])
    assert "lora_dropout 0.1 is switched off" in capsys.readouterr().err
