"""Random commands over a folder that also holds a user's files, killed at random. SEQUENCES=100 makes the long run."""

import json
import os
import random
import re
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.hub import hub
from tests.runner.forked import command, flags, snapshot

__all__ = ["hub"]

COMMANDS = 14
OUT = "outputs/a"
PLACES = [
    ".",
    "outputs",
    OUT,
    *(f"{OUT}/{name}" for name in ("final", "merged", "checkpoint-1", "checkpoint-2", "runs")),
]
# Among them are names that hf_ext writes, elsewhere or for other models.
NAMES = [
    "notes.txt",
    "README.md",
    "vocab.txt",
    "model.gguf",
    "comparison.html",
    "pytorch_model.bin",
    "eval/scores.json",
]
EDITED = [f"{OUT}/{name}" for name in ("final/README.md", "merged/README.md", "merged/config.json", "report.html")]


@dataclass
class Kill:
    """SIGKILL, just before the `count`th change to a path that holds `part`."""

    part: str
    count: int

    def __call__(self):
        sys.addaudithook(self.watch)

    def watch(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")) and self.part in str(arguments[0]):
            self.count -= 1
            if self.count == 0:
                os.kill(os.getpid(), signal.SIGKILL)


def draw_command(rng, training):
    target = rng.choice(["outputs", "outputs/", OUT, f"{OUT}/final", ".", "chats.jsonl", "link.jsonl", "link", "model"])
    target = rng.choice([target, target, f"{OUT}/final/adapter_model.safetensors", "named.html"])
    change = rng.choice([{"seed": rng.randrange(3)}] * 3 + [{"lora_target_modules": "q_prj"}, {"save_steps": 2}])
    overwrite = change | {"overwrite_output_dir": True, "merge": rng.random() < 0.5}
    return rng.choice(
        [
            *[["run", *flags(training | overwrite)]] * 4,
            ["run", *flags(training | change)],
            *[["merge", OUT]] * 2,
            ["push", OUT, rng.choice(["--hub_model_id", "--hub_merged_model_id"]), "me/model"],
            ["report", *rng.choice([[OUT], [OUT, OUT]]), *rng.choice([[], ["--output", target]])],
            ["check", *flags(training), "--dump", target],
        ]
    )


def write_own_file(rng, project, mine):
    edited = [name for name in EDITED if (project / name).exists() and name not in mine.values()]
    name = os.path.normpath(f"{rng.choice(PLACES)}/{rng.choice(NAMES)}")
    name = rng.choice(edited) if edited and rng.random() < 0.4 else name
    path = project / name
    if name in edited or (not path.exists() and path.parent.parent.exists()):
        path.parent.mkdir(exist_ok=True)
        content = json.dumps({"mine": rng.random()}).encode()
        path.write_bytes(content)
        mine[content] = name


def may_lie_at(name, killed):
    """Where it was; or, from a folder that was replaced, in one that says so."""
    pattern = re.escape(name)
    for folder in ("final", "merged", r"checkpoint\-1", r"checkpoint\-2"):
        midway = rf"|\.{folder}\.old|\.saving/{folder}" if killed else ""
        pattern = pattern.replace(f"/{folder}/", rf"/({folder}|{folder}-kept[^/]*{midway})/")
    return pattern


def holds(files, content, pattern):
    return any(found == content and re.fullmatch(pattern, name) for name, found in files.items())


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", 3))))
def test_no_command_or_kill_loses_a_users_file_or_a_finished_model(seed, model_dir, chat_file, hub, tmp_path):
    rng, project = random.Random(seed), tmp_path
    shutil.copytree(model_dir, project / "model")
    shutil.copy(chat_file, project / "chats.jsonl")
    os.symlink("chats.jsonl", project / "link.jsonl")
    os.symlink("outputs", project / "link")
    mine = {content: name for name, content in snapshot(project).items()}
    training = {"model_name_or_path": "model", "dataset": "chats.jsonl", "output_dir": OUT, "use_cpu": True}
    training |= {"max_steps": 2, "save_steps": 1, "save_total_limit": 1, "bf16": False, "learning_rate": 1e-2}
    command(["run", *flags(training), "--merge"], cwd=project).ok()
    models = {name: (project / name).read_bytes() for name in map(str, Path(project, OUT).glob("*/*.safetensors"))}
    models = {os.path.relpath(name, project): content for name, content in models.items() if "checkpoint-" not in name}
    unsettled, log = False, []

    for _ in range(COMMANDS):
        for _ in range(rng.randrange(3)):
            write_own_file(rng, project, mine)
        argv = draw_command(rng, training)
        kill = Kill(rng.choice(["outputs", "final", "final", "merged", "checkpoint", ".json"]), rng.randint(1, 24))
        result = command(argv, *[kill] * (rng.random() < 0.6), cwd=project, env=hub.environment)
        log.append(f"{argv} {kill} -> {result.status}\n{result.output}")
        assert result.status in (0, 2, -9) and "Traceback" not in result.output, "\n".join(log)
        unsettled = result.status == -9 or (unsettled and not (result.status == 0 and argv[0] in ("run", "merge")))

        files = snapshot(project)
        for content, name in mine.items():
            assert holds(files, content, may_lie_at(name, unsettled)), "\n".join([name, *log])
        for name, content in models.items():
            renews = argv[0] == "run" or (argv[0] == "merge" and "merged" in name)
            if renews and files.get(name, content) != content:
                assert load_file(project / name), "\n".join(log)
                # An earlier run's merge is never replaced: it is the user's to delete.
                assert argv[0] == "merge" or "final" in name or unsettled or content in files.values(), "\n".join(log)
                models[name] = files[name]
            assert holds(files, models[name], may_lie_at(name, unsettled)), "\n".join([name, *log])

    command(["run", *flags(training), "--overwrite_output_dir", "--merge", "--seed", "9"], cwd=project).ok()
    files = snapshot(project)
    assert [name for content, name in mine.items() if not holds(files, content, may_lie_at(name, False))] == []
