import pytest

from hf_ext.cli import main
from tests.runner.forked import flags, read, run


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_adapter_run_is_merged_and_becomes_the_base(base, finished, tmp_path, ranks):
    settings = base | {"model_name_or_path": finished, "output_dir": tmp_path / "next", "max_steps": 2, "seed": 7}
    assert main(["check", *flags(settings)]) == 0 and not (finished / "merged").exists()
    run(settings, ranks=ranks).ok()
    assert read(tmp_path / "next/final/adapter_config.json")["base_model_name_or_path"] == str(finished / "merged")
    before, after = read(finished / "metrics.json"), read(tmp_path / "next/metrics.json")
    assert after["initial_eval_loss"] == pytest.approx(before["eval_loss"], abs=0.005)
    assert "already trained" in run(settings, ranks=ranks).ok().output


def test_a_fully_trained_run_is_a_base_as_it_is(base, tmp_path):
    run(base | {"finetune_type": "full", "lora_dropout": None, "output_dir": tmp_path / "first", "max_steps": 2}).ok()
    run(base | {"model_name_or_path": tmp_path / "first", "output_dir": tmp_path / "next", "max_steps": 2}).ok()
    before, after = (read(tmp_path / name / "metrics.json") for name in ("first", "next"))
    assert after["initial_eval_loss"] == pytest.approx(before["eval_loss"], rel=1e-5)


def test_an_unfinished_run_is_no_base(base, stopped, tmp_path):
    result = run(base | {"model_name_or_path": stopped, "output_dir": tmp_path / "next"})
    assert result.status == 2 and "has not finished" in result.output


def test_a_continued_adapter_keeps_its_held_out_rows_under_another_seed(base, finished, tmp_path):
    settings = base | {"adapter_name_or_path": finished / "final", "output_dir": tmp_path / "next", "seed": 7}
    run(settings | {"max_steps": 2}).ok()
    assert read(tmp_path / "next/run.json")["data"]["held_out"] == read(finished / "run.json")["data"]["held_out"]
    before, after = read(finished / "metrics.json"), read(tmp_path / "next/metrics.json")
    assert after["initial_eval_loss"] == pytest.approx(before["eval_loss"], rel=1e-5)
