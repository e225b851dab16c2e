import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from hf_ext.data.templates import install_template
from hf_ext.model.pretrained import load_tokenizer
from hf_ext.recipe.fields import ModelArguments
from hf_ext.system.errors import UserError


@pytest.fixture(scope="module")
def folders(model_dir, tmp_path_factory):
    pieces = ["<unk>", "<s>", "</s>", "▁", "x", "▁x", *(f"<0x{byte:02X}>" for byte in range(256))]
    folder = tmp_path_factory.mktemp("pieces")
    LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[("▁", "x")]).save_pretrained(folder)
    return {"bytes": str(model_dir), "pieces": str(folder)}


@pytest.mark.parametrize(
    ("kind", "token"),
    [
        *[("bytes", token) for token in ("<note>", "日本語", "Łódź", "São Paulo")],
        ("pieces", "Tromsø"),
        ("pieces", "a b"),
    ],
)
def test_an_added_token_decodes_as_written_once_saved_and_loaded(folders, kind, token, tmp_path):
    load_tokenizer(ModelArguments(model_name_or_path=folders[kind], added_tokens=[token])).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.encode(f"x {token} x", add_special_tokens=False)
    assert len(tokenizer) - 1 in ids and tokenizer.decode(ids) == f"x {token} x"


@pytest.mark.parametrize("key", ["added_tokens", "pad_token"])
@pytest.mark.parametrize(
    ("kind", "token"), [("bytes", "Tromsø"), ("bytes", "é"), ("bytes", "Ġx"), ("pieces", "a▁b"), ("pieces", "<0x41>")]
)
def test_a_token_that_would_decode_as_other_text_is_refused(folders, kind, token, key):
    model = ModelArguments(model_name_or_path=folders[kind], **{key: [token] if key == "added_tokens" else token})
    with pytest.raises(UserError, match=f'{key}: this tokenizer would decode a token "{token}" as'):
        load_tokenizer(model)


def test_so_is_a_templates_end_of_turn(folders, tmp_path):
    template = tmp_path / "turns.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}<|færdig|>{% endfor %}")
    with pytest.raises(UserError, match='turns.jinja": this tokenizer would decode'):
        install_template(load_tokenizer(ModelArguments(model_name_or_path=folders["bytes"])), str(template), [])


def test_a_model_that_was_trained_with_such_a_token_still_gets_its_tokenizer(model_dir):
    model = ModelArguments(model_name_or_path=str(model_dir), added_tokens=["Tromsø"])
    assert "Tromsø" in load_tokenizer(model, trained=True).get_added_vocab()
