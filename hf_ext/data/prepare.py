"""A recipe's data settings in, training and evaluation examples out."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from hf_ext.data.cache import cache_root, cached_tokens, code_version, tokens_in_memory
from hf_ext.data.encode import Encoded, Encoder
from hf_ext.data.feed import Feed
from hf_ext.data.prompting import in_common
from hf_ext.data.questions import Questions
from hf_ext.data.read.choice import shown_name
from hf_ext.data.read.sources import find_files
from hf_ext.data.selection import Epochs, Selection, check_enough_left, select, summarize
from hf_ext.data.split import EarlierSplit
from hf_ext.data.stream import Stream
from hf_ext.data.summary import DataSummary
from hf_ext.data.templates import install_template
from hf_ext.data.workers import default_processes
from hf_ext.recipe.fields import DataArguments
from hf_ext.recipe.objectives import SFT, objective_named
from hf_ext.system.digest import key_of
from hf_ext.system.errors import RunError, UserError

STREAM_HEAD = 2000  # the rows of a stream that are read at the start, for the summary and the held-out set


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    """Rows hold `input_ids`, `labels` (unshifted; -100 where nothing is trained) and `length`.

    All but a stream's also hold `desirable` and `rejected`, as in Encoded.
    """

    train: Any  # a datasets.Dataset in source order; with `streaming`, a Stream: iterable, without a length
    epochs: Epochs | None  # gives `train` for epoch 0, and the examples of each later one; None for a stream
    eval: dict[str, Any]  # a datasets.Dataset for each source's name; empty when nothing is held out
    questions: Questions  # of `eval`; with `to_score`, of `train`
    prompts: Questions  # of all rows that an epoch may train on
    fingerprint: str  # changes when the data, the tokenizer or a setting changes the examples
    summary: DataSummary
    stop_token_ids: list[int]  # the tokens that end a trained answer
    trained_special_ids: list[int]  # the special tokens in the training examples, the template's among them


def prepare_data(
    data: DataArguments,
    tokenizer: Any,
    *,
    max_length: int,
    seed: int,
    cache_dir: str | None,
    to_score: bool = False,
    earlier: EarlierSplit | None = None,
) -> PreparedData:
    """Install the chosen template on `tokenizer`, and tokenize. Every process may call this; it uses no collective.

    With `to_score`, a source in `dataset` that has splits gives the one that `eval_dataset` would take.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"{type(tokenizer).__name__} cannot say which characters a token covers. "
            "Set tokenizer_name_or_path to a version that has a tokenizer.json."
        )
    notes: list[str] = []
    root = cache_root(cache_dir)
    feeds = _open(data, to_score, cache_dir, root, notes)
    chats = [feed.shape.is_chat for feed in feeds]
    template = install_template(tokenizer, data.chat_template, notes) if any(chats) or data.chat_template else None
    for feed in (feed for feed in feeds if not feed.shape.is_chat):
        # All of a text is trained, so "all" holds for it. A tokenized row brings its own labels.
        if data.train_on != "answers" and (feed.shape.name, data.train_on) != ("text", "all"):
            notes.append(f"{feed.name}: train_on {data.train_on} does not apply to {feed.shape.name} rows.")
        if data.system_prompt:
            notes.append(f"{feed.name}: system_prompt does not apply to {feed.shape.name} rows.")
    processes = data.dataset_num_proc or (1 if data.streaming else default_processes())
    encoder = Encoder(tokenizer, max_length, data.train_on, processes, data.streaming, objective_named(data.objective))
    settings = key_of(encoder.settings)

    parts = [_tokenize(feed, data, encoder, root, settings) for feed in feeds]
    for part in parts:
        check_enough_left(part, max_length)
    held_out = select(parts, data, seed, earlier, notes)
    training = [part for part in parts if not part.feed.for_eval]

    summary = summarize(parts, template, max_length, data.streaming, notes)
    if shared := [part.tokens.findings.shared for part in training if part.tokens.findings.shared is not None]:
        first = next(part.feed for part in training if part.feed.shape.is_chat)
        summary = replace(summary, prompting=first.prompting(reduce(in_common, shared), encoder.separator))
    trained = Questions(training, [np.unique(part.train_rows) for part in training], tokenizer)
    if encoder.objective is SFT:  # No other teaches a model to answer with the label alone.
        summary = replace(summary, labels=trained.labels())
    fingerprint = _fingerprint(parts, [[file.identity for file in feed.files] for feed in feeds], data, settings)
    recorded = [f"{key:x}" for key in held_out.keys.tolist()]
    summary = replace(summary, held_out=recorded, began_in_format_1=bool(earlier and earlier.keeps_format1_order))
    epochs = None if data.streaming else Epochs(training, fingerprint, seed)
    if epochs is None:
        heads = [xxhash.xxh3_64_hexdigest(part.tokens.rows["mark"].tobytes()) for part in parts]
        stamp = key_of([[(file.identity, file.stamp) for file in feed.files] for feed in feeds])
        summary = replace(summary, stream_head=_fingerprint(parts, heads, data, settings), stream_stamp=stamp)
        feeds = [part.feed for part in training]
        left_out = set(np.concatenate(held_out).tolist())
        train: Any = Stream(feeds, encoder, left_out, data.data_fraction, data.train_subset, seed)
    else:
        train = epochs(0)

    special_ids = sorted({token for part in training for token in part.tokens.findings.special_ids})
    stops = {encoder.added.get(stop) for part in training for stop in part.tokens.findings.stops}
    if any(part.feed.shape.name == "tokenized" for part in training) and tokenizer.eos_token_id in special_ids:
        stops.add(tokenizer.eos_token_id)
    return PreparedData(
        train=train,
        epochs=epochs,
        eval={part.feed.name: part.dataset_of(part.eval_rows) for part in parts if len(part.eval_rows)},
        questions=trained if to_score else Questions(parts, [part.eval_rows for part in parts], tokenizer),
        prompts=Questions(training, [part.pool for part in training], tokenizer),
        fingerprint=fingerprint,
        summary=summary,
        stop_token_ids=sorted(stop for stop in stops if stop is not None),
        trained_special_ids=special_ids,
    )


def dump_examples(prepared: PreparedData, path: str | Path) -> int:
    """Write each training example as a JSON line, in source order, and return how many there are."""
    count, marked = 0, any(source.undesirable for source in prepared.summary.sources)
    with open(path, "w") as file:
        for row in prepared.train:
            keys = ["input_ids", "labels", *["rejected"] * bool(row.get("rejected")), *["desirable"] * marked]
            file.write(json.dumps({key: np.asarray(row[key]).tolist() for key in keys}) + "\n")
            count += 1
    return count


def _fingerprint(parts: list[Selection], contents: list[Any], data: DataArguments, settings: str) -> str:
    """Made from the inputs and not the tokens: some templates write today's date, and a run must resume tomorrow."""
    sources = [
        [
            content,
            [*part.feed.identity, part.feed.source.weight],
            [xxhash.xxh3_64_hexdigest(rows.tobytes()) for rows in (part.train_rows, part.eval_rows)],
        ]
        for part, content in zip(parts, contents, strict=True)
    ]
    return key_of(settings, sources, data.streaming, data.data_fraction, data.train_subset)


def _open(data: DataArguments, to_score: bool, cache_dir: str | None, root: Path, notes: list[str]) -> list[Feed]:
    feeds: list[Feed] = []
    for for_eval, sources in ((False, data.sources), (True, data.eval_sources)):
        for source in sources:
            if for_eval and source.weight != 1:
                raise UserError(f'{source.path}: "weight" has no meaning in eval_dataset. Remove it.')
            # A name labels a metric, so it is short, and unlike the others.
            stem = shown_name("-".join(filter(None, [Path(source.path).name or "data", source.name, source.split])))
            names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
            name = next(name for name in names if all(feed.name != name for feed in feeds))
            try:
                files = find_files(
                    source,
                    for_eval=for_eval or to_score,
                    streaming=data.streaming,
                    cache_dir=cache_dir,
                    root=root,
                    notes=notes,
                )
            except OSError as error:
                raise UserError(f"Cannot read {error.filename or source.path}: {error.strerror}.") from None
            feeds.append(Feed(name, source, files, for_eval, data))
    return feeds


def _tokenize(feed: Feed, data: DataArguments, encoder: Encoder, root: Path, settings: str) -> Selection:
    limit = None
    if data.streaming:
        limit = data.eval_subset if feed.for_eval else max(STREAM_HEAD, 2 * int(data.eval_size or 0))

    def fill(notes: list[str]) -> Iterator[list[Encoded]]:
        count = 0
        with tqdm(desc=f"Tokenizing {feed.name}", unit=" rows", delay=2, leave=False, disable=None) as bar:
            for chunk in encoder.encode_all(itertools.islice(feed.rows(notes), limit), feed.shape):
                yield chunk
                bar.update(len(chunk))
                count += len(chunk)
                if limit and count >= limit:  # One piece of a text file is many rows.
                    return

    # Pythia's runs of spaces are added tokens too.
    special_ids = [number for token, number in encoder.added.items() if token.strip()]
    if data.streaming:
        return Selection(feed, tokens_in_memory(fill, special_ids))
    files = [(file.name, file.identity) for file in feed.files]
    key = key_of(code_version(), settings, files, asdict(replace(feed.source, weight=1)), feed.identity)
    try:
        return Selection(feed, cached_tokens(root / key, fill, special_ids))
    except OSError as error:
        raise RunError(f'Cannot write the token cache in {root}: {error}. Make room, or set "cache_dir".') from None
