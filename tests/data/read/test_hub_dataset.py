"""Hub data sets, served by a stand-in on loopback."""

import hashlib
import json
import multiprocessing
import os
import re
import threading
from http.server import ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants

from hf_ext.data.read.hub_dataset import HubRepo
from hf_ext.system import retry
from hf_ext.system.errors import RunError, UserError
from tests.data.rows import answers, pairs
from tests.replying import Replying

NEW, OLD = "a" * 40, "b" * 40
CARD = b"""---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train, path: main/part-*}
  - {split: test, path: main/other.jsonl}
- config_name: table
  data_files: table/*.parquet
---
"""


def lines(tag):
    return "".join(json.dumps(row) + "\n" for row in pairs(2, tag)).encode()


def parquet(tag):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(pairs(2, tag)), sink)
    return sink.getvalue().to_pybytes()


def oid(body):
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


COMMITS = {
    NEW: {
        "README.md": CARD,
        "main/part-0.jsonl": lines("00"),
        "main/other.jsonl": lines("t"),
        "table/0.parquet": parquet("p"),
    },
    OLD: {"train.jsonl": lines("old")},
}


class Handler(Replying):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.failures and hub.failing in path:
            return self.reply(hub.failures.pop(), b"", {"Retry-After": "0"})
        if match := re.fullmatch(r"/api/datasets/me/set(?:/revision/(\w+))?", path):
            commit = OLD if match[1] in ("v1", OLD) else NEW
            info = {"id": "me/set", "sha": commit, "siblings": [{"rfilename": "README.md"}]}  # cut short
            return self.reply(200, json.dumps(info).encode())
        if match := re.fullmatch(r"/datasets/me/set/resolve/(\w+)/(.+)", path):
            body = COMMITS[match[1]][match[2]]
            headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": match[1]}
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(206, body[int(part[1]) : int(part[2]) + 1], headers)
            return self.reply(200, body, headers)
        if match := re.fullmatch(r"/api/datasets/me/set/tree/(\w+)/?(.*)", path):
            query, files = dict(parse_qsl(urlsplit(self.path).query.lower())), COMMITS[match[1]]
            names = [name for name in files if query["recursive"] == "true" or os.path.dirname(name) == match[2]]
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": oid(files[name])} for name in names]
            page = int(query.get("page", 0))
            link = f'<{constants.ENDPOINT}{path}?recursive={query["recursive"]}&page={page + 1}>; rel="next"'
            return self.reply(
                200, json.dumps(tree[page : page + 1]).encode(), {"Link": link} if tree[page + 1 :] else {}
            )
        self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(requests=[], failures=[], failing="")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retry, "FIRST_WAIT", 0)
    HfFileSystem.clear_instance_cache()
    yield server.hub
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("keys", "tag"), [({}, "00"), ({"split": "test"}, "t"), ({"name": "table"}, "p"), ({"revision": "v1"}, "old")]
)
def test_config_split_and_revision_choose_the_files(keys, tag, streaming, hub, prepare, tokenizer, tmp_path):
    prepared = prepare({"path": "me/set", **keys}, streaming=streaming)
    assert answers(tokenizer, prepared.train) == [f"{tag}0", f"{tag}1"]
    assert any(path.suffix in (".jsonl", ".parquet") for path in tmp_path.rglob("*")) != streaming


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "me/none"}, "is no file or folder, and the Hub does not give it"),
        ({"path": "me/set", "name": "x"}, "configurations: main, table"),
        ({"path": "me/set", "split": "x"}, "Its splits: train, test"),
    ],
)
def test_what_the_hub_lacks_is_named(source, message, hub, prepare):
    with pytest.raises(UserError, match=message):
        prepare(source)


def test_every_page_of_the_listing_is_read_and_a_file_is_known_by_its_git_hash(hub, tmp_path):
    repo = HubRepo.resolve("me/set", None, None, tmp_path)
    assert (repo.commit, repo.files) == (NEW, {name: oid(body) for name, body in COMMITS[NEW].items()})


def test_rate_limits_are_retried_a_bounded_number_of_times(hub, prepare):
    hub.failures[:] = [503] * 20
    with pytest.raises(RunError, match="Could not download me/set .HTTP 503"):
        prepare("me/set")
    assert len(hub.requests) == 6
    hub.failures[:] = [429, 429]
    assert len(prepare("me/set").train) == 2


def test_a_stream_outlasts_an_error_that_the_client_does_not_retry(hub, prepare, tokenizer):
    train = prepare("me/set", streaming=True).train
    hub.failing, hub.failures[:] = "part-0", [520, 520]
    assert answers(tokenizer, train) == ["000", "001"] and not hub.failures


def test_a_data_set_that_was_downloaded_prepares_offline(hub, prepare, monkeypatch):
    first = prepare("me/set")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare("me/set").fingerprint == first.fingerprint and not hub.requests


def test_requests_do_not_grow_with_ranks(hub, prepare, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    fork = multiprocessing.get_context("fork")
    started = fork.Barrier(4)
    ranks = [fork.Process(target=lambda: (started.wait(), prepare("me/set"))) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert hub.requests.count("/api/datasets/me/set") == 1
    assert sum("part-0" in path for path in hub.requests) == 2  # One HEAD and one GET.
