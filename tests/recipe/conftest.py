import json

import pytest

from hf_ext.recipe.load import load_recipe
from hf_ext.system.errors import UserError


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HF_BASE_MODEL_NAME", "HF_DATASET_NAME", "HF_USERNAME", "MINIPILE_DIR", "N_EPOCHS", "N_STEPS", "RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def write(tmp_path):
    """Write a file: text as it is, a dict as JSON."""

    def write(name, content=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return str(path)

    return write


@pytest.fixture
def load(write):
    """Load a minimal recipe with these keys added, under these flags."""

    def load(*flags, **keys):
        write("my.json", {"model_name_or_path": "org/model", "dataset": "org/data", **keys})
        return load_recipe(["my.json", *flags])

    return load


@pytest.fixture
def refusal():
    def refusal(call, *args, **keys):
        with pytest.raises(UserError) as raised:
            call(*args, **keys)
        return str(raised.value)

    return refusal
