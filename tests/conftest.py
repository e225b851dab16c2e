import json

import pytest
import torch

from tests.tiny import tiny_chats, tiny_model, tiny_tokenizer


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Keep the tests' token caches out of the user's, and their sockets on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A folder holding a tiny Llama and its tokenizer. Read-only: every test shares it."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_model(num_key_value_heads=2).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    """48 chats as JSON Lines. Read-only: every test shares it."""
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in tiny_chats(48)))
    return path
