import json
import re
import shlex
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_ext.export import repo as uploads
from hf_ext.export.merge import merge
from hf_ext.export.push import push
from hf_ext.export.repo import check_hub
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.owned import is_signed, write_signed
from hf_ext.system import retry
from hf_ext.system.errors import RunError, UserError
from tests.export.finished import finished_run, logits_of
from tests.hub import READ_TOKEN, TOKEN, StoredRepo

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


def test_adapter_and_merged_model_go_to_their_own_private_repos_and_load(hub, trained, model_dir, tmp_path):
    run, expected, tokenizer = trained
    assert push(run.path) == [f"{hub.url}/me/adapter", f"{hub.url}/me/merged"]
    load = AutoModelForCausalLM.from_pretrained
    for name, loader in (("adapter", lambda path: PeftModel.from_pretrained(load(model_dir), path)), ("merged", load)):
        repo = hub.repos[f"me/{name}"]
        assert repo.private
        assert not any(TOKEN.encode() in content for content in repo.files.values())
        loaded = loader(repo.download(tmp_path / name))
        torch.testing.assert_close(logits_of(loaded, tokenizer), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "drop"])
@pytest.mark.parametrize("request_name", ["create", "info", "tree", "card", "preupload", "batch", "put", "commit"])
def test_push_survives_each_failure_at_each_request(hub, run, request_name, fault):
    hub.fail(request_name, fault, times=CLIENT_TRIES + 1 if request_name in ("preupload", "batch", "put") else 2)
    push(run.path, "me/model")
    assert not hub.faults[request_name]
    hub.repos["me/model"].assert_holds(run.final)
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
@pytest.mark.parametrize("asked, least", [("20", 20), ("240", 240), ("86400", 60)])
def test_retry_after_is_obeyed_within_reason(hub, run, request_name, asked, least):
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
    hub.repos["me/model"].assert_holds(run.final)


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
    repo.assert_holds(run.final)


def test_stray_files_stay_at_home(hub, run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    for folder in (copy, copy / "final"):
        for name in (".env", "notes.txt", "train.py", "keys.json", "training_args.bin"):
            (folder / name).write_text(f"HF_TOKEN={TOKEN}")
    push(copy, "me/model")
    hub.repos["me/model"].assert_holds(run.final)


def test_a_model_with_its_own_code_takes_that_code_along(hub, run, tmp_path):
    folder = shutil.copytree(run.merged, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "tiny.TinyConfig"}}))
    (folder / "tiny.py").write_text("from .parts import TinyConfig")
    (folder / "parts.py").write_text("class TinyConfig: ...")
    (folder / "train.py").write_text("PASSWORD = 1")
    push(folder, "me/model")
    (folder / "train.py").unlink()
    hub.repos["me/model"].assert_holds(folder)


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


# ---- Which model goes ----


@pytest.fixture
def copy(run, tmp_path):
    folder = OutputFolder(shutil.copytree(run.path, tmp_path / "run"))
    folder.update_run(pushed_to={})
    return folder


def test_a_runs_folder_means_its_final_whatever_lies_beside_it(hub, copy, model_dir):
    shutil.copytree(model_dir, copy.path, dirs_exist_ok=True)
    (copy.path / "README.md").write_text("My notes")
    push(copy.path, "me/model")
    hub.repos["me/model"].assert_holds(copy.final)
    assert is_signed(hub.repos["me/model"].files["README.md"])
    copy.update_run(trained=False)
    for path in (copy.path, copy.final):
        with pytest.raises(UserError, match="not finished"):
            push(path, "me/other")
    assert "me/other" not in hub.repos


def test_the_record_follows_each_way_of_pushing(hub, copy):
    assert push(copy.merged) == [f"{hub.url}/me/merged"]
    assert push(copy.final) == [f"{hub.url}/me/adapter"]
    assert copy.read_run().pushed_to == {"me/adapter": "final", "me/merged": "merged"}
    push(copy.merged, "adapter")
    hub.repos["me/adapter"].assert_holds(copy.merged)
    assert copy.read_run().pushed_to == {"adapter": "merged", "me/merged": "merged"}

    checkpoint = shutil.copytree(copy.final, copy.path / "checkpoint-3", ignore=shutil.ignore_patterns(".*", "*.md"))
    for name in ("run.json", "recipe.json"):
        shutil.copy(copy.path / name, checkpoint)
    (checkpoint / "README.md").write_text("---\nbase_model: /home/alice/base\n---\nPEFT's blank card")
    Checkpoint(checkpoint).seal("1")
    push(checkpoint, "me/merged")
    assert copy.read_run().pushed_to == {"adapter": "merged"}
    assert hub.repos["me/merged"].files.keys() == {path.name for path in copy.final.glob("[!.R]*")}


@pytest.mark.parametrize("fault", ["no weights", "cut short", "no config", "a shard is lost", "two models"])
def test_a_model_that_would_not_load_is_not_pushed(hub, run, model_dir, tmp_path, fault):
    size = "100KB" if fault == "a shard is lost" else "1GB"
    AutoModelForCausalLM.from_pretrained(model_dir).save_pretrained(tmp_path, max_shard_size=size)
    weights = min(tmp_path.glob("*.safetensors"))
    if fault == "cut short":
        weights.write_bytes(weights.read_bytes()[:-1])
    elif fault == "two models":
        for path in run.final.glob("adapter_*"):
            shutil.copy(path, tmp_path)
    else:
        (tmp_path / "config.json" if fault == "no config" else weights).unlink()
    with pytest.raises(UserError, match="would not load|has no model"):
        push(tmp_path, "me/model")
    assert hub.requests == []


def test_each_push_leaves_its_own_model_and_the_users_other_files(hub, run, model_dir, tmp_path):
    sharded = tmp_path / "sharded"
    AutoModelForCausalLM.from_pretrained(model_dir).save_pretrained(sharded, max_shard_size="100KB")
    users = ["LICENSE", ".gitattributes", "q8.gguf", "word2vec.model", "v1/config.json", "v1/model.safetensors"]
    users = dict.fromkeys(users, b"mine")
    older = ["pytorch_model.bin", "adapter_model.bin", "special_tokens_map.json", "added_tokens.json"]
    older += ["chat_template.json", "additional_chat_templates/tool_use.jinja", "tokenizer.model"]
    repo = hub.repos["me/model"] = StoredRepo(private=True, files=users | dict.fromkeys(older, b"old"))
    for folder in (run.merged, run.final, run.merged, sharded, run.merged):
        push(folder, "me/model")
        repo.assert_holds(folder, users)


# ---- The card ----


def test_a_card_written_on_the_hub_stays_even_while_it_cannot_be_read(hub, copy, capsys):
    repo = hub.repos["me/model"] = StoredRepo(private=True, files={"README.md": b"# Mine"})
    for fault in (503, 404, "drop"):
        hub.fail("download", fault)
        with pytest.raises(RunError):
            push(copy.path, "me/model", max_retries=0)
        assert not hub.faults["download"]
        assert repo.files == {"README.md": b"# Mine"} and copy.read_run().pushed_to == {}
    hub.fail("download", 503)
    push(copy.path, "me/model")
    assert repo.files["README.md"] == b"# Mine" and "adapter_model.safetensors" in repo.files
    assert capsys.readouterr().err.count("keeps its README.md") == 1


def test_a_card_written_on_the_hub_during_the_upload_stays(hub, copy):
    repo = hub.repos["me/model"] = StoredRepo(private=True)
    batch = hub.batch
    hub.batch = lambda *request: repo.files.update({"README.md": b"# Mine"}) or batch(*request)
    push(copy.path, "me/model")
    assert repo.files["README.md"] == b"# Mine" and "adapter_model.safetensors" in repo.files


def test_the_users_edits_arrive_until_someone_edits_on_the_hub(hub, copy):
    card = copy.final / "README.md"
    written = card.read_bytes()

    def after_pushing(content):
        card.write_bytes(content)
        push(copy.path, "me/model")
        return hub.repos["me/model"].files["README.md"]

    assert is_signed(after_pushing(written))
    assert after_pushing(written + b"One") == written + b"One"
    assert after_pushing(b"Two") == b"Two"
    assert after_pushing(written) == b"Two"
    assert after_pushing(b"Three") == b"Three"
    assert after_pushing(f"Log in with {TOKEN}".encode()) == b"Three"
    hub.repos["me/model"].files["README.md"] = b"Three, corrected"
    assert after_pushing(b"Four") == b"Three, corrected"


def test_an_earlier_releases_card_is_never_sent_as_it_is(hub, copy, tmp_path):
    write_signed(copy.final / "README.md", '"cache_dir": "alice"\n', "card")
    push(copy.path, "me/model")
    assert b"## Recipe" in hub.repos["me/model"].files["README.md"]
    push(shutil.copytree(copy.final, tmp_path / "bare"), "me/bare")
    assert not any(b"alice" in content for repo in hub.repos.values() for content in repo.files.values())


# ---- What stays on this machine ----


def test_no_path_or_variable_is_uploaded_and_the_cards_code_loads_the_model(
    hub, tmp_path, model_dir, chat_file, monkeypatch, capsys
):
    base = shutil.copytree(model_dir, tmp_path / "secret-base")
    more = shutil.copy(chat_file, tmp_path / "secret-more.jsonl")
    monkeypatch.setenv("ROWS", str(shutil.copy(chat_file, tmp_path / "secret-rows.jsonl")))
    monkeypatch.setenv("TAG", "secret-tag")
    monkeypatch.setenv("SEED", "918273")
    keys = {"dataset": ["${ROWS}", str(more)], "run_name": "${TAG}", "seed": "${SEED:-918273}"}
    keys |= {"cache_dir": str(tmp_path / "secret-cache"), "added_tokens": [f"/a/{n}/" for n in range(99)]}
    run, model, tokenizer = finished_run(tmp_path / "secret-run", base, chat_file, **keys)
    merge(run.path)
    push(run.path, "me/adapter", "me/merged")
    sent = [content for repo in hub.repos.values() for content in repo.files.values()]
    sent += [(folder / "README.md").read_bytes() for folder in (run.final, run.merged)]
    assert not [content for content in sent if re.search(rb"secret-|918273", content)]
    assert str(base) in (run.final / "adapter_config.json").read_text()
    assert "Load the base yourself" in capsys.readouterr().err

    repo, names = hub.repos["me/adapter"], {}
    code = re.search(r"```python\n(.*?)```", repo.files["README.md"].decode(), re.DOTALL)[1]
    code = code.replace("me/adapter", str(repo.download(tmp_path / "download")))
    exec(code.replace("path/to/the/base", str(base)), names)
    torch.testing.assert_close(logits_of(names["model"], tokenizer), logits_of(model, tokenizer))
    assert names["tokenizer"].get_vocab() == tokenizer.get_vocab()


def test_a_scripts_configs_lose_their_paths_and_tokens_and_nothing_else(hub, copy, tmp_path, monkeypatch):
    folder = shutil.copytree(copy.final, tmp_path / "bare", ignore=shutil.ignore_patterns(".*", "*.md"))
    monkeypatch.chdir(tmp_path)
    kept = {
        "unk_token": "/",
        "extra_special_tokens": ["/a/b/"],
        "chat_template": "/x/y {{ z }}",
        "site": "https://a/b/",
    }
    private = {"name_or_path": "./m", "vocab_file": "/home/alice/vocab.json", "token": TOKEN, "root": "~/data"}
    (folder / "tokenizer_config.json").write_text(json.dumps(kept | private | {"part": private}))
    for base, sent in (("run/merged", None), ("org/base", "org/base")):
        (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        push(folder, "me/model")
        files = hub.repos["me/model"].files
        assert json.loads(files["adapter_config.json"]) == {"base_model_name_or_path": sent}
        assert json.loads(files["tokenizer_config.json"]) == kept | {"part": {}}
