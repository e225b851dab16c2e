"""Hub models, served by a stand-in on loopback that fails on demand."""

import hashlib
import json
import re
import shutil
import threading
from http.server import ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto import tokenization_auto
from transformers.utils import hub as upstream

from hf_ext.model import pretrained
from hf_ext.model.pretrained import load_config, load_tokenizer, load_weights
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system import retry
from hf_ext.system.errors import RunError, UserError
from tests.replying import Replying
from tests.tiny import CHATML, tiny_model, tiny_tokenizer

COMMIT = "c" * 40
TEMPLATES = {"default": CHATML, "tool_use": "Tools. " + CHATML}
CLIENT_TRIES = 7  # of one file, before huggingface_hub gives up


class Handler(Replying):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.failures and hub.failing in path:
            hub.failures -= 1
            return self.reply(hub.status, b"", hub.headers)
        match = re.fullmatch(r"(?:/api/models)?/me/(\w+)(?:/(revision|tree|resolve)/\w+/?(.*))?", path)
        if not match or not (repo := hub.repos / match[1]).exists():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if match[2] in (None, "revision"):
            return self.reply(200, json.dumps({"id": f"me/{match[1]}", "sha": COMMIT}).encode())
        if not (target := repo / match[3]).exists():
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if match[2] == "tree":
            files = {str(file.relative_to(repo)): file.stat().st_size for file in target.rglob("*") if file.is_file()}
            tree = [{"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in files.items()]
            return self.reply(200, json.dumps(tree).encode())
        body = target.read_bytes()
        self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    root, model, tokenizer = tmp_path_factory.mktemp("repos"), tiny_model(), tiny_tokenizer()
    model.generation_config.eos_token_id, tokenizer.chat_template = [2, 7], TEMPLATES
    model.save_pretrained(root / "sharded", max_shard_size="300KB")
    for name in ("base", "bare"):
        model.save_pretrained(root / name)
    for name in ("base", "words", "adapter"):
        tokenizer.save_pretrained(root / name)
        (root / name / "special_tokens_map.json").write_text('{"bos_token": "<|im_start|>"}')
    for name in ("adapter", "wordless"):
        (root / name).mkdir(exist_ok=True)
        (root / name / "adapter_config.json").write_text("{}")
        (root / name / "adapter_model.safetensors").write_text("weights")
    (root / "base" / "preprocessor_config.json").write_text("{}")
    (root / "base" / "pytorch_model.bin").write_text("the same weights again")
    shutil.copytree(root / "words", root / "base" / "checkpoint-5")
    return root


@pytest.fixture
def hub(repos, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = hub = SimpleNamespace(repos=repos, requests=[], waits=[], failures=0)
    hub.fail = lambda part, times=10**6, status=503, headers=None: vars(hub).update(
        failing=part, failures=times, status=status, headers=headers
    )
    hub.model = lambda name="me/base", **keys: ModelArguments(model_name_or_path=name, cache_dir=str(tmp_path), **keys)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(upstream.hf_api(), "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for setting in ("TELEMETRY", "IMPLICIT_TOKEN", "XET"):
        monkeypatch.setattr(constants, f"HF_HUB_DISABLE_{setting}", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for module in (retry, _http):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=hub.waits.append))
    yield hub
    server.shutdown()
    server.server_close()


def assert_whole(tokenizer):
    assert (tokenizer.chat_template, tokenizer.eos_token, tokenizer.bos_token) == (
        TEMPLATES,
        "<|im_end|>",
        "<|im_start|>",
    )


@pytest.mark.parametrize(
    ("keys", "failing"),
    [
        *[({}, file) for file in ("tokenizer_config.json", "special_tokens_map.json", "tool_use.jinja", "/tree/")],
        ({}, "chat_template.jinja"),
        ({"name": "me/bare", "tokenizer_name_or_path": "me/words"}, "chat_template.jinja"),
        ({"name": "me/bare", "adapter_name_or_path": "me/adapter"}, "tokenizer_config.json"),
        ({"adapter_name_or_path": "me/wordless"}, "chat_template.jinja"),
    ],
)
def test_a_tokenizer_file_that_fails_is_waited_for_and_never_left_out(hub, keys, failing):
    hub.fail(failing)
    for _ in range(2):  # The second time, the cache holds the other files.
        with pytest.raises(RunError, match="the download failed .HTTP 503"):
            load_tokenizer(hub.model(**keys))
    hub.fail(failing, times=CLIENT_TRIES)
    assert_whole(load_tokenizer(hub.model(**keys)))


@pytest.mark.parametrize(
    ("name", "failing"),
    [("base", "generation_config.json"), ("base", "model.safetensors"), ("sharded", "index"), ("sharded", "00002-of")],
)
def test_weights_and_their_generation_settings_outlast_an_outage(hub, name, failing):
    hub.fail(failing, times=2 * CLIENT_TRIES)
    loaded = load_weights(hub.model(f"me/{name}"))
    assert (loaded.generation_config.eos_token_id, loaded.name_or_path) == ([2, 7], f"me/{name}")
    torch.testing.assert_close(loaded.state_dict(), tiny_model().state_dict())


def test_the_small_files_come_whole_and_without_weights(hub, repos):
    hub.fail("preprocessor_config.json", times=CLIENT_TRIES)
    load_config(hub.model()), load_tokenizer(hub.model(adapter_name_or_path="me/adapter"))
    found = {path.name for path in pretrained.base_folder(hub.model()).iterdir()}
    assert {path.name for path in (repos / "base").iterdir()} - found == {
        "model.safetensors",
        "pytorch_model.bin",
        "checkpoint-5",
    }
    assert not [path for path in hub.requests if path.endswith((".safetensors", ".bin"))]
    adapter = pretrained.adapter_files(hub.model(adapter_name_or_path="me/adapter"), weights=True)
    assert (adapter / "adapter_model.safetensors").read_text() == "weights"


@pytest.mark.parametrize("outage", [503, 429, 401, "offline"])
@pytest.mark.parametrize("cached_by", ["hf_ext", "transformers"])
def test_a_cached_model_loads_without_the_hub_and_without_a_wait(hub, cached_by, outage, tmp_path, monkeypatch):
    if cached_by == "hf_ext":
        load_weights(hub.model())
    else:
        for kind in (AutoTokenizer, AutoModelForCausalLM):
            kind.from_pretrained("me/base", cache_dir=tmp_path)
    hub.fail("", status=outage)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    load_config(hub.model())
    assert_whole(load_tokenizer(hub.model()))
    assert load_weights(hub.model()).generation_config.eos_token_id == [2, 7]
    assert not hub.waits


def test_a_cache_that_transformers_left_half_filled_is_completed_or_refused(hub, tmp_path, monkeypatch):
    hub.fail("chat_template.jinja")
    assert AutoTokenizer.from_pretrained("me/base", cache_dir=tmp_path).chat_template != TEMPLATES
    hub.fail("")
    with pytest.raises(RunError, match="the download failed"):
        load_tokenizer(hub.model())
    with monkeypatch.context() as patch, pytest.raises(UserError, match="the cache lacks chat_template.jinja"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        load_tokenizer(hub.model())
    hub.failures = 0
    assert_whole(load_tokenizer(hub.model()))


def test_a_cached_commit_costs_no_request(hub):
    load_weights(hub.model())
    hub.requests.clear()
    for load in (load_config, load_tokenizer, load_weights):
        load(hub.model(model_revision=COMMIT))
    assert not hub.requests


def test_a_tokenizer_that_transformers_knows_by_its_name_is_still_known(hub, repos, monkeypatch):
    shutil.copytree(repos / "base", repos / "odd")
    (repos / "odd" / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    monkeypatch.setattr(tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", ["me/odd"])
    assert type(load_tokenizer(hub.model("me/odd"))).__name__ == "TokenizersBackend"


@pytest.mark.parametrize("name", ["me/none", "./no/such/folder"])
def test_a_model_that_does_not_exist_is_refused_at_once(hub, name):
    with pytest.raises(UserError, match="It is no folder, and the Hub does not give it"):
        load_config(hub.model(name))
    assert not hub.waits


@pytest.mark.parametrize("failing", ["/api/models/me/base", "/tree/", "chat_template.jinja"])
@pytest.mark.parametrize(
    ("headers", "wait"),
    [({"RateLimit": '"api";r=0;t=240'}, 240), ({"Retry-After": "240"}, 240), ({"RateLimit": '"api";r=0;t=601'}, 60)],
)
def test_a_rate_limits_window_is_waited_out_with_one_line(hub, failing, headers, wait, capsys):
    hub.fail(failing, times=2 if "jinja" in failing else 1, status=429, headers=headers)
    assert_whole(load_tokenizer(hub.model()))
    assert hub.waits == [wait + 1]
    lines = re.findall("Downloading me/base.*", capsys.readouterr().err)
    assert lines == [f"Downloading me/base: the Hub's rate limit is reached. Waiting {wait} s for it to end."]


def test_a_rate_limit_that_never_ends_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(retry, "monotonic", lambda: sum(hub.waits))
    hub.fail("/tree/", status=429, headers={"RateLimit": '"api";r=0;t=300'})
    with pytest.raises(RunError, match="HTTP 429"):
        load_config(hub.model())
    assert hub.waits == [301] * 5
