import signal

import pytest

from hf_ext.system.signals import Signals, Stopped
from tests.runner.faults import Signal
from tests.runner.forked import assert_same_weights, checkpoints, run


@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, 143), (signal.SIGINT, 130)])
def test_signal_ends_the_step_saves_and_writes_no_final(base, tmp_path, number, status):
    result = run(base | {"output_dir": tmp_path}, Signal(step=2, number=number))
    assert result.status == status
    assert "Saved step 2. Run the same command again" in result.output
    assert "Traceback" not in result.output
    assert checkpoints(tmp_path) == [2]
    assert not (tmp_path / "final").exists()


def test_second_ctrl_c_stops_at_once(base, tmp_path):
    assert run(base | {"output_dir": tmp_path}, Signal(step=2, number=signal.SIGINT, times=2)).status == 130
    assert checkpoints(tmp_path) == []


def test_save_strategy_no_writes_no_checkpoint_even_for_a_signal(base, tmp_path):
    result = run(base | {"output_dir": tmp_path, "save_strategy": "no", "save_steps": None}, Signal(step=2))
    assert result.status == 143
    assert "Nothing was saved" in result.output
    assert checkpoints(tmp_path) == []


def test_signal_outside_training_stops_at_once_and_the_handlers_are_put_back():
    before = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(Stopped) as stop, Signals().handled():
        signal.raise_signal(signal.SIGUSR1)
    assert stop.value.exit_status == 143
    assert signal.getsignal(signal.SIGUSR1) == before


def test_signal_to_one_fsdp_rank_stops_both_and_the_run_resumes_exactly(base, tmp_path):
    settings = base | {"fsdp": True, "max_steps": 5}
    run(settings | {"output_dir": tmp_path / "a"}, ranks=2).ok()
    result = run(settings | {"output_dir": tmp_path / "b"}, Signal(step=2, rank=1), ranks=2)
    assert result.status == 143
    assert result.output.count("Stopped by SIGTERM") == 1
    assert checkpoints(tmp_path / "b") == [2]
    run(settings | {"output_dir": tmp_path / "b"}, ranks=2).ok()
    assert_same_weights(tmp_path / "a/final", tmp_path / "b/final")
