"""An upstream release that has moved something on which the trainers depend."""

import re
from pathlib import Path

import pytest
import transformers
import trl
from packaging.version import Version

import hf_ext
from hf_ext.runner.loop.step_end import RunTrainer
from hf_ext.system.errors import RunError
from hf_ext.trainer import compatibility
from hf_ext.trainer.compatibility import TESTED, require_known_upstream
from tests.parity import build
from tests.tiny import tiny_model


@pytest.mark.parametrize("name", ["_prepare_for_training", "_save_checkpoint", "_finalize_training", "_run_epoch"])
def test_a_renamed_method_is_refused_with_the_tested_versions(name, monkeypatch, tmp_path):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(RunError, match=f"has no {name}.*transformers=={TESTED['transformers']} trl=="):
        build(hf_ext, tiny_model(), tmp_path)


def test_each_trainer_is_checked_for_its_own_overrides(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_load_scaler")
    monkeypatch.delattr(next(c for c in trl.SFTTrainer.__mro__ if "_send_telemetry" in vars(c)), "_send_telemetry")
    require_known_upstream(hf_ext.Trainer)
    for trainer, name in [(RunTrainer, "_load_scaler"), (hf_ext.SFTTrainer, "_send_telemetry")]:
        with pytest.raises(RunError, match=name):
            require_known_upstream(trainer)


@pytest.mark.parametrize("changed", [lambda self, model: 0, lambda self, model, trial, metrics=None: 0])
def test_other_arguments_are_refused(changed, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", changed)
    with pytest.raises(RunError, match="_save_checkpoint takes other arguments"):
        require_known_upstream(hf_ext.Trainer)


def test_a_method_that_upstream_keeps_and_no_longer_calls_is_refused(monkeypatch):
    attributes = compatibility._attributes_in
    monkeypatch.setattr(compatibility, "_attributes_in", lambda module: attributes(module) - {"_save", "_tr_loss"})
    with pytest.raises(RunError, match=r"has no _tr_loss.*no longer calls _save\b"):
        require_known_upstream(hf_ext.Trainer)


def test_another_librarys_wrapper_is_no_change(monkeypatch, tmp_path):
    original = transformers.Trainer._run_epoch
    monkeypatch.setattr(transformers.Trainer, "_run_epoch", lambda *args, **kwargs: original(*args, **kwargs))
    assert build(hf_ext, tiny_model(), tmp_path, max_steps=1).train().global_step == 1


def test_the_tested_versions_are_the_least_that_the_package_asks_for():
    asked = dict(re.findall(r'"(\w+)>=([\d.]+)', (Path(__file__).parents[2] / "pyproject.toml").read_text()))
    assert {name: Version(asked[name]) for name in TESTED} == {name: Version(v) for name, v in TESTED.items()}
