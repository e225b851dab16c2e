"""The private names of our dependencies that hf_ext relies on. An upgrade that moves one fails here."""

import importlib
import inspect
import re
from functools import reduce
from pathlib import Path

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
import trl

import hf_ext
from tests.families import family
from tests.parity import train
from tests.tiny import tiny_model

PRIVATE = {
    "trainer": """_finalize_training _get_grad_norm _get_output_dir _init_training_state _initial_global_step
        _load_optimizer_and_scheduler _load_scaler _maybe_log_save_evaluate _prepare_for_training _prepare_inputs
        _prepare_input _get_num_items_in_batch _globalstep_last_logged _trial _load_from_checkpoint _load_best_model
        _push_from_checkpoint _run_epoch _save _save_checkpoint _tr_loss lr_scheduler._last_lr args._validate_args""",
    "model": """_forward_hooks _forward_pre_hooks _modules _non_persistent_buffers_set _weight_conversions
        _backward_hooks _backward_pre_hooks _parameters _supports_sdpa config._attn_implementation
        _keep_in_fp32_modules_strict _gradient_checkpointing_func config._attn_implementation_internal
        _supports_attention_backend
        config._experts_implementation_internal _has_unfinished_sequences _update_model_kwargs_for_generation
        generation_config._from_model_config generation_config._original_object_hash config._decode_special_floats
        _can_set_attn_implementation""",
    "torch": """utils._pytree.tree_leaves
        _dynamo.mark_dynamic _inductor Tensor._base _softmax_backward_data ops.aten._flash_attention_forward
        ops.aten._flash_attention_backward ops.aten._scaled_dot_product_cudnn_attention
        ops.aten._scaled_dot_product_cudnn_attention_backward ops.mkldnn._linear_pointwise
        ops.mkldnn._reorder_linear_weight ops.mkldnn._is_mkldnn_bf16_supported
        distributed.fsdp.FSDPModule._get_fsdp_state distributed.distributed_c10d._abort_process_group
        nn.modules.module._global_forward_hooks nn.modules.module._global_forward_pre_hooks
        nn.modules.module._global_backward_hooks nn.modules.module._global_backward_pre_hooks
        Tensor._post_accumulate_grad_hooks utils.hooks.RemovableHandle.next_id""",
    "compiled": "_orig_mod",
    "dataset": "_indices",
    "sft": "_send_telemetry",
    "dpo": "_prepare_dataset _save_rng_state _load_rng_state",
    "grpo": """_generate_and_score_completions _generate_single_turn _get_per_token_logps_and_entropies
        _tokenize_prompts""",
}


@pytest.fixture(scope="module")
def owners(model_dir, tmp_path_factory):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir, use_kernels=False)
    model.activation_checkpointing_enable()
    trainer = train(transformers, tiny_model(), tmp_path_factory.mktemp("run"), max_steps=1)
    model._gradient_checkpointing_func = model.model.layers[0]._gradient_checkpointing_func
    dataset, compiled = datasets.Dataset.from_dict({}), torch.compile(torch.nn.Identity())
    from_trl = (trl.SFTTrainer, trl.DPOTrainer, trl.GRPOTrainer)
    return dict(zip(PRIVATE, (trainer, model, torch, compiled, dataset, *from_trl), strict=True))


@pytest.mark.parametrize("owner", PRIVATE)
def test_private_names_still_exist(owners, owner):
    assert [name for name in PRIVATE[owner].split() if not exists(owners[owner], name)] == []


def exists(owner, path):
    missing = object()
    return reduce(lambda found, name: getattr(found, name, missing), path.split("."), owner) is not missing


def test_private_names_that_are_no_attributes_still_exist():
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse
    from torch._inductor import async_compile
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    assert accelerate.PartialState._shared_state is not accelerate.state.AcceleratorState._shared_state
    assert hasattr(transformers.integrations.deepspeed, "_hf_deepspeed_config_weak_ref")
    assert hasattr(
        importlib.import_module("transformers.integrations.finegrained_fp8").Fp8Dequantize, "_dequantize_one"
    )
    assert {"compiling", "global_var"} <= {*vars(transformers.utils.output_capturing._active_collector)}
    assert hasattr(async_compile, "shutdown_compile_workers")
    assert "_activate_lora" in inspect.getsource(peft.tuners.lora.layer.ParamWrapper.forward)
    assert {"_apply_gate", "_is_expert_parallel"} <= {*dir(family("Qwen3-MoE").model.layers[0].mlp.experts)}
    assert "_did_swap_in_out_features" in inspect.getsource(peft.tuners.lora.layer.ParamWrapper)
    assert "_original_forward" in inspect.getsource(accelerate.Accelerator.prepare_model)
    assert "original_nested" in inspect.getsource(_convert_weight_packed_for_cpu_inverse)
    assert "self._mp_policy.cast_forward_inputs" in inspect.getsource(FSDPState)
    assert checkpoint_wrapper._CHECKPOINT_WRAPPED_MODULE == "_checkpoint_wrapped_module"
    assert "_raise_exceptions_for_missing_entries" in inspect.signature(transformers.utils.hub.cached_files).parameters
    assert re.search(r"self\._metrics =.*self\._total_train_tokens =", inspect.getsource(trl.SFTTrainer), re.DOTALL)


def test_the_list_is_complete():
    source = "".join(path.read_text() for path in Path(hf_ext.__file__).parent.rglob("*.py"))
    used = set(re.findall(r"(?<!self)\.(_[a-z]\w+)", source))
    listed = set(re.findall(r"\b_\w+", Path(__file__).read_text()))
    ours = {
        "_check_settings",
        "_example_sizes",
        "_render",
        "_replace",
        "_asdict",
        "_exit",
    }  # ours, and public ones in Python itself
    ours |= {"_batch_loss", "_example_sizes", "_reference_sums", "_settled_planner"}
    assert used - listed - ours == set()
