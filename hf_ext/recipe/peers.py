"""One message for a config of Axolotl, LLaMA-Factory or `trl sft`: the recipe that means the same, and what is left."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_ext.recipe import peer_keys as table
from hf_ext.recipe.keys import Problem, from_text
from hf_ext.recipe.old_names import OLD_NAMES, translate
from hf_ext.recipe.peer_keys import matches
from hf_ext.recipe.reading import Layer
from hf_ext.recipe.upstream import all_keys

_INPUTS = ("model_name_or_path", "dataset", "eval_dataset")
_NOT_LEARNED = "report_to deepspeed fsdp* *hub* save_* logging_* eval_s* per_device_eval* dataloader_* accelerator_*"
_URL = re.compile(r"://(?:[^/\s\"]*@)?([^\s?\"]*)[^\s\"]*")  # The group has no password and no query.


def peer_of(layer: Layer) -> str | None:
    """A recipe of ours with a stray key is nobody's config, and takes no other tool's defaults."""
    names, mixture = layer.values.keys(), layer.values.get("datasets")
    if "finetune_type" in names:
        return None
    if "dataset" in names:
        return "LLaMA-Factory" if len(names & {"stage", "finetuning_type", "template", "cutoff_len"}) > 1 else None
    if "base_model" in names:
        return "Axolotl"
    lists_objects = isinstance(mixture, list) and any(isinstance(entry, dict) for entry in mixture)
    return "trl sft" if lists_objects or names & {"dataset_name", "dataset_mixture", "use_peft"} else None


def advice(peer: str, layer: Layer, mistakes_in: Callable[[dict[str, Any]], list[Problem]]) -> str:
    found = _Translation(peer, layer.values)
    found.drop_refused(mistakes_in, f"{layer.where}: ")
    found.unequal += [
        f"{name}: {why}" for name, why in table.ROUGH.items() if name in found.defaults.keys() & found.recipe
    ]
    lines = [f"{name}: {_as_yaml(value)}" for name, value in found.recipe.items()]
    sections = {
        f"{layer.where} is a config for {peer}. This is the same as a recipe, with that tool's defaults written out. "
        "Save it as a .yaml file, and give that instead:": lines,
        "These bear on what is learned, and have no exact equal here:": found.unequal,
        "These cannot be used as they are written:": found.refused,
        "Secrets, which are not repeated. Set HF_TOKEN or your tracker's variable:": _in_a_line(found.secret),
        "Not needed here:": _in_a_line(found.needless),
        "Not known here, so check whether they bear on what is learned:": _in_a_line(found.unknown),
    }
    text = "\n\n".join("\n  ".join([title, *dict.fromkeys(body)]) for title, body in sections.items() if body)
    return _URL.sub(r"://\1", text)


class _Translation:
    def __init__(self, peer: str, config: dict[str, Any]) -> None:
        self.recipe: dict[str, Any] = {}
        self.unequal, self.refused, self.secret, self.needless, self.unknown = (list[str]() for _ in range(5))
        self.defaults = dict(table.DEFAULTS[peer])
        self.formats: set[str | None] = set()
        config = _flat(self._without_secrets(config), "special_tokens")
        self.needless += [name for name, value in config.items() if value in (None, "", "null", "~", [])]
        config = {name: value for name, value in config.items() if name not in self.needless}
        self._take_special(peer, config)
        for name, value in config.items():
            self._take(name, value)
        for name, settings in table.SWITCHES.items():
            self.recipe |= settings if from_text(config.get(name)) else {}
        self._add_defaults(peer, config)

    def drop_refused(self, mistakes_in: Callable[[dict[str, Any]], list[Problem]], where: str) -> None:
        """Our own checks decide what stays, so the recipe that is shown passes them."""
        before = None
        while before != self.recipe:
            before = dict(self.recipe)
            for name, message in mistakes_in(self.recipe):
                if name in _INPUTS or self.recipe.pop(name, None) is None:
                    self.refused.append(message.removeprefix(where))
                elif " does nothing unless " in message:
                    self.needless += [] if name in self.defaults else [name]
                else:
                    if name == "chat_template" and " is not in " in message:
                        message = f"There is no chat_template {_as_yaml(before[name])} here."
                    group = self.refused if matches(name, _NOT_LEARNED) else self.unequal
                    group.append(f"{message.removeprefix(where)} The recipe goes without it.")

    def _without_secrets(self, value: Any) -> Any:
        if isinstance(value, dict):
            self.secret += [name for name in value if matches(name.lower(), table.SECRETS) and value[name]]
            return {name: self._without_secrets(entry) for name, entry in value.items() if name not in self.secret}
        return [self._without_secrets(entry) for entry in value] if isinstance(value, list) else value

    def _take(self, name: str, value: Any) -> None:
        ours = table.RENAMED.get(name, name)
        if matches(name, table.NOT_NEEDED):
            self.needless.append(name)
        elif ours in all_keys() or ours in OLD_NAMES:
            value = table.VALUES.get(ours, {}).get(value, value) if isinstance(value, str) else value
            if ours == "deepspeed" and isinstance(value, str) and not Path(value).exists():
                value = _bundled_deepspeed(value)
            if value is None or name == "fsdp_config":
                self.needless.append(name)
            else:
                mistakes: list[Problem] = []
                self.recipe |= translate({ours: value}, "", mistakes, [])
                self.unequal += [message.removeprefix(": ") for _, message in mistakes]
        elif name not in table.SWITCHES:
            self._leave(name, value)

    def _leave(self, name: str, value: Any, within: str = "") -> None:
        reason = next((why for patterns, why in table.NO_EQUAL.items() if matches(name, patterns)), None)
        usual = next((values for patterns, values in table.USUAL.items() if matches(name, patterns)), [False])
        if matches(name, table.NOT_NEEDED) or (reason is not None and from_text(value) in usual):
            self.needless.append(within + name)
        elif reason is None:
            self.unknown.append(within + name)
        else:
            self.unequal.append(f"{within}{name}{reason and f': {reason}.'}")

    def _take_special(self, peer: str, config: dict[str, Any]) -> None:
        """Take out of `config` the keys whose value changes its form."""
        if "special_tokens.pad_token" in config:
            config["pad_token"] = config.pop("special_tokens.pad_token")
        if "enable_thinking" in config:
            config["chat_template_kwargs"] = {"enable_thinking": config.pop("enable_thinking")}
        if "dataset_text_field" in config:
            config["columns"] = {"text": config.pop("dataset_text_field")}
        if peer == "Axolotl" and "batch_size" in config:
            config["examples_per_step"] = config.pop("batch_size")
        if "zero" in str(config.get("accelerate_config")):
            config["deepspeed"] = _bundled_deepspeed(str(config.pop("accelerate_config")))
        if from_text(config.get("max_steps")) == -1:
            del config["max_steps"]
        if isinstance(mixture := config.pop("dataset_mixture", None), dict):
            config |= {"data_seed" if name == "seed" else name: value for name, value in mixture.items()}
        if path := config.pop("dataset_name", None):
            source = {"path": path, "name": config.pop("dataset_config", None)}
            config["datasets"] = [source | {"split": config.pop("dataset_train_split", None)}]
            split = config.pop("dataset_test_split", "test")
            if config.get("eval_strategy", "no") not in ("no", False):
                config["test_datasets"] = [source | {"split": split}]
        for name in ("datasets", "test_datasets", "dataset", "eval_dataset"):
            entries = config.get(name, [])
            if peer == "LLaMA-Factory" and isinstance(entries, str):
                entries = [self._registered(each.strip(), config) for each in entries.split(",")]
            if isinstance(entries, list) and entries:
                sources = [self._source(entry, name) if isinstance(entry, dict) else entry for entry in entries]
                config[name] = sources[0] if len(sources) == 1 else sources
        config.pop("dataset_dir", None)

    def _registered(self, name: str, config: dict[str, Any]) -> Any:
        """LLaMA-Factory names its data sets in a file of its own."""
        registry = Path(str(config.get("dataset_dir", "data")), "dataset_info.json")
        with suppress(OSError, ValueError, KeyError, TypeError):
            entry = json.loads(registry.read_bytes())[name]
            return entry | ({"file_name": str(registry.parent / entry["file_name"])} if "file_name" in entry else {})
        self.refused.append(f'The data set "{name}" is not in {registry}. Put its file or Hub id in its place.')
        return name

    def _source(self, entry: dict[str, Any], key: str) -> Any:
        source: dict[str, Any] = {}
        for name, value in _flat(entry, "type", "columns", "tags", "message_property_mappings").items():
            if value in (None, "") or name == "columns":
                continue
            if name in table.SOURCE:
                source[table.SOURCE[name]] = value
            elif name in table.COLUMNS:
                source.setdefault("columns", {})[table.COLUMNS[name]] = value
            elif name == "type" and str(value) in table.FORMATS:
                source |= {"format": table.FORMATS[value]} if table.FORMATS[value] else {}
            else:
                self._leave(name, value, f"{key}.")
        self.formats.add(source.get("format"))
        if "[" in str(source.get("split")):
            self.unequal.append(f"{key}.split {source['split']}: all of it is read. data_fraction keeps a share.")
            source["split"] = source["split"].partition("[")[0]
        return source["path"] if source.keys() == {"path"} else source

    def _add_defaults(self, peer: str, config: dict[str, Any]) -> None:
        rivals = {"eval_dataset": "eval_size", "max_steps": "num_train_epochs"}
        taken = {*self.recipe, *(rivals.get(name) for name in self.recipe)}
        if "eval_dataset" in self.recipe and not from_text(self.recipe.get("eval_size")):
            self.recipe.pop("eval_size", None)
        if peer == "LLaMA-Factory" and isinstance(rank := from_text(self.recipe.get("lora_r", 8)), int):
            self.defaults["lora_alpha"] = 2 * rank
        self.defaults = {name: value for name, value in self.defaults.items() if name not in taken}
        self.recipe |= self.defaults
        if self.formats == {"alpaca"}:  # Axolotl then writes Alpaca's prompt, whatever the template.
            self.recipe["chat_template"] = "alpaca"
        elif "alpaca" in self.formats:
            self.unequal.append("datasets.type alpaca: all data sets share one chat_template here.")
        if "max_samples" in config:
            self.unequal.append("max_samples: it takes each data set's first rows, and train_subset draws from all.")


def _flat(values: dict[str, Any], *nested: str) -> dict[str, Any]:
    inner = {name: value for name, value in values.items() if name in nested and isinstance(value, dict)}
    dotted = {f"{name}.{key}": value for name, entries in inner.items() for key, value in entries.items()}
    return {name: value for name, value in values.items() if name not in inner} | dotted


def _bundled_deepspeed(name: str) -> str:
    stage = re.search(r"z(?:ero)?([123])", name)
    return f"zero{stage[1]}{'_offload' * ('offload' in name and stage[1] != '1')}" if stage else name


def _as_yaml(value: Any) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"-?[\w./~][\w./-]*", value)
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _in_a_line(names: list[str]) -> list[str]:
    return [", ".join(dict.fromkeys(names))] if names else []
