"""What preparation found in the data, in a form that `dataclasses.asdict` turns into JSON."""

from dataclasses import dataclass, field

from hf_ext.data.prompting import Prompting


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """Tokens in an example."""

    shortest: int
    median: int
    p99: int
    longest: int
    histogram: list[tuple[int, int]]  # (longest length in the bin, examples); equal bins, the first starting at 1


@dataclass(frozen=True, kw_only=True)
class SourceSummary:
    """One entry of `dataset` or `eval_dataset`. Of a stream, only the first rows are counted."""

    name: str
    shape: str
    weight: float
    rows: int  # as read, before any subset
    examples: int  # trained on in one epoch, after subsets and weights
    eval_examples: int
    tokens: int  # in `examples`
    trained_tokens: int
    undesirable: int = 0  # the examples that kto takes as bad
    cut: int  # rows that were longer than max_length and lost their end
    dropped: int  # rows with nothing to train on
    dropped_at: list[str]  # the first few of those, such as "train.jsonl line 7"
    duplicates: int  # rows with the content of an earlier row; they are kept
    reasoning_removed: int  # earlier answers whose reasoning the template leaves out


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    sources: list[SourceSummary]
    template: str | None  # where the chat template came from; None when no row is a conversation
    max_length: int
    streaming: bool
    examples: int
    eval_examples: int
    tokens: int
    trained_tokens: int
    lengths: Lengths
    eval_overlap: int  # rows of an explicit eval_dataset that are training rows too
    prompting: Prompting | None = None  # None when no training row is a conversation, and in format 1
    labels: list[str] | None = None  # the distinct training answers, the commonest first, if they are labels
    held_out: list[str] = field(default_factory=list)  # a hash of the content of each row held out of `dataset`
    began_in_format_1: bool = False  # so it keeps the order of its rows, as format1.py describes
    stream_head: str | None = None  # a hash of the settings and of the rows that were read at the start
    stream_stamp: str | None = None  # changes when one of a stream's files is written to or replaced
    notes: list[str] = field(default_factory=list)  # one line for each thing cut, dropped or assumed; show them all

    @property
    def trained_share(self) -> float:
        return self.trained_tokens / self.tokens
