import shutil

import pytest

from tests.runner.faults import Signal
from tests.runner.forked import run


@pytest.fixture(scope="session")
def base(model_dir, chat_file):
    """Everything that makes resuming hard. 40 training rows give 7 steps an epoch, the last of them short."""
    return {
        "model_name_or_path": model_dir,
        "dataset": chat_file,
        "eval_size": 8,
        "examples_per_step": 6,
        "max_steps": 12,
        "learning_rate": 3e-3,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "min_lr": 5e-4,
        "lora_dropout": 0.1,
        "neftune_noise_alpha": 5,
        "train_sampling_strategy": "group_by_length",
        "bf16": False,
        "logging_steps": 1,
        "save_steps": 3,
    }


@pytest.fixture(scope="session")
def straight(base, tmp_path_factory):
    """The folder of a run that was never interrupted. Read-only."""
    folder = tmp_path_factory.mktemp("straight")
    run(base | {"output_dir": folder}).ok()
    return folder


@pytest.fixture(scope="session")
def stopped_once(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    result = run(base | {"output_dir": folder}, Signal(step=10))
    assert result.status == 143, result.output
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A folder with the checkpoints of steps 9 and 10, in the second epoch."""
    return shutil.copytree(stopped_once, tmp_path / "stopped")


@pytest.fixture
def finished(straight, tmp_path):
    return shutil.copytree(straight, tmp_path / "finished")
