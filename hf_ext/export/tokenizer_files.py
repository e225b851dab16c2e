"""Write a tokenizer as the files that it came from, with the tokens and the template that it has gained."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hf_ext.export.base_files import Json, copy_code, copy_files, write_settings
from hf_ext.outputs.owned import TOKENIZER_FILES, read_json

CONFIG = "tokenizer_config.json"
_SETTINGS = (
    *("padding_side", "truncation_side", "model_max_length", "model_input_names", "split_special_tokens"),
    *("clean_up_tokenization_spaces", "response_template", "chat_template"),
)


def write_tokenizer(tokenizer: Any, sources: list[Path], folder: Path, eos: int | None) -> None:
    """From the first of `sources` whose files, once updated, load as this tokenizer. `eos` is its new EOS, if any."""
    if not isinstance(tokenizer, PreTrainedTokenizerFast):  # A processor, or a tokenizer that cannot be compared.
        tokenizer.save_pretrained(folder)
        return
    for source in sources:
        copies = copy_files(TOKENIZER_FILES, source, folder)
        if copies and _catch_up(tokenizer, source, folder):
            break
        for path in (path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)):
            path.unlink()
    else:
        _save_anew(tokenizer, folder)
    if eos not in (None, tokenizer.eos_token_id):
        changes = {"eos_token": tokenizer.convert_ids_to_tokens(eos)}
        if isinstance(tokenizer.chat_template, str) and "eos_token" in tokenizer.chat_template:
            # The template must go on writing what it wrote in training.
            changes["chat_template"] = f"{{% set eos_token = {tokenizer.eos_token!r} %}}\n{tokenizer.chat_template}"
        _update(folder, changes)


def _catch_up(tokenizer: Any, source: Path, folder: Path) -> bool:
    """Make the copies in `folder` load as `tokenizer`, if they differ only in what is known how to change."""
    original = read_json(source / CONFIG)
    copy_code(original, source, folder)
    own_class = {"tokenizer_class": _class_name(tokenizer)}
    # An adapter has no config.json to tell the class by.
    write_settings(folder / CONFIG, original if original.get("tokenizer_class") else original | own_class, source)
    try:
        found = _load(tokenizer, folder)
        if type(found) is not type(tokenizer):  # transformers chose it by the base's name or type.
            _update(folder, own_class)
            found = _load(tokenizer, folder)
        before, after = _settings(found), _settings(tokenizer)
        changes = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
        grown = _backend(found)["added_tokens"] != _backend(tokenizer)["added_tokens"]
        if grown:
            changes |= _add_tokens(tokenizer, folder)
        if grown or changes:
            _update(folder, changes)
            found = _load(tokenizer, folder)
    except (OSError, ValueError, TypeError, ImportError):  # These files are not enough for a tokenizer of this class.
        return False
    return _settings(found) == after and _backend(found) == _backend(tokenizer)


def _add_tokens(tokenizer: Any, folder: Path) -> Json:
    """Each reader takes added tokens from a file of its own choice. Returns the changes for tokenizer_config.json."""
    backend, whole = _backend(tokenizer), read_json(folder / "tokenizer.json")
    added = backend["added_tokens"]
    if whole:
        # transformers 5 may rebuild how text beside an added token is split. Other readers take that from this file.
        trained = {key: backend[key] for key in ("added_tokens", "normalizer", "pre_tokenizer")}
        text = json.dumps(whole | trained, indent=2, ensure_ascii=False)
        (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    beyond = {token["content"]: token["id"] for token in added if token["id"] >= tokenizer.vocab_size}
    apart = {"added_tokens.json", "vocab.json", "vocab.txt", "tokenizer.model", *tokenizer.vocab_files_names.values()}
    if beyond and any((folder / name).exists() for name in apart - {"tokenizer.json"}):
        write_settings(folder / "added_tokens.json", read_json(folder / "added_tokens.json") | beyond)
    decoder = {"added_tokens_decoder": {str(token.pop("id")): token for token in added}}
    if "added_tokens_decoder" in read_json(folder / CONFIG):
        return decoder
    # With a decoder, special_tokens_map.json is no longer read.
    return {} if whole else decoder | _special_tokens(tokenizer)


def _update(folder: Path, changes: Json) -> None:
    """Change settings in each file that holds them."""
    config = read_json(folder / CONFIG)
    if "additional_special_tokens" in changes and isinstance(config.get("extra_special_tokens"), list):
        del config["extra_special_tokens"]  # The new spelling, which overrules the old.
    if "chat_template" in changes:
        for path in [*folder.glob("chat_template.j*"), *folder.glob("additional_chat_templates/*.jinja")]:
            path.unlink()
        template = changes["chat_template"]
        if isinstance(template, str):
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")  # Processors read only this.
        elif template:
            changes = changes | {"chat_template": [{"name": name, "template": text} for name, text in template.items()]}
    write_settings(folder / CONFIG, config | changes)
    tokens = {key: value for key, value in changes.items() if key.endswith(("_token", "additional_special_tokens"))}
    if tokens and (mapped := read_json(folder / "special_tokens_map.json")):
        write_settings(folder / "special_tokens_map.json", {k: v for k, v in (mapped | tokens).items() if v})


def _save_anew(tokenizer: Any, folder: Path) -> None:
    """transformers' own files, in the spelling that its older releases read too."""
    tokenizer.save_pretrained(folder)
    changes = {"tokenizer_class": _class_name(tokenizer)} | _special_tokens(tokenizer)
    _update(folder, changes | ({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}))


def _load(tokenizer: Any, folder: Path) -> Any:
    """As a user would, but without running any code in `folder`."""
    if type(tokenizer).__module__.startswith("transformers."):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return type(tokenizer).from_pretrained(folder)


def _class_name(tokenizer: Any) -> str:
    return "PreTrainedTokenizerFast" if type(tokenizer) is PreTrainedTokenizerFast else type(tokenizer).__name__


def _special_tokens(tokenizer: Any) -> Json:
    extra = list(map(str, tokenizer.extra_special_tokens))
    return tokenizer.special_tokens_map | ({"additional_special_tokens": extra} if extra else {})


def _settings(tokenizer: Any) -> Json:
    return {name: getattr(tokenizer, name, None) for name in _SETTINGS} | _special_tokens(tokenizer)


def _backend(tokenizer: Any) -> Json:
    """What decides the ids. Padding and truncation are left there by the last call."""
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
