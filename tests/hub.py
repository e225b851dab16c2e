"""A stand-in for the Hub's upload API on loopback, for the real huggingface_hub client, with faults on demand."""

import base64
import hashlib
import json
import re
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from hf_ext.system import retry

TOKEN = "hf_standInTokenThatMayWrite"
READ_TOKEN = "hf_standInTokenThatOnlyReads"
PAGE = 3  # entries in a page of a listing, and in the `siblings` that the Hub cuts short
REPO = r"([^/]+/[^/]+)"
REQUESTS = {
    "create": r"/api/repos/create",
    "info": rf"/api/models/{REPO}",
    "auth": rf"/api/models/{REPO}/auth-check/write",
    "tree": rf"/api/models/{REPO}/tree/\w+",
    "download": rf"/{REPO}/resolve/\w+/(.+)",
    "card": r"/api/validate-yaml",
    "preupload": rf"/api/models/{REPO}/preupload/main",
    "batch": rf"/{REPO}\.git/info/lfs/objects/batch",
    "put": r"/blobs/(\w+)",
    "commit": rf"/api/models/{REPO}/commit/main",
    "xet": rf"/api/models/{REPO}/xet-write-token/main",
}


@dataclass
class StoredRepo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: list = field(default_factory=list)

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def assert_holds(self, folder, others=None):
        """The folder's files and `others`, apart from the words of the card and the path of a local base."""

        def comparable(files):
            config = {"adapter_config.json": json.loads(files.get("adapter_config.json", "{}"))}
            config["adapter_config.json"].pop("base_model_name_or_path", None)
            return files | config | {"README.md": "README.md" in files}

        own = {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
        assert comparable(self.files) == comparable(own | (others or {}))

    def download(self, folder):
        folder.mkdir()
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
        }
        self.repos, self.blobs, self.requests, self.waits = {}, {}, [], []
        self.faults = defaultdict(list)
        self.commits_open = threading.Event()
        self.commits_open.set()

    def fail(self, request, fault, times=1, headers=None):
        """`fault` is an HTTP status, "drop" to close the connection, or "stall" to say nothing for a second."""
        self.faults[request] += [(fault, headers or {})] * times

    def create(self, body):
        wanted = json.loads(body)
        name = f"{wanted['organization'] or 'me'}/{wanted['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, StoredRepo(wanted.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def info(self, body, name):
        if name not in self.repos:
            return 404, {"error": "Repository not found"}
        repo = self.repos[name]
        siblings = [{"rfilename": file} for file in list(repo.files)[:PAGE]]
        return 200, {"id": name, "private": repo.private, "sha": repo.sha, "siblings": siblings}

    def tree(self, body, name, cursor=0):
        files, end = sorted(self.repos[name].files.items()), int(cursor) + PAGE
        page = [
            {"type": "file", "path": path, "size": len(held), "oid": "0" * 40}
            for path, held in files[int(cursor) : end]
        ]
        link = f'<{self.url}/api/models/{name}/tree/main?cursor={end}>; rel="next"'
        return 200, page, {"Link": link} if end < len(files) else {}

    def download(self, body, name, path):
        files = self.repos[name].files if name in self.repos else {}
        return (200, files[path]) if path in files else (404, {"error": "Entry not found"})

    def auth(self, body, name):
        return 200, {}

    def card(self, body):
        if re.search(r"^(base_model: |- )/", json.loads(body)["content"], re.MULTILINE):
            return 400, {"errors": [{"message": "A local path is no Hub id."}]}
        return 200, {}

    def preupload(self, body, name):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}

    def batch(self, body, name):
        objects = json.loads(body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.blobs:
                blob["actions"] = {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}
        return 200, {"objects": objects}

    def put(self, body, oid):
        if hashlib.sha256(body).hexdigest() != oid:
            return 400, {"error": "The content does not match its hash."}
        self.blobs[oid] = body
        return 200, {}

    def commit(self, body, name):
        self.commits_open.wait(30)
        repo = self.repos[name]
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                if value.get("parentCommit", repo.sha) != repo.sha:
                    return 412, {"error": "A commit has happened since."}
                repo.commits.append(value["summary"])
            elif kind == "deletedFile":
                del repo.files[value["path"]]
            else:
                content = self.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                repo.files[value["path"]] = content
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def xet(self, body, name):
        return 404, {"error": "The stand-in has no Xet storage."}


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        matches = ((name, re.fullmatch(pattern, self.path.partition("?")[0])) for name, pattern in REQUESTS.items())
        request, match = next(((name, match) for name, match in matches if match), (None, None))
        if request is None:
            return self.reply(404, "{}")
        hub.requests.append(request)
        if hub.faults[request]:
            fault, headers = hub.faults[request].pop()
            time.sleep(1 if fault == "stall" else 0)
            return self.reply(fault, "<html>A proxy's error page</html>", headers) if isinstance(fault, int) else None
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if request != "put" and token != TOKEN and not (token == READ_TOKEN and request == "info"):
            return self.reply(403 if token == READ_TOKEN else 401, json.dumps({"error": f"{token} may not do that."}))
        cursor = re.findall(r"cursor=(\d+)", self.path)
        status, answer, *headers = getattr(hub, request)(body, *match.groups(), *cursor)
        self.reply(status, answer if isinstance(answer, bytes) else json.dumps(answer), *headers)

    do_GET = do_POST = do_PUT = handle_request

    def reply(self, status, text, headers=None):
        content = text if isinstance(text, bytes) else text.encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    """The client of this process talks to the stand-in, and its waits go into `hub.waits` instead of passing."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        downloads = f"{server.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"  # set from ENDPOINT at import
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for module in (retry, _http):
            monkeypatch.setattr(module, "time", SimpleNamespace(sleep=server.waits.append))
        yield server
        server.commits_open.set()
        server.shutdown()
