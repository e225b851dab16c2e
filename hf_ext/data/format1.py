"""Open the data of a run in format 1, which recorded no held-out rows. They are drawn again as it drew them.

Such a run also draws a weighted source's rows once for all epochs.
"""

import numpy as np

from hf_ext.data import mix
from hf_ext.data.summary import DataSummary
from hf_ext.outputs.folder import OutputFolder, RunRecord
from hf_ext.system.errors import UserError


def held_out_keys(folder: OutputFolder, sources: list[np.ndarray]) -> np.ndarray:
    """Rows without a duplicate came first, and a duplicated one took its copies with it."""
    settings = folder.read_recipe()
    seed = settings.get("data_seed", settings.get("seed", 42))
    counted = [source["rows"] for source in folder.read_run().data["sources"]]
    if settings.get("eval_dataset") or counted != [len(rows) for rows in sources]:
        return np.empty(0, np.uint64)
    fraction = 1 if settings.get("streaming") else settings.get("data_fraction", 1)
    kept = [rows["key"][mix.fraction_of(len(rows), fraction, seed)] for rows in sources]
    kept = [keys[keys != 0] for keys in kept]
    count = mix.held_out_count(sum(map(len, kept)), settings.get("eval_size"))
    distinct, copies = np.unique(np.concatenate(kept), return_counts=True)
    held = []
    for keys, share in zip(kept, mix.shares(count, [len(keys) for keys in kept]), strict=True):
        own, own_copies = np.unique(keys, return_counts=True)
        order = np.lexsort((mix.scrambled(own, seed), copies[np.searchsorted(distinct, own)] > 1))
        wanted = np.searchsorted(own_copies[order].cumsum(), share) + 1 if share else 0
        held.append(own[order[: min(wanted, len(own) - 1)]])
    return np.concatenate(held)


def is_read_as_then(record: RunRecord, summary: DataSummary, template: str | None) -> bool:
    """Whether files with a run's fingerprint still give its examples. The fingerprint is not of the tokens."""
    dated = "strftime_now" in str(template)  # Its tokens change from day to day.
    counts = ("examples", "eval_examples") if dated else ("examples", "eval_examples", "tokens", "trained_tokens")
    return record.format_version > 1 or all(record.data[count] == getattr(summary, count) for count in counts)


def refusal(folder: OutputFolder, cause: object = "") -> UserError:
    return UserError(
        f"{folder.path} was begun by hf_ext 0.1.0, and its data no longer gives the examples that it trained on. "
        "Either the files have changed, or they were read wrongly then: CHANGELOG.md lists such files. It cannot go "
        f"on, and its checkpoints and models stay. For a new run, choose another output_dir. {cause}".strip()
    )
