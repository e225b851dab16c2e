import pytest
import trl
from datasets import Dataset

import hf_ext
from tests.parity import Gradients, assert_same_steps, settings, with_lora
from tests.tiny import tiny_chats, tiny_model, tiny_tokenizer

PAIRS = [{"prompt": chat["messages"][:1], "completion": chat["messages"][1:]} for chat in tiny_chats(14)]


def train(library, folder, model=None, **changes):
    changes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "bf16": False, **changes}
    trainer = library.SFTTrainer(
        model=model or with_lora(tiny_model()),
        args=library.SFTConfig(**settings(folder, remove_unused_columns=True, eval_strategy="epoch", **changes)),
        train_dataset=Dataset.from_list(PAIRS),
        eval_dataset=Dataset.from_list(PAIRS[:5]),
        processing_class=tiny_tokenizer(),
    )
    trainer.gradients = Gradients()
    trainer.add_callback(trainer.gradients)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "changes", [{}, {"packing": True, "max_length": 64}, {"padding_free": True, "max_length": None}], ids=str
)
def test_sft_trainer_trains_and_logs_as_trl_does(changes, tmp_path):
    ours, theirs = (train(library, tmp_path, **changes) for library in (hf_ext, trl))
    assert ours.plan and not ours.plan.checkpointed_layers
    assert_same_steps(ours, theirs)
    for found, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert found.keys() == expected.keys()
        for key in ("entropy", "mean_token_accuracy", "num_tokens", "eval_loss", "eval_entropy", "eval_num_tokens"):
            assert found.get(key, 0) == pytest.approx(expected.get(key, 0), rel=1e-4), key


def test_trls_own_losses_run_on_its_step_without_needless_checkpointing(tmp_path):
    ours, theirs = (train(library, tmp_path, tiny_model(), loss_type="dft") for library in (hf_ext, trl))
    assert ours.plan is None and not ours.model.is_activation_checkpointing
    assert_same_steps(ours, theirs)


def test_a_dead_model_has_trls_token_accuracy(tmp_path):
    def accuracy(library):
        model = tiny_model()
        model.lm_head.weight.data.zero_()
        return train(library, tmp_path, with_lora(model), max_steps=1).state.log_history[0]["mean_token_accuracy"]

    assert accuracy(hf_ext) == accuracy(trl) == 0
