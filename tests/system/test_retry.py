import random
from types import SimpleNamespace

import httpx2
import pytest
from huggingface_hub import get_session
from huggingface_hub.errors import OfflineModeIsEnabled

from hf_ext.system import retry


@pytest.mark.parametrize(
    "cause, tries",
    [(httpx2.ConnectError("refused"), 3), (OfflineModeIsEnabled(), 1), (FileNotFoundError("config.json"), 1)],
)
def test_a_wrapped_error_is_retried_by_its_cause_and_nothing_is_left_changed(monkeypatch, cause, tries):
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=lambda seconds: None))
    calls, state, hooks = [], random.getstate(), str(get_session().event_hooks)

    def download():
        calls.append(cause)
        raise OSError("We couldn't load this model") from cause

    with pytest.raises(OSError, match="couldn't load"):
        retry.with_retries(download, "Downloading", max_retries=2)
    assert len(calls) == tries
    assert (random.getstate(), str(get_session().event_hooks)) == (state, hooks)
