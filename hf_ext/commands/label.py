"""`hf-ext predict`: each row of a file, with the model's answer beside it."""

import json
import math
import os
import sys
from contextlib import suppress
from dataclasses import astuple
from itertools import count
from pathlib import Path
from typing import Any

from hf_ext.answers.generate import Answer
from hf_ext.answers.predict import answer_all, require_room, text_of
from hf_ext.answers.prompts import Prompter
from hf_ext.data.cache import cache_root
from hf_ext.data.cells import plain
from hf_ext.data.conversation import final_answer
from hf_ext.data.read.row import Row
from hf_ext.data.read.sources import find_files
from hf_ext.model.pretrained import context_length
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.named import check_named, inputs_of, replacing_named
from hf_ext.outputs.tables import WRITERS, table_bytes
from hf_ext.outputs.trained import load_to_answer, model_arguments, saved_tokenizer
from hf_ext.recipe.fields import Source
from hf_ext.system.console import say
from hf_ext.system.digest import key_of
from hf_ext.system.errors import UserError
from hf_ext.system.kernel_caches import bound_kernel_caches

SOURCE_KEYS = ("path", "encoding", "sheet", "name", "split", "revision")


def label(run: OutputFolder, dataset: str, output: Path, max_new_tokens: int) -> Path:
    arguments, source, suffix = model_arguments(run), _source(dataset), output.suffix.lower()
    output = table_output(run, output, {"dataset": os.path.expanduser(source.path)})
    bound_kernel_caches()
    prompter = Prompter(run, saved_tokenizer(run.final, arguments))
    rows = _read(source, prompter, arguments.cache_dir)
    table = [dict(row.values) for row in rows]
    table_bytes(table, suffix)  # Rows that the format cannot hold are refused before the work.
    journal = output.with_name(f".{output.name}.answers")
    answers, errors = _answers(run, rows, prompter, max_new_tokens, journal)

    labels = run.read_run().data.get("labels")
    texts = {at: text_of(answer, prompter.tokenizer) for at, answer in answers.items()}
    odds = {at: round(math.exp(answer.log_probability), 4) for at, answer in answers.items() if labels}
    added: dict[str, dict] = {"prediction": texts, "confidence": odds, "prediction_error": errors}
    taken = {plain(name) for row in table for name in row}
    endings = ("" if number == 1 else f"_{number}" for number in count(1))
    ending = next(end for end in endings if taken.isdisjoint(name + end for name in added if added[name]))
    for at, row in enumerate(table):
        row |= {name + ending: cells.get(at) for name, cells in added.items() if cells}
    with replacing_named(output) as draft:
        draft.write_bytes(table_bytes(table, suffix, untrusted=f"prediction{ending}"))
    journal.unlink(missing_ok=True)

    say(f"Answered {len(texts):,} of {len(rows):,} rows, in the column prediction{ending}.")
    if errors:
        say(f"The others say why in prediction_error{ending}. {rows[min(errors)].place}: {errors[min(errors)]}")
    if cut := sum(answer.cut for answer in answers.values()):
        say(f"Answers cut short by --max_new_tokens {max_new_tokens:,} or the model's context: {cut:,}.")
    if labels:
        say(f"Answers that are no known label: {sum(final_answer(text) not in labels for text in texts.values()):,}.")
    return output


def table_output(run: OutputFolder, output: Path, data_keys: dict[str, Any]) -> Path:
    """`--output`, once it is known to name a table and none of the inputs."""
    if (output := output.expanduser()).suffix.lower() not in WRITERS:
        raise UserError(f"--output {output} must end in one of {', '.join(WRITERS)}.")
    check_named("--output", output, inputs_of(run.read_recipe()) | inputs_of(data_keys))
    return output


def _source(dataset: str) -> Source:
    if not dataset.lstrip().startswith("{"):
        return Source(path=dataset)
    with suppress(ValueError, TypeError):
        given = json.loads(dataset)
        if given.keys() <= set(SOURCE_KEYS) and all(isinstance(value, str) for value in given.values()):
            return Source(**given)
    raise UserError(f"--dataset is a path, or a JSON object with a path and no keys but {', '.join(SOURCE_KEYS)}.")


def _read(source: Source, prompter: Prompter, cache_dir: str | None) -> list[Row]:
    def is_header(names: list[str]) -> bool:
        with suppress(UserError):
            return bool(prompter.ids(dict.fromkeys(names, "text")))
        return False

    notes: list[str] = []
    root = cache_root(cache_dir)
    files = find_files(source, for_eval=False, streaming=False, cache_dir=cache_dir, root=root, notes=notes)
    rows = [row for file in files for row in file.rows(source, is_header, notes)]
    for note in notes:
        say(note)
    return rows


def _answers(
    run: OutputFolder, rows: list[Row], prompter: Prompter, limit: int, journal: Path
) -> tuple[dict[int, Answer], dict[int, str]]:
    """By the row's number, its answer or why it has none.

    The journal holds each answer under a name for its model and prompt, so either may change before a resume.
    """
    model, tokenizer = load_to_answer(run)
    files = [(file.name, file.stat().st_mtime_ns) for file in sorted([*run.final.iterdir(), *run.merged.glob("*")])]
    keys, prompts, errors, known = {}, {}, {}, {}
    for at, row in enumerate(rows):
        try:
            require_room(ids := prompter.ids(row.values), context_length(model.config) or sys.maxsize)
            keys[at] = key_of(files, limit, ids)
            prompts[keys[at]] = ids
        except UserError as error:
            errors[at] = str(error)
    if not keys:
        raise UserError(f"No row can be answered. {rows[0].place}: {errors[0]}")
    journal.parent.mkdir(parents=True, exist_ok=True)
    with journal.open("a+b", buffering=0) as file:
        for line in journal.read_bytes().splitlines():
            with suppress(ValueError):  # A kill can cut a line short.
                key, *answer = json.loads(line)
                known[key] = Answer(*answer)
        left = [key for key in prompts if key not in known]
        if len(left) < len(prompts):
            say(f"Resuming: {sum(key in known for key in keys.values()):,} rows are answered already.")

        def keep(index: int, answer: Answer) -> None:
            known[left[index]] = answer
            file.write(f"\n{json.dumps([left[index], *astuple(answer)])}".encode())

        answer_all(run, model, tokenizer, [prompts[key] for key in left], limit, keep)
    return {at: known[key] for at, key in keys.items()}, errors
