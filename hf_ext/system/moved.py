"""Find a run's base and data again after they have moved, as when a project is copied to another machine."""

import os
from collections.abc import Iterator
from glob import iglob
from pathlib import Path

import xxhash

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
# Training changes whole matrices, so evenly spread samples show it, and a large model is not read twice.
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def find_moved(path: str, near: Path, fingerprint: str | None = None) -> str:
    """Where `path` is now, or `path` itself if that is not known. Weights must have their `fingerprint`."""
    places = (each for each in _places(Path(path), near) if os.path.exists(each) or any(iglob(each, recursive=True)))
    return next((place for place in places if not fingerprint or weights_fingerprint(Path(place)) == fingerprint), path)


def weights_fingerprint(folder: Path) -> str:
    sizes = {path: path.stat().st_size for pattern in _WEIGHT_FILES for path in sorted(folder.glob(pattern))}
    stride, digest = max(_SAMPLE_BYTES, sum(sizes.values()) // _SAMPLES), xxhash.xxh3_64()
    for path, size in sizes.items():
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _places(path: Path, near: Path) -> Iterator[str]:
    """The path itself, then ever shorter ends of it under each folder above `near`, and under the working folder."""
    yield str(path)
    for start in range(path.is_absolute(), len(path.parts)):
        for folder in (near.absolute(), *near.absolute().parents, Path.cwd()):
            yield str(folder.joinpath(*path.parts[start:]))
