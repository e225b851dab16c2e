"""What an export takes besides the model itself: the files that it came with, and how it was prompted."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from hf_ext.export.public import public_prompting
from hf_ext.model.pretrained import base_folder, load_config
from hf_ext.outputs.folder import RunRecord
from hf_ext.recipe.fields import ModelArguments


@dataclass(frozen=True)
class Origin:
    """Local folders, or snapshots in the Hub's cache."""

    model: Path | None
    tokenizers: list[Path]  # those that the tokenizer may stem from, the earliest first
    token_ids: dict[str, Any] = field(default_factory=dict)  # the config's, before Trainer aligns them
    prompting: dict[str, Any] = field(default_factory=dict)  # as it may leave this machine
    weights: Path | None = None  # `model`, if what the class does not load from there belongs to the result


def origin_of_run(model: ModelArguments, settings: dict[str, Any], record: RunRecord) -> Origin:
    """A loaded model knows neither its commit nor its cache, and a run does."""
    prompting = public_prompting(settings, record)
    own, named = base_folder(model).absolute(), model.tokenizer_name_or_path
    weights = None if model.from_scratch else own
    if named and named != model.model_name_or_path:
        # A merge can do without these files, so it does not depend on their still being there.
        return Origin(own, list(filter(None, [_at_hand(named, cache_dir=model.cache_dir)])), {}, prompting, weights)
    text = vars(load_config(model).get_text_config())
    ids = {key: text[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in text}
    return Origin(own, [own], ids, prompting, weights)


def completed(origin: Origin | None, model: Any, tokenizer: Any) -> Origin:
    """With what the objects' own names lead to on this machine, which is all that is known of a script's model."""
    origin = origin or Origin(_at_hand(getattr(model, "name_or_path", None)), [])
    last = _at_hand(getattr(tokenizer, "name_or_path", None))
    return replace(origin, tokenizers=list(dict.fromkeys([*origin.tokenizers, *filter(None, [last])])))


def _at_hand(name: str | None, **source: Any) -> Path | None:
    if not name or Path(name).is_dir():
        return Path(name).absolute() if name else None
    try:
        found = [try_to_load_from_cache(name, file, **source) for file in ("config.json", "tokenizer_config.json")]
    except HFValidationError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)
