"""Seconds that users wait for other things than a step, under hf_ext and under the stock libraries, on a CPU.

python benchmarks/waits.py DATA_FOLDER [--only CASE ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from statistics import median

import torch
import transformers
from datasets import Dataset
from peft import PeftModel
from side import LORA, load
from workloads import CPU, SMOL, Side, examples

HERE = Path(__file__).resolve().parent
LIBRARIES = ("hf_ext", "transformers")


def timed(call, *args, **kwargs):
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def process(*command, **options):
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True, text=True, **options)


def trainer(library, rows, **settings):
    """A batch of one and no checkpointing are the stock trainer's fastest settings on a CPU."""
    module = import_module(library)
    transformers.set_seed(0)
    model, tokenizer = load(Side(library), CPU["lora"], SMOL, gpu=False)
    tokenizer.pad_token = tokenizer.eos_token
    settings = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "learning_rate": 2e-4, **settings}
    args = module.TrainingArguments(library, bf16=True, use_cpu=True, disable_tqdm=True, report_to="none", **settings)
    built = module.Trainer(model, args, transformers.DataCollatorForSeq2Seq(tokenizer), Dataset.from_list(rows))
    built.remove_callback(transformers.PrinterCallback)
    return built


def run_recipe(rows, *flags):
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = ["--model_name_or_path", SMOL, "--dataset", "train.jsonl", "--output_dir", "run", "--overwrite_output_dir"]
    process("-m", "hf_ext.run", *recipe, "--lora_dropout", LORA["lora_dropout"], *flags)


def whole_run(rows):
    """20 steps of 8 examples as a process. The recipe also evaluates twice, saves and reports; TRL only trains."""
    Path("rows.json").write_text(json.dumps(rows[:160]))
    work = replace(CPU["lora"], batch=8, accumulation=1, peers=[], timed=19)
    job = {"work": asdict(work), "side": asdict(Side("trl", 1, False)), "model": SMOL, "rows": "rows.json"}
    job |= {"planned_steps": 20, "profile": False}
    ours = timed(run_recipe, rows[:168], "--eval_size", 8, "--examples_per_step", 8, "--max_steps", 20)
    return ours, timed(process, HERE / "side.py", "trl", input=json.dumps(job))


def evaluation(rows):
    """32 rows, the probe included."""
    return [timed(trainer(library, rows).evaluate, Dataset.from_list(rows[:32])) for library in LIBRARIES]


def saving(rows):
    """One checkpoint: the median of nine, taken in turn."""
    trainers = [trainer(library, rows, max_steps=1, save_strategy="no") for library in LIBRARIES]
    for each in trainers:
        each.train()
    times = []
    for step in range(1, 10):
        for each in trainers:
            each.state.global_step = step
            times.append(timed(each._save_checkpoint, each.model, None))
    return median(times[::2]), median(times[1::2])


def resuming(rows):
    """From step 5,000 of an epoch of 8 examples a step, through one more step."""
    times = []
    for library in LIBRARIES:
        trainer(library, rows, max_steps=1).train()
        path = Path(library, "checkpoint-1", "trainer_state.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"global_step": 5000}))
        settings = {"max_steps": 5001, "gradient_accumulation_steps": 8, "save_strategy": "no"}
        if library == "hf_ext":
            settings["torch_compile"] = False
        times.append(timed(trainer(library, rows * 50, **settings).train, str(path.parent)))
    return times


def merging(rows):
    """hf_ext also reads the merged model back and compares it with the adapter."""
    from hf_ext.export.merge import merge

    def stock():
        base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
        PeftModel.from_pretrained(base, "run/final").merge_and_unload().save_pretrained("merged")
        transformers.AutoTokenizer.from_pretrained("run/final").save_pretrained("merged")

    run_recipe(rows[:2], "--max_steps", 2, "--examples_per_step", 1)
    stock()  # so that neither side pays for first use
    return timed(merge, Path("run")), timed(stock)


def two_ranks(rows):
    """Three steps of 8 examples under DDP, as a process."""
    Path("rows.json").write_text(json.dumps(rows[:24]))
    launch = ["-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1", "--nproc_per_node", 2]
    return [timed(process, *launch, HERE / "waits.py", ".", "--rank_of", library) for library in LIBRARIES]


def learning(rows):
    """100 steps of 2 examples in the same order. It also prints each side's held-out loss."""
    settings = {"max_steps": 100, "gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}
    times = []
    for library in LIBRARIES:
        each = trainer(library, rows, save_strategy="no", **settings)
        times.append(timed(each.train))
        print(f"  {library}: held-out loss {each.evaluate(Dataset.from_list(rows[-32:]))['eval_loss']:.4f}")
    return times


CASES = {case.__name__: case for case in (whole_run, evaluation, saving, resuming, merging, two_ranks, learning)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rank_of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        settings = {"gradient_accumulation_steps": 4, "num_train_epochs": 1, "ddp_find_unused_parameters": False}
        trainer(args.rank_of, json.loads(Path("rows.json").read_text()), save_strategy="no", **settings).train()
        return
    rows = examples("alpaca", args.data, transformers.AutoTokenizer.from_pretrained(SMOL), 999)
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            ours, stock = CASES[name](rows)
            os.chdir(HERE)
        print(f"{name:12} hf_ext {ours:6.2f} s   stock {stock:6.2f} s   {stock / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
