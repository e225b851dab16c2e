"""From ModelArguments to a model that is ready to train: load, quantize, extend the vocabulary, attach an adapter."""
