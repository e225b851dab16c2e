"""Callbacks that each work alone on an unmodified Trainer."""

from hf_ext.callbacks.hub_push import HubPushCallback
from hf_ext.callbacks.min_lr import MinLRCallback
from hf_ext.callbacks.neftune import NEFTuneCallback
from hf_ext.callbacks.save_peft import SavePeftModelCallback

__all__ = ["HubPushCallback", "MinLRCallback", "NEFTuneCallback", "SavePeftModelCallback"]
