"""Devices and processes: launchers, DDP, FSDP2 and DeepSpeed."""

from hf_ext.engines.configs import deepspeed_file

__all__ = ["deepspeed_file"]
