"""Content blocks and tool definitions as OpenAI, Anthropic, Bedrock, Gemini and LLaMA-Factory write them."""

from dataclasses import dataclass, field
from typing import Any

from hf_ext.data.cells import as_json, as_text, decoded, opened
from hf_ext.data.read.row import RowError

_CALLS = ("tooluse", "toolcall", "functioncall")
_RESULTS = ("toolresult", "functionresponse")
_REASONING = ("thinking", "reasoning", "reasoningcontent")


@dataclass
class Blocks:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # as messages of their own


def read_blocks(content: Any, what: str) -> Blocks:
    found = Blocks()
    for entry in content if isinstance(content, list) else [content]:
        if not isinstance(entry, dict):
            found.text += as_text(entry, f"the content of {what}")
            continue
        block = _fields(entry)
        # Bedrock and Gemini give a block no type: its key says what it is.
        kind = block.get("type") or next((k for k in block if k in (*_CALLS, *_RESULTS, *_REASONING, "parts")), "text")
        kind = str(kind).replace("_", "")
        inner = block.get(kind, block.get("value", block.get("text", entry)))
        if kind in _CALLS:
            found.calls.append(call_from(inner, what))
        elif kind in _RESULTS:
            found.results.append(_result(_fields(inner), what))
        elif kind in _REASONING or block.get("thought"):
            found.reasoning += read_blocks(_fields(inner).get("reasoningtext", inner), what).text
        elif kind == "parts":
            found.text += read_blocks(inner, what).text
        elif "text" in block or (kind in ("text", "refusal") and inner is not entry):
            found.text += as_text(block.get("text", inner), what)
        elif block and not block.keys() <= {"cachepoint", "thoughtsignature"}:
            named = block.get("type") or next(key for key, value in entry.items() if value is not None)
            if named == "text":
                raise RowError(f'{what} has a text part without "text". It has: {", ".join(entry)}.')
            raise RowError(f'{what} has a part of type "{named}". Only text can be trained on.')
    return found


def result_text(content: Any, what: str) -> str:
    """What a tool returned: text, parts of text, or any data."""
    parts = [_fields(entry) for entry in content] if isinstance(content, list) else [{}]
    if all(part.keys() >= {"type", "text"} or part.get("type") == "text" for part in parts):
        return read_blocks(content, what).text
    return as_json(content) if isinstance(content, dict | list) else as_text(content, f"the content of {what}")


def call_from(call: Any, what: str) -> dict[str, Any]:
    call = _fields(decoded(call, f"a tool call in {what}"))
    function = _fields(call.get("function", call))
    if not isinstance(function.get("name"), str):
        raise RowError(f'a tool call in {what} has no "name".')
    # OpenAI's files hold the arguments as JSON text, which most templates would quote a second time.
    arguments = _first(function, "arguments", "parameters", "input", "args") or {}
    arguments = decoded(arguments, f'the "arguments" of {function["name"]} in {what}')
    identity = {"id": id} if (id := _first(call, "id", "tooluseid")) else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools_from(value: Any, wrap: bool) -> list[dict[str, Any]] | None:
    """In OpenAI's form, which templates expect. A bare function stays bare unless `wrap`."""
    value = decoded(value or [], '"tools"')
    value = _fields(value).get("tools", value) or []
    tools: list[dict[str, Any]] = []
    for entry in value if isinstance(value, list) else [value]:
        if not isinstance(tool := decoded(entry, "a tool"), dict):
            raise RowError('"tools" must be a list of objects.')
        spec = _fields(_fields(tool).get("toolspec", tool))
        if "inputschema" in spec:
            schema = opened(_fields(spec["inputschema"]).get("json", spec["inputschema"]))
            functions = [{key: spec[key] for key in ("name", "description") if key in spec} | {"parameters": schema}]
        else:
            functions = spec.get("functiondeclarations") or ([tool] if wrap and "function" not in tool else [])
        tools += [{"type": "function", "function": function} for function in functions] or [tool]
    return tools or None


def _result(block: dict[str, Any], what: str) -> dict[str, Any]:
    known = {"name": block.get("name"), "tool_call_id": _first(block, "tooluseid", "id")}
    content = _first(block, "content", "response")
    if isinstance(content, list) and "content" in block:  # Blocks again, of which Bedrock's may hold JSON.
        content = [as_json(data) if (data := _fields(entry).get("json")) is not None else entry for entry in content]
        content = read_blocks(content, what).text
    return {
        "role": "tool",
        **{key: value for key, value in known.items() if value},
        "content": result_text(content, what),
    }


def _fields(value: Any) -> dict[str, Any]:
    """toolUseId and tool_use_id are one key. A table fills the keys that an object lacks with null."""
    items = value.items() if isinstance(value, dict) else ()
    return {key.replace("_", "").lower(): entry for key, entry in items if entry is not None}


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)
