"""Seconds a step of DPO, KTO and GRPO for hf_ext and its peers: the same rows, each side in its own process, in turn.

python benchmarks/preferences.py DATA_FOLDER [--unsloth PYTHON] [--only WORKLOAD ...] [--sides PATTERN ...]

Every row is met once, so the reference's pass is in every side's time. The gradient's norm is the first timed step's.
In bf16 a preference loss is uncertain by a few hundredths, since it is a difference of sums over hundreds of tokens.
"""

import argparse
import json
import os
import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from statistics import mean

from side import load
from workloads import SMOL_CHAT, Side

ANSWERS, ANSWER_TOKENS, PROMPT_TOKENS = 8, 64, 512  # of GRPO


@dataclass(frozen=True)
class Task:
    objective: str  # DPO, KTO or GRPO
    data: str
    batch: int
    accumulation: int
    peers: list[Side]
    extras: list[Side] = field(default_factory=list)  # the peers' other settings, for --all
    timed: int = 2  # steps, after one on shortened rows to warm up
    method: str = "lora"


def _peers(batch):
    return [Side("trl", batch, False), Side("unsloth", batch, False)]


def _extras(batch):
    return [*(Side(library, batch, False, "precompute") for library in ("trl", "unsloth")), Side("trl")]


_SAMPLERS = [Side("trl", None, False, "continuous batching"), Side("unsloth", None, False)]
_OTHER_SAMPLERS = [Side("trl", None, False), Side("trl")]
TASKS = {
    "dpo-prompts": Task("DPO", "orca", 2, 2, _peers(1), [*_extras(1), *_peers(2)]),
    "dpo-answers": Task("DPO", "dpo_en_demo", 2, 2, _peers(1), [*_extras(1), *_peers(2)]),
    # The batch is part of KTO's loss and of these GRPO workloads, so the peers keep it.
    "kto": Task("KTO", "kto_en_demo", 2, 2, _peers(None), _extras(None)),
    "grpo-16x1": Task("GRPO", "gsm8k", 16, 1, _SAMPLERS, _OTHER_SAMPLERS, timed=1),
    "grpo-2x8": Task("GRPO", "gsm8k", 2, 8, _SAMPLERS, _OTHER_SAMPLERS, timed=1),
}


def rows_of(data, folder, tokenizer):
    """Text in TRL's columns, with the chat template applied."""

    def read(name):
        text = (folder / name).read_text(encoding="utf-8")
        return json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.splitlines()]

    def prompt(turns):
        messages = [{"role": role, "content": text} for role, text in turns]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def length(text):
        return len(tokenizer.encode(text))

    if data == "orca":  # Another row's answer is the rejected one.
        asked = [(prompt([("system", r["system_prompt"]), ("user", r["question"])]), r) for r in read("orca_284.jsonl")]
        kept = [(text, r["response"]) for text, r in asked if length(r["response"]) < 200 < length(text) < 800]
        yield from ({"prompt": text, "chosen": own, "rejected": other} for (text, own), (_, other) in pairwise(kept))
    elif data == "dpo_en_demo":
        roles = {"human": "user", "gpt": "assistant", "system": "system"}
        for r in read("dpo_en_demo.json"):
            text = prompt((roles[turn["from"]], turn["value"]) for turn in r["conversations"])
            if length(text) < 1000:
                yield {"prompt": text, "chosen": r["chosen"]["value"], "rejected": r["rejected"]["value"]}
    elif data == "kto_en_demo":
        for r in read("kto_en_demo.json"):
            *turns, (_, answer) = [(turn["role"], turn["content"]) for turn in r["messages"]]
            if length(prompt(turns)) < 1000:
                yield {"prompt": prompt(turns), "completion": answer, "label": r["label"]}
    else:  # Each question has worked examples of its own, so that two prompts share only the template's start.
        problems = iter(read("gsm8k_train.jsonl"))
        for asked in problems:
            shown = [f"{r['question']}\n{r['answer']}" for r in islice(problems, 8)]
            room = PROMPT_TOKENS - length(prompt([("user", f"\n\n{asked['question']}")]))
            examples = tokenizer.decode(tokenizer.encode("\n\n".join(shown))[:room])
            yield {"prompt": prompt([("user", f"{examples}\n\n{asked['question']}")])}


def by_place(completions, **_):
    """A reward that differs within every group."""
    return [float(number % ANSWERS) for number in range(len(completions))]


def measure(side, task, rows, planned_steps, folder):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback, set_seed

    gpu, size, clock = torch.cuda.is_available(), task.batch * task.accumulation, []
    library = import_module("hf_ext" if side.library == "hf_ext" else "trl")

    class Stopwatch(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if gpu:
                torch.cuda.synchronize()
            clock.append(time.perf_counter())
            control.should_training_stop = state.global_step > task.timed

    options = {
        "precompute": {"precompute_ref_log_probs": True},
        "continuous batching": {
            "use_transformers_continuous_batching": True,
            # By default its cache takes half of the memory.
            "transformers_continuous_batching_config": {"num_blocks": 64, "max_batch_tokens": 1024},
        },
    }.get(side.extra, {})
    if task.objective == "GRPO":
        options |= {"num_generations": ANSWERS, "max_completion_length": ANSWER_TOKENS, "shuffle_dataset": False}
        options |= {"generation_kwargs": {"min_new_tokens": ANSWER_TOKENS}}
    else:
        options |= {"max_length": 1024, "train_sampling_strategy": "sequential"}
    if side.checkpointing is not None:
        options["gradient_checkpointing"] = side.checkpointing
    if side.max_memory_MB:
        options["max_memory_MB"] = side.max_memory_MB
    set_seed(0)
    model, tokenizer = load(side, task, folder, gpu)
    args = getattr(library, f"{task.objective}Config")(
        output_dir="output",
        per_device_train_batch_size=side.batch or task.batch,
        gradient_accumulation_steps=size // (side.batch or task.batch),
        max_steps=planned_steps,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        warmup_steps=0,
        weight_decay=0.0,
        optim="adamw_torch_fused",
        disable_dropout=True,
        pad_to_multiple_of=None,
        bf16=True,
        use_cpu=not gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rewards = {"reward_funcs": by_place} if task.objective == "GRPO" else {}

    class Trainer(getattr(library, f"{task.objective}Trainer")):
        precomputing = 0.0

        def _precompute_ref_logps(self, *args):
            start = time.perf_counter()
            dataset = super()._precompute_ref_logps(*args)
            self.precomputing += time.perf_counter() - start
            return dataset

    start = time.perf_counter()
    trainer = Trainer(
        model=model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **rewards
    )
    trainer.add_callback(Stopwatch())
    trainer.train()

    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    peak = torch.cuda.max_memory_reserved() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    plan = getattr(trainer, "plan", None)
    return {
        "seconds": (clock[-1] - clock[0] + trainer.precomputing) / task.timed,
        "warm_up_s": clock[0] - start,
        "peak_MB": peak / 2**20,
        # GRPO's loss is 0 by construction, and each side samples its own answers.
        "losses": [entry["completions/mean_length" if rewards else "loss"] for entry in log],
        "grad_norm": log[1]["grad_norm"],
        "plan": plan.describe() if plan else getattr(trainer, "stock_reason", None),
    }


def serve():
    """One side: its job comes on stdin, and its figures go out as a line of JSON."""
    job, results, sys.stdout = json.load(sys.stdin), sys.stdout, sys.stderr
    side = Side(**job["side"])
    if side.library == "unsloth":
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        import_module("unsloth")
    found = measure(side, TASKS[job["task"]], job["rows"], job["planned_steps"], job["model"])
    print(json.dumps(found), file=results, flush=True)
    os._exit(0)  # an orderly exit takes seconds


def compare(name, args, tokenizer, scratch):
    """Print a workload's table, and hf_ext's ratio to the fastest peer."""
    from speed import model_folder  # which imports transformers, and Unsloth must come before that

    task = TASKS[name]
    step = task.batch * task.accumulation // (ANSWERS if task.objective == "GRPO" else 1)
    rows = list(islice(rows_of(task.data, args.data, tokenizer), step * (1 + task.timed)))
    texts = [column for column, value in rows[0].items() if isinstance(value, str)]
    sizes = ", ".join(f"{c} {mean(len(tokenizer.encode(row[c])) for row in rows[step:]):.0f}" for c in texts)
    rows[:step] = [row | {column: row[column][-200:] for column in texts} for row in rows[:step]]
    print(f"\n{name}: {task.data}, {task.batch} x {task.accumulation}; mean tokens: {sizes}")
    each = "answer tokens" if task.objective == "GRPO" else "loss"
    print(f"  {'':50}s a step  peak MB  warm-up  grad norm  {each} at each step", flush=True)
    ours = [Side("hf_ext"), *(Side("hf_ext", max_memory_MB=size) for size in args.max_memory_MB)]
    figures = {}
    for side in ours + task.peers + task.extras * args.all:
        if not any(re.search(p, str(side)) for p in args.sides) or (side.library == "unsloth" and not args.unsloth):
            continue
        python = shlex.split(args.unsloth) if side.library == "unsloth" else [sys.executable]
        job = {"side": asdict(side), "task": name, "rows": rows, "planned_steps": args.planned_steps}
        job = json.dumps(job | {"model": model_folder(args.model, Path(scratch), tokenizer)})
        command = [*python, str(Path(__file__).resolve()), "--serve"]
        done = subprocess.run(command, input=job, cwd=scratch, text=True, capture_output=True)
        if done.returncode:
            print(f"  {side} failed: ...{done.stderr[-700:]}", flush=True)
            continue
        figures[side] = found = json.loads(done.stdout.splitlines()[-1])
        print(
            f"  {side!s:50}{found['seconds']:8.2f}{found['peak_MB']:9,.0f}{found['warm_up_s']:8.1f}s"
            f"{found['grad_norm']:11.3f}  {' '.join(f'{loss:.4f}' for loss in found['losses'])}"
            + (f"\n    ({found['plan']})" if found["plan"] else ""),
            flush=True,
        )
    if ours[0] in figures and (peers := [side for side in figures if side not in ours]):
        best = min(peers, key=lambda side: figures[side]["seconds"])
        print(f"  hf_ext is {figures[best]['seconds'] / figures[ours[0]]['seconds']:.2f} times as fast as {best}")


def main():
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data files that docs/performance.md lists")
    parser.add_argument("--unsloth", help="the command that starts Python in Unsloth's environment")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sides", nargs="+", default=[""], help="only the sides whose name matches one of these")
    parser.add_argument("--model", default=SMOL_CHAT, help="a model's name, or a shape that workloads.py lists")
    parser.add_argument("--all", action="store_true", help="also run the peers' other settings")
    parser.add_argument("--tokenizer", default=SMOL_CHAT)
    parser.add_argument("--max_memory_MB", nargs="+", type=int, default=[], help="also run hf_ext in these budgets")
    parser.add_argument("--planned_steps", type=int, default=2000, help="the run's length, of which the start is timed")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            compare(name, args, tokenizer, scratch)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
