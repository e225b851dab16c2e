import pytest

from hf_ext.recipe.load import load_recipe


def test_the_neftune_scripts_flags_keep_working(write, capsys):
    data = write("alpaca.json")
    flags = """--model_config_path org/opt --checkpoint_path out --wrapped_class_name OPTDecoderLayer --dont_save_opt
        --keep_old_checkpoints --added_tokens 1 --port 1234 --data_path alpaca.json --data_fraction 0.5 --sample_seed 7
        --resume --max_steps 100 --warmup_ratio 0.1 --weight_decay 0.2 --lr 3e-5 --hack --max_grad_norm 2
        --batch_size 4 --act_checkpointing --save_steps 10 --accumulation_steps 8 --neftune_alpha 10
        --wandb --wb_project p --wb_name n"""
    recipe = load_recipe(["llama7b_alpaca_neftune_fsdp", *flags.split()])
    expected = {
        "model_name_or_path": "org/opt",
        "save_only_model": True,
        "save_total_limit": 0,
        "dataset": data,
        "data_seed": 7,
        "warmup_steps": 0.1,
        "learning_rate": 3e-5,
        "dtype": "bfloat16",
        "per_device_train_batch_size": 4,
        "run_name": "n",
        "activation_checkpointing": True,
        "gradient_accumulation_steps": 8,
        "neftune_noise_alpha": 10,
        "report_to": ["wandb"],
        "wandb_project": "p",
        "examples_per_step": None,
        "added_tokens": None,
    }
    assert {name: recipe.settings.get(name) for name in expected} == expected
    assert recipe.training["output_dir"] == "out"
    said = capsys.readouterr().err
    assert all(
        f"{name} is no longer needed" in said for name in ("wrapped_class_name", "added_tokens", "port", "resume")
    )


def test_the_qlora_scripts_flags_keep_working():
    flags = """--lora_all_modules True --dataset_names orca#org/more --stage sft --num_proc 4 --model_max_length 256
        --adam8bit True --lora_task_type CAUSAL_LM --do_tratn True --gradient_checkpointing False --warmup_ratio 0.05
        --group_by_length False --log_with tensorboard --logging_dir logs --evaluation_strategy epoch
        --finetune_type full_finetune --bits 16"""
    settings = load_recipe(["falcon7b_orca_qlora", *flags.split()]).settings
    expected = {
        "dataset": ["Open-Orca/OpenOrca", "org/more"],
        "dataset_num_proc": 4,
        "max_length": 256,
        "finetune_type": "full",
        "optim": "paged_adamw_8bit",
        "activation_checkpointing": False,
        "warmup_steps": 0.05,
        "eval_strategy": "epoch",
        "train_sampling_strategy": "random",
        "report_to": ["tensorboard"],
        "bits": None,
        "lora_r": None,
        "eval_steps": None,
    }
    assert {name: settings.get(name) for name in expected} == expected


def test_sixteen_bits_means_an_unquantized_base():
    assert load_recipe(["falcon7b_orca_qlora", "--bits", "16"]).model.finetune_type == "lora"


def test_the_names_of_transformers_4_work_in_a_file(load):
    old = load(
        warmup_ratio=0.1, group_by_length=True, max_seq_length=64, torch_dtype="bf16", fsdp="full_shard auto_wrap"
    )
    new = load(warmup_steps=0.1, train_sampling_strategy="group_by_length", max_length=64, dtype="bfloat16", fsdp=True)
    assert old == new


def test_an_old_flag_overrides_todays_key(load):
    assert load("--lr", "1e-3", learning_rate=1e-4).training["learning_rate"] == 1e-3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr": 1e-3, "learning_rate": 1e-4}, '"lr" and "learning_rate" both set learning_rate'),
        ({"init_checkpoint_path": "sharded"}, "from model_name_or_path"),
        ({"lora_all_modules": False}, "lora_target_modules names the layers"),
        ({"stage": "ppo"}, 'objective is "ppo", but must be one of sft'),
        ({"added_tokens": 5}, "lists the tokens themselves"),
        ({"warmup_ratio": 3}, "warmup_ratio is 3"),
    ],
)
def test_an_old_flag_that_cannot_be_honoured_names_its_replacement(load, refusal, keys, message):
    assert message in refusal(load, **keys)
