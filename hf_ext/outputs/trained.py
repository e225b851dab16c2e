"""Load the model of a finished run."""

from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModelForCausalLM
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from hf_ext.model.classes import as_adapted, auto_class
from hf_ext.model.identity import at_commits, local_weights
from hf_ext.model.precision import NAMES, native_dtypes
from hf_ext.model.pretrained import load_config, load_tokenizer, load_weights
from hf_ext.model.quantize import (
    import_bitsandbytes_offline,
    keep_4bit_trainable,
    quantization_config,
    quantizes_experts,
    stored_as,
)
from hf_ext.model.quantized_experts import adapting_quantized_experts
from hf_ext.model.vocabulary import extend_vocabulary, without_spare_copies
from hf_ext.outputs.folder import OutputFolder
from hf_ext.recipe.fields import ModelArguments
from hf_ext.step.memory.budget import spare_bytes
from hf_ext.system.errors import RunError, UserError


def load_trained(output_dir: str | Path | OutputFolder) -> tuple[Any, Any]:
    """The model in `final/` and its tokenizer, ready to evaluate. An adapter gets the base that it was trained on."""
    run = OutputFolder(output_dir)
    model = model_arguments(run)
    if model.finetune_type == "full":
        return load_whole(run.final, model), saved_tokenizer(run.final, model)
    require_same_base(run)
    tokenizer = saved_tokenizer(run.final, model)
    return load_adapted(run, tokenizer, **as_trained(run)), tokenizer


def load_to_answer(run: OutputFolder, in_batches: bool = True) -> tuple[Any, Any]:
    """The merged model if there is one, since it is what ships.

    For batches, a type that this machine emulates gives way to fp32. A single row gains more from smaller weights.
    """
    if run.has_merged():
        arguments = model_arguments(run)
        model, tokenizer = load_whole(run.merged, arguments), saved_tokenizer(run.merged, arguments)
    else:
        model, tokenizer = load_trained(run)
    room = spare_bytes(model.device, run.read_recipe().get("max_memory_MB"))
    if in_batches and not is_quick(model.dtype, model.device) and 3 * model.get_memory_footprint() < room:
        torch.nn.Module.float(model)  # transformers' own refuses a model that has quantized layers.
        for layer in model.modules():
            if hasattr(layer, "compute_dtype"):
                layer.compute_dtype = torch.float32
    return model, tokenizer


def is_quick(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device has the type natively. On a CPU, oneDNN may have been told not to use it."""
    if dtype == torch.float32 or device.type != "cpu":
        return True
    return dtype in native_dtypes(device) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def saved_tokenizer(folder: Path, model: ModelArguments) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)


def model_arguments(run: OutputFolder) -> ModelArguments:
    """Those of a finished run. Unlike a whole recipe, they hold on a machine that lacks the data."""
    settings = run.read_recipe()
    run.require_final()
    model = ModelArguments(**{key.name: settings[key.name] for key in fields(ModelArguments) if key.name in settings})
    return at_commits(model, run.read_run().commits)


def training_tokenizer(run: OutputFolder) -> Any:
    """As the run had it before its data was read. The adapter that it went on from has passed its own to final/."""
    model = model_arguments(run)
    if (start := Path(model.adapter_name_or_path or "")).is_absolute() and not start.exists():
        model = replace(model, adapter_name_or_path=str(run.final))
    return load_tokenizer(model, trained=True)


def as_trained(run: OutputFolder) -> dict[str, Any]:
    """Options for `load_adapted`. The type matters for QLoRA, since weights are rounded to it and then quantized."""
    model, precision = model_arguments(run), run.read_run().hardware.get("precision")
    compute = next((dtype for dtype, name in NAMES.items() if name == precision), torch.float32)
    options = {"dtype": model.dtype or compute, "device_map": _device_map()}
    config = load_config(model)
    options["quantize_experts"] = run.read_run().knows_parts and quantizes_experts(model, config)
    if options["quantize_experts"] and torch.cuda.device_count() == 1:
        options["device_map"] = "cuda"  # "auto" would count the experts in 16 bits.
    if model.finetune_type == "qlora" and not stored_as(config):
        options["quantization_config"] = quantization_config(model, compute)
    return options


def load_adapted(run: OutputFolder, tokenizer: Any, **options: Any) -> Any:
    """The run's adapter on its base, which is loaded with `from_pretrained`'s `options`."""
    import_bitsandbytes_offline()
    config = load_config(model := model_arguments(run))
    with suppress(ValueError, SafetensorError):  # Loading it, below, says what is wrong with it.
        as_adapted(config, run.final)
    base = load_weights(model, config, **options)
    keep_4bit_trainable(base)
    extend_vocabulary(base, tokenizer, known=len(tokenizer))
    base.generation_config = GenerationConfig.from_pretrained(run.final)
    try:
        with adapting_quantized_experts(base):
            adapted = PeftModelForCausalLM(base, PeftConfig.from_pretrained(str(run.final)))
        found = adapted.load_adapter(str(run.final), "default", strict_adapter_check="ignore")
        if odd := found.missing_keys + without_spare_copies(found.unexpected_keys):
            raise ValueError(f"Only one of them has {odd[0]}.")
    except (RuntimeError, ValueError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:300]
        raise RunError(f"{run.final} does not load on {base.name_or_path}. Has either changed? {reason}") from error
    return adapted.eval()


def load_whole(folder: Path, model: ModelArguments, **placement: Any) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    loaded, found = auto_class(config).from_pretrained(
        folder,
        **{"device_map": _device_map()} | placement,
        trust_remote_code=model.trust_remote_code,
        output_loading_info=True,
        use_kernels=False,
    )
    if found["missing_keys"]:  # transformers would draw them at random.
        raise RunError(f"{folder} lacks {min(found['missing_keys'])}, so it does not hold the trained model.")
    return loaded


def require_same_base(run: OutputFolder) -> None:
    model = model_arguments(run)
    then, now = (found.get("model_name_or_path") for found in (run.read_run().local_weights, local_weights(model)))
    if run.base and (run.read_run().base_commit or not Path(run.base).is_dir()):
        raise UserError(
            f"--model_name_or_path {run.base} cannot be checked against the base of {run.path}. "
            "It is for a base that lay in a folder, and names that folder's new place."
        )
    if then and not now:
        raise UserError(
            f"The base of {run.path} is no longer in {model.model_name_or_path}. "
            "Name its new place with --model_name_or_path."
        )
    if then and now and then != now:
        raise UserError(
            f"The weights in {model.model_name_or_path} are not those that {run.final} was trained on. Put those "
            "back, or name their place with --model_name_or_path. "
            f"If they were only saved in another format, delete local_weights from {run.run}."
        )


def _device_map() -> str:
    return "auto" if torch.cuda.is_available() else "cpu"
