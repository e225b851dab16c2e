"""`hf-ext eval`: a trained model's score, loss, perplexity and token accuracy beside its base's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from transformers import AutoTokenizer

from hf_ext.answers.exam import Exam, Reply, Scorer, load_scorer
from hf_ext.answers.held_out import held_out_data
from hf_ext.answers.results import results
from hf_ext.answers.scorers import SCORERS
from hf_ext.commands.label import table_output
from hf_ext.commands.terminal import print_table
from hf_ext.data.prepare import prepare_data
from hf_ext.engines.devices import find_device
from hf_ext.model.adapters import hold_in_fp32
from hf_ext.model.build import load_model
from hf_ext.model.precision import NAMES, native_dtypes
from hf_ext.model.pretrained import context_length, load_config, load_tokenizer
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.named import replacing_named
from hf_ext.outputs.tables import table_bytes
from hf_ext.outputs.trained import load_trained, model_arguments, require_same_base
from hf_ext.recipe.load import resolve_recipe
from hf_ext.recipe.reading import Layer
from hf_ext.recipe.values import as_written, scorer_named
from hf_ext.report.verdict import judge, row_losses, score_line, tables
from hf_ext.step.fast_step import mean_loss
from hf_ext.system.console import printable, say
from hf_ext.system.errors import UserError
from hf_ext.system.heap import release_memory
from hf_ext.trainer import Trainer, TrainingArguments


def evaluate(
    run: OutputFolder, as_json: bool, eval_subset: int | None, scorer: str | None, output: Path | None, **data_keys: Any
) -> None:
    start = replace(model_arguments(run), adapter_name_or_path=None)
    data_keys = {key: value for key, value in data_keys.items() if value is not None}
    if data_keys and "dataset" not in data_keys:
        raise UserError(f"--{min(data_keys)} describes new data, so it needs --dataset.")
    require_same_base(run)
    tokenizer = AutoTokenizer.from_pretrained(run.final, trust_remote_code=start.trust_remote_code)
    own = load_tokenizer(start, trained=True)
    tokenizer.eos_token = own.eos_token  # Texts end as they did in training; final/ has the end of a turn as EOS.
    if output:
        output = table_output(run, output, data_keys)
    chosen, labels = _scorer(run, scorer), run.read_run().data.get("labels")
    if data_keys:
        prepared = _new_data(run, tokenizer, eval_subset, data_keys)
    elif held_out := held_out_data(run):
        prepared, labels = {"held out": held_out}, held_out.summary.labels
    else:
        raise UserError(f"{run.path} has no held-out rows to score. Name some data with --dataset.")
    exams, examples = {}, {}
    for name, data in prepared.items():
        rows = data.train if data_keys else [row for part in data.eval.values() for row in part][:eval_subset]
        data = replace(data, summary=replace(data.summary, labels=labels))
        questions = data.questions.read(columns=callable(chosen))[:eval_subset]
        if not questions and (scorer or output):
            raise UserError(f"No row of {name} is a prompt with a whole answer. Leave out --scorer and --output.")
        if 0 < len(questions) < len(rows):
            say(
                f"{name}: {len(rows) - len(questions):,} examples have no score, being plain text or cut at max_length."
            )
        examples[name], exams[name] = rows, Exam.of(data, questions, tokenizer, chosen)

    args, replies, losses = _arguments(run), {}, {}
    most = run.read_recipe().get("max_memory_MB")
    for which in ("trained", "base"):  # One at a time.
        model = load_trained(run)[0] if which == "trained" else load_model(start, tokenizer, args).eval()
        # The base is held as for training, with some of its weights in fp32.
        mixed = which == "base" and (args.bf16 or args.fp16)
        with torch.autocast(args.device.type, torch.float16 if args.fp16 else torch.bfloat16, enabled=mixed):
            replies[which] = {name: exam.ask(model, max_memory_MB=most) for name, exam in exams.items()}
        trainer = Trainer(model=_as_saved(model, run) if which == "trained" else model, args=args)
        losses[which] = {name: trainer.example_losses(rows) for name, rows in examples.items()}
        del model, trainer
        release_memory()

    found, answered = {}, []
    for name, exam in exams.items():
        own = {which: replies[which][name] for which in ("base", "trained")}
        scores = results(exam, labels, own) if exam.questions else {}
        verdict = judge(scores, *(row_losses(losses[which][name]) for which in own))
        answered += _answered(exam, own["trained"], scores)
        found[name] = {m: _means(losses[m][name]) | {"score": scores[m]["score"] if scores else None} for m in own}
        for which in own if scores else ():
            del scores[which]["marks"]
        found[name] |= {"scores": scores, "verdict": verdict}
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        _show(found)
    if output:
        with replacing_named(output) as draft:
            draft.write_bytes(table_bytes(answered, output.suffix.lower(), untrusted="prediction"))


def _scorer(run: OutputFolder, given: str | None) -> Scorer | None:
    """A folder may come from anyone, so a file that only its recipe names is not run."""
    if given:
        return load_scorer(scorer_named(given, "command line", None))
    if (own := run.read_recipe().get("scorer")) and own not in SCORERS:
        say(f"The run's scorer, {own}, is code. It runs only if you name it with --scorer file.py:function.")
        return None
    return own


def _new_data(run: OutputFolder, tokenizer: Any, subset: int | None, keys: dict[str, Any]) -> dict[str, Any]:
    """Each source whole, under the run's template, length and masking."""
    settings = run.read_recipe()
    record = run.read_run()
    prompting = record.data.get("prompting") or {}
    inherited = {"max_length": record.data["max_length"], "eval_size": 0, "model_name_or_path": str(run.final)}
    inherited |= {key: settings.get(key) for key in ("train_on", "objective")}
    inherited |= {key: prompting.get(key) for key in ("system_prompt", "chat_template_kwargs")}
    if not keys.keys() & {"columns", "dataset_format"}:
        inherited |= {key: prompting.get(key) for key in ("prompt_template", "answer_template")}
        inherited["columns"] = settings.get("columns")
    stored = as_written({key: value for key, value in inherited.items() if value not in (None, {})})
    recipe = resolve_recipe([Layer("command line", None, stored | keys)])
    length = min(filter(None, [recipe.data.max_length, context_length(load_config(model_arguments(run)))]))
    sources: dict[str, Any] = {}
    vocabulary = len(tokenizer)
    for source in recipe.data.sources:
        own = replace(recipe.data, dataset=replace(source, weight=1.0), train_subset=subset)
        data = prepare_data(
            own, tokenizer, max_length=length, seed=recipe.data_seed, cache_dir=settings.get("cache_dir"), to_score=True
        )
        if len(tokenizer) > vocabulary:
            raise UserError(
                f"{source.path} holds conversations, and {run.path} was trained without a chat template. "
                "Score it on plain text."
            )
        for note in data.summary.notes:
            say(note)
        name = data.summary.sources[0].name
        sources[f"{name} ({len(sources) + 1})" if name in sources else name] = data
    return sources


def _arguments(run: OutputFolder) -> Any:
    """The run's precision, where this machine has it. It decides how a frozen base is held; scoring is in fp32."""
    device = find_device({})
    precision = run.read_run().hardware["precision"]
    native = {precision: True} if precision in map(NAMES.get, native_dtypes(device)) else {}
    seed = run.read_recipe().get("seed", 42)
    return TrainingArguments(output_dir=str(run.path), use_cpu=device.type == "cpu", seed=seed, **native)


def _as_saved(model: Any, run: OutputFolder) -> Any:
    """On a 16-bit base, PEFT rounds the whole modules, token rows and biases that an adapter has trained."""
    if isinstance(model, PeftModel):
        saved = {tensor.data_ptr() for tensor in get_peft_model_state_dict(model, save_embedding_layers=False).values()}
        hold_in_fp32(model, lambda parameter: parameter.data_ptr() in saved)
        set_peft_model_state_dict(model, load_peft_weights(str(run.final), "cpu"))
    return model


def _means(losses: list[Any]) -> dict[str, Any]:
    """Over the tokens that training would train."""
    loss, tokens = mean_loss(losses), sum(each.labelled for each in losses)
    perplexity, accuracy = torch.tensor(loss).exp().item(), sum(each.correct for each in losses) / tokens
    return {"examples": len(losses), "tokens": tokens, "loss": loss, "perplexity": perplexity, "accuracy": accuracy}


def _answered(exam: Exam, replies: list[Reply], scores: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"source": question.source, "prompt": exam.tokenizer.decode(question.ids), "reference": question.reference}
        | {"prediction": replies[i].text, "score": scores["trained"]["marks"][i]}
        | {"base_score": scores["base"]["marks"][i]}
        for i, question in enumerate(exam.questions)
    ]


def _show(found: dict[str, Any]) -> None:
    lines = [["Data", "Model", "Loss", "Perplexity", "Token accuracy"]]
    for name, own in found.items():
        size = "{examples:,} example{s}, {tokens:,} tokens".format(**own["base"], s="s" * (own["base"]["examples"] > 1))
        for about, which in ((name, "base"), (size, "trained")):
            lines.append([about, which, *"{loss:.3f} {perplexity:,.2f} {accuracy:.1%}".format(**own[which]).split()])
    print_table(lines)
    for name, own in found.items():
        for table in tables(own["scores"]) if own["scores"] else ():
            print()
            print_table(table)
        score = [score_line(own["scores"])] if own["scores"] else []
        print(printable("\n".join([f"\n{name}", *score, own["verdict"]["summary"], *own["verdict"]["advice"]])))
