"""Another tool's config becomes a recipe in one message, and a recipe's mistakes come all at once."""

import pytest

from hf_ext.recipe.fields import Source
from hf_ext.recipe.load import load_recipe

AXOLOTL = """
base_model: org/model
datasets:
  - {path: org/orders, type: alpaca, split: "train[:10%]"}
adapter: lora
load_in_8bit: true
lora_r: 4
lora_alpha: 8
lora_target_linear: true
sequence_len: 300
sample_packing: true
learning_rate: 3e-4
optimizer: no_such_optimizer
gradient_checkpointing: offload
relora: false
wandb_name:
special_tokens: {pad_token: <pad>, eos_token: </s>}
moon_phase: full
"""
LLAMA_FACTORY = """
model_name_or_path: org/model
stage: sft
finetuning_type: lora
lora_rank: 32
lora_target: all
dataset: orders, remote
template: qwen
default_system: Answer briefly.
enable_thinking: false
mask_history: true
cutoff_len: 700
loraplus_lr_ratio: 16
overwrite_output_dir: true
deepspeed: configs/ds_z3_offload_config.json
"""
TRL = """
model_name_or_path: org/model
dataset_name: org/orders
dataset_config: small
eval_strategy: epoch
use_peft: true
load_in_4bit: true
eos_token: </s>
packing: false
"""


@pytest.fixture
def convert(write, refusal):
    """The recipe that the message gives, as pasted, and the message's other sections by their first words."""

    def convert(text):
        first, *others = refusal(load_recipe, [write("theirs.yaml", text)]).split("\n\n")
        recipe = load_recipe([write("ours.yaml", first.partition("\n")[2])])
        return recipe, {" ".join(section.split()[:2]): section for section in others}

    return convert


def has(recipe, **settings):
    return {name: recipe.settings.get(name) for name in settings} == settings


def test_an_axolotl_config_keeps_its_meaning_and_its_defaults(convert):
    recipe, said = convert(AXOLOTL)
    assert recipe.data.sources == [Source(path="org/orders", format="alpaca", split="train")]
    assert has(recipe, finetune_type="qlora", bits=8, lora_r=4, lora_target_modules="all-linear", max_length=300)
    assert has(recipe, chat_template="alpaca", pad_token="<pad>", learning_rate=3e-4, eval_size=0)
    assert has(recipe, num_train_epochs=1, per_device_train_batch_size=1, lr_scheduler_type="cosine", warmup_steps=0.03)
    for name in ("sample_packing", "special_tokens.eos_token", "train[:10%]", "no_such_optimizer"):
        assert name in said["These bear"]
    assert said["Not needed"].endswith("\n  wandb_name, gradient_checkpointing, relora")
    assert said["Not known"].endswith("\n  moon_phase")


def test_a_llama_factory_config_finds_its_data_sets_in_that_tools_registry(convert, write):
    orders = write("data/orders.json")
    remote = {"hf_hub_url": "org/remote", "columns": {"prompt": "ask", "response": "reply"}}
    write("data/dataset_info.json", {"orders": {"file_name": "orders.json"}, "remote": remote})
    recipe, said = convert(LLAMA_FACTORY)
    assert recipe.data.sources == [
        Source(path=orders),
        Source(path="org/remote", columns={"prompt": "ask", "completion": "reply"}),
    ]
    assert has(recipe, lora_r=32, lora_alpha=64, learning_rate=5e-5, train_on="last_answer", chat_template="qwen2_5")
    assert has(recipe, system_prompt="Answer briefly.", chat_template_kwargs={"enable_thinking": False})
    assert has(recipe, deepspeed="zero3_offload") and not recipe.run.overwrite_output_dir
    assert "loraplus_lr_ratio" in said["These bear"]


def test_a_data_set_that_the_registry_lacks_is_named(convert):
    assert 'The data set "orders" is not in data/dataset_info.json' in convert(LLAMA_FACTORY)[1]["These cannot"]


def test_a_trl_config_takes_the_defaults_of_the_installed_trl(convert):
    from trl import ModelConfig, SFTConfig

    recipe, said = convert(TRL)
    assert has(recipe, finetune_type="qlora", learning_rate=SFTConfig.learning_rate, max_length=SFTConfig.max_length)
    assert has(recipe, lora_r=ModelConfig.lora_r, lora_alpha=ModelConfig.lora_alpha, train_on="all")
    assert has(recipe, lora_dropout=ModelConfig.lora_dropout, double_quant=ModelConfig.use_bnb_nested_quant)
    assert recipe.data.eval_sources == [Source(path="org/orders", name="small", split="test")]
    assert "eos_token" in said["These bear"] and "packing" in said["Not needed"]
    assert has(convert("model_name_or_path: a/b\ndataset_name: c/d")[0], finetune_type="full", eval_size=0)


def test_no_secret_of_a_config_is_repeated(write, refusal):
    secrets = """
hub_token: hush1
swanlab_api_key: hush2
env: {WANDB_API_KEY: hush3}
deepspeed: {comet: {api_key: hush4}}
tokenizer_name_or_path: https://me:hush5@example.org/t?key=hush6
datasets: [{path: "https://me:hush7@example.org/a.csv?sig=hush8", storage: {token: hush9}}]
"""
    message = refusal(load_recipe, [write("theirs.yaml", f"base_model: org/model{secrets}")])
    assert "hush" not in message and "hub_token, swanlab_api_key" in message


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("use_peft", "Here that is finetune_type: lora."),
        ("max_samples", 'Here it is "train_subset".'),
        ("template", 'Here it is "chat_template".'),
        ("eos_token", "hf_ext has no equal of it."),
        ("epochs", 'Did you mean "num_train_epochs"?'),
        ("learningRate", 'Did you mean "learning_rate"?'),
        ("wieght_decay", 'Did you mean "weight_decay"?'),
        *[(key, "lists the keys.") for key in ("adam_beta3", "fp32", "min_length", "bos_token", "steps", "max_epochs")],
    ],
)
def test_a_stray_key_gets_a_hint_only_when_it_is_likely_right(load, refusal, key, hint):
    message = refusal(load, **{key: 1})
    assert message.startswith(f'my.json: unknown key "{key}".') and message.endswith(hint)


def test_all_mistakes_of_a_recipe_and_its_flags_come_in_one_message(load, refusal):
    keys = {"sed": 1, "lora_r": "eight", "bits": 8, "streaming": True, "warmup_ratio": 2, "dataset": ["./a", "./b"]}
    lines = refusal(load, "--bf16", "maybe", **keys).splitlines()
    wanted = ['"sed"', "lora_r is", "bits does nothing", "Set max_steps", "warmup_ratio", '"./a"', '"./b"', "bf16 is"]
    assert len(lines) == len(wanted) and all(any(words in line for line in lines) for words in wanted)


@pytest.mark.parametrize(
    "keys",
    [
        {"finetune_type": "qlor", "bits": 8},
        {"finetune_typ": "qlora", "bits": 8},
        {"streaming": True, "max_steps": "many"},
        {"model_name_or_path": None, "model_name_or_pth": "a/b"},
        {"learning_rate": "fast", "min_lr": 0.1},
    ],
)
def test_what_follows_from_a_mistake_is_not_reported_as_another(load, refusal, keys):
    assert len(refusal(load, **keys).splitlines()) == 1
