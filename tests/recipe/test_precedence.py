import pytest

from hf_ext.recipe.load import load_recipe


def test_flags_beat_the_recipe_which_beats_its_parents(write):
    write("old.yaml", "model_name_or_path: a/b\ndataset: c/d\nseed: 1\nlora_r: 1\nlora_alpha: 1\nmax_length: 10")
    write("parent.json", {"extends": "old.yaml", "seed": 2, "lora_r": 2, "lora_alpha": 2})
    write("my.json", {"extends": "parent.json", "seed": 3, "lora_r": 3})
    settings = load_recipe(["my.json", "--seed", "4"]).settings
    assert [settings[name] for name in ("seed", "lora_r", "lora_alpha", "max_length")] == [4, 3, 2, 10]


@pytest.mark.parametrize(
    ("inherited", "flags"),
    [
        ({"model_revision": "step0", "tokenizer_name_or_path": "org/tok"}, "--model_name_or_path new/model"),
        ({"dataset_format": "text", "columns": {"text": "x"}, "eval_dataset": "org/eval"}, "--dataset new/data"),
        ({"lora_r": 8, "use_dora": True, "merge": True, "hub_merged_model_id": "a/b"}, "--finetune_type full"),
        ({"eval_size": 0.1}, "--eval_dataset org/eval"),
        ({"eval_dataset": "org/eval"}, "--eval_size 10"),
        ({"eval_steps": 5, "eval_subset": 5}, "--eval_size 0"),
        ({"examples_per_step": 64}, "--gradient_accumulation_steps 2"),
        ({"gradient_accumulation_steps": 2}, "--examples_per_step 64"),
        ({"max_steps": 100}, "--num_train_epochs 1"),
        ({"fp16": True}, "--bf16"),
        ({"fsdp": True, "fsdp_config": {"cpu_offload": True}}, "--deepspeed zero3"),
        ({"warmup_steps": 10}, "--lr_scheduler_type constant"),
    ],
)
def test_an_override_drops_the_keys_tied_to_the_old_value_and_one_line_says_so(load, capsys, inherited, flags):
    settings = load(*flags.split(), **inherited).settings
    assert not settings.keys() & inherited.keys()
    [line] = capsys.readouterr().err.splitlines()
    assert set(line.partition(" drops the inherited ")[2].removesuffix(".").split(", ")) == inherited.keys()


def test_an_override_with_the_same_value_drops_nothing(load, capsys):
    assert load("--model_name_or_path", "org/model", model_revision="v1").model.model_revision == "v1"
    assert not capsys.readouterr().err


def test_a_tied_key_that_comes_with_the_override_stays(load):
    assert (
        load("--model_revision", "v2", "--model_name_or_path", "a/b", model_revision="v1").model.model_revision == "v2"
    )


def test_trust_in_one_models_code_does_not_pass_to_another(load):
    assert not load("--model_name_or_path", "stranger/model", trust_remote_code=True).model.trust_remote_code


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"finetune_type": "full", "lora_r": 16}, "lora_r does nothing unless finetune_type is lora or qlora"),
        ({"from_scratch": True, "lora_r": 8}, "lora_r does nothing"),
        ({"bits": 4}, "bits does nothing unless finetune_type is qlora"),
        ({"finetune_type": "qlora", "bits": 8, "quant_type": "fp4"}, "unless bits is 4"),
        ({"adapter_name_or_path": "org/adapter", "lora_r": 8}, "keeps its own shape"),
        ({"wandb_project": "x"}, "unless report_to is wandb"),
        ({"lr_scheduler_type": "constant", "warmup_steps": 5}, "constant_with_warmup"),
        ({"save_strategy": "epoch", "save_steps": 5}, "unless save_strategy is steps"),
        ({"eval_strategy": "no", "eval_steps": 5}, "unless eval_strategy is steps"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(load, refusal, keys, message):
    assert message in refusal(load, **keys)


def test_a_flag_that_the_recipe_leaves_idle_is_refused(load, refusal):
    assert refusal(load, "--lora_r", "8", finetune_type="full").startswith("command line: lora_r does nothing")
