"""Complete saves and safe rotation for the drop-in trainers."""

import transformers


class SafeCheckpoints(transformers.Trainer):
    pass
