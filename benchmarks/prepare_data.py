"""Time data preparation.

python benchmarks/prepare_data.py peer [--data FILE]    beside TRL's SFTTrainer, and a second start from the cache
python benchmarks/prepare_data.py scale                 100,000 and 1,000,000 rows: time and peak memory
python benchmarks/prepare_data.py workbook              reading and preparing a 100,000-row .xlsx
python benchmarks/prepare_data.py memory                peak memory for English, Chinese, and one very long row

FILE is JSON Lines with `messages`, or with `question` and `answer`. Without it, the rows are made up.
`--tokenizer sentencepiece` is Llama 2's kind, with 32,000 tokens learned from made-up words and from FILE.
`--templates` keeps the rows as two columns, for `prompt_template` and `answer_template`, and for a `map` before TRL.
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

import numpy as np
from huggingface_hub import constants
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaTokenizer

from hf_ext.data.prepare import prepare_data
from hf_ext.data.read.sources import find_files
from hf_ext.recipe.fields import DataArguments, Source

TEMPLATES = {"prompt_template": "Solve this.\n\n{question}", "answer_template": "Solution: {answer}"}
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}"
    "{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def made_up_rows(count, words):
    """Words of random letters, drawn by Zipf's law from 50,000."""
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(50_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))
    for _ in range(count):
        yield {key: " ".join(rng.choices(vocabulary, cum_weights=weights, k=words)) for key in ("question", "answer")}


def read_rows(count, words, data):
    return map(json.loads, Path(data).read_bytes().splitlines()) if data else made_up_rows(count, words)


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def write_chats(path, count, words, data=None, as_columns=False):
    with open(path, "w") as file:
        for row in read_rows(count, words, data):
            kept = row if as_columns or "messages" in row else chat(row["question"], row["answer"])
            file.write(json.dumps(kept) + "\n")


def ours(path, tokenizer, cache, processes=None, templates=False):
    data = DataArguments(dataset=str(path), eval_size=0, dataset_num_proc=processes, **(TEMPLATES if templates else {}))
    return lambda: prepare_data(data, tokenizer, max_length=2048, seed=0, cache_dir=cache).train


def trl(path, tokenizer, cache, processes=None, templates=False):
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

    def prepare(rows):
        if templates:
            rows = rows.map(lambda row: chat(*(text.format(**row) for text in TEMPLATES.values())))
        return SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer).train_dataset

    # Neither the reading of the file nor what a trainer does once in a process is charged to TRL.
    prepare(rows.select(range(2)))
    return lambda: prepare(rows)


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
    write_chats(path, options.rows[0] if options.rows else 20_000, options.words or 40, options.data, options.templates)
    cores = len(os.sched_getaffinity(0))
    contenders = {"hf_ext": (ours, None), "TRL": (trl, None), f"TRL, {cores} processes": (trl, cores)}
    runs = {name: [] for name in [*contenders, "hf_ext, from the cache"]}
    for _ in range(options.repeats):
        for name, (contender, processes) in contenders.items():
            cache = tempfile.mkdtemp(dir=folder)
            runs[name].append(measure(contender, path, tokenizer, cache, processes, options.templates))
            if contender is ours:
                runs["hf_ext, from the cache"].append(measure(ours, path, tokenizer, cache, None, options.templates))
    first = runs["hf_ext"][0]
    assert all(run["ids"] == first["ids"] for results in runs.values() for run in results), "the tokens differ"
    medians = {name: statistics.median(run["seconds"] for run in results) for name, results in runs.items()}
    print(f"{first['rows']:,} rows on {cores} cores, median of {options.repeats}")
    for name, seconds in medians.items():
        cpu = statistics.median(run["cpu"] for run in runs[name])
        print(f"{name:24} {seconds:6.2f} s  {seconds / medians['hf_ext']:5.2f} x hf_ext's time  {cpu:6.2f} s of CPU")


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


def workbook(options, tokenizer, folder):
    import openpyxl

    path, book = folder / "rows.xlsx", openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(["id", "question", "answer"])
    for number, row in enumerate(made_up_rows(options.rows[0] if options.rows else 100_000, options.words or 12)):
        sheet.append([number, *row.values()])
    book.save(path)
    source, wall, cpu = Source(path=str(path)), time.perf_counter(), time.process_time()
    (file,) = find_files(source, for_eval=False, streaming=False, cache_dir=None, root=folder, notes=[])
    count = sum(1 for _ in file.rows(source, lambda names: "answer" in names, []))
    print(f"{count:,} rows read in {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU")
    whole = measure(ours, path, tokenizer, str(folder))
    print(f"read and tokenized in {whole['seconds']:.1f} s, {whole['cpu']:.1f} s of CPU")


def memory(options, tokenizer, folder):
    def chinese(length):
        """Common characters at random, with a stop after every dozen or so, and no space."""
        alphabet = np.array([*range(0x4E00, 0x4E00 + 3000), *[ord("，"), ord("。")] * 125], "<u4")
        return np.random.default_rng(0).choice(alphabet, length).tobytes().decode("utf-32-le")

    def english():
        return "".join(row["question"] + ".\n" for row in made_up_rows(25_000, 100))[:12_000_000]

    for title, name, text in [
        ("12 MB of English-like words", "english.txt", english),
        ("12 MB of Chinese", "chinese.txt", lambda: chinese(4_000_000)),
        ("one row of 5M Chinese characters", "row.jsonl", lambda: f'{{"text": "{chinese(5_000_000)}"}}'),
    ]:
        (folder / name).write_text(text(), encoding="utf-8")
        run = measure(ours, folder / name, tokenizer, str(folder), 1)
        print(f"{title:34} peak {run['peak_MB']:.0f} MB, {run['cpu']:.1f} s of CPU", flush=True)


def load_tokenizer(options):
    if options.tokenizer == "sentencepiece":
        learner = Tokenizer(models.BPE())
        within = pre_tokenizers.Split(Regex(r"\d|▁?\p{L}+|▁?[^▁\p{L}\d]+|▁"), "isolated")  # SentencePiece's rule
        learner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), within])
        first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        rows = itertools.chain(made_up_rows(2000, 40), read_rows(0, 0, options.data))
        lines = (line for row in rows for value in row.values() for line in str(value).splitlines())
        learner.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=32_000, special_tokens=first))
        learned = json.loads(learner.to_str())["model"]
        tokenizer = LlamaTokenizer(learned["vocab"], list(map(tuple, learned["merges"])))
    else:
        tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    if not tokenizer.chat_template:
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        tokenizer.chat_template, tokenizer.eos_token = CHATML, "<|im_end|>"
    return tokenizer


def main():
    parts = {"peer": peer, "scale": scale, "workbook": workbook, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data")
    parser.add_argument("--templates", action="store_true")
    parser.add_argument("--words", type=int, help="in each made-up message")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", help="how many to make up")
    options = parser.parse_args()
    constants.HF_HUB_DISABLE_TELEMETRY = True  # SFTTrainer() would spend its time on a request.
    tokenizer = load_tokenizer(options)
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](options, tokenizer, Path(folder))


if __name__ == "__main__":
    main()
