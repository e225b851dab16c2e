"""FSDP2's settings."""

from typing import Any

from accelerate import DistributedType, PartialState

from hf_ext.engines.config_file import read_object
from hf_ext.system.console import say
from hf_ext.system.errors import UserError
from hf_ext.system.launcher import is_launched

# What Trainer reads for FSDP2. It passes over any other key in silence.
KEYS = (
    "activation_checkpointing",
    "auto_wrap_policy",
    "cpu_offload",
    "cpu_ram_efficient_loading",
    "min_num_params",
    "reshard_after_forward",
    "state_dict_type",
    "transformer_layer_cls_to_wrap",
    "version",
)


def set_up_fsdp(settings: dict[str, Any]) -> None:
    """Check `fsdp_config`, and take FSDP out of `settings` if there is no launcher."""
    given = read_object("fsdp_config", settings.pop("fsdp_config", None) or {})
    config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
    if unknown := sorted(set(config) - set(KEYS)):
        raise UserError(f'fsdp_config: FSDP2 has no setting "{unknown[0]}". It has: {", ".join(KEYS)}.')
    if str(config.get("version", 2)) != "2":
        raise UserError('fsdp_config: recipes run on FSDP2. Remove "version".')
    # Accelerate's own checkpointing draws new dropout masks for the backward pass, so the model's is used.
    if str(config.pop("activation_checkpointing", False)).lower() == "true":
        settings["activation_checkpointing"] = True
    if is_launched():
        settings["fsdp_config"] = config
    else:
        del settings["fsdp"]
        say("FSDP needs a launcher, so one process trains without it. To use it: torchrun -m hf_ext.run")


def allow_fsdp_on_cpu(settings: dict[str, Any]) -> None:
    """FSDP2 runs on gloo, but Accelerate silently uses DDP unless it believes that the ranks have accelerators."""
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    settings["accelerator_config"] = {"use_configured_state": True}
