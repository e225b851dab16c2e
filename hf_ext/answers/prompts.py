"""Put a question to a finished run's model in the form that it was trained on."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache
from typing import Any

from hf_ext.data.cells import column_of
from hf_ext.data.conversation import Conversation
from hf_ext.data.detect import stated_parts
from hf_ext.data.prompting import Prompting
from hf_ext.data.read.row import RowError
from hf_ext.data.spans import Renderer
from hf_ext.data.templates import adds_bos, input_separator
from hf_ext.outputs.folder import OutputFolder
from hf_ext.recipe.fields import DataArguments, Source
from hf_ext.system.errors import UserError


class Prompter:
    def __init__(self, run: OutputFolder, tokenizer: Any) -> None:
        settings, data = run.read_recipe(), run.read_run().data
        self.tokenizer, self.is_chat = tokenizer, data["template"] is not None
        # Format 1 has no record of it, and had no keys but `columns` to make a prompt with.
        self.prompting = Prompting(**data.get("prompting") or {"input_separator": input_separator(tokenizer)})
        arguments = DataArguments(
            **{key.name: settings[key.name] for key in fields(DataArguments) if key.name in settings}
        )
        self.sources = arguments.sources
        self._renderer = cache(lambda variables: Renderer(tokenizer, json.loads(variables)))

    def ids(self, question: Any) -> list[int]:
        """Of a text, a list of messages, or a row like the training rows. An answer at its end is left out."""
        if not isinstance(question, str | list | Mapping):
            raise UserError(f"It is of type {type(question).__name__}. Give a text, a list of messages or a row.")
        if isinstance(question, Mapping) and "input_ids" in question:
            trained = (index for index, label in enumerate(question.get("labels") or []) if label != -100)
            return list(question["input_ids"][: next(trained, 0) or None])
        if not self.is_chat:
            return self._text_ids(question)
        asked = self._request(question)
        if not any(message["role"] != "system" for message in asked.messages):
            raise UserError("There is no question in it.")
        try:
            text = self._renderer(json.dumps(asked.template_kwargs)).prompt(asked.messages, asked.tools)
        except RowError as error:
            raise UserError(f"For this model, {error}") from None
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _request(self, question: str | list | Mapping) -> Conversation:
        if not isinstance(question, Mapping):
            return self.prompting.request(question if isinstance(question, str) else {"messages": question})
        # Each source may have its own columns or template. The one that uses most of the row goes first.
        readings = [
            replace(self.prompting, format=each.format, columns=each.columns, prompt_template=each.prompt_template)
            for each in self.sources
        ]
        return max([self.prompting, *readings], key=lambda each: _fit(each, question)).request(dict(question))

    def _text_ids(self, text: str | list | Mapping) -> list[int]:
        if isinstance(text, Mapping):
            names = [str((source.columns or {}).get("text", "text")) for source in self.sources]
            text = next((text[column] for name in [*names, "text"] if (column := column_of(text, name))), text)
        if not isinstance(text, str):
            raise UserError("The model was trained on plain text. Give it a text to continue, or a row that has one.")
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        bos = [self.tokenizer.bos_token_id] if adds_bos(self.tokenizer) else []
        return (ids if ids[:1] == bos else bos + ids) or [self.tokenizer.eos_token_id]


def _fit(prompting: Prompting, row: Mapping) -> int:
    """How many of the row's columns the prompt is made from. 0 if the row lacks one that it needs."""
    stated = stated_parts(Source(path="", columns=prompting.columns))
    names = prompting.fields or [stated[part] for part in ("prompt", "messages") if stated.get(part)]
    found = [name for name in names if column_of(row, name)]
    return len(found) if set(names) <= {*found, *prompting.sparse} else 0
