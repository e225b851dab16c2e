"""Tell a model's own files from whatever else lies in its folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from hf_ext.outputs.atomic import atomic
from hf_ext.outputs.checkpoints import MODEL_FILES

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "adapter_model.safetensors",
    "adapter_config.json",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "tekken.json", "*.model", "*.spm", "*.tiktoken")


def model_files(folder: Path) -> list[Path]:
    """The files that make up a model, and nothing else that may lie beside them."""
    patterns = [*MODEL_FILES, *PROCESSOR_FILES]
    if any('"auto_map"' in path.read_text(encoding="utf-8") for path in folder.glob("*config.json")):
        patterns.append("*.py")  # A model or tokenizer that brings its own code.
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")})


def holds_weights(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in WEIGHT_FILES)


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Like `atomic`, but other files in `folder`, such as a user's conversion of the earlier model, are kept."""
    with atomic(folder) as draft:
        yield draft
        if folder.is_dir():
            replaced = {*model_files(folder), *(folder / p.relative_to(draft) for p in draft.rglob("*") if p.is_file())}

            def skipped(parent: str, names: list[str]) -> list[str]:
                return [name for name in names if Path(parent, name) in replaced]

            shutil.copytree(folder, draft, symlinks=True, ignore=skipped, dirs_exist_ok=True)
