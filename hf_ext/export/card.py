"""The model card: the base, an example that asks the model as training did, the data, the results and the recipe."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from hf_ext.data.prompting import Prompting
from hf_ext.data.spans import SLOT
from hf_ext.export.public import LOCAL, entries, hub_id, is_local, public_prompting, public_settings, source_names
from hf_ext.model.classes import auto_name
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.owned import may_write_signed, read_json, write_signed
from hf_ext.recipe.objectives import objective_named

RESULTS = {
    "initial_score": "Score before training",
    "score": "Score after training",
    "scorer": "Scorer",
    "scored_rows": "Held-out rows scored",
    "verdict": "Compared with the base",
    "initial_eval_loss": "Held-out loss before training",
    "eval_loss": "Held-out loss after training",
    "eval_rewards/margins": "Held-out margin",
    "merged_eval_loss": "Held-out loss of the merged model",
    "train_loss": "Mean training loss",
    "steps": "Optimizer steps",
}
OWN_BASE = (
    "The base is a local folder, which the copy of adapter_config.json on the Hub does not name. "
    "To use that copy, load the base yourself and give it to `PeftModel.from_pretrained`."
)
WITHHELD = "Add what training took from environment variables, which this example leaves out: {}."
HIDDEN = "Local paths are left out, and environment variables appear by name."
# These say where things went, and nothing of the model.
_UNSHOWN = ("hub_", "wandb_", "trackio_", "run_name", "project", "cache_dir")
WHOLE = """\
from transformers import {loader}, AutoTokenizer

path = {path!r}
tokenizer = AutoTokenizer.from_pretrained(path)
model = {loader}.from_pretrained(path)"""
ADAPTER = """\
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

path = {path!r}
tokenizer = AutoTokenizer.from_pretrained(path)
model = AutoPeftModelForCausalLM.from_pretrained(path)
model.base_model.model.generation_config = GenerationConfig.from_pretrained(path)  # the trained stop tokens"""
ON_OWN_BASE = """\
from peft import PeftModel
from transformers import {loader}, AutoTokenizer, GenerationConfig

path = {path!r}
tokenizer = AutoTokenizer.from_pretrained(path)
base = {loader}.from_pretrained("path/to/the/base")
if len(tokenizer) > base.get_input_embeddings().weight.shape[0]:
    base.resize_token_embeddings(len(tokenizer))
base.generation_config = GenerationConfig.from_pretrained(path)  # the trained stop tokens
model = PeftModel.from_pretrained(base, path)"""
_ASK = """\
messages = [
{messages}
]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_tensors="pt", return_dict=True{more}
)
output = model.generate(**inputs, max_new_tokens=256, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def write_card(output_dir: str | Path) -> None:
    """Write README.md in `final/` and in a `merged/` that this run wrote, unless the user has edited it."""
    run = OutputFolder(output_dir)
    merged = run.has_merged() or "merge_base" in run.read_metrics()  # A merge writes its card before its record.
    for folder in (run.final, run.merged) if merged else (run.final,):
        path = folder / "README.md"
        if folder.is_dir() and not folder.is_symlink() and may_write_signed(path):
            write_signed(path, card_text(run, merged=folder == run.merged), "card")


def card_text(run: OutputFolder, merged: bool, repo: str | None = None) -> str:
    """The card for `repo`, or for the model's own folder. That one may be edited and pushed, so it is as discreet."""
    settings, record, metrics = run.read_recipe(), run.read_run(), run.read_metrics()
    public = public_settings(settings, record.unexpanded)
    method = settings.get("finetune_type", "lora")
    objective = objective_named(settings.get("objective"))
    adapter = method != "full" and not merged
    own_base = adapter and is_local("model_name_or_path", settings["model_name_or_path"])
    metadata = ModelCardData(
        base_model=None if settings.get("from_scratch") else hub_id(public["model_name_or_path"]),
        datasets=list(filter(None, map(hub_id, entries(public.get("dataset"))))) or None,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["hf_ext", *([] if method == "full" else [method]), *([settings["objective"]] if objective.keys else [])],
    )
    loading = ON_OWN_BASE if own_base and repo else ADAPTER if adapter else WHOLE
    example = [loading.format(path=repo or ".", loader=loader(run.merged if merged else run.final))]
    prompting = public_prompting(settings, record)
    withheld = [f"`{key}` (`{names}`)" for key, names in prompting.pop("withheld", {}).items()]
    if record.data.get("template"):
        example.append(asking(Prompting(**prompting)))
    names = source_names(settings, record)
    sources = [
        f"| {_text(names[source['name']])} | {source['examples']:,} | {source['eval_examples']:,} |"
        for source in record.data.get("sources", [])
    ]
    results = [
        f"| {label} | {_text(value) if isinstance(value, str) else f'{round(value, 4):,}'} |"
        for key, label in RESULTS.items()
        if (value := metrics.get(key)) is not None
    ]
    shown = {key: value for key, value in public.items() if not key.startswith(_UNSHOWN)}
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(repo or record.name)}",
        _summary(settings, public["model_name_or_path"], metrics.get("merge_base") if merged else None),
        *([f"The objective was {objective.title}."] if objective.keys else []),
        "## Use",
        *([OWN_BASE] if own_base else []),
        *([] if repo else ["`path` is this folder, or the repo that holds it."]),
        "```python\n" + "\n\n".join(example) + "\n```",
        *([WITHHELD.format(", ".join(withheld))] if withheld else []),
        "## Data",
        "\n".join(["| Source | Training examples | Held out |", "|---|---:|---:|", *sources]),
        "## Results",
        "\n".join(["| Measure | Value |", "|---|---:|", *results]),
        "## Recipe",
        HIDDEN,
        # JSON escapes line breaks, so no value can start a line and close the block.
        f"```json\n{json.dumps(shown, indent=2, ensure_ascii=False)}\n```",
    ]
    return "\n\n".join(sections) + "\n"


def _summary(settings: dict[str, Any], base: str, merge_base: str | None) -> str:
    base, method = "a local model" if base == LOCAL else _text(base), settings.get("finetune_type", "lora")
    if settings.get("from_scratch"):
        return f"A model with the architecture of {base}, trained from scratch with hf_ext."
    if method == "full":
        return f"All weights of {base}, fine-tuned with hf_ext."
    summary = f"A LoRA adapter for {base}, trained with hf_ext"
    if method == "qlora":
        form = "int8" if settings.get("bits") == 8 else settings.get("quant_type", "nf4")
        summary += f" on the base quantized to {form} (QLoRA)"
    return f"{summary} and merged into the {merge_base} weights in 16 bits." if merge_base else f"{summary}."


def _text(value: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&#$~])", r"\\\1", " ".join(value.split()))


def loader(folder: Path) -> str:
    """The class of transformers that loads the model in `folder`, or the base of the adapter there."""
    named = (read_json(folder / "adapter_config.json").get("auto_mapping") or {}).get("base_model_class")
    return named or auto_name(read_json(folder / "config.json"))


def asking(prompting: Prompting) -> str:
    """Users' text goes in as `repr`, which is one line and one literal: it can neither run nor end the code block."""
    names = prompting.fields or ["question"]
    slots = {name: f"{SLOT}{number}{SLOT}" for number, name in enumerate(names)}
    request = prompting.request(slots if prompting.fields else slots["question"])

    def code(text: str) -> str:
        pieces = enumerate(text.split(SLOT))
        return " + ".join(f"row[{names[int(piece)]!r}]" if n % 2 else repr(piece) for n, piece in pieces if piece)

    messages = [f"    {{'role': {each['role']!r}, 'content': {code(each['content'])}}}," for each in request.messages]
    more = f", **{request.template_kwargs!r}" if request.template_kwargs else ""
    return f"row = {dict.fromkeys(names, '...')!r}\n" + _ASK.format(messages="\n".join(messages), more=more)
