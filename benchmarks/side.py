"""Train one side of one workload, and print its figures as a line of JSON. speed.py starts this.

Every library gets the same code: for hf_ext and TRL, only the import differs.
"""

import json
import os
import resource
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib import import_module

from workloads import Side, Workload

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# By the model's name, what every side adapts.
ADAPTED = {
    "alibi": {"target_modules": "all-linear"},
    "hybrid": {"target_modules": [*TARGETS, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]},
    "mixture": {"target_modules": TARGETS[:4], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


def load(side, work, folder, gpu, dtype="bfloat16", dropout=0.0):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    full, quantized = work.method == "full", work.method == "qlora"
    lora = {"r": 16, "lora_alpha": 32, "lora_dropout": dropout}
    lora |= ADAPTED.get(os.path.basename(folder).partition("-")[0], {"target_modules": TARGETS})
    if side.library == "unsloth":
        from unsloth import FastLanguageModel

        checkpointing = {"use_gradient_checkpointing": "unsloth" if side.checkpointing is None else side.checkpointing}
        model, tokenizer = FastLanguageModel.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            load_in_4bit=quantized,
            full_finetuning=full,
            use_exact_model_name=True,
            **({"float32_mixed_precision": True} if full else {}),
            **checkpointing,
        )
        if not full:
            model = FastLanguageModel.get_peft_model(model, **lora, **checkpointing)
        return model, tokenizer
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32 if full else dtype,
        quantization_config={"qlora": four_bits, "int8": BitsAndBytesConfig(load_in_8bit=True)}.get(work.method),
        device_map={"": 0 if gpu else "cpu"},
        use_kernels=False,  # the Hub's kernels need a network; Liger has the same ones
    )
    if not full:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", use_dora=work.method == "dora", **lora))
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
    clock, seen, profiler, bf16 = [], [], torch.profiler.profile(), job["dtype"] == "bfloat16"

    class Stopwatch(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            nonlocal trainer
            trainer = trainer or import_module("hf_ext.callbacks.caller").calling_trainer(state)
            if side.extra.startswith("without "):
                trainer._planner.flat.follow(replace(trainer.plan, **{side.extra.removeprefix("without "): False}))

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (work.warm_up, steps):
                if gpu:
                    torch.cuda.synchronize()
                clock.append(time.perf_counter())
                seen.append(getattr(trainer, "tokens_trained", 0))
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
    options |= {
        "output_dir": tempfile.mkdtemp(dir="."),
        "max_steps": job["planned_steps"],
        "learning_rate": 2e-5 if work.method == "full" else 2e-4,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "optim": "adamw_torch_fused",
        "neftune_noise_alpha": work.neftune,
        "bf16": bf16,
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
    options.setdefault("max_length", max(2048, *(len(row["input_ids"]) for row in rows)))
    if side.extra == "recipe":  # It adapts what it does by default, and shuffles the rows.
        trainer, run = None, partial(library.train, callbacks=[Stopwatch()], **options)
        lora = {"lora_r": 16, "lora_expert_r": 16, "lora_alpha": 32, "lora_dropout": job["dropout"]}
        run = partial(run, model_name_or_path=job["model"], finetune_type=work.method, **lora)
        run = partial(run, dataset=rows, examples_per_step=size, eval_size=0)
    else:
        set_seed(0)
        model, tokenizer = load(side, work, job["model"], gpu, job["dtype"], job["dropout"])
        args = library.SFTConfig(
            per_device_train_batch_size=side.batch or work.batch,
            gradient_accumulation_steps=size // (side.batch or work.batch),
            train_sampling_strategy="sequential",
            use_cpu=not gpu,
            save_strategy="no",
            **options,
        )
        trainer = library.SFTTrainer(
            model=model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
        )
        trainer.add_callback(Stopwatch())
        run = trainer.train
    if gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    run()

    log = [entry for entry in trainer.state.log_history if "loss" in entry][:steps]
    tokens = seen[1] - seen[0] or sum(len(row["input_ids"]) for row in rows[work.warm_up * size : steps * size])
    peak = torch.cuda.max_memory_reserved() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    plan = getattr(trainer, "plan", None)
    return {
        "tokens_per_second": tokens / (clock[1] - clock[0]),
        "warm_up_s": clock[0] - start,
        "peak_MB": peak / 2**20,
        "losses": [entry["loss"] for entry in log],
        "trained": sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad),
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
