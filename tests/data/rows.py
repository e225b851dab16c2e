"""Rows to prepare, and ways to read what was prepared."""

import json
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def pairs(count, tag="q"):
    return [{"question": f"{tag} {i}", "answer": f"{tag}{i}"} for i in range(count)]


def trained(tokenizer, row):
    """The text of each run of labelled tokens."""
    assert all(label in (-100, token) for token, label in zip(row["input_ids"], row["labels"], strict=True))
    runs = groupby(row["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for labelled, run in runs if labelled]


def answers(tokenizer, rows):
    return ["".join(trained(tokenizer, row)).removesuffix("<|im_end|>") for row in rows]


def tokens(rows):
    return [(list(row["input_ids"]), list(row["labels"])) for row in rows]


def advice(message):
    """The keys of each line that a message offers for the recipe, read as a JSON recipe would be."""
    return [json.loads("{" + line + "}") for line in str(message).splitlines() if line.startswith('  "')]
