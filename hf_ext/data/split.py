"""Which rows are held out: a fair sample of the distinct prompts, or the rows that an earlier run held out."""

from typing import Any

import numpy as np

from hf_ext.data import format1, mix
from hf_ext.outputs.folder import OutputFolder

ROWS_FOR_EACH_LABEL = 5  # Answers count as labels when each has this many prompts on average.


class EarlierSplit:
    """The held-out rows of a stored run. With `own` this is that very run, and not one that goes on from its model."""

    def __init__(self, folder: OutputFolder, own: bool = True) -> None:
        self.folder, self.own, self.record = folder, own, folder.read_run()
        self.is_format1 = self.record.format_version == 1 or self.record.data["began_in_format_1"]
        self.keeps_format1_order = own and self.is_format1

    def keys(self, sources: list[np.ndarray]) -> np.ndarray:
        """Their hashes, given the rows of each training source."""
        if self.record.format_version == 1:
            return format1.held_out_keys(self.folder, sources)
        return np.array([int(key, 16) for key in self.record.data["held_out"]], np.uint64)


def prompts_of(sources: list[np.ndarray], count: int) -> list[np.ndarray]:
    """For each row, a hash that it shares with the rows that must be on its side of the split.

    That is its first prompt. Chats with an opening too common to hold out, such as "Hi", go by their last prompt.
    Rows that all have the same prompt, such as "Write a poem", can only go by their content.
    """
    rows = np.concatenate(sources)
    first = np.where(rows["prompt_key"] != 0, rows["prompt_key"], rows["key"])
    _, group, sizes = np.unique(first, return_inverse=True, return_counts=True)
    common = (sizes[group] > max(count // 4, 16)) & (rows["context_key"] != 0)
    prompts = np.where(common, rows["context_key"], first)
    return np.split(
        prompts if (prompts != prompts[0]).any() else rows["key"], np.cumsum([len(each) for each in sources])[:-1]
    )


def draw(prompts: list[np.ndarray], answers: list[np.ndarray], count: int, seed: int) -> np.ndarray:
    """Prompts with about `count` rows in all. Each source has its share, and within one, each label."""
    prompt, answer = np.concatenate(prompts), np.concatenate(answers)
    source = np.repeat(np.arange(len(prompts), dtype=np.uint64), [len(each) for each in prompts])
    # A prompt that has several sources or labels counts for one of them, by lot.
    lots = np.argsort(mix.scrambled((prompt ^ answer) + source, seed))
    distinct, first, sizes = np.unique(prompt[lots], return_index=True, return_counts=True)
    source, answer = source[lots[first]], answer[lots[first]]
    # One prompt with very many rows would be most of the sample.
    usable = sizes <= min(2 * count, max(count // 4, 2 * np.median(sizes)))
    order = np.argsort(mix.scrambled(distinct, seed))
    own = [order[source[order] == number] for number in range(len(prompts))]
    held = [np.empty(0, np.int64)]
    for groups, share in zip(own, mix.shares(count, [int(sizes[groups].sum()) for groups in own]), strict=True):
        taken, seen, total = 0, 0, sizes[groups].sum()
        for label in _by_label(groups, answer[groups]):
            seen += sizes[label].sum()
            wanted = share * seen / total - taken
            label = label[usable[label]][: len(label) - 1]  # Each source and label keeps a prompt to train on.
            label = label[sizes[label].cumsum() - sizes[label] / 2 <= wanted]
            held.append(label)
            taken += sizes[label].sum()
    if not any(map(len, held)) and sizes.min() * 5 <= len(prompt):  # Somewhat too many rows are better than none.
        held.append(order[[sizes[order].argmin()]])
    return distinct[np.concatenate(held)]


def _by_label(groups: np.ndarray, answers: np.ndarray) -> list[Any]:
    """The groups of each label, the rarest first and in their order. All together, if the answers are not labels."""
    labels, counts = np.unique(answers, return_counts=True)
    if len(labels) * ROWS_FOR_EACH_LABEL > len(groups):
        return [groups] if len(groups) else []
    return sorted(np.split(groups[np.argsort(answers, kind="stable")], counts.cumsum()[:-1]), key=len)
