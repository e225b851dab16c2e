"""Tokens a second for hf_ext and its peers: the same examples, each side in its own process, in turn.

python benchmarks/speed.py DATA_FOLDER [--unsloth PYTHON] [--only WORKLOAD ...]
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import geometric_mean

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import CPU, GPU, SHAPES, SMOL_CHAT, Side, examples

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def matmul_rate():
    """FLOP/s of a large bf16 product: the best of several rounds."""
    size = 8192 if DEVICE == "cuda" else 2048
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=DEVICE)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(10):
            product = a @ b
        product[0, 0].item()
        times.append((time.perf_counter() - start) / 10)
    return 2 * size**3 / min(times)


def model_folder(name, scratch, tokenizer):
    if name not in SHAPES:
        return name
    if not (scratch / name).exists():
        torch.manual_seed(0)
        ids = {"pad_token_id": None, "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        config = AutoConfig.for_model(**SHAPES[name], max_position_embeddings=4096, **ids)
        with torch.device(DEVICE):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(scratch / name)
        tokenizer.save_pretrained(scratch / name)
        torch.cuda.empty_cache()
    return str(scratch / name)


def flops_for_each_token(folder, method):
    """Of the weights' matmuls alone: 6 for each trained weight and 4 for each frozen one."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    return weights * (6 if method == "full" else 4)


def run_sides(sides, job, args, scratch):
    """Yield each side's figures. All import their libraries first and then wait, so that one runs at a time."""
    workers = []
    for number, side in enumerate(sides):
        python = shlex.split(args.unsloth) if side.library == "unsloth" else [sys.executable]
        command = [
            *python,
            str(Path(__file__).resolve().with_name("side.py")),
            json.dumps(job | {"side": asdict(side)}),
        ]
        log = scratch / f"{number}.log"
        with log.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            workers.append((subprocess.Popen(command, cwd=scratch, text=True, **pipes), log))
    for worker, _ in workers:
        next((line for line in worker.stdout if line == "ready\n"), None)
    for side, (worker, log) in zip(sides, workers, strict=True):
        try:
            output = worker.communicate("\n", timeout=args.timeout)[0]
        except subprocess.TimeoutExpired:
            worker.kill()
            output = worker.communicate()[0]
        if worker.returncode == 0:
            yield side, json.loads(output.splitlines()[-1])
        else:
            print(f"  {side} failed ({worker.returncode}): ...{log.read_text()[-700:]}", flush=True)


def compare(name, work, args, scratch, rate):
    """Print a workload's table, and return hf_ext's ratio to the fastest peer: as the recipe has it, and of all."""
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    count = work.batch * work.accumulation * (work.warm_up + work.timed + args.profile)
    (scratch / "rows.json").write_text(json.dumps(examples(work.data, args.data, tokenizer, count)))
    folder = model_folder(work.model, scratch, tokenizer)
    job = {"work": asdict(replace(work, peers=[])), "model": folder, "rows": "rows.json", "profile": args.profile}
    ours = [Side("hf_ext"), *(Side("hf_ext", max_memory_MB=size) for size in args.max_memory_MB)]
    peers = [side for side in [Side("trl")] * args.defaults + work.peers if side.library != "unsloth" or args.unsloth]
    sides = [side for side in dict.fromkeys(ours + peers) if any(word in str(side) for word in args.sides)]
    ceiling = rate / flops_for_each_token(folder, work.method)

    print(f"\n{name}: {work.method}, {work.model}, {work.data}, {work.batch} x {work.accumulation}")
    print(f"  {'':50}tokens/s  ceiling  peak MB  warm-up  grad norm  first and last loss", flush=True)
    rates = {}
    for side, found in run_sides(sides, job | {"planned_steps": args.planned_steps}, args, scratch):
        rates[side] = speed = found["tokens_per_second"]
        print(
            f"  {side!s:50}{speed:8,.0f}{speed / ceiling:9.0%}{found['peak_MB']:9,.0f}{found['warm_up_s']:8.1f}s"
            f"{found['grad_norm'] or 0:11.3f}  {found['losses'][0]:.4f} {found['losses'][-1]:.4f}"
            + (f"\n    ({found['plan']})" if found["plan"] else "")
            + found["profile"],
            flush=True,
        )
    theirs = {side: speed for side, speed in rates.items() if side.library != "hf_ext"}
    groups = {
        "the fastest peer on the same recipe": [speed for side, speed in theirs.items() if not side.hand_tuned],
        "TRL's best": [speed for side, speed in theirs.items() if side.library == "trl"],
        "the fastest peer at any setting": list(theirs.values()),
    }
    return {group: rates[ours[0]] / max(speeds) for group, speeds in groups.items() if speeds and ours[0] in rates}


def main():
    workloads = GPU if DEVICE == "cuda" else CPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data files that docs/performance.md lists")
    parser.add_argument("--unsloth", help="the command that starts Python in Unsloth's environment")
    parser.add_argument("--only", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--sides", nargs="+", default=[""], help="only the sides whose name holds one of these")
    parser.add_argument("--defaults", action="store_true", help="also run TRL as it comes; on a GPU it always runs")
    parser.add_argument("--max_memory_MB", nargs="+", type=int, default=[], help="also run hf_ext in these budgets")
    parser.add_argument("--planned_steps", type=int, default=2000, help="the run's length, of which the start is timed")
    parser.add_argument("--profile", action="store_true", help="also list where one more step spends its time")
    parser.add_argument("--tokenizer", default=SMOL_CHAT)
    parser.add_argument("--timeout", type=float, help="seconds for each side")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    rate = matmul_rate()
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}, torch {torch.__version__}: a bf16 matmul reaches {rate / 1e9:,.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        ratios = {name: compare(name, workloads[name], args, Path(scratch), rate) for name in args.only}
    for group in dict.fromkeys(group for found in ratios.values() for group in found):
        each = {name: found[group] for name, found in ratios.items() if group in found}
        listed = ", ".join(f"{name} {ratio:.2f}" for name, ratio in each.items())
        print(f"\nhf_ext over {group}: geometric mean {geometric_mean(each.values()):.2f} ({listed})")


if __name__ == "__main__":
    main()
