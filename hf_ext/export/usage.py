"""The card's example: Python that loads the model, and asks it as it was asked in training."""

from pathlib import Path

from hf_ext.data.prompting import Prompting
from hf_ext.model.classes import auto_name
from hf_ext.outputs.owned import read_json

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
_SLOT = "zq7c1e9ff"  # text that no template holds


def loader(folder: Path) -> str:
    """The class of transformers that loads the model in `folder`, or the base of the adapter there."""
    named = (read_json(folder / "adapter_config.json").get("auto_mapping") or {}).get("base_model_class")
    return named or auto_name(read_json(folder / "config.json"))


def asking(prompting: Prompting) -> str:
    """Users' text goes in as `repr`, which is one line and one literal: it can neither run nor end the code block."""
    names = prompting.fields or ["question"]
    slots = {name: f"{_SLOT}{number}{_SLOT}" for number, name in enumerate(names)}
    request = prompting.request(slots if prompting.fields else slots["question"])

    def code(text: str) -> str:
        pieces = enumerate(text.split(_SLOT))
        return " + ".join(f"row[{names[int(piece)]!r}]" if n % 2 else repr(piece) for n, piece in pieces if piece)

    messages = [f"    {{'role': {each['role']!r}, 'content': {code(each['content'])}}}," for each in request.messages]
    more = f", **{request.template_kwargs!r}" if request.template_kwargs else ""
    return f"row = {dict.fromkeys(names, '...')!r}\n" + _ASK.format(messages="\n".join(messages), more=more)
