"""`hf-ext chat`: talk to a finished run's model."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer, TextStreamer

from hf_ext.commands.terminal import printable
from hf_ext.model.pretrained import context_length
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import load_trained, load_whole, model_arguments
from hf_ext.system.console import say
from hf_ext.system.errors import UserError

Message = dict[str, str]


def chat(run: OutputFolder, prompt: str | None, system: str | None, max_new_tokens: int, temperature: float) -> None:
    templated = run.read_run().data["template"] is not None
    if system and not templated:
        raise UserError(f"{run.path} was trained on plain text, which has no system message. Leave out --system.")
    model, tokenizer = _load(run)
    opening = [{"role": "system", "content": system}] if system else []
    history: list[Message] = []
    for text in [prompt] if prompt is not None else _typed_lines(templated):
        if text == "/new":
            history.clear()
            continue
        history.append({"role": "user", "content": text})
        context = context_length(model.config) or sys.maxsize
        ids = _encode(tokenizer, opening + history, templated)
        while len(ids) + min(max_new_tokens, context // 2) > context and len(history) > 1:
            del history[:2]
            ids = _encode(tokenizer, opening + history, templated)
        if len(ids) >= context:
            raise UserError(f"The prompt has {len(ids):,} tokens, and the model takes {context:,}. Shorten it.")
        answer = _answer(model, tokenizer, ids, min(max_new_tokens, context - len(ids)), temperature)
        history.append({"role": "assistant", "content": answer})


def _load(run: OutputFolder) -> tuple[Any, Any]:
    """The merged model if there is one: it is what ships, and it answers faster than an adapter on a 4-bit base."""
    if not run.has_merged():
        return load_trained(run)
    arguments = model_arguments(run)
    tokenizer = AutoTokenizer.from_pretrained(run.merged, trust_remote_code=arguments.trust_remote_code)
    return load_whole(run.merged, arguments), tokenizer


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


def _encode(tokenizer: Any, messages: list[Message], templated: bool) -> list[int]:
    if not templated:
        return tokenizer.encode(messages[-1]["content"]) or [tokenizer.eos_token_id]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except TemplateError as error:
        raise UserError(f"The model's chat template refuses this conversation: {error}") from None


def _answer(model: Any, tokenizer: Any, ids: list[int], limit: int, temperature: float) -> str:
    streamer = _Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    inputs = torch.tensor([ids], device=model.device)
    try:
        output = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=limit,
            do_sample=temperature > 0,
            temperature=temperature or None,
            use_cache=True,
            streamer=streamer,
        )
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        streamer.end()
        return streamer.text
    if output[0, -1].item() not in np.atleast_1d(model.generation_config.eos_token_id):
        say(f"The answer was cut at {limit:,} tokens.")
    return streamer.text


class _Streamer(TextStreamer):
    text = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        super().on_finalized_text(printable(text) if sys.stdout.isatty() else text, stream_end)
