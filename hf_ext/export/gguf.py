"""`hf-ext export`: have llama.cpp's or Ollama's converter write a run's model as GGUF, check it, and register it."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from hf_ext.answers.generate import generate
from hf_ext.answers.held_out import held_out_rows
from hf_ext.answers.prompts import Prompter
from hf_ext.export.merge import merge
from hf_ext.export.programs import call, find, private_env, serving
from hf_ext.export.served_prompt import jinja_template, modelfile, without_bos
from hf_ext.outputs import owned
from hf_ext.outputs.folder import OutputFolder, write_json
from hf_ext.outputs.owned import GGUF, model_files
from hf_ext.outputs.trained import load_to_answer, model_arguments, saved_tokenizer
from hf_ext.system.console import say
from hf_ext.system.errors import RunError, UserError
from hf_ext.system.network import free_port

FILE, CONVERTER = "model.gguf", "convert_hf_to_gguf.py"
EDITOR = "gguf.scripts.gguf_new_metadata"  # from llama.cpp's own package
CREATED = ".ollama.json"  # in the run's folder: the id that Ollama gave each name that was made from here
QUESTIONS = ["What is a compass?", "Count from 11 to 15.", 'Say "hello" (in French).', "Where is my order 4821?"]
CHECKED_PROMPTS, CHECKED_TOKENS = 20, 16


def export(run: OutputFolder, to: str, quantize: str | None, llama_cpp: Path | None, name: str | None) -> list[str]:
    arguments, folder = model_arguments(run), run.path / GGUF
    if name and to != "ollama":
        raise UserError("--name is the model's name in Ollama. Leave it out, or use --to ollama.")
    _require_tools(to, quantize, llama_cpp)
    name = _free_name(run, name or re.sub(r"[^\w.-]+", "-", run.path.resolve().name)) if to == "ollama" else None
    with run.taken():
        whole = run.final if arguments.finetune_type == "full" else run.merged if run.has_merged() else merge(run)
        prompter = Prompter(run, saved_tokenizer(whole, arguments))
        tokenizer, prompting = prompter.tokenizer, prompter.prompting if prompter.is_chat else None
        stops = GenerationConfig.from_pretrained(whole).eos_token_id or tokenizer.eos_token_id
        stops = tokenizer.convert_ids_to_tokens(stops if isinstance(stops, list) else [stops])
        say(f"Converting {whole} with {llama_cpp / CONVERTER if llama_cpp else 'Ollama'}.")
        with owned.replacing_folder(folder) as draft, tempfile.TemporaryDirectory(dir=draft.absolute()) as scratch:
            template = jinja_template(tokenizer, prompting) if prompting else None
            source = _staged(whole, Path(scratch, "model"), template)
            converted = _convert(source, quantize, llama_cpp)
            if not llama_cpp and (rule := _splitting_rule(tokenizer)):
                call(sys.executable, "-m", EDITOR, converted, draft / FILE, "--force", "--pre-tokenizer", rule)
            else:
                converted.rename(draft / FILE)
            (draft / "Modelfile").write_text(modelfile(FILE, tokenizer, prompting, stops), encoding="utf-8")
        if server := find("llama-server", llama_cpp):
            _check(run, prompter, server, quantize)
        else:
            say("The file's answers are not checked, since llama-server is not installed.")
        if name:
            call("ollama", "create", _free_name(run, name), "-f", folder / "Modelfile")
            write_json(run.path / CREATED, owned.read_json(run.path / CREATED) | {name: _models()[name]})
    if prompting and prompting.fields:
        form = prompting.request({field: f"{{{field}}}" for field in prompting.fields}).messages[-1]["content"]
        say(f"Write each message in the form that the model was trained on:\n{form}")
    say("Run it with: " + shlex.join(["ollama", "run", name] if name else ["llama-server", "-m", str(folder / FILE)]))
    return [str(folder / FILE)]


def _require_tools(to: str, quantize: str | None, llama_cpp: Path | None) -> None:
    install = "Install it with: conda install -c conda-forge"
    if (to == "ollama" or not llama_cpp) and not find("ollama"):
        other = "" if to == "ollama" else "\nOr name a clone of llama.cpp with --llama_cpp DIR, to use its converter."
        raise UserError(f"This export needs ollama, which is not on the PATH. {install} ollama{other}")
    if llama_cpp and not (llama_cpp / CONVERTER).is_file():
        raise UserError(f"{llama_cpp} has no {CONVERTER}. Get it with: git clone https://github.com/ggml-org/llama.cpp")
    if llama_cpp and not find_spec("sentencepiece"):
        raise UserError("llama.cpp's converter needs sentencepiece. Install it with: pip install sentencepiece")
    if llama_cpp and quantize not in (None, "q8_0") and not find("llama-quantize", llama_cpp):
        raise UserError(f"--quantize {quantize} needs llama-quantize, which is not on the PATH. {install} llama.cpp")


def _free_name(run: OutputFolder, name: str) -> str:
    """As `ollama list` would show it. Ollama ignores case, and library/x is x."""
    full = name.lower().removeprefix("library/") + ("" if ":" in name else ":latest")
    if not re.fullmatch(r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}:\w[\w.-]{0,79}", full, re.ASCII):
        raise UserError(f'Ollama does not take the name "{name}". Give one like support or me/support:v2 with --name.')
    if _models().get(full) not in (None, owned.read_json(run.path / CREATED).get(full)):
        raise UserError(f"Ollama has a model {full} that was not exported from {run.path}. Choose another --name.")
    return full


def _models() -> dict[str, str]:
    """The id of each name in the user's Ollama."""
    try:
        return dict(re.findall(r"^(\S+:\S+)\s+([0-9a-f]{12})\s", call("ollama", "list").lower(), re.MULTILINE))
    except RunError as error:
        raise UserError(f"{error}\nStart Ollama with `ollama serve`, or name its server in OLLAMA_HOST.") from None


def _staged(whole: Path, source: Path, template: str | None) -> Path:
    """The model's files for a converter to read, with the template that the GGUF is to hold."""
    source.mkdir()
    for path in model_files(whole):
        if path.parent == whole and not path.name.startswith(("chat_template.", "tokenizer_config.", owned.CARD)):
            try:  # Ollama follows no symbolic link.
                os.link(path.resolve(), source / path.name)
            except OSError:
                shutil.copyfile(path, source / path.name)
    config = owned.read_json(whole / "tokenizer_config.json") | ({"chat_template": template} if template else {})
    write_json(source / "tokenizer_config.json", config)
    return source


def _convert(source: Path, quantize: str | None, llama_cpp: Path | None) -> Path:
    home = source.parent
    if llama_cpp:
        kind, plain, small = "q8_0" if quantize == "q8_0" else "auto", home / "plain.gguf", home / "small.gguf"
        call(sys.executable, llama_cpp / CONVERTER, source, "--outfile", plain, "--outtype", kind)
        if quantize in (None, kind):
            return plain
        call(find("llama-quantize", llama_cpp), plain, small, quantize)
        return small
    port, store = free_port(), home / "store"
    env = private_env(HOME=home, TMPDIR=home, OLLAMA_MODELS=store, OLLAMA_HOST=f"127.0.0.1:{port}", OLLAMA_NO_CLOUD=1)
    (home / "Modelfile").write_text(f"FROM ./{source.name}\n")
    with serving("ollama", "serve", port=port, ready="/api/version", env=env):
        call("ollama", "create", "model", "-f", home / "Modelfile", *(["-q", quantize] if quantize else []), env=env)
    layers = json.loads(next(store.glob("manifests/*/*/model/latest")).read_bytes())["layers"]
    digest = next(layer["digest"] for layer in layers if layer["mediaType"].endswith(".model"))
    return store / "blobs" / digest.replace(":", "-")


def _splitting_rule(tokenizer: Any) -> str | None:
    """llama.cpp's name for how the tokenizer splits text. Ollama tells that by a pattern, and these two have none."""
    rule = json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {}
    steps = tuple(step.get("type") for step in rule.get("pretokenizers", [rule]) if step.get("use_regex", True))
    return {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}.get(steps)


def _check(run: OutputFolder, prompter: Prompter, server: str, quantize: str | None) -> None:
    """The prompts go as text, so the file's tokenizer is tried too. The last few also pass through its template."""
    file, port, (model, tokenizer) = run.path / GGUF / FILE, free_port(), load_to_answer(run)
    rows = held_out_rows(run)[: CHECKED_PROMPTS - len(QUESTIONS)] if prompter.is_chat else []
    questions = [[{"role": "user", "content": text}] if prompter.is_chat else text for text in QUESTIONS]
    prompts = [prompter.ids(question) for question in [*rows, *questions]]
    answers = generate(model, prompts, CHECKED_TOKENS, max_memory_MB=run.read_recipe().get("max_memory_MB"))
    ours = [tokenizer.decode(answer.ids, skip_special_tokens=True) for answer in answers]
    del model
    texts = [without_bos(tokenizer.decode(ids), tokenizer) for ids in prompts]
    flags = ["--host", "127.0.0.1", "--port", port, "--jinja", "-np", 1, "-c", max(map(len, prompts)) + 256]
    with serving(server, "-m", file, *flags, port=port, ready="/health", env=private_env()) as client:

        def ask(page: str, **body: object) -> dict:
            return client.post(page, json=body).raise_for_status().json()

        if prompter.is_chat:
            texts[len(rows) :] = [ask("/apply-template", messages=question)["prompt"] for question in questions]
        theirs = [ask("/completion", prompt=text, n_predict=CHECKED_TOKENS, temperature=0) for text in texts]
    blank = " \n\ufffd"  # The last token may hold a part of a character.
    same = sum(one.strip(blank) == other["content"].strip(blank) for one, other in zip(ours, theirs, strict=True))
    found = f"llama-server gives the trained model's answer to {same} of {len(ours)} prompts"
    advice = "Use the newest converter of llama.cpp, with --llama_cpp DIR."
    if same < len(ours) / 2 and not quantize:
        raise RunError(f"{found}, so do not rely on {file}. {advice}")
    say(f"{found} (the first {CHECKED_TOKENS} tokens).")
    if odd := sum(len(ids) != other["tokens_evaluated"] for ids, other in zip(prompts, theirs, strict=True)):
        say(f"The file splits {odd} of them into other tokens than training did, which can cost accuracy. {advice}")
