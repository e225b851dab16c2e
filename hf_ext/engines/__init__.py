"""Devices and processes: launchers, DDP, FSDP2 and DeepSpeed."""

from hf_ext.engines.devices import (
    adapt_to_launcher,
    borrowed_ranks,
    describe_devices,
    engine_name,
    find_device,
    join_ranks,
    leave_ranks,
)
from hf_ext.engines.relaunch import relaunch_if_needed, say_if_gpus_are_idle
from hf_ext.engines.settings import examples_per_step, machine_settings, optimizer_override, settle_settings
from hf_ext.engines.zero import deepspeed_file

__all__ = [
    "adapt_to_launcher",
    "borrowed_ranks",
    "deepspeed_file",
    "describe_devices",
    "engine_name",
    "examples_per_step",
    "find_device",
    "join_ranks",
    "leave_ranks",
    "machine_settings",
    "optimizer_override",
    "relaunch_if_needed",
    "say_if_gpus_are_idle",
    "settle_settings",
]
