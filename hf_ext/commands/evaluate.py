"""`hf-ext eval`: a trained model's score, loss, perplexity and token accuracy beside its base's."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import torch
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

from hf_ext.answers.exam import Exam, Reply, Scorer, load_scorer
from hf_ext.answers.held_out import held_out_data
from hf_ext.answers.ranking import as_losses, ranking_scores
from hf_ext.answers.results import results
from hf_ext.answers.scorers import SCORERS
from hf_ext.commands.label import table_output
from hf_ext.commands.terminal import print_table
from hf_ext.data.prepare import prepare_data
from hf_ext.data.whole_steps import trl_rows
from hf_ext.engines.devices import find_device
from hf_ext.model.adapters import hold_in_fp32
from hf_ext.model.build import load_model
from hf_ext.model.precision import NAMES, native_dtypes
from hf_ext.model.pretrained import context_length, load_config, load_tokenizer
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.named import replacing_named
from hf_ext.outputs.tables import table_bytes
from hf_ext.outputs.trained import load_trained, model_arguments, require_same_base, saved_tokenizer
from hf_ext.recipe.load import resolve_recipe
from hf_ext.recipe.objectives import SFT, objective_named
from hf_ext.recipe.reading import Layer
from hf_ext.recipe.values import as_written, scorer_named
from hf_ext.report.verdict import judge, row_losses, score_line, tables
from hf_ext.step.fast_step import mean_loss
from hf_ext.system.console import printable, say
from hf_ext.system.errors import UserError
from hf_ext.system.heap import release_memory
from hf_ext.trainer import Trainer, TrainingArguments

COLUMNS = {"loss": ("Loss", ".3f"), "perplexity": ("Perplexity", ",.2f"), "accuracy": ("Token accuracy", ".1%")}


def evaluate(
    run: OutputFolder, as_json: bool, eval_subset: int | None, scorer: str | None, output: Path | None, **data_keys: Any
) -> None:
    data_keys = {key: value for key, value in data_keys.items() if value is not None}
    settings, start = run.read_recipe(), model_arguments(run)
    objective = objective_named(settings.get("objective"))
    if objective.ranks and scorer and data_keys:  # A scorer needs no bad answers.
        objective, data_keys["objective"] = SFT, "sft"
    start = start if objective.ranks else replace(start, adapter_name_or_path=None)
    if data_keys and "dataset" not in data_keys:
        raise UserError(f"--{min(data_keys)} describes new data, so it needs --dataset.")
    require_same_base(run)
    tokenizer = saved_tokenizer(run.final, start)
    own = load_tokenizer(start, trained=True)
    tokenizer.eos_token = own.eos_token  # Texts end as they did in training; final/ has the end of a turn as EOS.
    if output:
        output = table_output(run, output, data_keys)
    chosen, labels = _scorer(run, scorer), run.read_run().data.get("labels")
    if objective.samples and not chosen and (rewarded := run.read_metrics().get("scorer")) in SCORERS:
        chosen = rewarded
    if data_keys:
        prepared = _new_data(run, tokenizer, eval_subset, data_keys)
    elif held_out := held_out_data(run):
        prepared, labels = {"held out": held_out}, held_out.summary.labels
    else:
        raise UserError(f"{run.path} has no held-out rows to score. Name some data with --dataset.")
    exams, examples = {}, {}
    for name, data in prepared.items():
        rows = data.train if data_keys else datasets.concatenate_datasets([*data.eval.values()])
        rows = rows.take(min(eval_subset or len(rows), len(rows)))
        data = replace(data, summary=replace(data.summary, labels=labels))
        asks = chosen or output or not objective.ranks
        questions = data.questions.read(columns=callable(chosen))[:eval_subset] if asks else []
        if not questions and (scorer or output):
            raise UserError(f"No row of {name} is a prompt with a whole answer. Leave out --scorer and --output.")
        if 0 < len(questions) < len(rows) and not objective.ranks:
            say(
                f"{name}: {len(rows) - len(questions):,} examples have no score, being plain text or cut at max_length."
            )
        examples[name] = trl_rows(rows, objective, seed=0) if objective.ranks else rows
        exam = Exam.of(data, questions, tokenizer, chosen)
        exams[name] = replace(exam, limit=settings.get("max_completion_length", exam.limit))

    args, most, replies, figures = _arguments(run), settings.get("max_memory_MB"), {}, {}
    losses: dict[str, Any] = {which: {name: [] for name in exams} for which in ("base", "trained")}
    for which in ("trained", "base"):  # One at a time.
        model = load_trained(run)[0] if which == "trained" else load_model(start, tokenizer, args).eval()
        # The base is held as for training, with some of its weights in fp32.
        mixed = which == "base" and (args.bf16 or args.fp16)
        with torch.autocast(args.device.type, torch.float16 if args.fp16 else torch.bfloat16, enabled=mixed):
            replies[which] = {name: exam.ask(model, max_memory_MB=most) for name, exam in exams.items()}
        model = _as_saved(model, run) if which == "trained" else model
        if objective is SFT:
            losses[which] = {
                name: Trainer(model=model, args=args).example_losses(rows) for name, rows in examples.items()
            }
        elif objective.ranks and which == "trained":
            from hf_ext.commands.preferences import preference_figures  # TRL takes seconds to import.

            figures = preference_figures(run, model, tokenizer, args, examples)
            losses = {m: {name: as_losses(rows) for name, rows in own.items()} for m, own in figures.items()}
        del model
        release_memory()

    found, answered = {}, []
    for name, exam in exams.items():
        own = {which: replies[which][name] for which in ("base", "trained")}
        scores = results(exam, labels, own) if exam.questions else {}
        answered += _answered(exam, own["trained"], scores)
        if figures and not chosen:
            scores = ranking_scores(examples[name], figures["trained"][name])
        verdict = judge(scores, *(row_losses(losses[which][name]) for which in own))
        found[name] = {
            m: {"examples": len(examples[name]), **_means(losses[m][name], objective is SFT)}
            | {"score": scores[m]["score"] if scores else None}
            for m in own
        }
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


def _means(losses: list[Any], of_tokens: bool) -> dict[str, Any]:
    """Over the tokens that training would train, or else over the rows."""
    if not of_tokens:
        return {"loss": mean_loss(losses)} if losses else {}
    loss, tokens = mean_loss(losses), sum(each.labelled for each in losses)
    perplexity, accuracy = torch.tensor(loss).exp().item(), sum(each.correct for each in losses) / tokens
    return {"tokens": tokens, "loss": loss, "perplexity": perplexity, "accuracy": accuracy}


def _answered(exam: Exam, replies: list[Reply], scores: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"source": question.source, "prompt": exam.tokenizer.decode(question.ids), "reference": question.reference}
        | {"prediction": replies[i].text, "score": scores["trained"]["marks"][i]}
        | {"base_score": scores["base"]["marks"][i]}
        for i, question in enumerate(exam.questions)
    ]


def _show(found: dict[str, Any]) -> None:
    shown = {key: form for key, form in COLUMNS.items() if all(key in own["base"] for own in found.values())}
    lines = [["Data", "Model", *(title for title, _ in shown.values())]]
    for name, own in found.items():
        size = f"{(count := own['base']['examples']):,} example{'s' * (count > 1)}"
        size += f", {own['base']['tokens']:,} tokens" if "tokens" in own["base"] else ""
        for about, which in ((name, "base"), (size, "trained")):
            lines.append([about, which, *(format(own[which][key], form) for key, (_, form) in shown.items())])
    if shown:
        print_table(lines)
    for name, own in found.items():
        for table in tables(own["scores"]) if own["scores"] else ():
            print()
            print_table(table)
        score = [score_line(own["scores"])] if own["scores"] else []
        print(printable("\n".join([f"\n{name}", *score, own["verdict"]["summary"], *own["verdict"]["advice"]])))
