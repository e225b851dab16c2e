"""Put a question to a finished run's model in the form that it was trained on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from hf_ext.data.cells import plain
from hf_ext.data.conversation import Conversation, conversation_from, messages_from
from hf_ext.data.detect import PARTS, detect_shape
from hf_ext.data.read.row import RowError
from hf_ext.data.shapes import Tokenized
from hf_ext.data.templates import adds_bos, input_separator
from hf_ext.outputs.folder import OutputFolder
from hf_ext.recipe.fields import DataArguments, Source


class Prompter:
    """Its methods raise RowError, since only the caller knows where a question came from."""

    def __init__(self, run: OutputFolder, tokenizer: Any) -> None:
        settings = run.read_recipe()
        self.tokenizer = tokenizer
        self.is_chat = run.read_run().data["template"] is not None
        keys = ("dataset", "dataset_format", "columns")
        self.sources = DataArguments(**{key: settings[key] for key in keys if key in settings}).sources

    def ids(self, question: Any) -> list[int]:
        """Of a text, a list of messages, or a row like the training rows. An answer at its end is left out."""
        if isinstance(question, Mapping):
            question = self._parse(dict(question))
        elif not isinstance(question, str | list):
            raise RowError(f"it is of type {type(question).__name__}. Give a text, a list of messages or a row.")
        elif self.is_chat or isinstance(question, list):
            messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
            question = conversation_from(messages_from(messages), settled=True)
        if isinstance(question, Tokenized):
            return question.input_ids[: int((question.labels != -100).argmax()) or None].tolist()
        return self._text_ids(question) if isinstance(question, str) else self._chat_ids(question)

    def _text_ids(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        bos = [self.tokenizer.bos_token_id] if adds_bos(self.tokenizer) else []
        return (ids if ids[:1] == bos else bos + ids) or [self.tokenizer.eos_token_id]

    def _chat_ids(self, conversation: Conversation) -> list[int]:
        if not self.is_chat:
            raise RowError("the model was trained on plain text, and takes no messages. Give it a text to continue.")
        messages = list(conversation.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise RowError("there is no question in it.")
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=conversation.tools, add_generation_prompt=True, return_dict=False
            )
        except TemplateError as error:
            raise RowError(f"the model's chat template refuses this conversation: {error}") from None

    def _parse(self, row: dict[str, Any]) -> Conversation | Tokenized | str:
        """As the first of the run's sources whose columns the row has."""
        errors = []
        for source in self.sources:
            for values, reading in [_with_blank_answer(row, source), (row, source)][0 if self.is_chat else 1 :]:
                try:
                    if not (shape := detect_shape(values, reading)):
                        raise RowError(f"the columns {list(row)} make no known shape.")
                    return shape.parse(values, input_separator(self.tokenizer))
                except RowError as error:
                    errors.append(error)
        raise errors[0]


def _with_blank_answer(row: dict[str, Any], source: Source) -> tuple[dict[str, Any], Source]:
    """A question alone makes no shape, so it gets an answer's column."""
    columns = source.columns or {}
    if {plain(name) for name in [*row, *columns]} & {*PARTS["messages"], "input_ids"}:
        return row, source
    named = [column for part, column in columns.items() if column and plain(part) in PARTS["completion"]]
    answer = str(named[0]) if named else "completion"
    values = {name: value for name, value in row.items() if plain(name) != plain(answer)} | {answer: ""}
    return values, source if named else replace(source, columns=columns | {"completion": answer})
