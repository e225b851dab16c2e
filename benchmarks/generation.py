"""`hf-ext predict` and `hf-ext chat` against stock `generate` on the merged model, on a CPU.

python benchmarks/generation.py [--only labels|long|chat ...] [--folder FOLDER]

Both sides load their model inside the timing. `predict` runs on the adapter, as a run leaves it. The last line hides
the CPU's native bf16 from both.
"""

import argparse
import contextlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.utils.logging import disable_progress_bar

import hf_ext
from hf_ext.cli import main as hf_ext_main

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_BF16 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
TOPICS = {
    "billing": ["I was charged twice for order {}.", "Invoice {} shows the wrong tax, please send a corrected one."],
    "delivery": ["Parcel {} has not arrived.", "The courier left order {} at the wrong house, and it is gone now."],
    "account": ["I cannot log in as user {}.", "Please change the email address and the password of profile {}."],
}
EXTRAS = ["Thanks.", "This is the second time that I write.", "Please answer soon, as I travel on Friday."]
RULE = "Rule {}: read the whole ticket, and answer with billing, delivery or account alone. "
SUBJECTS = ["rivers", "bread", "chess", "volcanoes", "bicycles", "the moon", "bees", "libraries"]
TASKS = [
    "Write one sentence about {}.",
    "Describe {} briefly.",
    "Tell me two things about {}.",
    "Explain {} in detail.",
]


def tickets(count, seed):
    rng = random.Random(seed)
    for topic in rng.choices(list(TOPICS), k=count):
        words = [rng.choice(TOPICS[topic]).format(rng.randrange(10**5)), *rng.sample(EXTRAS, rng.randrange(4))]
        yield {"prompt": " ".join(words), "completion": topic}


def trained(folder, **keys):
    """A run, and a merged copy of it."""
    merged = folder.with_name(f"{folder.name}-merged")
    if not merged.exists():
        hf_ext.train(model_name_or_path=SMOL, output_dir=str(folder), finetune_type="lora", eval_size=0, **keys)
        command("merge", shutil.copytree(folder, merged))
    return folder, merged


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert hf_ext_main(list(map(str, words))) == 0
    return printed.getvalue()


def timed(call, *args, **kwargs):
    start = time.perf_counter()
    result = call(*args, **kwargs)
    return time.perf_counter() - start, result


def stock(run, chats, limit, batch, dtype="auto", stream=False):
    model = AutoModelForCausalLM.from_pretrained(run / "merged", dtype=dtype)
    tokenizer, answers = AutoTokenizer.from_pretrained(run / "merged", padding_side="left"), []
    for start in range(0, len(chats), batch):
        inputs = tokenizer.apply_chat_template(
            chats[start : start + batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        with contextlib.redirect_stdout(io.StringIO()):
            streamer = TextStreamer(tokenizer) if stream else None
            ids = model.generate(**inputs, max_new_tokens=limit, do_sample=False, streamer=streamer)
        answers += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


def compare(name, runs, chats, limit, batches):
    rows, output = runs[0].with_suffix(".jsonl"), runs[0].with_suffix(".out.json")
    rows.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    ours, _ = timed(command, "predict", runs[0], "--dataset", rows, "--output", output, "--max_new_tokens", limit)
    answers = [row["prediction"] for row in json.loads(output.read_text())]
    tried = {batch: timed(stock, runs[1], chats, limit, batch) for batch in batches}
    best, theirs = min(tried.values())
    each = ", ".join(f"{seconds:.1f} s at batch {batch}" for batch, (seconds, _) in tried.items())
    same, sizes = sum(map(str.__eq__, answers, theirs)), [len("".join(side)) for side in (answers, theirs)]
    print(f"{name}: {best / ours:.2f}x. hf_ext {ours:.1f} s; stock {each}. ", end="")
    print(
        f"{same} of {len(chats)} answers are the same. Characters written: {sizes[0]:,} and {sizes[1]:,}.", flush=True
    )


def labels(folder):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    system = tokenizer.decode(tokenizer.encode("".join(map(RULE.format, range(20))))[:200])
    keys = {"max_steps": 12, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "learning_rate": 1e-3}
    runs = trained(folder / "labels", dataset=list(tickets(24, 0)), system_prompt=system, **keys)
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": row["prompt"]}] for row in tickets(200, 1)
    ]
    compare("200 rows, 200-token system prompt", runs, chats, 16, [8, 32])


def assistant(folder):
    rows = [{"prompt": TASKS[0].format(subject), "completion": f"I know little of {subject}."} for subject in SUBJECTS]
    return trained(folder / "assistant", dataset=rows, max_steps=2, gradient_accumulation_steps=1)


def long(folder):
    questions = [task.format(subject) for subject in SUBJECTS for task in TASKS]
    chats = [
        [{"role": "system", "content": f"{number} is your number."}, {"role": "user", "content": question}]
        for number, question in enumerate(questions)
    ]
    compare("32 long answers, no shared prefix", assistant(folder), chats, 512, [16, 32])


def chat(folder):
    """The answer reaches the limit, so both sides write as many tokens."""
    _, run = assistant(folder)
    question, limit = "Write a long essay about the history of rivers.", 96
    ours = min(timed(command, "chat", run, "--prompt", question, "--max_new_tokens", limit)[0] for _ in range(2))
    chats = [[{"role": "user", "content": question}]]
    theirs = min(timed(stock, run, chats, limit, 1, dtype, stream=True)[0] for dtype in ("auto", torch.float32))
    name = f"chat, {torch.backends.cpu.get_cpu_capability()}"
    print(f"{name}: {theirs / ours:.2f}x. Tokens a second: hf_ext {limit / ours:.1f}; stock {limit / theirs:.1f}.")
    if not NO_BF16.items() <= os.environ.items():
        sys.stdout.flush()
        again = [sys.executable, __file__, "--only", "chat", "--folder", folder]
        subprocess.run(again, env=os.environ | NO_BF16, check=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (labels, long, chat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--folder", type=Path, help="keeps the runs for the next time")
    options = parser.parse_args()
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        for case in options.only:
            cases[case](options.folder or Path(temporary))
