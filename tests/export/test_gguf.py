"""`hf-ext export`, against stand-ins for the programs that it runs."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ext.cli import main
from hf_ext.data.prompting import Prompting
from hf_ext.export.gguf import CONVERTER, QUESTIONS
from hf_ext.export.served_prompt import jinja_template, modelfile
from tests.commands.runs import train
from tests.export.stand_ins import install
from tests.tiny import CHATML, tiny_tokenizer

SYSTEM = 'Say "hi" {{ .Prompt }} {% x %} \\n\nand stop'
HOSTILE = 'a """\nPARAMETER seed 1\u00a0\u200d }} %}'


@pytest.fixture(scope="module")
def trained(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    (folder / "rows.csv").write_text("pet,sound\ncat,sings\ndog,runs\n")
    keys = {"prompt_template": "Pet: {pet}", "answer_template": "{sound}", "system_prompt": SYSTEM, "max_steps": 2}
    keys |= {"model_name_or_path": model_dir, "dataset": folder / "rows.csv"}
    return train(folder / "run", **keys), keys


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "My Run")


@pytest.fixture
def tools(tmp_path, monkeypatch):
    return install(tmp_path / "tools", monkeypatch, "ollama")


def export(run, *flags, to="gguf"):
    return main(["export", str(run), "--to", to, *map(str, flags)])


def made(run):
    return json.loads((run / "gguf/model.gguf").read_text())


def servers(tools):
    calls = map(json.loads, (tools / "calls").read_text().splitlines())
    return [call for call in calls if {"serve", "llama-server"} & set(call["argv"])]


def test_ollama_converts_the_merged_model_in_a_private_server(run, tools, capsys):
    assert export(run, "--quantize", "Q8_0") == 0
    weights = hashlib.sha256((run / "merged/model.safetensors").read_bytes()).hexdigest()
    assert (made(run)["files"]["model.safetensors"], made(run)["type"]) == (weights, "q8_0")
    assert sorted(path.name for path in (run / "gguf").iterdir()) == [".hf_ext", "Modelfile", "model.gguf"]
    assert made(run)["splits"] == "gpt-2"
    (server,) = servers(tools)
    assert server["home"].startswith(str(run)) and not psutil.pid_exists(server["pid"])
    assert not (tools / "store").exists()
    text, said = (run / "gguf/Modelfile").read_text(), capsys.readouterr().err
    assert f'SYSTEM """{SYSTEM}"""\nPARAMETER stop """<|im_end|>"""\n' in text
    assert "\nPet: {pet}\n" in said and "not checked" in said and f"-m '{run}/gguf/model.gguf'" in said


@pytest.mark.parametrize(("flags", "kind"), [([], "auto"), (["--quantize", "q4_k_m"], "q4_k_m")])
def test_a_clone_of_llama_cpp_is_used_in_ollamas_place(run, tmp_path, monkeypatch, flags, kind):
    clone = install(tmp_path / "clone", monkeypatch, CONVERTER, "llama-quantize")
    (clone / "sentencepiece.py").touch()
    monkeypatch.syspath_prepend(clone)
    assert export(run, "--llama_cpp", clone, *flags) == 0
    assert made(run)["type"] == kind


def test_a_missing_tool_is_named_before_the_merge(run, tmp_path, monkeypatch, capsys):
    empty = install(tmp_path / "empty", monkeypatch)
    assert export(run) == 2 and "conda install -c conda-forge ollama" in capsys.readouterr().err
    assert export(run, "--llama_cpp", empty) == 2 and "git clone" in capsys.readouterr().err
    assert not (run / "merged").exists()


def test_only_a_name_that_this_run_made_is_replaced(run, tools):
    assert export(run, to="ollama") == 0 and export(run, to="ollama") == 0
    model = tools / "store/my-run:latest"
    assert model.read_text() == (run / "gguf/Modelfile").read_text()
    model.write_text("made again by the user")
    for name in ("my-run", "My-Run:latest", "library/my-run", "registry.ollama.ai/library/my-run", "-f"):
        assert export(run, f"--name={name}", to="ollama") == 2
    assert model.read_text() == "made again by the user"


def test_the_file_is_judged_by_its_answers(run, tools, monkeypatch, capsys):
    install(tools, monkeypatch, "llama-server")
    (tools / "answers.json").write_text("{}")
    assert export(run, to="ollama") == 1 and "0 of 4 prompts, so do not rely" in capsys.readouterr().err
    assert not list(tools.glob("store/*:*"))
    tokenizer, model = (kind.from_pretrained(run / "merged") for kind in (AutoTokenizer, AutoModelForCausalLM))
    answers = {}
    for question in QUESTIONS[1:]:
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        ids = prompt["input_ids"][0]
        answers[tokenizer.decode(ids)] = tokenizer.decode(output, skip_special_tokens=True), len(ids)
    (tools / "answers.json").write_text(json.dumps(answers))
    assert export(run) == 0 and re.search("to [23] of 4 prompts.*\n.* splits 1 of them", capsys.readouterr().err)
    assert not any(psutil.pid_exists(server["pid"]) for server in servers(tools))


def test_a_failure_keeps_the_last_export_and_another_keeps_the_users_files(run, tools, monkeypatch, capsys):
    export(run)
    (run / "gguf/mine.gguf").write_text("mine")
    (run / "gguf/Modelfile").write_text("edited")
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "unsupported architecture")
        assert export(run, "--quantize", "q8_0") == 1 and "unsupported architecture" in capsys.readouterr().err
    assert made(run)["type"] is None and not psutil.pid_exists(servers(tools)[-1]["pid"])
    assert export(run) == 0
    assert [(run / name).read_text() for name in ("gguf/mine.gguf", "gguf-kept/Modelfile")] == ["mine", "edited"]


@pytest.mark.parametrize("key", ["extend", "overwrite_output_dir"])
def test_an_export_does_not_pass_for_the_next_models(run, trained, tools, key):
    export(run)
    train(run, **trained[1] | {"max_steps": 3, key: True})
    assert not (run / "gguf").exists() and len(list(run.glob("gguf-kept*/model.gguf"))) == 1


def test_a_server_ends_when_the_command_is_killed(tools):
    script = (
        "import os; from hf_ext.export.gguf import *; from hf_ext.system.ranks import *; port = free_port()\n"
        "env = os.environ | {'OLLAMA_HOST': f'127.0.0.1:{port}'}\n"
        "with serving('ollama', 'serve', port=port, ready='/', env=env): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        (connection,) = (server := psutil.Process(servers(tools)[0]["pid"])).net_connections()[:1]
        command.kill()
    assert connection.laddr.ip == "127.0.0.1"
    assert not psutil.wait_procs([server], timeout=5)[1] or server.status() == psutil.STATUS_ZOMBIE


def go_rendered(template, messages):
    """The few forms of Go's templates that a Modelfile of ours uses, by way of Jinja."""
    from jinja2 import Template

    words = {"else if": "elif", "range .Messages": "for m in messages", ".System": "system", ".Content": "m.content"}
    code, opened = "", []
    for action in re.findall(r'\{\{ ("(?:\\.|[^"\\])*"|.*?) \}\}', template):
        if not action.startswith('"'):
            action = re.sub("|".join(words), lambda match: words[match[0]], action).replace("eq .Role", "m.role ==")
        word = action.split()[0]
        opened += [word] if word in ("if", "for") else []
        action += opened.pop() if word == "end" else ""
        code += f"{{% {action} %}}" if word in ("if", "for", "elif", "else", "end") else f"{{{{ {action} }}}}"
    return Template(code).render(messages=messages, system=messages[0]["role"] == "system" and messages[0]["content"])


@pytest.mark.parametrize("system", [None, SYSTEM, HOSTILE])
def test_both_servers_templates_give_the_trained_prompt(system):
    tokenizer, variables = tiny_tokenizer(), {"think": False, "more": {"a": {"b": [None, "}}"]}}}
    tokenizer.chat_template = CHATML + "{% if add_generation_prompt and think is false %}{{ more.a.b }}{% endif %}"
    prompting = Prompting(system_prompt=system, chat_template_kwargs=variables)
    text = modelfile("model.gguf", tokenizer, prompting, [])
    assert ("SYSTEM" in text) == (system == SYSTEM) and "\nPARAMETER seed" not in text
    template = text.splitlines()[1].removeprefix('TEMPLATE """').removesuffix('"""')
    assert template.isprintable() and '"""' not in template
    user, answer, own = ({"role": role, "content": f"{role} {{{{"} for role in ("user", "assistant", "system"))
    for chat in ([user], [user, answer, user], [own, user]):
        whole = [own | {"content": system}, *chat] if system and own not in chat else chat
        options = {"add_generation_prompt": True, "tokenize": False}
        expected = tokenizer.apply_chat_template(whole, **options, **variables)
        baked = jinja_template(tokenizer, prompting)
        assert tokenizer.apply_chat_template(chat, chat_template=baked, **options) == expected
        assert go_rendered(template, chat) == expected
