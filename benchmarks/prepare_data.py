"""Time data preparation.

python benchmarks/prepare_data.py peer [--data FILE]    beside TRL's SFTTrainer, and a second start from the cache
python benchmarks/prepare_data.py scale                 100,000 and 1,000,000 rows: time and peak memory

FILE is JSON Lines with `messages`, or with `question` and `answer`. Without it, the rows are made up.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import resource
import statistics
import string
import tempfile
import time
from pathlib import Path

from huggingface_hub import constants
from transformers import AutoTokenizer

from hf_ext.data import prepare_data
from hf_ext.recipe import DataArguments


def made_up_rows(count, words):
    """Words of random letters, drawn by Zipf's law from 50,000."""
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(50_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))
    for _ in range(count):
        yield {key: " ".join(rng.choices(vocabulary, cum_weights=weights, k=words)) for key in ("question", "answer")}


def write_chats(path, count, words, data=None):
    rows = map(json.loads, Path(data).read_bytes().splitlines()) if data else made_up_rows(count, words)
    with open(path, "w") as file:
        for row in rows:
            messages = row.get("messages") or [
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": row["answer"]},
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def ours(path, tokenizer, cache, processes=None):
    data = DataArguments(dataset=str(path), eval_size=0, dataset_num_proc=processes)
    return lambda: prepare_data(data, tokenizer, max_length=2048, seed=0, cache_dir=cache).train


def trl(path, tokenizer, cache, processes=None):
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=len(tokenizer), **shape))
    args = SFTConfig(
        cache, use_cpu=True, bf16=False, max_length=2048, assistant_only_loss=True, dataset_num_proc=processes
    )
    rows = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=cache)
    # Neither the reading of the file nor what a trainer does once in a process is charged to TRL.
    SFTTrainer(model, args, train_dataset=rows.select(range(2)), processing_class=tokenizer)
    return lambda: SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer).train_dataset


def measure(contender, *arguments):
    """Run in a fresh fork, so that no run finds a warm tokenizer and each has its own peak memory."""

    def child(pipe):
        prepare = contender(*arguments)
        wall, cpu = time.perf_counter(), sum(os.times()[:4])
        train = prepare()
        result = {"seconds": time.perf_counter() - wall, "cpu": sum(os.times()[:4]) - cpu, "rows": len(train)}
        result["peak_MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        result["worker_MB"] = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        pipe.send(result | {"ids": train[:200]["input_ids"]})

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    sender.close()
    result = receiver.recv()
    process.join()
    return result


def peer(options, tokenizer, folder):
    from trl import SFTTrainer  # noqa: F401  (imported once, for all the forks)

    path = folder / "chats.jsonl"
    write_chats(path, options.rows[0] if options.rows else 20_000, options.words or 40, options.data)
    cores = len(os.sched_getaffinity(0))
    contenders = {"hf_ext": (ours, None), "TRL": (trl, None), f"TRL, {cores} processes": (trl, cores)}
    runs = {name: [] for name in [*contenders, "hf_ext, from the cache"]}
    for _ in range(options.repeats):
        for name, (contender, processes) in contenders.items():
            cache = tempfile.mkdtemp(dir=folder)
            runs[name].append(measure(contender, path, tokenizer, cache, processes))
            if contender is ours:
                runs["hf_ext, from the cache"].append(measure(ours, path, tokenizer, cache))
    first = runs["hf_ext"][0]
    assert all(run["ids"] == first["ids"] for results in runs.values() for run in results), "the tokens differ"
    medians = {name: statistics.median(run["seconds"] for run in results) for name, results in runs.items()}
    print(f"{first['rows']:,} rows on {cores} cores, median of {options.repeats}")
    for name, seconds in medians.items():
        print(f"{name:24} {seconds:6.2f} s  {seconds / medians['hf_ext']:5.2f} x hf_ext's time")


def scale(options, tokenizer, folder):
    for count in options.rows or [100_000, 1_000_000]:
        path, cache = folder / f"{count}.jsonl", str(folder / f"cache-{count}")
        write_chats(path, count, options.words or 12)
        first, again = (measure(ours, path, tokenizer, cache) for _ in range(2))
        print(
            f"{count:>9,} rows, {path.stat().st_size / 1e6:.0f} MB: {first['seconds']:.1f} s, "
            f"{first['cpu']:.1f} s of CPU, "
            f"peak {first['peak_MB']:.0f} MB and {first['worker_MB']:.0f} MB a worker; "
            f"from the cache {again['seconds']:.2f} s, {again['cpu']:.2f} s of CPU",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["peer", "scale"])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data")
    parser.add_argument("--words", type=int, help="in each made-up message")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", help="how many to make up")
    options = parser.parse_args()
    constants.HF_HUB_DISABLE_TELEMETRY = True  # SFTTrainer() would spend its time on a request.
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        {"peer": peer, "scale": scale}[options.part](options, tokenizer, Path(folder))


if __name__ == "__main__":
    main()
