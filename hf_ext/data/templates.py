"""Which chat template is used, and the tokens that it needs."""

from pathlib import Path
from typing import Any

from hf_ext.data.spans import Renderer
from hf_ext.model.vocabulary import add_tokens
from hf_ext.recipe.catalog import trl_templates
from hf_ext.system.errors import UserError

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# The Stanford Alpaca prompt. A system message takes the place of its opening sentences.
ALPACA_INPUT = "\n\n### Input:\n"
ALPACA = (
    "{% if messages[0].role != 'system' %}"
    "Below is an instruction that describes a task"
    "{% if '\\n\\n### Input:\\n' in messages[0].content %}, paired with an input that provides further context"
    "{% endif %}. Write a response that appropriately completes the request."
    "{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ ('' if loop.first else '\\n\\n') + message.content }}"
    "{% elif message.role == 'user' %}{{ '\\n\\n### Instruction:\\n' + message.content }}"
    "{% elif message.role == 'assistant' %}{{ '\\n\\n### Response:' + message.content + eos_token }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\n### Response:' }}{% endif %}"
)


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id


def input_separator(tokenizer: Any) -> str:
    """What joins an instruction to its input."""
    return ALPACA_INPUT if str(tokenizer.chat_template).endswith(ALPACA) else "\n\n"


def install_template(tokenizer: Any, choice: str | None, notes: list[str]) -> str:
    """Put the template on the tokenizer, so that it is saved with the model, and say where it came from."""
    if choice is None and tokenizer.chat_template:
        if not set(Renderer(tokenizer).ends) & set(tokenizer.get_added_vocab()):
            notes.append("The template ends an answer with text that is no single token: give generate() stop_strings.")
        return "the tokenizer's own"
    if choice is None:
        choice = "chatml"
        notes.append('The tokenizer has no chat template, so ChatML is used. "chat_template" chooses another.')
    if choice in ("chatml", "alpaca"):
        bos = "{{ bos_token }}" if adds_bos(tokenizer) else ""
        tokenizer.chat_template = bos + (CHATML if choice == "chatml" else ALPACA)
    else:
        path = trl_templates().get(choice) or Path(choice).expanduser()
        try:
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f'chat_template "{choice}": {error}. Give chatml, alpaca or a Jinja file.') from None
    # generate() can stop only on a single token.
    needed = ["<|im_start|>", "<|im_end|>"] if choice == "chatml" else Renderer(tokenizer).ends
    if new := [token for token in needed if token not in tokenizer.get_added_vocab()]:
        add_tokens(tokenizer, new, f'chat_template "{choice}"', special=True)
        notes.append(f"Added to the vocabulary for the chat template: {' '.join(new)}")
    return Path(choice).name
