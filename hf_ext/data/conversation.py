"""The one conversation type, and the spellings of a message that lead to it."""

import datetime
import decimal
import json
from dataclasses import dataclass
from typing import Any

from hf_ext.data.read.json_rows import DECODER, TOO_DEEP, WrittenFloat, check_depth
from hf_ext.data.read.row import RowError

Message = dict[str, Any]  # as chat templates take it: role, content, and perhaps tool_calls, reasoning_content, ...

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_RENAMED = {"from": "role", "value": "content", "thinking": "reasoning_content", "reasoning": "reasoning_content"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # the assistant messages to train on: those with something in them and a weight other than 0
    tools: list[dict[str, Any]] | None = None


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value) if value == value else ""  # pandas writes a missing value as NaN
    kind = "an object" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise RowError(f"{what} is {kind}, where text is needed. Write it as a string.")


def decoded(value: Any, what: str) -> Any:
    """Lists and objects arrive as JSON text from CSV cells and from many Hub data sets."""
    if not isinstance(value, str):
        return value
    try:
        value = DECODER.decode(value)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(f"{what} is text that is not valid JSON ({error}).") from None
    check_depth(value)
    return value


def messages_from(value: Any) -> list[Message]:
    value = decoded(value or [], "the conversation")
    if not isinstance(value, list):
        raise RowError('the conversation must be a list of messages, each with "role" and "content".')
    return [_message(entry, f"message {number}") for number, entry in enumerate(value, 1)]


def conversation_from(messages: list[Message], system: Any, tools: Any, wrap_tools: bool) -> Conversation:
    system = as_text(system, "the system prompt")
    if system.strip() and messages[:1] != [{"role": "system", "content": system}]:
        messages = [{"role": "system", "content": system}, *messages]
    answers = []
    for index, message in enumerate(messages):
        weight = message.pop("weight", message.pop("train", 1))  # Axolotl writes train: false
        if weight not in (0, 1, "0", "1"):
            raise RowError(f"message {index + 1} has the weight {weight!r}. Use 1 to train on it, or 0 not to.")
        if message["role"] == "assistant" and int(weight) and ("tool_calls" in message or message["content"].strip()):
            answers.append(index)
    if tools := decoded(tools or None, '"tools"'):
        tools = [decoded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise RowError('"tools" must be a list of objects.')
        if wrap_tools:  # ShareGPT lists bare functions.
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Conversation(messages, answers, tools or None)


def _message(entry: Any, what: str) -> Message:
    entry = decoded(entry, what)
    if not isinstance(entry, dict):
        raise RowError(f'{what} must be an object with "role" and "content".')
    fields = {_RENAMED.get(name := key.strip().lower(), name): value for key, value in entry.items()}
    message = {name: value for name, value in fields.items() if value is not None}
    written = str(message.get("role", "")).strip().lower().replace(" ", "_")
    if written not in ROLES:
        found = f'the role "{message["role"]}"' if "role" in message else 'no "role"'
        raise RowError(f"{what} has {found}. Known roles: system, user, assistant, tool.")
    message["role"] = ROLES[written]

    calls = message.pop("content", None) if written == "function_call" else message.pop("function_call", None)
    if calls := decoded(message.pop("tool_calls", None) or calls or None, f"the tool call in {what}"):
        if message["role"] != "assistant":
            raise RowError(f"{what} has tool calls, which only the assistant can make.")
        message["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    elif "content" not in fields and set(message) - {
        "role",
        "weight",
        "train",
        "name",
        "tool_call_id",
        "reasoning_content",
    }:
        raise RowError(f'{what} has no "content". It has: {", ".join(entry)}.')
    if "content" in message or not calls:
        message["content"] = _content(message.get("content"), message["role"], what)
    if "reasoning_content" in message:
        message["reasoning_content"] = as_text(message["reasoning_content"], f"the reasoning in {what}")
    return message


def _content(content: Any, role: str, what: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        others = [part["type"] for part in content if part.get("text") is None]
        if not others:
            return "".join(as_text(part["text"], what) for part in content)
        if role != "tool":
            raise RowError(f'{what} has a part of type "{others[0]}". Only text can be trained on.')
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, f"the content of {what}")


def _call(call: Any, what: str) -> dict[str, Any]:
    call = decoded(call, f"a tool call in {what}")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f'a tool call in {what} has no "name".')
    # OpenAI's files hold the arguments as JSON text, which most templates would quote a second time.
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = decoded(arguments, f'the "arguments" of {function["name"]} in {what}')
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
