"""Write the trained model as a folder that loads without hf_ext."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_ext.model.vocabulary import stop_on
from hf_ext.outputs.adapter import find_adapter
from hf_ext.outputs.owned import replacing_folder
from hf_ext.outputs.tensors import unwrap, whole_tensor
from hf_ext.outputs.weights import stored_tensors, write_model
from hf_ext.ranks import failing_together


def export_final(trainer: Any, tokenizer: Any, folder: str | Path, stop_token_ids: Sequence[int] = ()) -> None:
    """Every rank calls this. `folder` appears only once it has been read back and found equal to the model."""
    stop_on(unwrap(trainer.model), tokenizer, stop_token_ids)
    export_model(trainer.model, tokenizer, Path(folder), writes=trainer.args.should_save)


def export_model(model: Any, tokenizer: Any, folder: Path, *, writes: bool) -> None:
    """Gather the adapter, or else the whole model, on every rank, and write it on those where `writes` is true."""
    model = unwrap(model)
    adapter = find_adapter(model)
    stored = {} if adapter else stored_tensors(model)
    tensors = iter(adapter.gather().items()) if adapter else ((name, whole_tensor(t)) for name, t in stored.items())
    with failing_together(folder):
        try:
            if writes:
                with replacing_folder(folder) as draft:
                    if adapter:
                        adapter.write(draft, dict(tensors))
                    else:
                        write_model(model, tensors, draft, model.dtype)
                    write_text_settings(model, tokenizer, draft)
        finally:
            deque(tensors, maxlen=0)  # Each gather needs every rank: those that do not write, and one that has failed.


def write_text_settings(model: Any, tokenizer: Any, folder: Path) -> None:
    """The tokenizer with its template, and the generation config."""
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        # Not save_pretrained, which refuses settings that many published models have, such as top_p without sampling.
        left_out = ["compile_config", "use_cache", "_from_model_config"]
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=left_out)
