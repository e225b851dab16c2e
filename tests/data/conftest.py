import copy
import json

import pytest

from hf_ext.data.prepare import prepare_data
from hf_ext.recipe.fields import DataArguments
from tests.tiny import tiny_tokenizer


@pytest.fixture(scope="session")
def pristine_tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def tokenizer(pristine_tokenizer):
    return copy.deepcopy(pristine_tokenizer)


@pytest.fixture
def write(tmp_path):
    """Write text, bytes, or rows as JSON Lines, and return the path."""

    def write(content, name="rows.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def prepare(tokenizer, tmp_path):
    """prepare_data with nothing held out, unless the test says otherwise."""

    def prepare(dataset, max_length=2048, seed=0, tokenizer=tokenizer, **keys):
        data = DataArguments(dataset=dataset, **{"eval_size": 0, **keys})
        return prepare_data(data, tokenizer, max_length=max_length, seed=seed, cache_dir=str(tmp_path / ".cache"))

    return prepare
