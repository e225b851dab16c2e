import copy

import pytest
import torch
import transformers

import hf_ext
from tests.parity import Gradients, assert_same_steps, pad, settings, with_lora
from tests.tiny import VOCAB, tiny_model
from tests.trainer.test_evaluation import LABELLED

ROWS = [row for row in LABELLED if len(row["input_ids"]) < 80]


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCAB, d_model=32, d_ff=32, d_kv=8, num_layers=1, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("generate", [False, True])
@pytest.mark.parametrize("causal", [False, True], ids=["t5", "llama"])
def test_seq2seq_trainer_trains_evaluates_and_generates_as_stock(causal, generate, tmp_path):
    model, runs, outcomes = with_lora(tiny_model()) if causal else t5(), [], []
    for library in (hf_ext, transformers):
        generation = transformers.GenerationConfig(max_new_tokens=3, decoder_start_token_id=0, pad_token_id=0)
        changes = {"predict_with_generate": generate, "generation_config": generation, "eval_strategy": "epoch"}
        trainer = library.Seq2SeqTrainer(
            copy.deepcopy(model),
            library.Seq2SeqTrainingArguments(**settings(tmp_path, save_strategy="epoch", **changes)),
            pad,
            ROWS,
            ROWS,
            compute_metrics=(lambda result: {"sum": float(result.predictions.sum())}) if generate else None,
        )
        trainer.gradients = Gradients()
        trainer.add_callback(trainer.gradients)
        trainer.train()
        metrics = trainer.evaluate(num_beams=2)
        outcomes.append([metrics["eval_loss"], metrics.get("eval_sum", 0), trainer.predict(ROWS).predictions])
        runs.append(trainer)
    assert_same_steps(*runs)
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)
    assert bool(runs[0].plan) == causal
