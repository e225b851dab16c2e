import json
import shlex
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from hf_ext import retry
from hf_ext.errors import RunError, UserError
from hf_ext.outputs import hub as uploads
from hf_ext.outputs.hub import check_hub, push
from hf_ext.outputs.merge import merge
from tests.hub import READ_TOKEN, TOKEN, StoredRepo
from tests.outputs.finished import finished_run, logits_of

CLIENT_TRIES = 6  # of the requests that huggingface_hub repeats by itself


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_dir, chat_file):
    keys = {"merge": True, "push_to_hub": True, "hub_model_id": "me/adapter", "hub_merged_model_id": "me/merged"}
    run, model, tokenizer = finished_run(
        tmp_path_factory.mktemp("pushed") / "my run", model_dir, chat_file, hub_token=TOKEN, **keys
    )
    merge(run.path)
    return run, logits_of(model, tokenizer), tokenizer


@pytest.fixture
def run(trained):
    return trained[0]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_adapter_and_merged_model_go_to_their_own_private_repos_and_load(hub, trained, tmp_path):
    run, expected, tokenizer = trained
    assert push(run.path) == [f"{hub.url}/me/adapter", f"{hub.url}/me/merged"]
    for name, loader in (("adapter", AutoPeftModelForCausalLM), ("merged", AutoModelForCausalLM)):
        repo = hub.repos[f"me/{name}"]
        assert repo.private
        assert not any(TOKEN.encode() in content for content in repo.files.values())
        loaded = loader.from_pretrained(repo.download(tmp_path / name))
        torch.testing.assert_close(logits_of(loaded, tokenizer), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "drop"])
@pytest.mark.parametrize("request_name", ["create", "info", "card", "preupload", "batch", "put", "commit"])
def test_push_survives_each_failure_at_each_request(hub, run, request_name, fault):
    hub.fail(request_name, fault, times=CLIENT_TRIES + 1 if request_name in ("preupload", "batch", "put") else 2)
    push(run.path, "me/model")
    assert not hub.faults[request_name]
    assert hub.repos["me/model"].files == files_in(run.final)
    assert len(hub.repos["me/model"].commits) == 1


def test_a_silent_server_is_given_up_on_and_asked_again(hub, run, monkeypatch):
    monkeypatch.setattr(retry, "LONGEST_SILENCE", 0.5)
    hub.fail("create", "stall")
    said = []
    monkeypatch.setattr(retry, "say", said.append)
    push(run.path, "me/model")
    assert "ReadTimeout" in said[0]


def test_a_failure_of_the_xet_uploader_is_retried(hub, run, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path))
    with pytest.raises(RunError, match="hf-ext push"):
        push(run.path, "me/model", max_retries=2)
    assert hub.requests.count("preupload") == 3
    assert "xet" in hub.requests


@pytest.mark.parametrize("request_name", ["create", "preupload"])
@pytest.mark.parametrize("asked, least", [("20", 20), ("86400", 60)])
def test_retry_after_is_obeyed_up_to_a_minute(hub, run, request_name, asked, least):
    hub.fail(request_name, 429, headers={"Retry-After": asked})
    push(run.path, "me/model")
    [wait] = hub.waits
    assert least <= wait <= least + 1


def test_a_rate_limit_window_is_capped_too(hub, run):
    hub.fail("preupload", 429, headers={"RateLimit": '"api";r=0;t=86400'})
    push(run.path, "me/model")
    assert hub.waits == [61]


def test_an_outage_ends_in_a_command_that_completes_the_push(hub, run):
    hub.fail("commit", 500, times=6)
    with pytest.raises(RunError, match="HTTP 500") as failure:
        push(run.path, "me/model", private=False)
    assert failure.value.exit_status == 1
    assert all(2**n <= wait <= 2 ** (n + 1) for n, wait in enumerate(hub.waits)) and len(hub.waits) == 5
    assert any(wait % 1 for wait in hub.waits), "no jitter"
    command = shlex.split(str(failure.value).partition("To push it: ")[2])
    assert command == ["hf-ext", "push", str(run.path), "--hub_model_id", "me/model", "--hub_private_repo", "false"]
    push(run.path, "me/model", private=False)
    assert hub.repos["me/model"].files == files_in(run.final)


@pytest.mark.parametrize(
    "token, exists, fix",
    [("hf_revoked", False, "hf auth login"), (READ_TOKEN, False, "write access"), (READ_TOKEN, True, "write access")],
)
def test_a_refused_token_fails_at_once_with_the_fix_and_is_not_shown(hub, run, token, exists, fix):
    if exists:
        hub.repos["me/model"] = StoredRepo(private=True)
    for call in (lambda: check_hub("me/model", token=token), lambda: push(run.path, "me/model", token=token)):
        with pytest.raises(RunError, match=fix) as failure:
            call()
        assert token not in str(failure.value)
    assert hub.waits == []


def test_a_missing_token_or_a_bad_name_is_refused_before_any_request(hub, monkeypatch):
    with pytest.raises(UserError, match="no Hub repo name"):
        check_hub("me/my model")
    monkeypatch.setattr(uploads, "get_token", lambda: None)
    with pytest.raises(UserError, match="hf auth login"):
        check_hub("me/model")
    assert hub.requests == []


def test_an_outage_before_training_is_only_reported(hub, capsys):
    hub.fail("create", 503, times=9)
    check_hub("me/model")
    assert "Training goes on" in capsys.readouterr().err


def test_an_existing_public_repo_is_refused_unless_asked_for(hub, run):
    repo = hub.repos["me/model"] = StoredRepo(private=False)
    with pytest.raises(UserError, match="hub_private_repo"):
        check_hub("me/model")
    with pytest.raises(RunError, match="public repo"):
        push(run.path, "model")
    assert repo.files == {} and hub.blobs == {}
    push(run.path, "model", private=False)
    assert repo.files == files_in(run.final)


def test_stray_files_stay_at_home(hub, run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    for folder in (copy, copy / "final"):
        for name in (".env", "notes.txt", "train.py", "keys.json", "training_args.bin"):
            (folder / name).write_text(f"HF_TOKEN={TOKEN}")
    push(copy, "me/model")
    assert hub.repos["me/model"].files == files_in(run.final)


def test_a_model_with_its_own_code_takes_that_code_along(hub, run, tmp_path):
    folder = shutil.copytree(run.merged, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "tiny.TinyConfig"}}))
    (folder / "tiny.py").write_text("class TinyConfig: ...")
    push(folder, "me/model")
    assert hub.repos["me/model"].files == files_in(folder)


def test_a_whole_model_replaces_earlier_weights_and_nothing_else(hub, run):
    earlier = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json", "LICENSE"]
    hub.repos["me/model"] = StoredRepo(private=True, files=dict.fromkeys(earlier, b"old"))
    push(run.path, merged_repo_id="me/model")
    assert hub.repos["me/model"].files == files_in(run.merged) | {"LICENSE": b"old"}


def test_what_is_missing_is_named_before_any_request(hub, run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("merged"))
    with pytest.raises(UserError, match="hf-ext merge"):
        push(copy)
    with pytest.raises(UserError, match="a repo each"):
        push(run.path, "me/same", "me/same")
    (copy / "recipe.json").write_text("{}")
    with pytest.raises(UserError, match="--hub_model_id"):
        push(copy)
    assert hub.requests == []
