"""`hf-ext chat`: talk to a finished run's model."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from transformers import TextStreamer

from hf_ext.answers.folding import folded
from hf_ext.answers.generate import generate
from hf_ext.answers.predict import require_room
from hf_ext.answers.prompts import Prompter
from hf_ext.model.pretrained import context_length
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import load_to_answer
from hf_ext.recipe.keys import from_text
from hf_ext.system.console import printable, say
from hf_ext.system.errors import UserError


def chat(run: OutputFolder, prompt: str | None, system: str | None, max_new_tokens: int, temperature: float) -> None:
    if system and run.read_run().data["template"] is None:
        raise UserError(f"{run.path} was trained on plain text, which has no system message. Leave out --system.")
    model, tokenizer = load_to_answer(run, in_batches=False)
    prompter, context = Prompter(run, tokenizer), context_length(model.config) or sys.maxsize
    templated, fields = prompter.is_chat, prompter.prompting.fields
    opening = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, Any]] = []
    with torch.inference_mode(), folded(model, run.read_recipe().get("max_memory_MB")):  # once, for all turns
        for typed in _typed(fields, templated) if prompt is None else [_given(prompt, fields)]:
            if typed == "/new" or fields:  # A template was trained on one question at a time.
                history.clear()
            if typed == "/new":
                continue
            if templated:
                history += [each for each in prompter.prompting.request(typed).messages if each["role"] != "system"]
            ids = prompter.ids(opening + history if templated else typed)
            while len(ids) + min(max_new_tokens, context // 2) > context and len(history) > 2:
                del history[:2]
                ids = prompter.ids(opening + history)
            require_room(ids, context)
            answer = _answer(model, tokenizer, ids, min(max_new_tokens, context - len(ids)), temperature)
            history += [{"role": "assistant", "content": answer}] if templated else []


def _given(prompt: str, fields: list[str]) -> str | dict[str, Any]:
    if len(fields) < 2:
        return prompt
    if not isinstance(from_text(prompt), dict):
        example = shlex.quote(json.dumps(dict.fromkeys(fields, "..."), ensure_ascii=False))
        raise UserError(f"This model's prompt has several fields. Give each a value: --prompt {example}")
    return json.loads(prompt)


def _typed(fields: list[str], templated: bool) -> Iterator[str | dict[str, Any]]:
    """A line, or a line for each of several fields. A pipe works too, without the greeting and the prompt signs."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
        opening = "/new forgets the conversation." if templated else "This model continues the text that you type."
        say(f"{'Each question is asked alone.' if fields else opening} Ctrl-C stops an answer, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            lines = {name: input(f"\n{printable(name)}> " if interactive else "").strip() for name in fields or [""]}
            if any(lines.values()):
                yield lines if len(lines) > 1 else lines.popitem()[1]


def _answer(model: Any, tokenizer: Any, ids: list[int], limit: int, temperature: float) -> str:
    streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    try:
        if generate(model, [ids], limit, temperature=temperature, tokenizer=tokenizer, streamer=streamer)[0].cut:
            say(f"The answer was cut at {limit:,} tokens.")
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        streamer.end()
    return streamer.text


class _Streamer(TextStreamer):
    text = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        super().on_finalized_text(printable(text) if sys.stdout.isatty() else text, stream_end)
