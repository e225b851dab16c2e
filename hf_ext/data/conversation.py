"""The one conversation type, and the spellings of a message that lead to it."""

import re
from dataclasses import dataclass, field
from typing import Any

from hf_ext.data.blocks import call_from, read_blocks, result_text
from hf_ext.data.cells import as_flag, as_json, as_text, decoded, is_blank, opened, plain
from hf_ext.data.read.row import ROLE_KEYS, RowError

Message = dict[str, Any]  # as chat templates take it: role, content, and perhaps tool_calls, reasoning_content, ...

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter", "customer"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "chatbot", "chatgpt", "bot", "ai", "agent"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
MEDIA = re.compile(r"(^|_)(image|img|picture|photo|audio|sound|video)s?(_(url|path|file|filename|bytes)s?)?$")
REASONING_END = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")
_RENAMED = {"from": "role", "value": "content", "thinking": "reasoning_content", "reasoning": "reasoning_content"}
_STAND_INS = {"speaker": "role", "author": "role", "parts": "content", "text": "content"}
# Each key that says whether an answer is trained, with the value that says yes.
_FLAGS = dict.fromkeys(["weight", "train", "training", "loss", "loss_weight", "loss_mask"], True) | {"masked": False}
_DETAILS = ("train_detail", "training_detail")
_KNOWN = {"role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content", *_FLAGS, *_DETAILS}
_COUNTERS = re.compile(r"(^|_)(id|idx|index|identifier|turn|step|round|tokens)$")
_EXCHANGES = [("input", "output"), ("human", "assistant"), ("user", "assistant"), ("question", "answer")]


class UnknownKey(RowError):
    """A message has a key that may bear on training. A recipe that states the rows' shape leaves it out."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # the assistant messages to train on: those with something in them and no flag against it
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    # For an answer that is trained in part, the stretches of its content that are.
    stretches: dict[int, list[tuple[int, int]]] = field(default_factory=dict)


def is_chat(value: Any) -> bool:
    """Whether a value is a message or a list of them."""
    first, last = (value[0], value[-1]) if isinstance(value, list) and value else (value, value)
    return isinstance(last, dict) and _role(first) is not None


def is_answered(chat: Any) -> bool:
    """Whether a message, or the last of a list, is the assistant's."""
    return _role(chat[-1] if isinstance(chat, list) else chat) == "assistant"


def _role(entry: Any) -> str | None:
    items = entry.items() if isinstance(entry, dict) else ()
    written = (plain(value) for key, value in items if plain(key) in ROLE_KEYS and isinstance(value, str))
    return ROLES.get(next(written, ""))


def messages_from(value: Any) -> list[Message]:
    value = decoded(value or [], "the conversation")
    if not isinstance(value, list):
        raise RowError('the conversation must be a list of messages, each with "role" and "content".')
    messages: list[Message] = []
    for number, entry in enumerate(value, 1):
        for turn in _turns(opened(entry), number):
            for message in _messages(turn, f"message {number}"):
                if messages and "tool_calls" in message and _goes_on(messages[-1], message):
                    messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
                else:
                    messages.append(message)
    return messages


def untrained(messages: list[Message]) -> list[Message]:
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]


def thinking_aloud(message: Message) -> Message:
    """For a template that has no place for reasoning, the form in which reasoning models write it."""
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    if thought := message.get("reasoning_content", "").strip():
        rest["content"] = f"<think>\n{thought}\n</think>\n\n{message.get('content', '')}"
    return rest


def final_answer(text: str) -> str:
    """What follows the reasoning. Reasoning that never ends leaves nothing."""
    return REASONING_END.split(text)[-1].partition("<think>")[0].strip()


def respell_calls(messages: list[Message], new_ids: bool, as_text: bool) -> list[Message]:
    """Give every message content, and on request Mistral's nine-character ids or the arguments as JSON text."""
    respelled: list[Message] = []
    waiting: list[tuple[str | None, str]] = []  # calls without a result yet: the id as written, and the new one
    for message in messages:
        message = {"content": "", **message}
        if "tool_calls" in message:
            message["tool_calls"] = calls = [{**call} for call in message["tool_calls"]]
            waiting = [(call.get("id"), f"c{len(respelled):05}{n:03}") for n, call in enumerate(calls)]
            for call, (_, new) in zip(calls, waiting, strict=True):
                if new_ids:
                    call["id"] = new
                if as_text:
                    call["function"] = {**call["function"], "arguments": as_json(call["function"]["arguments"])}
        elif message["role"] == "tool" and new_ids and waiting:
            answered = next((ids for ids in waiting if ids[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(answered)
            message["tool_call_id"] = answered[1]
        respelled.append(message)
    return respelled


def conversation_from(messages: list[Message], settled: bool = False, **more: Any) -> Conversation:
    answers, stretches = [], {}
    for index, message in enumerate(messages):
        wanted = message["role"] == "assistant"
        if message.keys() - {"role", "content"}:
            wanted = _is_trained(message, f"message {index + 1}", settled)
            if wanted and (detail := next(filter(None, map(message.get, _DETAILS)), None)):
                stretches[index] = _stretches(detail, f"message {index + 1}")
                wanted = bool(stretches[index])
        if wanted and ("tool_calls" in message or message["content"].strip()):
            answers.append(index)
    return Conversation(messages, answers, stretches=stretches, **more)


def _is_trained(message: Message, what: str, settled: bool) -> bool:
    trained = is_answer = message["role"] == "assistant"
    for key, value in message.items():
        if key in _FLAGS and is_answer:
            if as_flag(value) is None:
                raise RowError(f"{what} has the {key} {value!r}. An answer is trained or not, so use 1 or 0.")
            trained = trained and as_flag(value) == _FLAGS[key]
        elif key not in _KNOWN and not settled and not is_blank(value):
            if MEDIA.search(key):
                raise UnknownKey(f'{what} has "{key}", and only text can be trained on.')
            if is_answer and as_flag(value) is not None and not _COUNTERS.search(key):
                raise UnknownKey(f'{what} has the flag "{key}". If it says what to train, rename it "train".')
    message.pop("weight", message.pop("train", None))
    return trained


def _stretches(detail: Any, what: str) -> list[tuple[int, int]]:
    """Axolotl's end_offset is that of the last character."""
    try:
        entries = [entry for entry in opened(detail) if as_flag(entry["train"])]
        return sorted((int(entry["begin_offset"]), int(entry["end_offset"]) + 1) for entry in entries)
    except (TypeError, KeyError, ValueError):
        raise RowError(f'each train_detail of {what} needs "begin_offset", "end_offset" and "train".') from None


def _goes_on(last: Message, calls: Message) -> bool:
    """Calls that follow an answer with no result between are part of its turn: the model must not stop before them."""
    alike = all(last.get(key) == calls.get(key) for key in (*_FLAGS, *_DETAILS))
    return last["role"] == "assistant" and alike and not (calls.get("content") or calls.get("reasoning_content"))


def _turns(entry: Any, number: int) -> list[Any]:
    """An entry without a role is a text in an alternating list, or a whole exchange."""
    if isinstance(entry, str) and not entry.startswith('{"'):
        return [{"role": "user" if number % 2 else "assistant", "content": entry}]
    if isinstance(entry, dict) and "role" not in entry:
        for question, answer in _EXCHANGES:
            if question in entry and answer in entry:
                rest = {key: value for key, value in entry.items() if key not in ("system", question, answer)}
                system = [{"role": "system", "content": entry["system"]}] if entry.get("system") else []
                answered = {**rest, "role": "assistant", "content": entry[answer]}
                return [*system, {"role": "user", "content": entry[question]}, answered]
    return [entry]


def _messages(entry: Any, what: str) -> list[Message]:
    """One message, after any tool results that it carries."""
    entry = decoded(entry, what)
    if not isinstance(entry, dict):
        raise RowError(f'{what} must be an object with "role" and "content".')
    fields = {_RENAMED.get(name := key.strip().lower(), name): value for key, value in entry.items()}
    for key in _STAND_INS.keys() & fields.keys():
        if _STAND_INS[key] not in fields:
            fields[_STAND_INS[key]] = fields.pop(key)
    message = {name: value for name, value in fields.items() if value is not None}
    written = str(message.get("role", "")).strip().lower().replace(" ", "_").replace("-", "_")
    if written not in ROLES:
        found = f'the role "{message["role"]}"' if "role" in message else 'no "role"'
        raise RowError(f"{what} has {found}. Make it system, user, assistant or tool.")
    role = message["role"] = ROLES[written]

    calls = message.pop("content" if written.endswith("_call") else "function_call", None)
    calls = decoded(message.pop("tool_calls", None) or calls or [], f"the tool call in {what}") or []
    calls = [call_from(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if not calls and "content" not in fields and message.keys() - _KNOWN:
        raise RowError(f'{what} has no "content". It has: {", ".join(entry)}.')
    if "reasoning_content" in message:
        message["reasoning_content"] = as_text(message["reasoning_content"], f"the reasoning in {what}")
    content, results = message.get("content"), []
    if role == "tool" and "parts" not in entry:
        content = result_text(content, what)
    elif isinstance(content, list):
        blocks = read_blocks(content, what)
        content, calls, results = blocks.text, calls + blocks.calls, blocks.results
        if blocks.reasoning:
            message["reasoning_content"] = blocks.reasoning
    if calls:
        if role != "assistant":
            raise RowError(f"{what} has tool calls, which only the assistant can make.")
        message["tool_calls"] = calls
    if "content" in message or not calls:
        message["content"] = as_text(content, f"the content of {what}")
    return results if results and not content and not calls else [*results, message]
