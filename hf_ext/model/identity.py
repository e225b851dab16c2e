"""Tell the model that a run started from apart from later ones under the same name."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hf_ext.model.download import ADAPTER_WEIGHTS, download
from hf_ext.model.pretrained import adapter_files, base_folder, fetch, tokenizer_files
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system.moved import weights_fingerprint

_FOLDERS: dict[str, Any] = {
    "model_name_or_path": base_folder,
    "tokenizer_name_or_path": tokenizer_files,
    "adapter_name_or_path": adapter_files,
}


def newest_commits(model: ModelArguments) -> dict[str, str]:
    """For each key that names a repo on the Hub, the commit that it means now."""
    names = {key: getattr(model, key) for key in _FOLDERS}
    return {key: _FOLDERS[key](model).name for key, name in names.items() if name and not Path(name).exists()}


def at_commits(model: ModelArguments, commits: dict[str, str]) -> ModelArguments:
    """Only the base has a key for its revision, so the others become their folders in the cache."""
    model = replace(model, model_revision=commits.get("model_name_or_path", model.model_revision))
    for key, weights in (("tokenizer_name_or_path", ()), ("adapter_name_or_path", ADAPTER_WEIGHTS)):
        if key in commits and (name := getattr(model, key)) and not Path(name).exists():
            folder = fetch(
                key, name, partial(download, name, commits[key], model.cache_dir, r".*config\.json", weights)
            )
            model = replace(model, **{key: str(folder)})  # type: ignore[arg-type]
    return model


def local_weights(model: ModelArguments) -> dict[str, str]:
    """A fingerprint for each key that names a folder of weights."""
    folders = {} if model.from_scratch else {"model_name_or_path": model.model_name_or_path}
    folders |= {"adapter_name_or_path": model.adapter_name_or_path} if model.adapter_name_or_path else {}
    return {key: weights_fingerprint(Path(folder)) for key, folder in folders.items() if Path(folder).is_dir()}
