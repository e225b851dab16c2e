"""The model card: the base, the data, the results and the recipe."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCardData

from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.owned import may_write_signed, write_signed

RESULTS = {
    "initial_eval_loss": "Held-out loss before training",
    "eval_loss": "Held-out loss after training",
    "merged_eval_loss": "Held-out loss of the merged model",
    "train_loss": "Mean training loss",
    "steps": "Optimizer steps",
}
USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

path = {path!r}
tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoModelForCausalLM.from_pretrained(path)"""
ADAPTER_USAGE = """\
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

path = {path!r}
tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoPeftModelForCausalLM.from_pretrained(path)
model.base_model.model.generation_config = GenerationConfig.from_pretrained(path)  # the trained stop tokens"""


def write_card(output_dir: str | Path) -> None:
    """Write README.md in `final/` and, if it exists, `merged/`, unless the user has edited it."""
    run = OutputFolder(output_dir)
    for folder in (run.final, run.merged):
        path = folder / "README.md"
        if folder.is_dir() and not folder.is_symlink() and may_write_signed(path):
            write_signed(path, _card(run, merged=folder == run.merged), "card")


def _card(run: OutputFolder, merged: bool) -> str:
    settings, record, metrics = run.read_recipe(), run.read_run(), run.read_metrics()
    method, base = settings.get("finetune_type", "lora"), settings["model_name_or_path"]
    adapter = method != "full" and not merged
    repo = settings.get("hub_merged_model_id" if merged else "hub_model_id")
    # The Hub refuses a card whose metadata names a local folder.
    inherits = _is_hub_id(base) and not settings.get("from_scratch")
    metadata = ModelCardData(
        base_model=base if inherits else None,
        datasets=[name for name in _dataset_paths(settings) if _is_hub_id(name)] or None,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["hf_ext", *([] if method == "full" else [method])],
    )
    path = repo or f"{run.path.resolve().name}/{'merged' if merged else 'final'}"
    sources = [
        f"| {_text(source['name'])} | {source['examples']:,} | {source['eval_examples']:,} |"
        for source in record.data.get("sources", [])
    ]
    results = [
        f"| {label} | {round(metrics[key], 4):,} |" for key, label in RESULTS.items() if metrics.get(key) is not None
    ]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(repo or record.name)}",
        _summary(settings, metrics.get("merge_base") if merged else None),
        "## Use",
        f"```python\n{(ADAPTER_USAGE if adapter else USAGE).format(path=path)}\n```",
        "## Data",
        "\n".join(["| Source | Training examples | Held out |", "|---|---:|---:|", *sources]),
        "## Results",
        "\n".join(["| Measure | Value |", "|---|---:|", *results]),
        "## Recipe",
        "Local paths are shortened to their last part.",
        # JSON escapes line breaks, so no value can start a line and close the block.
        f"```json\n{json.dumps(_shortened(settings), indent=2, ensure_ascii=False)}\n```",
    ]
    return "\n\n".join(sections) + "\n"


def _summary(settings: dict[str, Any], merge_base: str | None) -> str:
    base, method = _text(settings["model_name_or_path"]), settings.get("finetune_type", "lora")
    if settings.get("from_scratch"):
        return f"A model with the architecture of {base}, trained from scratch with hf_ext."
    if method == "full":
        return f"{base} with all of its weights fine-tuned by hf_ext."
    summary = f"A LoRA adapter for {base}, trained with hf_ext"
    if method == "qlora":
        form = "int8" if settings.get("bits") == 8 else settings.get("quant_type", "nf4")
        summary += f" on the base quantized to {form} (QLoRA)"
    return f"{summary} and merged into the {merge_base} weights in 16 bits." if merge_base else f"{summary}."


def _dataset_paths(settings: dict[str, Any]) -> list[str]:
    entries = settings.get("dataset") or []
    entries = entries if isinstance(entries, list) else [entries]
    return [entry["path"] if isinstance(entry, dict) else entry for entry in entries]


def _is_hub_id(name: str) -> bool:
    """A recipe's local paths are absolute by the time it is saved."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None


def _shortened(value: Any) -> Any:
    """Without the folders of the machine that trained, which name its users and projects."""
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def _text(value: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&#$~])", r"\\\1", " ".join(_shortened(value).split()))
