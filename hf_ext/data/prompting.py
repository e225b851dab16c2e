"""How a run's rows became prompts, kept with its model so that generation asks in the same way."""

from dataclasses import dataclass, field, replace
from typing import Any

from hf_ext.data.cells import MISSING, Template, column_of, look_up, quoted
from hf_ext.data.conversation import Conversation
from hf_ext.data.detect import PARTS, detect_shape, stated_parts
from hf_ext.data.read.row import RowError
from hf_ext.data.shapes import ANSWERS, names_in
from hf_ext.recipe.fields import Columns, DatasetFormat, Source
from hf_ext.system.errors import UserError

SYSTEM = "messages"  # stands for the system prompt among a template's variables, none of which has this name
UNASKED = "\0"  # the column of the answer that is yet to be generated


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """`Prompting(**saved)` undoes `asdict`. With no arguments, it adds nothing to a prompt."""

    system_prompt: str | None = None  # the one that all training rows share, or else the recipe's
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # likewise
    # These are the first source's that has conversations.
    prompt_template: str | None = None
    answer_template: str | None = None
    format: DatasetFormat | None = None
    columns: Columns | None = None
    sparse: list[str] = field(default_factory=list)  # the fields that some training rows lack
    input_separator: str = "\n\n"

    @property
    def fields(self) -> list[str]:
        """The names that a prompt is made from. There are none where a prompt is one text, used as it is."""
        how = stated_parts(self._source).get("prompt")
        return list(dict.fromkeys(names_in(how))) if isinstance(how, Template | list) else []

    def request(self, given: str | dict[str, Any]) -> Conversation:
        """From a text, a value for each field, or a row like the training rows, whose last answer is left off.

        A text fills the field if there is just one, and otherwise is the user's message as it stands.
        """
        if isinstance(given, str):
            fields = self.fields
            given = {fields[0]: given} if len(fields) == 1 else {"messages": [{"role": "user", "content": given}]}
        try:
            row = self._conversation(given)
        except RowError as error:
            raise UserError(str(error)) from None
        messages = row.messages
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise UserError("The row has no question in it.")
        return replace(row, messages=messages, answers=[])

    @property
    def _source(self) -> Source:
        return Source(path="", format=self.format, columns=self.columns, prompt_template=self.prompt_template)

    def _conversation(self, row: dict[str, Any]) -> Conversation:
        row = dict.fromkeys(self.sparse) | row
        stated = {
            part: how for part, how in stated_parts(self._source).items() if part not in ("reasoning", "desirable")
        }
        lacking = {
            part: [n for n in names_in(how) if look_up(row, n) is MISSING] for part, how in stated.items() if how
        }
        columns = {part: how for part, how in stated.items() if not lacking.get(part) and not isinstance(how, Template)}
        source = replace(self._source, columns=columns)
        if lacking.get("prompt") or lacking.get("messages"):
            if self.fields and not any(column_of(row, name) for name in PARTS["messages"]):
                raise RowError(f"The model's prompt needs {quoted(lacking['prompt'])}, and the row has {quoted(row)}.")
            source = Source(path="")
        shape = detect_shape(row, source)
        if not shape or not (shape.name == "preference" or "messages" in shape.required | shape.made):
            columns = {part: how for part, how in (source.columns or {}).items() if part not in (*ANSWERS, "rejected")}
            row = row | {UNASKED: ""}
            shape = detect_shape(row, replace(source, format=None, columns=columns | {"completion": UNASKED}))
        if not shape:
            raise RowError('The row has no prompt. Name its column "prompt" or "messages".')
        shape = replace(
            shape, settled=True, system_prompt=self.system_prompt, template_kwargs=self.chat_template_kwargs
        )
        conversation = shape.parse(row, self.input_separator)
        assert isinstance(conversation, Conversation)
        return conversation


def in_common(one: dict[str, Any] | None, other: dict[str, Any]) -> dict[str, Any]:
    return other if one is None else {key: value for key, value in one.items() if other.get(key, MISSING) == value}
