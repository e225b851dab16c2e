"""Where the answers are in a rendered conversation, for any chat template.

A conversation is rendered twice: as it is, and with a numbered marker at each end of each message. If the two are
the same text once the markers are taken out, the markers show where each message went and which were left out.
Nothing is searched for, so text that repeats or that looks like the template's own cannot mislead.
"""

import bisect
import inspect
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise, product
from typing import Any, NamedTuple

from hf_ext.data.cells import as_json
from hf_ext.data.conversation import Conversation, Message, respell_calls, thinking_aloud
from hf_ext.data.markers import MARKER, Marked
from hf_ext.data.read.row import RowError
from hf_ext.system.errors import UserError

# Text that no data holds: an answer to look for, and the place of a message in a layout.
PROBE, SLOT = "zq7c1e9fy", "zq7c1e9fs"
SWITCHES = ("enable_thinking", "thinking")
QUESTION = {"role": "user", "content": "Q"}
Tools = list[dict[str, Any]] | None


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # for each answer: from the end of its header to the end of its end-of-turn token
    stops: set[str]  # the end-of-turn tokens at which generation should stop
    reasoning_removed: int
    variables: str  # those that the template was given, as JSON


class Renderer:
    def __init__(self, tokenizer: Any, kwargs: dict[str, Any] | None = None) -> None:
        self.tokenizer, self.kwargs = tokenizer, kwargs or {}
        for name in self.kwargs.keys() - {"documents"}:
            if name == "messages" or name in inspect.signature(tokenizer.apply_chat_template).parameters:
                raise UserError(f'chat_template_kwargs has "{name}", which is no variable of a template. Remove it.')
        self._variables = json.dumps(self.kwargs, sort_keys=True, default=str)
        self._template = str(tokenizer.chat_template)
        unset = self.kwargs.keys().isdisjoint(SWITCHES)
        self._switches = [name for name in SWITCHES if unset and name in self._template]
        self._switched = lru_cache(self._find_switched)
        self._headers: dict[tuple, int] = {}
        self._layout = lru_cache(maxsize=1000)(self._find_layout)
        odd = [token for token in tokenizer.all_special_tokens if not re.fullmatch(r"<[^<>\s]+>", token)]
        self.tag = re.compile("|".join([r"<[^<>\s]+>", r"\[/?[A-Z_]{3,}\]", *map(re.escape, odd)]))
        exchange = [QUESTION, {"role": "assistant", "content": PROBE}]
        try:
            self.ends = self._find_ends(exchange, exchange, None)
        except RowError as error:
            raise UserError(
                f'With a plain question and answer, {error} Set "chat_template" to a template that can, such as '
                'glm4moe_training for a GLM, or else add this line to the recipe:\n  "chat_template": "chatml"'
            ) from None

    def render(self, conversation: Conversation) -> Rendered:
        if not self._switches:
            return self._render(conversation)
        answers = (message for message in conversation.messages if message["role"] == "assistant")
        thinks = any(m.get("reasoning_content") or "</think>" in m.get("content", "") for m in answers)
        return self._switched(thinks)._render(conversation)

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        """What generation is given, with the earlier turns written as in training."""
        return self._spelled(messages, tools, prompt=True)[1]

    def _find_switched(self, thinks: bool) -> "Renderer":
        """Unless the template's default suits rows with reasoning, or without, its switch is set to say which they are.

        Tokens are compared: Qwen3.5's prompt ends in one newline, and its empty reasoning in a token of two.
        """
        exchange = [QUESTION, {"role": "assistant", "content": "A", **({"reasoning_content": "R"} if thinks else {})}]
        renderers = [self, *(Renderer(self.tokenizer, self.kwargs | {name: thinks}) for name in self._switches)]
        for chat, each in product([Conversation(exchange * 2, [1, 3]), Conversation(exchange, [1])], renderers):
            with suppress(RowError):
                given = self.tokenizer.tokenize(each.prompt([QUESTION], None))
                if self.tokenizer.tokenize(each._render(chat).text)[: len(given)] == given:
                    return each
        return self

    def _render(self, conversation: Conversation) -> Rendered:
        if conversation.tools and not self._shows_tools:
            raise RowError("the chat template cannot show the row's tools.")
        try:
            messages, text = self._spelled(conversation.messages, conversation.tools)
        except RowError:
            if conversation.messages[0]["role"] != "system":
                raise
            self._spelled(conversation.messages[1:], conversation.tools)  # This raises any other cause.
            raise _left_out(conversation.messages, 0, "text") from None
        plain = all(len(m) == 2 and "content" in m and "</think>" not in m["content"] for m in messages)
        if plain and not conversation.tools:
            # Plain rows with the same roles mostly differ only in their text, which spares the second render.
            forms, stops = self._layout(tuple(m["role"] for m in messages), tuple(conversation.answers))
            written = [message["content"] for message in messages]
            for contents in (written, [content.strip() for content in written]):
                pieces = [form.format(*contents) for form in forms]
                if pieces and "".join(pieces) == text:
                    bounds = list(accumulate(map(len, pieces)))
                    spans = list(zip(bounds[:-1:2], bounds[1::2], strict=True))
                    return Rendered(text, spans, stops, 0, self._variables)
        return self._find_spans(replace(conversation, messages=messages), text)

    def _find_layout(self, roles: tuple[str, ...], answers: tuple[int, ...]) -> tuple[list[str], set[str]]:
        """Format strings for the untrained and the trained stretches, in turn, of a conversation with these roles."""
        messages = [{"role": role, "content": f"{SLOT}{index}_"} for index, role in enumerate(roles)]
        try:
            text, spans, stops, *_ = self._find_spans(Conversation(messages, [*answers]), self._apply(messages, None))
        except RowError:
            return [], set()
        pieces = [text[start:end] for start, end in pairwise([0, *chain.from_iterable(spans), len(text)])]
        escaped = [piece.replace("{", "{{").replace("}", "}}") for piece in pieces]
        return [re.sub(rf"{SLOT}(\d+)_", r"{\1}", piece) for piece in escaped], stops

    def _find_spans(self, conversation: Conversation, text: str) -> Rendered:
        messages = conversation.messages
        marked, positions = self._locate(messages, conversation.tools, text)
        first = dict(reversed(positions))  # A call's name may come again, above its result.
        removed = 0
        for number, (index, part) in enumerate(marked.owners):
            if number in first:
                continue
            if part == "reasoning" and index < len(messages) - 1:
                removed += 1
            elif messages[index]["role"] != "system" or messages[index]["content"].strip():
                raise _left_out(messages, index, part)

        order = [number for number, position in positions if first[number] == position]
        found: dict[int, list[int]] = {}  # for each message, the places of its markers in `order`
        for place, number in enumerate(order):
            found.setdefault(marked.owners[number][0], []).append(place)
        bounds = [first[number] for number in order] + [len(text)]
        everywhere = [0] + [position for _, position in positions]
        thinned = removed > 0 or not messages[0].get("content", "").strip()
        spans, stops = [], set()
        for index in conversation.answers:
            begin, last = found[index][0], found[index][-1]
            if last - begin + 1 != len(found[index]):
                raise RowError(f"the chat template cannot keep message {index + 1} in one piece.")
            gap = everywhere[bisect.bisect_left(everywhere, bounds[begin], 1) - 1]
            start = gap + self._header(text, gap, bounds[begin], marked.messages[:index], conversation, thinned)
            end, stop = self._end(text, bounds[last], bounds[last + 1], messages[index])
            if stretches := conversation.stretches.get(index):
                spans += _partly(text, start, end, messages[index].get("content", ""), stretches)
            else:
                spans.append((start, end))
            if stop and (index == len(messages) - 1 or "tool_calls" in messages[index] or len(self.ends) == 1):
                stops.add(stop)
        return Rendered(text, spans, stops, removed, self._variables)

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        # Most templates read reasoning_content, and gpt-oss's reads thinking.
        messages = [{**m, "thinking": m["reasoning_content"]} if m.get("reasoning_content") else m for m in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **self.kwargs
            )
        except Exception as error:  # A template is a program, and fails in any way that Python can.
            raise RowError(f"the chat template cannot render the conversation ({error}).") from None

    def _spelled(self, messages: list[Message], tools: Tools, prompt: bool = False) -> tuple[list[Message], str]:
        """The messages as this template takes them, and their text. For tool calls, each spelling is tried."""
        if any("reasoning_content" in message for message in messages) and self._thinks_aloud:
            messages = list(map(thinking_aloud, messages))
        try:
            return messages, self._apply(messages, tools, prompt)
        except RowError as error:
            for spelling in range(3) if any("tool_calls" in message for message in messages) else ():
                respelled = respell_calls(messages, new_ids=spelling == 1, as_text=spelling == 2)
                with suppress(RowError):
                    return respelled, self._apply(respelled, tools, prompt)
            raise error

    def _locate(self, messages: list[Message], tools: Tools, text: str) -> tuple[Marked, list[tuple[int, int]]]:
        """(marker, position in `text`) for every marker in the order rendered."""
        # A template may act on a system message that is empty or ends in a switch such as /no_think.
        for system_too in (True, False):
            marked = Marked(messages, system_too)
            pieces = MARKER.split(self._apply(marked.messages, tools))
            if "".join(pieces[::2]) == text:
                positions, position = [], 0
                for before, number in zip(pieces[::2], pieces[1::2], strict=False):
                    position += len(before)
                    positions.append((int(number), position))
                return marked, positions
        raise RowError("the chat template rewrites the text, and cannot show where the answers are.")

    def _header(self, text: str, start: int, end: int, before: list[Message], row: Conversation, thinned: bool) -> int:
        """How much of the text between two messages the model is given when it is asked for the second.

        All that it is given must be there. Only its end is compared if `thinned`: the template may have taken
        out earlier reasoning, or an empty system message.
        """
        gap, tools = text[start:end], row.tools
        if not before:
            return len(gap)
        system = hash(before[0]["content"]) if before[0]["role"] == "system" else None  # It may hold a switch.
        case = (gap, system, bool(tools), thinned, min(len(before), 4), min(len(row.messages) - len(before), 4))
        if (length := self._headers.get(case)) is None:
            prompt = self._apply(before, tools, prompt=True)
            given, there = (MARKER.split(prompt)[-1], text[start:]) if thinned else (MARKER.sub("", prompt), text)
            if not there.startswith(given):
                trained, same = there[: len(there) - len(text) + end], len(_shared_start(given, there))
                raise RowError(
                    f"the chat template cannot put message {len(before) + 1} after the prompt that generation gets: "
                    f"where that has {as_json(given[same:][:40])}, training would have {as_json(trained[same:][:40])}."
                )
            if prompt == self._apply(before, tools):  # No generation prompt: the header is all before a plain answer.
                prompt = self._apply([*before, {"role": "assistant", "content": PROBE}], tools)
                prompt = prompt.partition(PROBE)[0]
            length = len(_shared_start(gap, MARKER.split(prompt)[-1]))
            if len(self._headers) < 10_000 and len(gap) < 1000:
                self._headers[case] = length
        return length

    def _end(self, text: str, start: int, limit: int, message: Message) -> tuple[int, str | None]:
        """The first end-of-turn token after an answer's last marker, other than those in a call's arguments."""
        calls = message.get("tool_calls")
        ends = self._call_ends if calls else self.ends
        arguments = as_json(calls[-1]["function"]["arguments"]) if calls else ""
        matches = [match for match in self.tag.finditer(text, start, limit) if match[0] in ends]
        if matches := matches[sum(map(arguments.count, ends)) :]:
            return matches[0].end(), matches[0][0]
        if calls or limit == len(text):
            raise RowError(f"the chat template cannot end this answer with {' or '.join(ends)}.")
        return start, None  # The template runs this answer into the next message.

    def _find_ends(self, turn: list[Message], following: list[Message], tools: Tools) -> list[str]:
        """The end-of-turn token: the last tag that follows an answer both at the end of a conversation and inside."""
        _, shown, final = self._spelled(turn, tools)[1].partition(PROBE)
        if not shown:
            what = "a tool call's arguments" if tools else "the answer"
            raise RowError(f"the chat template cannot show {what}.")
        inner = self._spelled(turn + following, tools)[1].partition(PROBE)[2]
        shared = self.tag.findall(_shared_start(final, inner))
        if tools:
            return self.ends if any(end in final for end in self.ends) or not shared else shared[-1:]
        if self.tokenizer.eos_token in shared:
            return [self.tokenizer.eos_token]
        if shared:
            # Some templates end every conversation with the next answer's header.
            always_prompts = self._apply(turn, tools, prompt=True) == self._apply(turn, tools)
            return [shared[0 if always_prompts else -1]]
        if not (closing := self.tag.search(final)):
            raise RowError(
                "the chat template cannot end an answer with a token, such as {{ eos_token }}, so the model would "
                "never learn to stop."
            )
        return list(dict.fromkeys(match[0] for match in (closing, self.tag.match(inner)) if match))

    @cached_property
    def _call_ends(self) -> list[str]:
        function = {"name": "probe_tool", "arguments": {"key": PROBE}}
        call = {"role": "assistant", "tool_calls": [{"id": "call00001", "type": "function", "function": function}]}
        result = {"role": "tool", "name": "probe_tool", "tool_call_id": "call00001", "content": "R"}
        return self._find_ends([QUESTION, call], [result], _PROBE_TOOLS)

    @cached_property
    def shows_reasoning(self) -> bool:
        answer = {"role": "assistant", "content": "A", "reasoning_content": PROBE}
        return PROBE in self._apply([QUESTION, answer], None)

    @cached_property
    def _thinks_aloud(self) -> bool:
        """Whether the template takes reasoning only between tags in an answer's text, and its prompt allows some."""
        knows_tags = "<think>" in self._template and not self.shows_reasoning
        header = self._apply([{"role": "user", "content": PROBE}], None, prompt=True).partition(PROBE)[2]
        return knows_tags and "</think>" not in header

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in self._apply([QUESTION], _PROBE_TOOLS, prompt=True)


_PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "K"}}, "required": []}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe_tool", "description": "D", "parameters": _PROBE_PARAMETERS}}
]


def _left_out(messages: list[Message], index: int, part: str) -> RowError:
    role = messages[index]["role"]
    return RowError(f"the chat template cannot show the {part} of message {index + 1} ({role}).")


def _partly(text: str, start: int, end: int, content: str, stretches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The spans of some stretches of an answer's content, and of its end of turn."""
    if (first := text.rfind(content.strip(), start, end)) < 0:
        raise RowError("the chat template cannot keep an answer as it is written, which its train_detail needs.")
    last, zero = first + len(content.strip()), first - content.index(content.strip())
    spans, at = [], first
    for begin, stop in stretches:
        if (begin := max(at, zero + begin)) < (stop := min(last, zero + stop)):
            spans.append((start if begin == first else begin, at := stop))
    return [*spans, (last, end)] if last < end else spans


def _shared_start(one: str, other: str) -> str:
    """The common prefix, short of any tag in which the two part ways."""
    shared = os.path.commonprefix([one, other])
    return shared if shared in (one, other) else re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)
