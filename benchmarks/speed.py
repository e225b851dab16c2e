"""Tokens a second for hf_ext and its peers: the same examples, each side in its own process, in turn.

python benchmarks/speed.py DATA_FOLDER [--unsloth PYTHON] [--only WORKLOAD ...]
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import geometric_mean, median

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import CPU, CPU_EXTRAS, GPU, PEERS_LEAST, SHAPES, SMOL_CHAT, Side, examples

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def matmul_rate(dtype):
    """FLOP/s of a large product: the best of several rounds."""
    size = 8192 if DEVICE == "cuda" else 2048
    a, b = torch.randn(2, size, size, dtype=getattr(torch, dtype), device=DEVICE)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(10):
            product = a @ b
        product[0, 0].item()
        times.append((time.perf_counter() - start) / 10)
    del a, b, product
    torch.cuda.empty_cache()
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
    experts = sum(p.numel() // len(p) for name, p in model.named_parameters() if ".experts." in name)
    weights += experts and experts * model.config.num_experts_per_tok
    return weights * (6 if method == "full" else 4)


class Worker:
    """A process that imports one library and then waits for its job."""

    def __init__(self, side, args, scratch):
        python = shlex.split(args.unsloth) if side.library == "unsloth" else [sys.executable]
        self.log = Path(tempfile.mkstemp(dir=scratch)[1])
        with self.log.open("w") as errors:
            self.process = subprocess.Popen(
                [*python, str(Path(__file__).resolve().with_name("side.py")), side.library],
                cwd=scratch,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )

    def wait_until_idle(self):
        next((line for line in self.process.stdout if line == "ready\n"), None)

    def run(self, job, timeout):
        try:
            output = self.process.communicate(json.dumps(job) + "\n", timeout)[0]
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.process.returncode == 0:
            for line in self.log.read_text().splitlines():
                if "is off, because" in line:
                    print(f"  {line}")
            return json.loads(output.splitlines()[-1])
        print(f"  {Side(**job['side'])} failed: ...{self.log.read_text()[-700:]}", flush=True)


def sides_of(work, args):
    ours = [Side("hf_ext"), *(Side("hf_ext", max_memory_MB=size) for size in args.max_memory_MB)]
    ours += [Side("hf_ext", extra=f"without {technique}") for technique in args.without]
    sides = dict.fromkeys(ours + [Side("trl")] * args.defaults + work.peers)
    wanted = [side for side in sides if any(re.search(pattern, str(side)) for pattern in args.sides)]
    return [side for side in wanted if side.library != "unsloth" or args.unsloth]


def compare(name, work, workers, args, scratch, rate):
    """Print a workload's table, and return hf_ext's ratio to the fastest peer of each group."""
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    count = work.batch * work.accumulation * (work.warm_up + work.timed + args.profile)
    (scratch / "rows.json").write_text(json.dumps(examples(work.data, args.data, tokenizer, count)))
    folder = model_folder(work.model, scratch, tokenizer)
    job = {"work": asdict(replace(work, peers=[])), "model": folder, "rows": "rows.json", "profile": args.profile}
    job |= {"dtype": args.dtype, "dropout": args.dropout, "planned_steps": args.planned_steps}
    ceiling = rate / flops_for_each_token(folder, work.method)

    print(f"\n{name}: {work.method}, {work.model}, {work.data}, {work.batch} x {work.accumulation}")
    print(f"  {'':50}tokens/s  ceiling  peak MB  warm-up  grad norm  first and last loss  trained", flush=True)
    runs, peaks = {}, {}
    for side in sides_of(work, args) * args.repeats:
        worker = workers.pop((name, side), None) or Worker(side, args, scratch)
        if side.max_memory_MB == PEERS_LEAST:
            side = replace(side, max_memory_MB=int(min(peaks.values(), default=10_000)))
        if not (found := worker.run(job | {"side": asdict(side)}, args.timeout)):
            continue
        if side.library != "hf_ext":
            peaks[side] = found["peak_MB"]
        runs.setdefault(side, []).append(speed := found["tokens_per_second"])
        print(
            f"  {side!s:50}{speed:8,.0f}{speed / ceiling:9.0%}{found['peak_MB']:9,.0f}{found['warm_up_s']:8.1f}s"
            f"{found['grad_norm'] or 0:11.3f}  {found['losses'][0]:.4f} {found['losses'][-1]:.4f}{found['trained']:16,}"
            + (f"\n    ({found['plan']})" if found["plan"] else "")
            + found["profile"],
            flush=True,
        )
    rates = {side: median(speeds) for side, speeds in runs.items()}
    for side, speeds in runs.items() if args.repeats > 1 else ():
        print(f"  {side!s:50}{rates[side]:8,.0f}  is the median, of {min(speeds):,.0f} to {max(speeds):,.0f}")
    theirs = {side: speed for side, speed in rates.items() if side.library != "hf_ext"}
    if any(side.max_memory_MB == PEERS_LEAST for side in work.peers):  # a test of memory, kept out of the other means
        lean = min(peaks, key=peaks.get, default=None)
        capped = Side("hf_ext", max_memory_MB=int(peaks.get(lean, 0)))
        return {"the leanest peer, within its peak": rates[capped] / rates[lean]} if capped in rates else {}
    ours = Side("hf_ext")
    groups = {
        "the fastest peer on the same recipe": [speed for side, speed in theirs.items() if not side.hand_tuned],
        "TRL's best": [speed for side, speed in theirs.items() if side.library == "trl"],
        "the fastest peer at any setting": list(theirs.values()),
    }
    return {group: rates[ours] / max(speeds) for group, speeds in groups.items() if speeds and ours in rates}


def main():
    workloads = GPU if DEVICE == "cuda" else CPU | CPU_EXTRAS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data files that docs/performance.md lists")
    parser.add_argument("--unsloth", help="the command that starts Python in Unsloth's environment")
    parser.add_argument(
        "--only", nargs="+", choices=workloads, default=[name for name in workloads if name not in CPU_EXTRAS]
    )
    parser.add_argument(
        "--sides", nargs="+", default=[""], help="only the sides whose name matches one of these patterns"
    )
    parser.add_argument("--defaults", action="store_true", help="also run TRL as it comes; on a GPU it always runs")
    parser.add_argument("--max_memory_MB", nargs="+", type=int, default=[], help="also run hf_ext in these budgets")
    parser.add_argument("--without", nargs="+", default=[], help="also run hf_ext with each of these techniques off")
    parser.add_argument("--planned_steps", type=int, default=2000, help="the run's length, of which the start is timed")
    parser.add_argument("--repeats", type=int, default=1 if DEVICE == "cuda" else 3, help="of all sides, in turn")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--dropout", type=float, default=0.0, help="of LoRA")
    parser.add_argument("--profile", action="store_true", help="also list where one more step spends its time")
    parser.add_argument("--tokenizer", default=SMOL_CHAT)
    parser.add_argument("--timeout", type=float, help="seconds for each side")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        # A GPU's time is dear and its host has cores to spare, so there all sides import before any is timed.
        early = [(name, side) for name in args.only for side in sides_of(workloads[name], args) if DEVICE == "cuda"]
        workers = {(name, side): Worker(side, args, scratch) for name, side in early}
        for name in args.only:
            model_folder(workloads[name].model, scratch, AutoTokenizer.from_pretrained(args.tokenizer))
        for worker in workers.values():
            worker.wait_until_idle()
        rate = matmul_rate(args.dtype)
        device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} CPU threads"
        print(f"{device}, torch {torch.__version__}: a {args.dtype} matmul reaches {rate / 1e9:,.0f} GFLOP/s")
        ratios = {name: compare(name, workloads[name], workers, args, scratch, rate) for name in args.only}
    for group in dict.fromkeys(group for found in ratios.values() for group in found):
        each = {name: found[group] for name, found in ratios.items() if group in found}
        listed = ", ".join(f"{name} {ratio:.2f}" for name, ratio in each.items())
        print(f"\nhf_ext over {group}: geometric mean {geometric_mean(each.values()):.2f} ({listed})")


if __name__ == "__main__":
    main()
