"""The examples in the README and the manual: Python runs, and commands and recipes go through the real parsers."""

import re
import shlex
import shutil
import textwrap
from itertools import takewhile
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from markdown_it import MarkdownIt
from transformers import DataCollatorForLanguageModeling, TrainingArguments

from hf_ext.cli import main, parse
from hf_ext.recipe.catalog import RECIPES, bundled_path
from hf_ext.recipe.load import load_recipe
from hf_ext.recipe.upstream import all_keys
from tests.commands.runs import train
from tests.export.stand_ins import install
from tests.hub import hub
from tests.tiny import WORDS, tiny_chats, tiny_model, tiny_tokenizer

__all__ = ["hub"]

ROOT = Path(__file__).parents[1]
PAGES = {path.relative_to(ROOT).as_posix(): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
NAMED_MODEL = re.compile(r"(?<=[\"'])(HuggingFaceTB|EleutherAI)/[\w.-]+")
COMMAND = re.compile(r"(?:\bhf-ext|(?:-m|--module) hf_ext\.run(?= )) +(.*)")
PLACEHOLDER = re.compile(r"RECIPE|OUTPUT_DIR|NAME\b|\.\.\.")


def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(PAGES[page].read_text(encoding="utf-8"))
    return [token for block in blocks for token in [block, *(block.children or [])]]


def fenced(page, *languages):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info in languages]


def commands(page):
    """The arguments of `hf-ext` in each line. In running text, a command's bare name is no example."""
    lines = "".join(fenced(page, "bash", "sh")).replace("\\\n", " ").splitlines()
    inline = [token.content for token in tokens(page) if token.type == "code_inline"]
    for line in lines + inline:
        if (match := COMMAND.search(line)) and not PLACEHOLDER.search(line):
            words = list(
                takewhile(lambda word: word not in (">", "|", "&", "&&"), shlex.split(match[1], comments=True))
            )
            argv = words if match[0].startswith("hf-ext") else ["run", *words]
            if "--help" not in argv and (line in lines or (len(argv) > 1 and not argv[1].startswith("--"))):
                yield pytest.param(argv, id=f"{page}: {line[:60]}")


def recipes(page):
    for text in fenced(page, "json", "yaml"):
        # A block of JSON Lines, or of a file that is no recipe, has none of a recipe's keys at its top. Axolotl's has.
        top = yaml.safe_load(text) if len(re.findall("^{", text, re.MULTILINE)) < 2 else None
        if isinstance(top, dict) and "base_model" not in top and top.keys() & {"extends", *all_keys()}:
            yield pytest.param(text, top, id=f"{page}: {' '.join(top)[:60]}")


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The files that an example names are taken to exist, and the variables of the bundled recipes to be set."""
    monkeypatch.chdir(tmp_path)
    for name in re.findall(r"\$\{(\w+)\}", "".join(path.read_text() for path in RECIPES.glob("*.json"))):
        monkeypatch.setenv(name, name.lower())
    monkeypatch.setattr("hf_ext.recipe.values._input", lambda name, text, *context: text)
    return tmp_path


@pytest.fixture(scope="module")
def sample_run(model_dir, tmp_path_factory):
    settings = {"extends": "sft_qlora", "model_name_or_path": model_dir, "max_steps": 1, "merge": True}
    return train(tmp_path_factory.mktemp("sample"), **settings)


@pytest.mark.parametrize("argv", [found for page in PAGES for found in commands(page)])
def test_a_documented_command_parses(argv, readers_folder):
    command, options = parse(argv)
    if command == "recipes" and options["name"]:
        bundled_path(options["name"])
    if command in ("run", "check"):
        first, *flags = options["argv"]
        own_file = first.endswith((".json", ".yaml")) and not first.startswith("recipes/")
        load_recipe(["sft_qlora" if own_file else first, *flags])


@pytest.mark.parametrize(("text", "top"), [found for page in PAGES for found in recipes(page)])
def test_a_documented_recipe_loads(text, top, readers_folder):
    recipe = readers_folder / ("example.json" if text.startswith("{") else "example.yaml")
    recipe.write_text(text)
    missing = [] if "extends" in top else [key for key in ("model_name_or_path", "dataset") if key not in top]
    load_recipe([str(recipe), *(word for key in missing for word in (f"--{key}", "me/mine"))])


@pytest.mark.parametrize("page", [page for page in PAGES if fenced(page, "python")])
def test_a_pages_python_runs(page, readers_folder, sample_run, model_dir, chat_file, hub):
    """The blocks share one namespace, which starts with what a reader's own script would have."""
    shutil.copytree(sample_run, "outputs/sft_qlora")
    shutil.copy(chat_file, "train.jsonl")
    tokenizer, chats = tiny_tokenizer(), Dataset.from_list(tiny_chats(8))
    rows = chats.map(lambda row: tokenizer.apply_chat_template(row["messages"]), remove_columns="messages")
    names = {
        "model": tiny_model(),
        "tokenizer": tokenizer,
        "args": TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[]),
        "collator": DataCollatorForLanguageModeling(tokenizer, mlm=False),
        "messages_dataset": chats,
        **dict.fromkeys(["dataset", "train_dataset", "eval_dataset"], rows),
    }
    for block in fenced(page, "python"):
        exec(compile(NAMED_MODEL.sub(str(model_dir), block), page, "exec"), names)


def write_guides_inputs(chat_file):
    rows = [(f"{WORDS[n % 13]} {n}", WORDS[n % 7], ["World", "Sports"][n % 2]) for n in range(24)]
    for name, header in {
        "news.csv": "title,description,label",
        "new.csv": "title,description",
        "tickets.csv": "message,order,topic",
        "inbox.csv": "message",
    }.items():
        width = header.count(",") + 1
        Path(name).write_text("\n".join([header, *(",".join(row[:width]) for row in rows[: 24 if width == 3 else 2])]))
    Path("manuals").mkdir()
    for number in range(4):
        Path(f"manuals/{number}.md").write_text(" ".join(WORDS[number:] * 3))
    shutil.copy(chat_file, "chats.jsonl")
    samples = {"pairs.jsonl": "support_pairs.jsonl", "rated.csv": "support_thumbs.csv", "sums.csv": "stock_sums.csv"}
    for name, sample in samples.items():
        shutil.copy(RECIPES / "samples" / sample, name)


@pytest.mark.parametrize("page", [page for page in PAGES if "guides" in page])
def test_a_guides_commands_run(page, tmp_path, monkeypatch, model_dir, chat_file, capsys):
    """With a tiny model, two steps and short answers. A block of YAML is the file that its first line names."""
    monkeypatch.chdir(tmp_path)
    install(tmp_path / "tools", monkeypatch, "ollama")
    write_guides_inputs(chat_file)
    model = re.compile(r"HuggingFaceTB/[\w.-]+")
    for text in fenced(page, "yaml"):
        Path(text.split()[1]).write_text(model.sub(str(model_dir), text))
    for line in model.sub(str(model_dir), "".join(fenced(page, "bash"))).replace("\\\n", " ").splitlines():
        program, *argv = shlex.split(line, comments=True)
        if program != "hf-ext":
            assert all(Path(word).exists() for word in argv if word.startswith("outputs/"))
            continue
        if argv[0] == "run":
            argv += ["--max_steps", "2", "--bf16", "false"]
            argv += ["--model_name_or_path", str(model_dir)] * ("--model_name_or_path" not in argv)
        argv += ["--max_new_tokens", "4"] * (argv[0] in ("chat", "predict"))
        status, said = main(argv), capsys.readouterr().err
        assert status == (2 if "status 2" in line else 0), said
        if status:
            assert textwrap.indent(Path("mine.yaml").read_text().partition("\n")[2], "  ") + "\n" in said
        assert "--output" not in argv or Path(argv[argv.index("--output") + 1]).is_file()


def test_the_readmes_example_is_the_first_guides():
    assert fenced("docs/guides/spreadsheet.md", "bash")[0] in fenced("README.md", "bash")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_pictures_lead_to_files(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    local = [target.partition("#")[0] for target in targets if target and "://" not in target]
    assert [target for target in local if not (PAGES[page].parent / target).exists()] == []
