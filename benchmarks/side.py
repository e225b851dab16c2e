"""Train one side of one workload, and print its figures as a line of JSON. speed.py starts this.

Every library gets the same code: for hf_ext and TRL, only the import differs.
"""

import json
import os
import resource
import sys
import time
from dataclasses import replace
from importlib import import_module

from workloads import Side, Workload

LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(side, work, folder, gpu):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    full, quantized = work.method == "full", work.method == "qlora"
    if side.library == "unsloth":
        from unsloth import FastLanguageModel

        checkpointing = {"use_gradient_checkpointing": "unsloth" if side.checkpointing is None else side.checkpointing}
        model, tokenizer = FastLanguageModel.from_pretrained(
            folder,
            dtype=torch.bfloat16,
            load_in_4bit=quantized,
            full_finetuning=full,
            use_exact_model_name=True,
            **({"float32_mixed_precision": True} if full else {}),
            **checkpointing,
        )
        if not full:
            model = FastLanguageModel.get_peft_model(model, target_modules=TARGETS, **LORA, **checkpointing)
        return model, tokenizer
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32 if full else torch.bfloat16,
        quantization_config={"qlora": four_bits, "int8": BitsAndBytesConfig(load_in_8bit=True)}.get(work.method),
        device_map={"": 0 if gpu else "cpu"},
        use_kernels=False,  # the Hub's kernels need a network; Liger has the same ones
    )
    if not full:
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", use_dora=work.method == "dora", target_modules=TARGETS, **LORA)
        )
    return model, AutoTokenizer.from_pretrained(folder)


def measure(side, work, job):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback, set_seed

    gpu, size, steps = torch.cuda.is_available(), work.batch * work.accumulation, work.warm_up + work.timed
    library = import_module("hf_ext" if side.library == "hf_ext" else "trl")
    with open(job["rows"]) as file:
        rows = json.load(file)
    if side.batch:
        chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
        rows = [row for chunk in chunks for row in sorted(chunk, key=lambda row: -len(row["input_ids"]))]
    clock, profiler = [], torch.profiler.profile()

    class Stopwatch(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            if side.extra.startswith("without "):
                trainer._planner.flat.follow(replace(trainer.plan, **{side.extra.removeprefix("without "): False}))

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (work.warm_up, steps):
                if gpu:
                    torch.cuda.synchronize()
                clock.append(time.perf_counter())
            if job["profile"] and state.global_step >= steps:
                profiler.start() if state.global_step == steps else profiler.stop()
            control.should_training_stop = state.global_step == steps + job["profile"]

    options = {
        "liger": {"use_liger_kernel": True},
        "compile": {"torch_compile": True},
        "padding_free": {"padding_free": True, "max_length": None},
    }.get(side.extra, {})
    if side.checkpointing is not None:
        options["gradient_checkpointing"] = side.checkpointing
    if side.max_memory_MB:
        options["max_memory_MB"] = side.max_memory_MB
    set_seed(0)
    model, tokenizer = load(side, work, job["model"], gpu)
    args = library.SFTConfig(
        output_dir="output",
        per_device_train_batch_size=side.batch or work.batch,
        gradient_accumulation_steps=size // (side.batch or work.batch),
        max_steps=job["planned_steps"],
        train_sampling_strategy="sequential",
        learning_rate=2e-5 if work.method == "full" else 2e-4,
        lr_scheduler_type="constant",
        warmup_steps=0,
        weight_decay=0.0,
        optim="adamw_torch_fused",
        neftune_noise_alpha=work.neftune,
        bf16=True,
        use_cpu=not gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"max_length": max(2048, *(len(row["input_ids"]) for row in rows))} | options,
    )
    trainer = library.SFTTrainer(
        model=model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.add_callback(Stopwatch())
    if gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    trainer.train()

    log = [entry for entry in trainer.state.log_history if "loss" in entry][:steps]
    tokens = sum(len(row["input_ids"]) for row in rows[work.warm_up * size : steps * size])
    peak = torch.cuda.max_memory_reserved() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    plan = getattr(trainer, "plan", None)
    return {
        "tokens_per_second": tokens / (clock[1] - clock[0]),
        "warm_up_s": clock[0] - start,
        "peak_MB": peak / 2**20,
        "losses": [entry["loss"] for entry in log],
        "grad_norm": log[0].get("grad_norm"),
        "plan": plan.describe() if plan else getattr(trainer, "stock_reason", None),
        "profile": busiest(profiler, gpu) if job["profile"] else "",
    }


def busiest(profiler, gpu):
    """The kernels, or on a CPU the operators, that took most of one step."""
    events = [e for e in profiler.key_averages() if not gpu or e.device_type.name == "CUDA"]
    times = sorted((e.self_device_time_total if gpu else e.self_cpu_time_total, e.count, e.key) for e in events)[::-1]
    rows = [(sum(row[0] for row in times), sum(row[1] for row in times), "all"), *times[:24]]
    return "".join(f"\n    {micros / 1000:9.1f} ms {count:6}  {name[:90]}" for micros, count, name in rows)


def main():
    library = sys.argv[1]
    results, sys.stdout = sys.stdout, sys.stderr
    if library == "unsloth":
        os.environ.update(UNSLOTH_CPU_LOAD_IN_4BIT="1", UNSLOTH_DISABLE_STATISTICS="1")
        import_module("unsloth")
    elif library == "trl":
        # One graph for all layers: compiling a whole model takes many minutes.
        os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "true"
    _ = import_module("hf_ext" if library == "hf_ext" else "trl").SFTTrainer
    print("ready", file=results, flush=True)
    job = json.loads(sys.stdin.readline())
    print(json.dumps(measure(Side(**job["side"]), Workload(**job["work"]), job)), file=results, flush=True)
    os._exit(0)  # an orderly exit takes seconds


if __name__ == "__main__":
    main()
