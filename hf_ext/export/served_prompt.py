"""The trained prompt in the languages of two servers: Jinja for llama.cpp, and a Go template for Ollama."""

import json
from contextlib import suppress
from typing import Any

from hf_ext.data.prompting import Prompting
from hf_ext.data.read.row import RowError
from hf_ext.data.spans import SLOT, Renderer
from hf_ext.data.templates import adds_bos


def jinja_template(tokenizer: Any, prompting: Prompting) -> str:
    """The tokenizer's own, after lines that set what every training row had."""
    lines = [f"set {name} = {_jinja(value)}" for name, value in prompting.chat_template_kwargs.items()]
    if prompting.system_prompt:
        opening = _jinja([{"role": "system", "content": prompting.system_prompt}])
        lines += ["if messages[0]['role'] != 'system'", f"set messages = {opening} + messages", "endif"]
    return "".join(f"{{% {line} %}}" for line in lines) + tokenizer.get_chat_template()


def modelfile(file: str, tokenizer: Any, prompting: Prompting | None, stops: list[str]) -> str:
    """`prompting` is None for a model that continues text. It answers greedily, as in `hf-ext chat`."""
    template = _go_template(tokenizer, prompting) if prompting else "{{ .Prompt }}"
    texts = [("TEMPLATE", template), ("SYSTEM", prompting and prompting.system_prompt)]
    texts += [("PARAMETER stop", stop) for stop in stops]
    # A Modelfile has no escapes, and drops what is not printable. The template holds the system prompt in any case.
    lines = [
        f'{key} """{text}"""'
        for key, text in texts
        if text and '"""' not in text and all(char.isprintable() or char in "\n\t" for char in text)
    ]
    return "\n".join([f"FROM ./{file}", *lines, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1", ""])


def without_bos(text: str, tokenizer: Any) -> str:
    """Both servers add it themselves."""
    return text.removeprefix(tokenizer.bos_token) if adds_bos(tokenizer) else text


def _go_template(tokenizer: Any, prompting: Prompting) -> str:
    """Made of the text that the chat template writes around each kind of message."""
    renderer = Renderer(tokenizer, prompting.chat_template_kwargs)

    def around(*roles: str, system: str | None = None) -> list[str]:
        messages = [{"role": "system", "content": system}] if system else []
        text = renderer.prompt(messages + [{"role": role, "content": SLOT} for role in roles], None)
        return [_go(piece) for piece in without_bos(text, tokenizer).split(SLOT)]

    opening, ending = around("user", system=prompting.system_prompt)
    *_, before_answer, after_answer, _ = around("user", "assistant", "user")
    with suppress(RowError, ValueError):  # The template may refuse a system message, or leave it out.
        before_system, after_system, _ = around("system", "user")
        opening = "{{ if .System }}" + before_system + "{{ .System }}" + after_system + "{{ else }}" + opening
        opening += "{{ end }}"
    turns = '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
    return opening + turns + before_answer + "{{ .Content }}" + after_answer + "{{ end }}{{ end }}" + ending


def _go(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return "{{ " + "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted) + " }}"


def _jinja(value: Any) -> str:
    """llama.cpp's Jinja knows JSON's short escapes, and Python's constants."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_jinja(key)}: {_jinja(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_jinja, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
