"""Find the files that a model came with, which its export starts from."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from hf_ext.model.pretrained import base_folder
from hf_ext.recipe.fields import ModelArguments


@dataclass(frozen=True)
class Origin:
    """Local folders, or snapshots in the Hub's cache."""

    model: Path | None
    tokenizers: list[Path]  # those that the tokenizer may stem from, the earliest first
    token_ids: dict[str, Any] = field(default_factory=dict)  # the config's, before Trainer aligns them


def note_origin(base: Any, model: ModelArguments) -> None:
    """A loaded model knows neither its commit nor its cache."""
    own, named = base_folder(model).absolute(), model.tokenizer_name_or_path
    if named and named != model.model_name_or_path:
        # A merge can do without these files, so it does not depend on their still being there.
        base.hf_ext_origin = Origin(own, list(filter(None, [_at_hand(named, cache_dir=model.cache_dir)])))
    else:
        text = vars(base.config.get_text_config())
        ids = {key: text[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in text}
        base.hf_ext_origin = Origin(own, [own], ids)


def origin_of(model: Any, tokenizer: Any) -> Origin:
    """As noted when the model was loaded. For one that someone else's script loaded, whatever is on this machine."""
    noted = getattr(model, "hf_ext_origin", None) or Origin(_at_hand(getattr(model, "name_or_path", None)), [])
    last = _at_hand(getattr(tokenizer, "name_or_path", None))
    return replace(noted, tokenizers=list(dict.fromkeys([*noted.tokenizers, *filter(None, [last])])))


def _at_hand(name: str | None, **source: Any) -> Path | None:
    if not name or Path(name).is_dir():
        return Path(name).absolute() if name else None
    try:
        found = [try_to_load_from_cache(name, file, **source) for file in ("config.json", "tokenizer_config.json")]
    except HFValidationError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)
