import json
import random
from dataclasses import fields, replace

from transformers import HfArgumentParser

import hf_ext
from hf_ext.recipe.load import changed_settings, load_recipe
from hf_ext.recipe.old_names import OLD_NAMES
from hf_ext.recipe.upstream import all_keys
from hf_ext.system.errors import UserError

OPTIONS = {
    "finetune_type": ["full", "lora", "qlora"],
    "bits": [8],
    "lora_r": [8],
    "from_scratch": [True],
    "adapter_name_or_path": ["org/adapter"],
    "dataset": [[{"path": "a/b", "weight": 0.5, "columns": {"text": "$${X}"}}, "c/d"]],
    "eval_size": [0, 0.1, 5],
    "eval_dataset": ["org/eval"],
    "eval_steps": [5, 0.25],
    "early_stopping_patience": [2],
    "load_best_model_at_end": [True],
    "examples_per_step": [4],
    "gradient_accumulation_steps": [2],
    "max_steps": [-1, 10],
    "num_train_epochs": [1.5],
    "lr_scheduler_type": ["constant", "cosine"],
    "warmup_ratio": [0.1],
    "logging_strategy": ["no", "epoch"],
    "save_strategy": ["no", "epoch"],
    "save_total_limit": [None, 1],
    "report_to": [None, "tensorboard"],
    "merge": [True],
    "run_name": ["$${X}"],
}


def test_the_runners_defaults(load):
    recipe = load()
    assert (recipe.model.finetune_type, recipe.model.lora_r, recipe.model.lora_alpha) == ("lora", 16, 32)
    assert (recipe.training["learning_rate"], recipe.training["save_total_limit"]) == (2e-4, 2)
    assert (recipe.training["report_to"], recipe.training["logging_nan_inf_filter"]) == (["tensorboard"], False)
    assert load(finetune_type="full").training["learning_rate"] == 2e-5
    assert load(from_scratch=True).model.finetune_type == "full"
    assert recipe.run.hub_private_repo and not recipe.model.trust_remote_code


def test_automatic_choices_stay_automatic(load):
    recipe = load()
    automatic = {"bf16", "fp16", "activation_checkpointing", "max_memory_MB", "max_length", "output_dir"}
    assert not automatic & (recipe.training.keys() | recipe.settings.keys())
    assert load(bf16=False).settings["bf16"] is False


def test_keys_that_need_evaluation_turn_it_on(load):
    assert load(eval_steps=5).training["eval_strategy"] == "steps"
    assert load(early_stopping_patience=2).training["eval_strategy"] == "steps"


def test_max_steps_beside_epochs_wins_and_says_so(load, capsys):
    training = load(max_steps=5, num_train_epochs=2).training
    assert training["max_steps"] == 5 and "num_train_epochs" not in training
    assert "takes the place of num_train_epochs" in capsys.readouterr().err


def test_the_token_reaches_the_push_and_nothing_else(load, refusal, capsys):
    recipe = load("--hub_token", "hf_SECRET", "--output_dir", "out", push_to_hub=True, hub_model_id="a/b")
    assert recipe.run.hub_token == "hf_SECRET" and "output_dir" not in recipe.settings
    messages = [refusal(load, "--hub_token", "hf_SECRET", "x"), refusal(load, "--hub_tokn", "hf_SECRET")]
    assert "SECRET" not in str([recipe.settings, recipe.training, messages, capsys.readouterr()])


def test_any_accepted_recipe_loads_again_from_its_settings_and_upstream_accepts_it(load, write):
    rng, accepted = random.Random(0), 0
    for _ in range(200):
        keys, flags = ({name: rng.choice(OPTIONS[name]) for name in rng.sample(list(OPTIONS), 3)} for _ in range(2))
        argv = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in flags.items()]
        try:
            recipe = load(*argv, **keys)
        except UserError:
            continue
        accepted += 1
        assert replace(load_recipe([write("recipe.json", recipe.settings)]), name="my") == recipe, (keys, flags)
        hf_ext.TrainingArguments(**recipe.training, use_cpu=True)
    assert accepted > 80


def test_changed_settings_are_those_that_differ_from_the_defaults(load):
    changed = changed_settings(load(finetune_type="full", learning_rate=2e-5, seed=1, weight_decay=0))
    assert changed == {"model_name_or_path": "org/model", "dataset": "org/data", "finetune_type": "full", "seed": 1}


def test_every_field_of_training_arguments_is_a_key():
    names = {field.name for field in fields(hf_ext.TrainingArguments) if field.init}
    assert names - all_keys().keys() - OLD_NAMES.keys() == {"local_rank"}


def test_the_public_dataclasses_work_in_a_users_own_parser():
    parser = HfArgumentParser([hf_ext.ModelArguments, hf_ext.DataArguments, hf_ext.TrainingArguments])
    flags = ["--model_name_or_path", "a/b", "--lora_r", "4", "--dataset", "c/d", "--use_cpu"]
    model, data, training = parser.parse_args_into_dataclasses(flags)
    assert (model.lora_r, data.sources[0].path, training.use_cpu) == (4, "c/d", True)
