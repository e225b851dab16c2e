"""Find and run the programs of llama.cpp and Ollama."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import httpx2

from hf_ext.system.errors import RunError

# The program leads a process group, which ends when our end of its stdin closes: even if this process is killed.
_TIED = 'exec 3<&0; (read _ <&3; kill -KILL -$$) & exec "$@" </dev/null'


def find(name: str, llama_cpp: Path | None = None) -> str | None:
    return (llama_cpp and shutil.which(name, path=llama_cpp / "build/bin")) or shutil.which(name)


def call(*command: Any, env: dict[str, str] | None = None) -> str:
    """What the program printed."""
    with _started(command, env) as (process, log):
        if process.wait():
            raise _failure(command, log)
        log.seek(0)
        return log.read()


def private_env(**own: Any) -> dict[str, str]:
    """Without the user's settings for their own servers."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OLLAMA_", "LLAMA_"))}
    return kept | {name: str(value) for name, value in own.items()}


@contextmanager
def serving(*command: Any, port: int, ready: str, env: dict[str, str]) -> Iterator[httpx2.Client]:
    """A client of the server, once its page `ready` answers."""
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with client, _started(command, env) as (process, log):
        while process.poll() is None:
            with suppress(httpx2.TransportError):
                if client.get(ready).is_success:
                    break
            time.sleep(0.1)
        else:
            raise _failure(command, log)
        try:
            yield client
        except httpx2.HTTPError as error:
            raise _failure(command, log) from error


@contextmanager
def _started(command: tuple, env: dict[str, str] | None) -> Iterator[tuple[subprocess.Popen, IO[str]]]:
    argv = ["/bin/sh", "-c", _TIED, "sh", *map(str, command)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, start_new_session=True) as child,
    ):
        yield child, log


def _failure(command: tuple, log: IO[str]) -> RunError:
    log.seek(0)
    last = "\n".join(line[-300:] for line in log.read().strip().splitlines()[-5:])
    return RunError(f"{Path(command[0]).name} {command[1]} failed. Its last words:\n{last}")
