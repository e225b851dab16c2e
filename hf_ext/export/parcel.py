"""What a push sends of a folder: one model that loads, without local paths. And what that replaces in a repo."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from hf_ext.export.base_files import code_files
from hf_ext.export.card import HIDDEN
from hf_ext.export.public import names_local_file
from hf_ext.outputs import owned
from hf_ext.outputs.owned import MODEL_FILES, holds_weights, model_files
from hf_ext.system.errors import UserError

STAGED = "hub_upload"  # HubPushCallback's copy of the model
LOG = "trainer_state.json"
ADAPTER_CONFIG, ADAPTER, BASE = "adapter_config.json", "adapter_model.safetensors", "base_model_name_or_path"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# What else loaders read at the top of a repo, in the formats of older libraries too.
_ALSO_LOADED = [
    *["pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"],
    *["tf_model*.h5", "tf_model.h5.index.json", "flax_model*.msgpack", "flax_model.msgpack.index.json"],
    *["model.safetensors-*-of-*.safetensors", "consolidated*.safetensors", "quantize_config.json"],
    *["*processor_config.json", "chat_template.json", "tekken.json", "tiktoken.model", "tokenizer.model.v*"],
    *["spiece.model", "sentencepiece*.model", "spm*.model", "source.spm", "target.spm", "bpe.codes"],
]


@dataclass
class Parcel:
    files: dict[str, Path | bytes]
    card: bytes | None = None
    notes: list[str] = field(default_factory=list)  # for the user, once it has arrived

    def displaces(self, name: str) -> bool:
        """Whether loaders would take that file of a repo for a part of this model."""
        loaded = any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in [*MODEL_FILES, *_ALSO_LOADED])
        return loaded and name != owned.CARD and name not in self.files


def pack(folder: Path, card: bytes | None = None) -> Parcel:
    """Raises UserError unless the folder holds one whole model. `card` takes the place of the folder's own."""
    try:
        names = _names(folder)
        configs = {name: json.loads((folder / name).read_bytes()) for name in names if name.endswith("config.json")}
        names = {name for name in names if "/" in name or not holds_weights(name)} | _weights(folder, names)
        for name in names:
            _require_whole(folder / name)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"The model in {folder} would not load, so it is not pushed: {error}") from None
    parcel, paths = Parcel({name: folder / name for name in sorted(names - {owned.CARD})}), list[str]()
    for name, config in configs.items():
        if name in parcel.files and (public := _public(config, paths)) != config:
            parcel.files[name] = json.dumps(public, indent=2).encode() + b"\n"
    if ADAPTER in names and not _public(configs[ADAPTER_CONFIG], []).get(BASE):
        parcel.notes.append(
            f"The adapter's base is not on the Hub, so the repo's {ADAPTER_CONFIG} names none. "
            "Load the base yourself, and give it to PeftModel.from_pretrained with the repo's name."
        )
    if owned.CARD in names:
        card = card or (folder / owned.CARD).read_bytes()
        if fault := _fault_in_card(card, paths):
            parcel.notes.append(f"{folder / owned.CARD} was not sent: {fault}.")
        else:
            parcel.card = card
    return parcel


def _names(folder: Path) -> set[str]:
    listed = set(owned.read_listing(folder).get("checksums", {}))
    if listed and folder.resolve().name == STAGED:
        return listed - {LOG}
    found = {path.relative_to(folder).as_posix() for path in model_files(folder) if path.suffix != ".py"}
    if listed:  # Other weights are not the trained ones.
        found = {name for name in found if not holds_weights(name)}
    else:  # PEFT keeps each further adapter in a folder of its name. A checkpoint is no such folder.
        homes = [path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}") if ADAPTER in found]
        homes = [home for home in homes if not (home / LOG).exists() and not owned.read_listing(home)]
        found |= {f"{home.name}/{name}" for home in homes if home.name[0] != "." for name in (ADAPTER_CONFIG, ADAPTER)}
    found |= {name for path in folder.glob("*config.json") for name in code_files(owned.read_json(path), folder)}
    return found | {name for name in listed if holds_weights(name) or (folder / name).is_file()}


def _weights(folder: Path, names: set[str]) -> set[str]:
    """The files that loaders would read, and not those that an earlier save has left."""
    if ADAPTER in names and names & {WHOLE, INDEX}:
        raise ValueError("it holds both an adapter and a whole model. Give each a folder of its own.")
    if ADAPTER in names:
        return {ADAPTER, ADAPTER_CONFIG}
    if WHOLE in names:
        return {WHOLE, "config.json"}
    if INDEX in names:
        return {INDEX, "config.json", *json.loads((folder / INDEX).read_bytes())["weight_map"].values()}
    inner = next((path.parent for path in sorted(folder.glob(f"[!.]*/{ADAPTER}"), reverse=True)), None)
    advice = f"An adapter is in {inner}." if inner else "Give the folder of a run or of a model."
    raise UserError(f"{folder} has no {WHOLE} or {ADAPTER} to push. {advice}")


def _require_whole(path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"{path.name} is missing.")
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:  # It compares the header with the file's size.
            shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
        if not shapes or [0] in shapes:
            raise ValueError(f"{path.name} is empty, as if the weights were still sharded when it was saved.")


def _public(value: Any, paths: list[str], key: str = "") -> Any:
    """A config without its tokens and local paths. The paths are added to `paths`."""

    def is_private(name: str, item: Any) -> bool:
        if isinstance(item, str) and names_local_file(name, item):
            paths.append(item)
            return True
        return name in ("token", "hub_token", "hf_token", "use_auth_token") and isinstance(item, str)

    if isinstance(value, list):
        return [_public(item, paths, key) for item in value if not is_private(key, item)]
    if not isinstance(value, dict):
        return value
    # A folder's last part in place of the base could be the name of another model on the Hub.
    no_base = {BASE: None} if BASE in value else {}
    return no_base | {name: _public(item, paths, name) for name, item in value.items() if not is_private(name, item)}


def _fault_in_card(card: bytes, paths: list[str]) -> str | None:
    try:
        text = card.decode()
    except UnicodeDecodeError:
        return "it is not UTF-8 text"
    if owned.is_signed(card):
        return None if HIDDEN in text else "an earlier hf_ext wrote it, and it may name local folders"
    if re.search(r"\bhf_[A-Za-z0-9]{20}", text):
        return "it holds a Hub token"
    # PEFT's and Trainer's own cards name the base as it was given.
    bases = re.findall(r"""^base_model: *['"]?(.*?)['"]?\s*$""", text, re.MULTILINE)
    named = [base for base in bases if base in paths or base.startswith(("/", ".", "~"))]
    named += [path for path in paths if path.count("/") > 1 and path in text]
    return f"it names the local path {named[0]}" if named else None
