"""Tell the weights that a run started from apart from later ones under the same name."""

from dataclasses import replace
from pathlib import Path

import xxhash
from transformers.utils import cached_file, extract_commit_hash

from hf_ext.model.pretrained import fetch
from hf_ext.recipe.arguments import ModelArguments

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
# Training changes whole matrices, so evenly spread samples show it, and a large model is not read twice.
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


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
    return {key: _fingerprint(Path(folder)) for key, folder in folders.items() if Path(folder).is_dir()}


def _fingerprint(folder: Path) -> str:
    sizes = {path: path.stat().st_size for pattern in _WEIGHT_FILES for path in sorted(folder.glob(pattern))}
    stride, digest = max(_SAMPLE_BYTES, sum(sizes.values()) // _SAMPLES), xxhash.xxh3_64()
    for path, size in sizes.items():
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
