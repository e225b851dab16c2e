"""From ModelArguments to a model that is ready to train: load, quantize, extend the vocabulary, attach an adapter."""

from hf_ext.model.load import empty_model, load_model
from hf_ext.model.precision import choose_precision
from hf_ext.model.pretrained import context_length, load_config, load_tokenizer

__all__ = ["choose_precision", "context_length", "empty_model", "load_config", "load_model", "load_tokenizer"]
