"""The `hf-ext` command. A subcommand imports what it needs once it is chosen, so that --help answers at once."""

import argparse
import os
import shutil
import sys
import textwrap
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from hf_ext.outputs.folder import OutputFolder, run_folder
from hf_ext.system.console import printable, say
from hf_ext.system.errors import RunError, UserError, naming_full_disk


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["run"]:
        return import_module("hf_ext.run").main(argv[1:])
    try:
        with naming_full_disk():
            command, options = parse(argv)
            if command == "recipes":
                recipes(**options)
            elif command == "report":
                import_module("hf_ext.commands.compare").report(**options)
            else:
                _run_with_libraries(command, options)
    except (RunError, OSError) as error:
        say(error, on_any_rank=True)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        return 130
    return 0


def parse(argv: list[str]) -> tuple[str, dict]:
    """The subcommand, and the keyword arguments of its function."""
    if argv and argv[0].startswith("--") and argv[0] != "--help":
        raise UserError(f"Write the command before {argv[0].partition('=')[0]}. `hf-ext --help` lists the commands.")
    parser = _parser()
    parsed, rest = parser.parse_known_args(argv or ["--help"])
    options = vars(parsed)
    command = options.pop("command")
    if command in ("run", "check"):
        options["argv"] = rest
    elif rest:
        # A flag's value is not repeated, since it may be a token.
        extra = " ".join([word.partition("=")[0] for word in rest if word.startswith("-")] or rest)
        raise UserError(f"hf-ext {command} does not take {extra}. `hf-ext {command} --help` lists its flags.")
    return command, options


def recipes(name: str | None) -> None:
    from hf_ext.recipe.catalog import bundled_path, bundled_recipes

    if name:
        print(bundled_path(name).read_text(encoding="utf-8"), end="")
        return
    described = bundled_recipes()
    indent = max(map(len, described)) + 2
    wrapper = textwrap.TextWrapper(max(shutil.get_terminal_size().columns, 60), subsequent_indent=" " * indent)
    for name, description in described.items():
        print(wrapper.fill(name.ljust(indent) + description))


def _run_with_libraries(command: str, options: dict) -> None:
    from hf_ext.system.quiet import importing, quiet_libraries

    module, function = {
        "check": ("commands.check", "check"),
        "eval": ("commands.evaluate", "evaluate"),
        "chat": ("commands.chat", "chat"),
        "predict": ("commands.label", "label"),
        "merge": ("export.merge", "lock_and_merge"),
        "export": ("export.gguf", "export"),
        "push": ("export.push", "push"),
    }[command]
    if "moved_base" in options:
        base = options.pop("moved_base")
        options["run"] = OutputFolder(options.pop("output_dir"), base and os.path.expanduser(base))
    with importing():
        action = getattr(import_module(f"hf_ext.{module}"), function)
    with quiet_libraries():
        written = action(**options)
    if written:
        print(printable("\n".join(written) if isinstance(written, list) else str(written)))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}. `{self.prog} --help` lists what it takes.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hf-ext",
        description="Train a language model from a short recipe.",
        epilog="Start with: hf-ext check sft_qlora",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", title="commands")

    def command(name: str, about: str, usage: str | None = None, folder: bool = False) -> Callable[..., object]:
        description = f"{about[0].upper()}{about[1:]}."
        own = commands.add_parser(name, help=about, description=description, usage=usage, allow_abbrev=False)
        if folder:
            own.add_argument("output_dir", metavar="OUTPUT_DIR", type=run_folder, help="a finished run's folder")
            own.add_argument(
                "--model_name_or_path", dest="moved_base", metavar="DIR", help="its base, if that has moved"
            )
        return own.add_argument

    command("run", "train from a recipe")

    usage = "hf-ext check [RECIPE] [--key value ...] [--json] [--dump FILE] [--gpus N]"
    add = command("check", "show what a run would do, without loading weights", usage)
    add("--json", dest="as_json", action="store_true", help="print the same as JSON")
    add("--dump", metavar="FILE", help="write each training example's input_ids and labels as a JSON line")
    add("--gpus", metavar="N", type=_at_least(1), help="plan for N GPUs of max_memory_MB each, not for this machine")

    add = command("recipes", "list the bundled recipes, or print one")
    add("name", metavar="NAME", nargs="?", help="the recipe to print")

    add = command("chat", "talk to a trained model", folder=True)
    add("--prompt", help="print one answer and exit")
    add("--system", help="a system message")
    add("--max_new_tokens", metavar="N", type=_at_least(1), default=512, help="the longest answer (default: 512)")
    add("--temperature", metavar="T", type=_at_least(0.0), default=0.0, help="above 0, sample (default: 0)")

    add = command("predict", "write each row of a file with the model's answer", folder=True)
    add("--dataset", metavar="FILE", required=True, help="rows like the training rows; they need no answers")
    add("--output", metavar="FILE", required=True, type=Path, help=".csv, .tsv, .jsonl, .json, .parquet or .xlsx")
    add("--max_new_tokens", metavar="N", type=_at_least(1), default=512, help="the longest answer (default: 512)")

    add = command("eval", "score a trained model beside its base", folder=True)
    add("--dataset", nargs="+", help="the data, as in a recipe (default: the run's held-out rows)")
    for key in ("dataset_format", "columns", "train_on", "max_length"):
        add(f"--{key}", metavar="VALUE", help="as in a recipe")
    add("--eval_subset", metavar="N", type=_at_least(1), help="score at most N rows of each source")
    add("--scorer", metavar="S", help="exact, json, tool_calls, number, f1 or file.py:function (default: the run's)")
    add("--output", metavar="FILE", type=Path, help="write each row's prompt, reference, prediction and score")
    add("--json", dest="as_json", action="store_true", help="print the same as JSON")

    add = command("report", "write a run's report.html, or compare several runs")
    add("output_dirs", metavar="OUTPUT_DIR", nargs="+", type=run_folder, help="running, stopped or finished")
    add("--output", metavar="PATH", help="a file or a folder (default: OUTPUT_DIR/report.html or comparison.html)")

    add = command("merge", "merge a run's adapter into a 16-bit model", folder=True)
    add("--merge_base", dest="base", choices=["dequantized", "original"], help="QLoRA's base (default: the recipe's)")

    add = command("export", "write a run's model as GGUF, for llama.cpp or Ollama", folder=True)
    add("--to", required=True, choices=["gguf", "ollama"], help="ollama also registers the model with your Ollama")
    add("--quantize", type=str.lower, choices=["q8_0", "q4_k_m", "q4_k_s"], help="default: 16 bits")
    add("--llama_cpp", metavar="DIR", type=lambda text: Path(text).expanduser(), help="a clone, for its converter")
    add("--name", help="the model's name in Ollama (default: the folder's)")

    add = command("push", "upload a run's model to the Hub")
    add("output_dir", metavar="OUTPUT_DIR", help="a finished run's folder, or a model's")
    add("--hub_model_id", dest="repo_id", metavar="REPO", help="the repo for final/")
    add("--hub_merged_model_id", dest="merged_repo_id", metavar="REPO", help="the repo for merged/")
    add("--hub_private_repo", dest="private", metavar="true|false", type=_boolean, help="false allows a public repo")
    add("--hub_max_retries", dest="max_retries", metavar="N", type=_at_least(0), help="tries after the first")
    add("--hub_token", dest="token", metavar="TOKEN", help="default: HF_TOKEN or the saved login")
    return parser


def _at_least(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := type(least)(text)) >= least:
            raise argparse.ArgumentTypeError(f"it must be {least:g} or more")
        return value

    return number


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("it must be true or false")
    return text.lower() == "true"
