"""Stand-ins for Ollama and llama.cpp. This file is each of their programs, by the name that it is called by.

A stand-in's GGUF is JSON that says what it was made from. Each call is logged in the folder STAND_INS.
"""

import hashlib
import json
import os
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


def install(folder, monkeypatch, *names):
    """With nothing else on the PATH, so that no real program is reached. The user's Ollama keeps its models there."""
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(f"#!{sys.executable}\n{Path(__file__).read_text()}")
        (folder / name).chmod(0o755)
    for name, value in {"PATH": folder, "STAND_INS": folder, "OLLAMA_MODELS": folder / "store"}.items():
        monkeypatch.setenv(name, str(value))
    (scripts := folder / "gguf/scripts").mkdir(parents=True, exist_ok=True)
    (scripts.parent / "__init__.py").touch()
    (scripts / "gguf_new_metadata.py").write_text(Path(__file__).read_text())
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("OLLAMA_HOST", "users")
    return folder


def after(flag):
    return sys.argv[sys.argv.index(flag) + 1] if flag in sys.argv else None


def converted(source, kind):
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(source).iterdir()}
    template = json.loads(Path(source, "tokenizer_config.json").read_text()).get("chat_template")
    return json.dumps({"files": files, "template": template, "type": kind})


def serve(port, answer=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, reply=None):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def do_POST(self):
            self.do_GET(answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


def ollama(command, name=None, *flags):
    store, (host, _, port) = Path(os.environ["OLLAMA_MODELS"]), os.environ["OLLAMA_HOST"].partition(":")
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    if command == "serve":
        serve(port)
    elif command == "list":
        print("NAME  ID  SIZE  MODIFIED")
        for path in store.glob("*:*"):
            print(f"{path.name}    {hashlib.sha256(path.read_bytes()).hexdigest()[:12]}    1 MB    now")
    elif host == "users":
        (store / name).write_text(Path(after("-f")).read_text())
    else:
        socket.create_connection((host, int(port))).close()
        if fault := os.environ.get("FAULT"):
            sys.exit(fault)
        source = Path(after("-f")).parent / Path(after("-f")).read_text().split()[1]
        (store / "blobs/sha256-1").write_text(converted(source, after("-q")))
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{n}"} for n, kind in LAYERS]
        (folder := store / "manifests/registry/library" / name).mkdir(parents=True)
        (folder / "latest").write_text(json.dumps({"layers": layers}))


def llama_server(body):
    """It renders the file's template, and looks its answers up."""
    if "messages" in body:
        from jinja2 import Template

        template = Template(json.loads(Path(after("-m")).read_text())["template"])
        return {"prompt": template.render(add_generation_prompt=True, **body)}
    content, count = json.loads((HOME / "answers.json").read_text()).get(body["prompt"], ["?", 0])
    return {"content": content, "tokens_evaluated": count}


if __name__ == "__main__":
    HOME, PROGRAM, LAYERS = Path(os.environ["STAND_INS"]), Path(sys.argv[0]).name, enumerate(["template", "model"])
    with (HOME / "calls").open("a") as log:
        print(json.dumps({"argv": [PROGRAM, *sys.argv[1:]], "pid": os.getpid(), "home": os.environ["HOME"]}), file=log)
    if PROGRAM == "ollama":
        ollama(*sys.argv[1:])
    elif PROGRAM == "llama-server":
        serve(after("--port"), llama_server)
    elif PROGRAM == "gguf_new_metadata.py":
        edited = json.loads(Path(sys.argv[1]).read_text()) | {"splits": after("--pre-tokenizer")}
        Path(sys.argv[2]).write_text(json.dumps(edited))
    elif PROGRAM == "llama-quantize":
        Path(sys.argv[2]).write_text(json.dumps(json.loads(Path(sys.argv[1]).read_text()) | {"type": sys.argv[3]}))
    else:
        Path(after("--outfile")).write_text(converted(sys.argv[1], after("--outtype")))
