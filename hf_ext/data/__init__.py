"""From the user's files to token ids and labels: read, shape, tokenize, cache, split and mix.

`hf_ext.data.order` (StepBatches, collate) is imported by its own name, since it alone needs torch.
"""

from hf_ext.data.prepare import PreparedData, dump_examples, prepare_data
from hf_ext.data.prompting import Prompting
from hf_ext.data.summary import DataSummary, Lengths, SourceSummary

__all__ = ["DataSummary", "Lengths", "PreparedData", "Prompting", "SourceSummary", "dump_examples", "prepare_data"]
