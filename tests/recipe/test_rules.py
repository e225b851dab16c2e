import pytest

from hf_ext.recipe.load import load_recipe


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": None}, "my.json: dataset is not set"),
        ({"bf16": True, "fp16": True}, "bf16 and fp16 replace each other"),
        ({"eval_dataset": "a/b", "eval_size": 5}, "replace each other"),
        ({"examples_per_step": 8, "gradient_accumulation_steps": 2}, "replace each other"),
        ({"from_scratch": True, "finetune_type": "lora"}, "Set finetune_type to full"),
        ({"lora_target_modules": "*_proj"}, "no regular expression"),
        ({"streaming": True}, "Set max_steps"),
        ({"eval_size": 2.5}, "a fraction below 1 or a whole number"),
        ({"min_lr": 1e-3}, "above learning_rate"),
        ({"early_stopping_patience": 2, "eval_size": 0}, "needs held-out data"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "Set eval_steps"),
        ({"load_best_model_at_end": True, "eval_steps": 30, "save_steps": 50}, "multiple of eval_steps"),
        ({"metric_for_best_model": "accuracy"}, "losses and a score"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"cycles": 2}}, "cycles"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"push_to_hub": True}, "Set hub_model_id"),
        ({"merge": True, "hub_model_id": "a/b", "hub_merged_model_id": "a/b"}, "its own repo"),
        ({"report_to": "tensorbord"}, 'Did you mean "tensorboard"?'),
        ({"dataloader_num_workers": 4}, "dataloader_num_workers cannot be 4"),
        ({"logging_nan_inf_filter": True}, "always reported"),
        ({"ignore_data_skip": True}, "exactly where it stopped"),
    ],
)
def test_settings_that_cannot_work_are_refused(load, refusal, keys, message):
    assert message in refusal(load, **keys)


def test_no_arguments_at_all_point_to_the_bundled_recipes(refusal):
    assert "hf-ext recipes" in refusal(load_recipe, [])


def test_a_fixed_key_may_state_what_the_runner_does_anyway(load):
    assert load(do_train=True, dataloader_num_workers=0) == load()
