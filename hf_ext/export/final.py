"""Write the trained model as a folder that loads without hf_ext."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from hf_ext.engines.tensors import unwrap, whole_tensor
from hf_ext.export.adapter import find_adapter
from hf_ext.export.base_files import Origin, completed, copy_processor, new_stops, write_config, write_generation_config
from hf_ext.export.tokenizer_files import write_tokenizer
from hf_ext.export.weights import is_tied, stored_tensors, write_weights
from hf_ext.model.vocabulary import stop_on
from hf_ext.outputs.folder import write_json
from hf_ext.outputs.owned import replacing_folder
from hf_ext.system.ranks import failing_together

_SHAPE_A_PROMPT = ("system_prompt", "chat_template_kwargs", "prompt_template", "answer_template", "withheld")
_ANSWER = "Good day to you."


def export_final(
    trainer: Any, tokenizer: Any, folder: str | Path, stop_token_ids: Sequence[int] = (), origin: Origin | None = None
) -> None:
    """Every rank calls this. `folder` appears only once it has been read back and found equal to the model."""
    stop_on(unwrap(trainer.model), tokenizer, stop_token_ids)
    export_model(trainer.model, tokenizer, Path(folder), writes=trainer.args.should_save, origin=origin)


def export_model(model: Any, tokenizer: Any, folder: Path, *, writes: bool, origin: Origin | None = None) -> None:
    """Gather the adapter, or else the whole model, on every rank, and write it on those where `writes` is true."""
    model = unwrap(model)
    adapter = find_adapter(model)
    adapted, stored = (adapter.sound_tensors(), {}) if adapter else ({}, stored_tensors(model))
    tensors = ((name, whole_tensor(tensor)) for name, tensor in stored.items())
    with failing_together(folder):
        try:
            if writes:
                with replacing_folder(folder) as draft:
                    if adapter:
                        adapter.write(draft, adapted)
                    else:
                        write_weights(model, tensors, draft, origin.weights if origin else None, model.dtype)
                    describe_model(model, tokenizer, draft, None if adapter else model.dtype, origin)
        finally:
            deque(tensors, maxlen=0)  # Each gather needs every rank: those that do not write, and one that has failed.


def describe_model(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype | None, origin: Origin | None) -> None:
    """Write all that goes with the weights. `dtype` is that of a whole model, and None for an adapter."""
    origin = completed(origin, model, tokenizer)
    eos = _new_end_of_turn(tokenizer, new_stops(model, origin.model))
    if dtype is not None:
        write_config(model, origin, folder, dtype, is_tied(model), eos)
    if getattr(model, "generation_config", None) is not None:
        write_generation_config(model, origin.model, folder)
    if isinstance(tokenizer, PreTrainedTokenizerBase):  # A script's own processor saves itself.
        copy_processor(model, origin.model, folder)
    joins_columns = isinstance((origin.prompting.get("columns") or {}).get("prompt"), list)
    if joins_columns or any(origin.prompting.get(key) for key in _SHAPE_A_PROMPT):
        write_json(folder / "prompting.json", origin.prompting)
    if tokenizer is not None:
        write_tokenizer(tokenizer, origin.tokenizers, folder, eos)


def _new_end_of_turn(tokenizer: Any, stops: list[int]) -> int | None:
    """Of the new `stops`, the one to become EOS, since some readers know of no other way to stop."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase) or not tokenizer.chat_template:
        return None
    stops = [stop for stop in stops if stop in tokenizer.added_tokens_decoder]
    # Where a tool call ends in another token than a plain answer does, the answer's is chosen.
    chat = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _ANSWER}]
    with suppress(TemplateError):
        ending = tokenizer.apply_chat_template(chat, tokenize=False).partition(_ANSWER)[2] if stops else ""
        stops = [token for token in tokenizer.encode(ending, add_special_tokens=False) if token in stops]
    return next(iter(stops), None)
