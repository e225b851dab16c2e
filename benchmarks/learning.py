"""Whether DPO, KTO and GRPO learn: `python benchmarks/learning.py [dpo] [kto] [grpo]`.

The task is to say who has a thing, from three such facts. Every name is as often wrong as right and the facts come in
any order, so no word or place gives the answer away. No held-out prompt is among the training ones.
"""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path

import hf_ext

NAMES = ["Ann", "Bob", "Carl", "Dora", "Emma", "Fred", "Grace", "Hugo", "Ida", "Jack", "Kate", "Leo"]
THINGS = ["key", "lamp", "map", "coin", "book", "hat", "drum", "rope", "cup", "pen", "ball", "kite"]
HELD_OUT = 240
TRAINED = {"dpo": 480, "kto": 640, "grpo": 200}  # rows


def puzzles(count, seed):
    """Distinct prompts, each with the right name and a wrong one from its facts."""
    rng, found = random.Random(seed), {}
    while len(found) < count:
        names, things, (right, wrong) = rng.sample(NAMES, 3), rng.sample(THINGS, 3), rng.sample(range(3), 2)
        facts = " ".join(f"{name} has the {thing}." for name, thing in zip(names, things, strict=True))
        found[f"{facts} Who has the {things[right]}?"] = names[right], names[wrong]
    return [(prompt, *answers) for prompt, answers in found.items()]


def rows_for(objective, drawn, held_out):
    if objective == "dpo":
        return [{"prompt": prompt, "chosen": right, "rejected": wrong} for prompt, right, wrong in drawn]
    if objective == "grpo":
        return [{"prompt": prompt, "answer": right} for prompt, right, _ in drawn]
    # KTO trains on one answer to each prompt. It is scored on both.
    return [
        {"prompt": prompt, "completion": right if good else wrong, "label": good}
        for number, (prompt, right, wrong) in enumerate(drawn)
        for good in ((True, False) if held_out else (number % 2 == 0,))
    ]


def first_name_is_right(completions, answer, **_):
    named = [re.findall("|".join(NAMES), completion)[:1] for completion in completions]
    return [float(names == [right]) for names, right in zip(named, answer, strict=True)]


def learn(objective, model, seed, folder):
    drawn = puzzles(HELD_OUT + TRAINED[objective], seed)
    keys = {"scorer": first_name_is_right, "max_completion_length": 6} if objective == "grpo" else {}
    run = hf_ext.train(
        model_name_or_path=model,
        objective=objective,
        dataset=rows_for(objective, drawn[HELD_OUT:], held_out=False),
        eval_dataset=rows_for(objective, drawn[:HELD_OUT], held_out=True),
        seed=seed,
        output_dir=folder,
        **keys,
    )
    scores = json.loads((run.folder / "samples.json").read_text())["scores"]
    before, after, (low, high) = scores["base"]["score"], scores["trained"]["score"], scores["trained"]["interval"]
    return (
        f"{objective}: {before:.1%} before, {after:.1%} after (95% interval {low:.1%} to {high:.1%}) on "
        f"{scores['trained']['rows']} held-out prompts; {run.metrics['steps']} steps in "
        f"{run.metrics['train_runtime']:.0f} s. {'It learned' if low > before else 'It did not clearly learn'}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="*", default=list(TRAINED))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for name in given.objectives:
        with tempfile.TemporaryDirectory() as scratch:
            print(learn(name, given.model, given.seed, Path(scratch, name)), flush=True)
