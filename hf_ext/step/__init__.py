"""One optimizer step without padding. This package knows tensors and modules, and nothing of recipes."""
