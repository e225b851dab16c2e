"""`hf-ext chat`: talk to a finished run's model."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import TextStreamer

from hf_ext.answers.generate import generate
from hf_ext.answers.predict import require_room
from hf_ext.answers.prompts import Prompter
from hf_ext.data.read.row import RowError
from hf_ext.model.pretrained import context_length
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import load_to_answer
from hf_ext.system.console import printable, say
from hf_ext.system.errors import UserError


def chat(run: OutputFolder, prompt: str | None, system: str | None, max_new_tokens: int, temperature: float) -> None:
    templated = run.read_run().data["template"] is not None
    if system and not templated:
        raise UserError(f"{run.path} was trained on plain text, which has no system message. Leave out --system.")
    model, tokenizer = load_to_answer(run)
    prompter, context = Prompter(run, tokenizer), context_length(model.config) or sys.maxsize
    opening = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, str]] = []
    for text in [prompt] if prompt is not None else _typed_lines(templated):
        if text == "/new":
            history.clear()
            continue
        history.append({"role": "user", "content": text})
        try:
            ids = prompter.ids(opening + history if templated else text)
            while templated and len(ids) + min(max_new_tokens, context // 2) > context and len(history) > 1:
                del history[:2]
                ids = prompter.ids(opening + history)
            require_room(ids, context)
        except RowError as error:
            raise UserError(f"Cannot answer: {error}") from None
        answer = _answer(model, tokenizer, ids, min(max_new_tokens, context - len(ids)), temperature)
        history.append({"role": "assistant", "content": answer})


def _typed_lines(templated: bool) -> Iterator[str]:
    """Lines from a pipe work too, without the greeting and the prompt sign."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
        opening = "/new forgets the conversation." if templated else "This model continues the text that you type."
        say(f"{opening} Ctrl-C stops an answer, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            if text := input("\n> " if interactive else "").strip():
                yield text


def _answer(model: Any, tokenizer: Any, ids: list[int], limit: int, temperature: float) -> str:
    streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    try:
        if generate(model, [ids], limit, temperature=temperature, streamer=streamer)[0].cut:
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
