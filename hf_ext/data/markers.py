"""Messages with numbered markers in them, which show where a chat template puts each part."""

import re

from hf_ext.data.conversation import Message

MARKER = re.compile(r"zq7c1e9f(\d+)x")
REASONING = re.compile(r"(\s*+(?:<think>)?+\s*+)((?:(?!<think>).)*?)</think>", re.DOTALL)


class Marked:
    """Messages with markers in them. Marker n stands in the message and part `owners[n]`."""

    def __init__(self, messages: list[Message], system_too: bool) -> None:
        self.messages: list[Message] = []
        self.owners: list[tuple[int, str]] = []
        for message in messages:
            self.messages.append(self._marked(message) if system_too or message["role"] != "system" else message)

    def _marked(self, message: Message) -> Message:
        message = dict(message)
        if message.get("reasoning_content", "").strip():
            message["reasoning_content"] = self._open(message["reasoning_content"], "reasoning")
        content = message.get("content", "")
        thought = ""
        if message["role"] == "assistant" and "</think>" in content and (match := REASONING.match(content)):
            thought, content = match[0], content[match.end() :]
            if match[2]:
                thought = match[1] + self._marker("reasoning") + thought[match.end(1) :]
        if content.strip() or "tool_calls" not in message:
            core = content.rstrip()
            content = self._open(core, "text") + self._marker("text") + content[len(core) :]
        if "content" in message:
            message["content"] = thought + content
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {**call, "function": {**call["function"], "name": self._open(call["function"]["name"], "tool call")}}
                for call in calls
            ]
        return message

    def _marker(self, part: str) -> str:
        self.owners.append((len(self.messages), part))
        return f"zq7c1e9f{len(self.owners) - 1}x"

    def _open(self, text: str, part: str) -> str:
        """Inside any leading whitespace, which a template may trim."""
        core = text.lstrip()
        return text[: len(text) - len(core)] + self._marker(part) + core
