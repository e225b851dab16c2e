"""Tell the weights that a run started from apart from later ones under the same name."""

from dataclasses import replace
from pathlib import Path

from transformers.utils import cached_file, extract_commit_hash

from hf_ext.model.pretrained import fetch
from hf_ext.outputs.moved import weights_fingerprint
from hf_ext.recipe.arguments import ModelArguments


def base_commit(model: ModelArguments) -> str | None:
    """For a model on the Hub, the commit that its revision means now."""
    name = model.model_name_or_path
    if Path(name).exists():
        return None
    source = {"revision": model.model_revision, "cache_dir": model.cache_dir}
    config = fetch("model_name_or_path", name, lambda: cached_file(name, "config.json", **source))
    return extract_commit_hash(config, None)


def at_commit(model: ModelArguments, commit: str | None) -> ModelArguments:
    return replace(model, model_revision=commit or model.model_revision)


def local_weights(model: ModelArguments) -> dict[str, str]:
    """A fingerprint for each key that names a folder of weights."""
    folders = {} if model.from_scratch else {"model_name_or_path": model.model_name_or_path}
    folders |= {"adapter_name_or_path": model.adapter_name_or_path} if model.adapter_name_or_path else {}
    return {key: weights_fingerprint(Path(folder)) for key, folder in folders.items() if Path(folder).is_dir()}
