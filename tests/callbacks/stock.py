"""Unmodified upstream trainers on tiny models."""

import random

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, T5Config, T5ForConditionalGeneration, TrainerCallback

from tests.tiny import VOCAB, tiny_model, tiny_tokenizer

TRAINERS = ["Trainer", "Seq2SeqTrainer", "SFTTrainer"]


def token_rows(lengths):
    rng = random.Random(0)
    rows = [[*rng.choices(range(3, 300), k=length - 1), 2] for length in lengths]
    return Dataset.from_list([{"input_ids": ids, "labels": ids} for ids in rows])


def stock_trainer(
    kind, folder, callbacks, lora=False, lengths=(4, 9, 17, 32), optimizers=(None, None), model=None, **settings
):
    tokenizer = tiny_tokenizer()
    if model is None:
        model = tiny_t5() if kind == "Seq2SeqTrainer" else tiny_model()
    if lora:
        task = "SEQ_2_SEQ_LM" if kind == "Seq2SeqTrainer" else "CAUSAL_LM"
        model = get_peft_model(model, LoraConfig(task_type=task, target_modules="all-linear", init_lora_weights=False))
    defaults = {"max_steps": 4, "per_device_train_batch_size": 4, "save_strategy": "no", "logging_steps": 1}
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        **defaults,
        **settings,
    }
    rows = token_rows(lengths)
    shared = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer, "callbacks": callbacks}
    if kind == "SFTTrainer":
        import trl

        return trl.SFTTrainer(model, trl.SFTConfig(bf16=False, **settings), **shared)
    args = getattr(transformers, kind.replace("Trainer", "TrainingArguments"))(**settings)
    return getattr(transformers, kind)(model, args, DataCollatorForSeq2Seq(tokenizer), optimizers=optimizers, **shared)


def tiny_t5():
    torch.manual_seed(0)
    shape = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    return T5ForConditionalGeneration(T5Config(vocab_size=VOCAB, eos_token_id=2, decoder_start_token_id=0, **shape))


class At(TrainerCallback):
    """Calls each function at its event, with the event's keyword arguments and `state`."""

    def __init__(self, **events):
        for event, call in events.items():
            setattr(self, event, lambda args, state, control, call=call, **kwargs: call(state=state, **kwargs) and None)
