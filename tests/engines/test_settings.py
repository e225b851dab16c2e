import json
import math

import pytest
import torch
import transformers

import hf_ext
from hf_ext.engines import deepspeed_file
from hf_ext.engines.configs import limit_gathered
from hf_ext.engines.relaunch import relaunch_if_needed
from hf_ext.engines.settings import examples_per_step, machine_settings, optimizer_override, settle_settings
from hf_ext.recipe.load import load_recipe
from hf_ext.runner import start
from hf_ext.system.errors import UserError
from tests.runner.forked import flags
from tests.tiny import tiny_model

BUNDLED = ["zero1", "zero2", "zero2_offload", "zero3", "zero3_offload"]


def training_arguments(recipe, folder, rows=()):
    return start.training_arguments(recipe, folder, settle_settings(recipe, rows))


@pytest.fixture
def recipe(model_dir, chat_file):
    return lambda **keys: load_recipe(
        flags({"model_name_or_path": model_dir, "dataset": chat_file, "use_cpu": True, **keys})
    )


@pytest.fixture
def as_rank(monkeypatch):
    """A launcher's variables, for calls that start no process group."""

    def set_variables(world_size=2, **more):
        for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": world_size, **more}.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def test_batch_and_accumulation_cover_the_step_without_a_spare_batch(recipe, as_rank):
    for size, batch in [(1, None), (7, None), (16, None), (1024, None), (10, 4), (3, 8)]:
        loaded = recipe(examples_per_step=size, per_device_train_batch_size=batch)
        for ranks in (1, 2, 3, 8):
            as_rank(ranks)
            settings = machine_settings(loaded)
            rows = settings["per_device_train_batch_size"]
            assert rows <= (batch or 4)
            assert settings["gradient_accumulation_steps"] == math.ceil(size / (rows * ranks))


def test_the_step_is_the_recipes_own_size_or_else_batch_times_accumulation(recipe, tmp_path):
    sized = recipe(examples_per_step=10, per_device_train_batch_size=4, bf16=False)
    assert examples_per_step(sized, machine_settings(sized)) == 10
    plain = recipe(per_device_train_batch_size=4, gradient_accumulation_steps=3, bf16=False)
    assert examples_per_step(plain, machine_settings(plain)) == 12


def test_the_learning_rate_scales_with_processes_only_on_request(recipe, as_rank):
    as_rank(4)
    assert machine_settings(recipe(learning_rate=0.5))["learning_rate"] == 0.5
    assert machine_settings(recipe(learning_rate=0.5, scale_lr_by_processes=True))["learning_rate"] == 2


@pytest.mark.parametrize("key", [{"fp16": True}, {"tf32": True}, {"deepspeed": "zero3"}, {"fsdp": True}], ids=str)
def test_a_setting_that_the_machine_lacks_is_replaced_with_one_line(recipe, tmp_path, capsys, monkeypatch, key):
    monkeypatch.setattr("hf_ext.model.precision.native_dtypes", lambda device: [])
    loaded = recipe(**key)
    capsys.readouterr()
    args = training_arguments(loaded, tmp_path)
    [name], [line] = key, capsys.readouterr().err.splitlines()
    assert name in line.lower()
    assert not getattr(args, name)


@pytest.mark.parametrize(("keys", "bf16"), [({}, True), ({"bf16": False}, False), ({"fp16": False}, False)])
def test_precision_is_automatic_unless_the_recipe_sets_either_key(recipe, tmp_path, monkeypatch, keys, bf16):
    monkeypatch.setattr("hf_ext.model.precision.native_dtypes", lambda device: [torch.bfloat16])
    assert training_arguments(recipe(**keys), tmp_path, [{"input_ids": [5, 6, 7]}]).bf16 is bf16


def test_the_optimizer_is_fused_adamw_unless_coupled_adam_is_asked_for(recipe, tmp_path):
    usual, coupled = recipe(bf16=False), recipe(bf16=False, optim="adam_torch", adam_beta2=0.95)
    args = training_arguments(usual, tmp_path)
    assert (args.optim, optimizer_override(usual, args)) == ("adamw_torch_fused", None)
    optimizer, options = optimizer_override(coupled, training_arguments(coupled, tmp_path))
    assert (optimizer, options["betas"]) == (torch.optim.Adam, (0.9, 0.95))


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_deepspeed_files_leave_the_recipe_in_charge_and_save_whole_weights(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert deepspeed_file(name) == deepspeed_file(f"ds_configs/{name}.json")
    for arguments, value in [(transformers.TrainingArguments, deepspeed_file(name)), (hf_ext.TrainingArguments, name)]:
        config = arguments(use_cpu=True, deepspeed=value, max_grad_norm=0.3).hf_deepspeed_config
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        assert not {"scheduler", "optimizer"} & set(config.config)
        assert (config.get_value("gradient_clipping"), config.is_offload()) == (0.3, "offload" in name)
        assert config.is_true("zero_optimization.stage3_gather_16bit_weights_on_model_save") == config.is_zero3()


@pytest.mark.parametrize(
    ("config", "keys", "conflict"),
    [
        ({"scheduler": {"type": "WarmupLR"}}, {"lr_scheduler_type": "cosine"}, 'WarmupLR would replace .* "cosine"'),
        ({"gradient_accumulation_steps": 1}, {"gradient_accumulation_steps": 4}, "gradient_accumulation_steps is 1"),
        ({"train_batch_size": 8}, {"examples_per_step": 4}, "train_batch_size is 8"),
        ({"train_micro_batch_size_per_gpu": 2}, {}, "train_micro_batch_size_per_gpu is 2"),
        ({"gradient_clipping": 0.5}, {}, "max_grad_norm is 1.0"),
        ({"fp16": {"enabled": True}}, {"bf16": True}, "fp16.enabled is true"),
        ({"bf16": {"enabled": False}}, {"bf16": True}, "bf16.enabled is false"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1}}}, {}, "learning_rate is 0.0002"),
        ({"optimizer": {"type": "Lamb"}}, {}, "Lamb would replace"),
        ({"optimizer": {"type": "AdamW"}}, {"optim": "adafactor"}, 'would replace optim "adafactor"'),
        ({"zero_force_ds_cpu_optimizer": True}, {"optim": "sgd"}, 'would replace optim "sgd"'),
        ({"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": False}}, {}, "hold no weights"),
    ],
)
def test_a_deepspeed_file_that_contradicts_the_recipe_is_refused(recipe, as_rank, tmp_path, config, keys, conflict):
    as_rank()
    (tmp_path / "ds.json").write_text(json.dumps(config), encoding="utf-8-sig")
    with pytest.raises(UserError, match=f"(?s)ds.json.*{conflict}"):
        machine_settings(recipe(deepspeed=tmp_path / "ds.json", **keys))


def test_a_deepspeed_file_that_agrees_keeps_its_tuning_and_gets_what_it_left_out(recipe, as_rank):
    as_rank()
    zero = {"stage": 3, "sub_group_size": 5, "stage3_gather_16bit_weights_on_model_save": "auto"}
    own = {"zero_optimization": zero, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"lr": 2e-4}}}
    settings = machine_settings(recipe(deepspeed=own))
    assert settings["deepspeed"]["zero_optimization"] == {**zero, "stage3_gather_16bit_weights_on_model_save": True}
    assert settings["deepspeed"]["gradient_clipping"] == "auto"
    assert settings["bf16"] and "optimizer" not in settings["deepspeed"]


@pytest.mark.parametrize("own", [{}, {"stage3_max_live_parameters": 7}, {"max_live_parameters": 7}], ids=str)
def test_zero3s_open_limits_are_a_few_layers_and_a_files_own_are_kept(own):
    config, layer = {"zero_optimization": dict(own)}, 4 * 64 * 64 + 3 * 64 * 128 + 2 * 64
    limit_gathered(config, tiny_model())
    live = own or {"stage3_max_live_parameters": 1.5 * layer}
    assert config["zero_optimization"] == {"stage3_max_reuse_distance": 2 * layer, **live}


def test_fsdp_settings_that_would_be_ignored_or_fail_are_refused_or_replaced(recipe, as_rank):
    as_rank()
    for config, cause in [({"cpu_ofload": True}, "cpu_ofload"), ({"version": 1}, "FSDP2")]:
        with pytest.raises(UserError, match=cause):
            machine_settings(recipe(fsdp=True, fsdp_config=config))
    settings = machine_settings(
        recipe(fsdp=True, fsdp_config={"fsdp_activation_checkpointing": True, "cpu_offload": True})
    )
    assert (settings["activation_checkpointing"], settings["fsdp_config"]) == (True, {})


def test_the_engine_and_precision_of_accelerate_launch_are_followed_unless_the_recipe_has_its_own(recipe, as_rank):
    as_rank(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE=3, ACCELERATE_MIXED_PRECISION="bf16")
    for keys, expected in [({}, (3, True)), ({"deepspeed": "zero1", "bf16": False}, (1, False))]:
        settings = machine_settings(recipe(**keys))
        assert (settings["deepspeed"]["zero_optimization"]["stage"], settings["bf16"]) == expected


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE"])
def test_copies_that_cannot_find_each_other_are_refused(recipe, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(UserError, match="would train alone"):
        relaunch_if_needed(recipe(), [])
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert relaunch_if_needed(recipe(), []) is None
