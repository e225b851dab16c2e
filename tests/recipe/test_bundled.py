"""The expected values are the ones written in the scripts that these recipes replace."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from hf_ext.recipe.catalog import bundled_recipes
from hf_ext.recipe.load import load_recipe
from hf_ext.run import main

SCRIPTS = {
    "openllama3b_zero2": """
        model_name_or_path=openlm-research/open_llama_3b finetune_type=full eval_size=0 max_length=2048
        dataset=conceptofmind/tasksource-instruct-open-llama-2k per_device_train_batch_size=8
        gradient_accumulation_steps=1 num_train_epochs=1 learning_rate=2e-5 warmup_steps=0.01 max_grad_norm=1 seed=42
        bf16=true activation_checkpointing=true deepspeed=zero2_offload ddp_timeout=1000000 save_steps=500
        save_total_limit=0 logging_steps=1 report_to=["wandb"] wandb_project=open_llama push_to_hub=true
        hub_model_id=Open-Llama-3b-test hub_private_repo=true hub_max_retries=5""",
    "llama7b_alpaca_neftune_fsdp": f"""
        finetune_type=full chat_template=alpaca train_on=answers max_length=512 pad_token=[PAD] data_fraction=1
        data_seed=42 eval_size=0 neftune_noise_alpha=5 learning_rate=5e-5 examples_per_step={1 * 32 * 4}
        per_device_train_batch_size=1 max_steps={52002 * 3 // 128} lr_scheduler_type=cosine warmup_steps=0.03
        weight_decay=0 max_grad_norm=1 fsdp=true save_steps={52002 * 3 / 128 // 10} save_total_limit=1
        logging_steps=1 activation_checkpointing=null""",
    "falcon7b_orca_qlora": """
        model_name_or_path=tiiuae/falcon-7b dataset=Open-Orca/OpenOrca train_subset=100000 eval_subset=50000
        max_length=512 finetune_type=qlora bits=4 double_quant=true quant_type=nf4 lora_r=8 lora_alpha=16
        lora_dropout=0.05 lora_bias=none lora_target_modules=all-linear max_memory_MB=24000 optim=paged_adamw_8bit
        per_device_train_batch_size=8 per_device_eval_batch_size=16 gradient_accumulation_steps=1 max_steps=null
        num_train_epochs=3 weight_decay=0 learning_rate=1e-5 max_grad_norm=0.3 activation_checkpointing=true
        lr_scheduler_type=cosine warmup_steps=0.03 logging_steps=10 train_sampling_strategy=group_by_length
        save_steps=200 save_total_limit=40 report_to=["tensorboard"] eval_steps=200 eval_strategy=steps
        logging_first_step=true seed=0 tf32=true""",
    "pythia160m_minipile": f"""
        model_name_or_path=EleutherAI/pythia-160m-deduped model_revision=step0 finetune_type=full max_length=2048
        examples_per_step=1024 per_device_train_batch_size=8 max_steps=1024 warmup_steps={int(0.01 * 1024)}
        learning_rate=6e-4 lr_scheduler_type=cosine min_lr=6e-5 optim=adam_torch adam_beta1=0.9 adam_beta2=0.95
        adam_epsilon=1e-8 weight_decay=0.01 max_grad_norm=1 fp16=true seed=42 logging_steps=10 eval_strategy=steps
        eval_steps=100 save_steps=1024 save_total_limit=1 report_to=[]""",
    "chat_qlora_zero3": """
        model_name_or_path=org/base dataset=org/chats finetune_type=qlora bits=4 quant_type=nf4 double_quant=true
        lora_r=16 lora_alpha=32 lora_dropout=0.05 lora_bias=none lora_target_modules=all-linear use_rslora=true
        chat_template=chatml train_on=all max_length=2048 eval_size=0.01 eval_subset=10 per_device_train_batch_size=1
        per_device_eval_batch_size=1 gradient_accumulation_steps=4 warmup_steps=0.1 num_train_epochs=1 max_steps=null
        learning_rate=2e-4 scale_lr_by_processes=true fp16=true logging_steps=1 eval_strategy=steps eval_steps=50
        optim=adamw_torch_fused weight_decay=0.01 lr_scheduler_type=cosine activation_checkpointing=true
        report_to=["tensorboard"] save_total_limit=1 deepspeed=zero3_offload merge=true merge_base=original
        push_to_hub=false""",
}
RUN_ANYWHERE = ["dpo_lora", "kto_lora", "grpo_lora", "pretrain_scratch", "sft_full_neftune", "sft_lora", "sft_qlora"]


def read(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


@pytest.fixture
def as_the_scripts_ran(write, monkeypatch):
    for split in ("train", "validation"):
        write(f"MiniPile_k440InterHigh/minipile_k440InterHigh_{split}_shard_0.parquet")
    monkeypatch.setenv("HF_BASE_MODEL_NAME", "org/base")
    monkeypatch.setenv("HF_DATASET_NAME", "org/chats")


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_recipe_resolves_to_its_scripts_hyperparameters(name, as_the_scripts_ran):
    expected = {key: read(value) for key, value in (pair.split("=") for pair in SCRIPTS[name].split())}
    settings = load_recipe([name]).settings
    assert {key: settings.get(key) for key in expected} == expected


def test_the_chat_recipe_reads_its_scripts_environment_variables(as_the_scripts_ran, monkeypatch):
    for name, value in {"N_STEPS": "7", "HF_USERNAME": "me", "HF_ADAPTER_NAME": "a", "HF_MODEL_NAME": "m"}.items():
        monkeypatch.setenv(name, value)
    recipe = load_recipe(["chat_qlora_zero3", "--push_to_hub"])
    assert (recipe.training["max_steps"], recipe.run.hub_model_id, recipe.run.hub_merged_model_id) == (
        7,
        "me/a",
        "me/m",
    )


@pytest.mark.parametrize("name", bundled_recipes())
def test_each_recipe_takes_another_model_and_data_with_two_flags(name, write):
    data = write("mine.jsonl")
    recipe = load_recipe([name, "--model_name_or_path", "my/model", "--dataset", "mine.jsonl"])
    assert (recipe.data.dataset, recipe.data.eval_dataset, recipe.data.dataset_format) == (data, None, None)
    assert recipe.model.model_revision is None and "output_dir" not in recipe.training


@pytest.mark.parametrize("name", RUN_ANYWHERE)
def test_the_small_recipes_bring_their_data_and_assume_nothing_of_the_machine(name):
    recipe = load_recipe([name])
    rows = Path(recipe.data.dataset).read_text().splitlines()
    assert len(set(rows)) == len(rows) >= 20
    assert recipe.run.examples_per_step and not recipe.training.keys() & {"max_steps", "bf16", "fp16", "deepspeed"}


def test_the_catalog_lists_every_recipe_with_a_description():
    assert sorted(bundled_recipes()) == sorted([*SCRIPTS, *RUN_ANYWHERE])
    assert all(bundled_recipes().values())


@pytest.mark.parametrize("name", bundled_recipes())
def test_each_recipe_trains_on_a_laptop_and_stock_libraries_load_the_result(name, model_dir, chat_file):
    flags = ["--model_name_or_path", str(model_dir), "--max_steps", "2", "--use_cpu"]
    flags += ["--report_to", "none", "--push_to_hub", "false"]
    if name == "grpo_lora":  # A tiny model gets no sum right.
        Path("reward.py").write_text("def length(completions, **_): return map(len, completions)")
        flags += ["--scorer", "reward.py:length"]
    assert main([name, *flags, *(["--dataset", str(chat_file)] if name in SCRIPTS else [])]) == 0
    loader = AutoPeftModelForCausalLM if "lora" in name else AutoModelForCausalLM
    trained, base = loader.from_pretrained(f"outputs/{name}/final"), AutoModelForCausalLM.from_pretrained(model_dir)
    after, before = (model(torch.tensor([[1, 5, 9]])).logits[..., :100].float() for model in (trained, base))
    assert after.isfinite().all() and not torch.equal(after, before)
