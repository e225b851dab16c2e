"""Whether DPO, KTO and GRPO learn: `python benchmarks/learning.py [dpo] [kto] [grpo]`.

The task is to say which of two words is of a given kind. Every word is as often wrong as right, and as often first as
second, so no word or place gives the answer away. No held-out prompt is among the training ones.
"""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path

import hf_ext

KINDS = {
    "an animal": "dog cat horse cow lion rabbit sheep tiger",
    "a fruit": "apple banana lemon peach cherry grape mango pear",
    "a colour": "red blue green yellow purple black white brown",
    "a country": "France Japan Italy Brazil Canada Egypt India Spain",
    "a tool": "hammer chisel drill wrench shovel axe pliers screwdriver",
    "a vehicle": "car bus truck train bicycle boat tram van",
}
WORD = re.compile(rf"\b({'|'.join(' '.join(KINDS.values()).split())})\b", re.IGNORECASE)
HELD_OUT = 240
TRAINED = {"dpo": 480, "kto": 640, "grpo": 480}  # rows


def puzzles(count, seed):
    """Distinct prompts, each with the right answer and the wrong one."""
    rng, found = random.Random(seed), {}
    while len(found) < count:
        kind, _ = kinds = rng.sample(list(KINDS), 2)
        words = [rng.choice(KINDS[each].split()) for each in kinds]
        prompt = f"Which is {kind}: {' or '.join(rng.sample(words, 2))}?"
        found[prompt] = [f"The {kind.split()[1]} is {word}." for word in words]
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


def names_the_right_word_alone(completions, answer, **_):
    named = [{word.lower() for word in WORD.findall(completion)} for completion in completions]
    return [float(words == {WORD.findall(right)[0].lower()}) for words, right in zip(named, answer, strict=True)]


def learn(objective, model, seed, folder):
    drawn = puzzles(HELD_OUT + TRAINED[objective], seed)
    keys = {"scorer": names_the_right_word_alone, "max_completion_length": 8} if objective == "grpo" else {}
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
