"""This process's device, and the process group."""

import io
import itertools
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hf_ext.engines.configs import deepspeed_file
from hf_ext.engines.relaunch import refuse_lone_ranks
from hf_ext.system.errors import UserError
from hf_ext.system.launcher import is_launched, own_rank, rank_count
from hf_ext.system.network import LONGEST_PREPARATION, meeting_store, name_gloo_interface
from hf_ext.system.ranks import end_group, gather

_groups = itertools.count()  # A script may train twice, and its second group must not find the keys of the first.


def find_device(training: Mapping[str, Any]) -> torch.device:
    """The device that this process trains on, given a recipe's `training` settings."""
    on_cpu = training.get("use_cpu") or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    accelerator = None if on_cpu else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (accelerator.type == "mps" and is_launched()):
        return torch.device("cpu")
    index, count = max(0, int(os.environ.get("LOCAL_RANK", "0"))), torch.accelerator.device_count()
    if (ranks := max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))) > count:
        raise UserError(f"The launcher started {ranks} processes here, but there are {count} GPUs. Start one for each.")
    return torch.device(accelerator.type, index)


def join_ranks(training: Mapping[str, Any]) -> None:
    """Start the process group, if a launcher started this process and there is none yet.

    Call it after the data is prepared. `ddp_timeout` counts only once all ranks have got here.
    """
    refuse_lone_ranks()
    if not is_launched() or dist.is_initialized():
        return
    _name_local_ranks()
    device = find_device(training)
    backend = "gloo"
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
        backend = training.get("ddp_backend") or dist.get_default_backend_for_device(device)
        if training.get("fsdp") and backend != "gloo":
            # FSDP's offloaded shards and full state dicts are CPU tensors.
            backend = f"{device.type}:{backend},cpu:gloo"
    store, rank, ranks = dist.PrefixStore(f"group{next(_groups)}", meeting_store()), own_rank(), rank_count()
    store.set(f"prepared/{rank}", "yes")
    store.wait([f"prepared/{other}" for other in range(ranks)], LONGEST_PREPARATION)
    timeout = timedelta(seconds=training.get("ddp_timeout", 1800))
    store.set_timeout(timeout)
    name_gloo_interface(store, rank, ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)


def leave_ranks() -> None:
    """End the process group, once all ranks have got here."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@contextmanager
def borrowed_ranks() -> Iterator[None]:
    """In a user's process: a group of theirs is used and stays, and one that the block starts ends with it."""
    theirs, orderly = dist.is_initialized(), False
    if theirs and (dist.get_rank(), dist.get_world_size()) != (own_rank(), rank_count()):
        raise UserError(
            "RANK and WORLD_SIZE do not describe this process group. Start the script with torchrun, or set those "
            "two, LOCAL_RANK, MASTER_ADDR and MASTER_PORT."
        )
    try:
        yield
        orderly = True
    finally:
        if dist.is_initialized() and not theirs:
            end_group(orderly)
            if groups := sys.modules.get("deepspeed.utils.groups"):
                vars(groups)["_WORLD_GROUP"] = None  # Its copy of the group that has ended.


def adapt_to_launcher(args: Any) -> None:
    """For the start of `TrainingArguments.__post_init__`: resolve a bundled DeepSpeed name, and join CPU ranks.

    Without `use_cpu`, the ranks of a machine with no GPU would each train alone.
    """
    if isinstance(args.deepspeed, str):
        args.deepspeed = deepspeed_file(args.deepspeed)
    _name_local_ranks()
    if is_launched() and find_device({"use_cpu": args.use_cpu}).type == "cpu":
        args.use_cpu = True
        if args.deepspeed:
            _start_deepspeed_on_cpu(args.ddp_timeout)


def _name_local_ranks() -> None:
    """CPU ranks share out threads and memory by LOCAL_WORLD_SIZE, which the `deepspeed` command calls LOCAL_SIZE."""
    if is_launched() and "LOCAL_SIZE" in os.environ:
        os.environ.setdefault("LOCAL_WORLD_SIZE", os.environ["LOCAL_SIZE"])


def _start_deepspeed_on_cpu(timeout: int) -> None:
    """Accelerate starts DeepSpeed's communication on accelerators only, and ZeRO-3 needs it to load a model."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    if deepspeed.comm.is_initialized():
        return
    with redirect_stdout(io.StringIO()):  # Every rank would print that it has loaded an extension.
        deepspeed.init_distributed("gloo", timeout=timedelta(seconds=timeout), verbose=False)
    # DeepSpeed never removes its 67 MB of shared memory a rank. Once all ranks have mapped it, the name can go.
    dist.barrier()
    address = f"{os.getuid()}_{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}_{dist.get_rank()}"
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{address}").unlink(missing_ok=True)


def engine_name(args: Any) -> str:
    """What runs the step, from TrainingArguments: "DeepSpeed ZeRO-3 with offload", "FSDP2", "DDP" or "one process"."""
    if args.deepspeed:
        config = args.hf_deepspeed_config
        offload = " with offload" if config.is_offload() else ""
        return f"DeepSpeed ZeRO-{config.get_value('zero_optimization.stage', 0)}{offload}"
    if args.fsdp:
        return f"FSDP{args.fsdp_plugin_args['fsdp_version']}"
    return "DDP" if args.world_size > 1 else "one process"


def describe_devices(args: Any) -> str:
    """The devices of all ranks, as in "8 x NVIDIA H100 (80 GB, compute capability 9.0)". Every rank calls this."""
    if args.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(args.device)
        own = f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GB, compute capability {gpu.major}.{gpu.minor})"
    elif args.device.type == "cpu":
        threads = torch.get_num_threads()
        own = f"CPU ({platform.machine()}, {threads} thread{'s' * (threads > 1)})"
    else:
        own = args.device.type.upper()
    devices = gather(own)
    return ", ".join(f"{count} x {name}" if len(devices) > 1 else name for name, count in Counter(devices).items())
