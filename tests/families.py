"""A tiny model of each family that people tune, in its published class and nesting of configs."""

import copy
from importlib.util import find_spec

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hf_ext.step.parts import decoder_layers
from tests.parity import with_lora
from tests.tiny import SHAPE, VOCAB

# Windows and chunks are shorter than the tests' examples, and no multiplier is 1.
TEXT = SHAPE | {"num_key_value_heads": 2, "head_dim": 16}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
QWEN35 = DELTA | {"rope_parameters": MROPE}
QWEN4 = QWEN35 | {"hc_lowrank": 16, "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 32}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
PER_LAYER = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 16, "final_logit_softcapping": 2.0}
KEYS_SHARED = SLIDING | {"num_hidden_layers": 4, "layer_types": 2 * SLIDING["layer_types"], "num_kv_shared_layers": 2}

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
QWEN = {"vision_config": QWEN_TOWER | {"num_position_embeddings": 16}}
GEMMA4 = {
    "vision_config": TOWER
    | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16, "use_clipped_linears": True}
}

#: By name: the `model_type`, the text model's settings and, for a wrapper, its other settings.
FAMILIES = {
    "Llama": ("llama", {}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {}),
    "Phi-3": ("phi3", {}),
    "SmolLM3": ("smollm3", {"no_rope_layer_interval": 2}),
    "OLMo 3": ("olmo3", SLIDING),
    "Gemma 3 text": ("gemma3_text", SLIDING),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS),
    "DeepSeek V3": ("deepseek_v3", ROUTED | LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1}),
    "GLM-4 MoE": ("glm4_moe", ROUTED),
    "gpt-oss": ("gpt_oss", SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}),
    "Qwen3-Next": ("qwen3_next", DELTA | SHARED),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "LFM3": ("lfm3", SLIDING | {"num_hidden_layers": 3, "layer_types": ["conv", *SLIDING["layer_types"]]}),
    "Granite 4": (
        "granitemoehybrid",
        MAMBA
        | {"layer_types": DELTA["layer_types"], "num_local_experts": 4, "intermediate_size": 32}
        | {"shared_intermediate_size": 64, "logits_scaling": 0.5},
    ),
    "Nemotron-H": (
        "nemotron_h",
        ROUTED
        | {"num_hidden_layers": 4, "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
        | {"chunk_size": 16, "moe_shared_expert_intermediate_size": 32},
    ),
    "Falcon-H1": ("falcon_h1", MAMBA | {"mamba_d_ssm": 128, "lm_head_multiplier": 2.0}),
    "Gemma 3": ("gemma3", SLIDING, {"vision_config": PATCHES, "mm_tokens_per_image": 4}),
    "Gemma 4": ("gemma4", KEYS_SHARED | PER_LAYER | {"global_head_dim": 32}, GEMMA4),
    "Gemma 4 MoE": (
        "gemma4",
        SLIDING
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"global_head_dim": 32, "hidden_size_per_layer_input": 0},
        GEMMA4,
    ),
    "Gemma 3n": (
        "gemma3n",
        KEYS_SHARED | PER_LAYER | {"laurel_rank": 8},
        {
            "vision_config": {"architecture": "test_resnet", "hidden_size": 32, "vocab_offset": VOCAB},
            "audio_config": {"hidden_size": 32, "conf_num_hidden_layers": 1, "vocab_offset": VOCAB + 128},
        },
    ),
    "Qwen3.5": ("qwen3_5", QWEN35, QWEN),
    "Qwen3.5-MoE": ("qwen3_5_moe", QWEN35 | SHARED, QWEN),
    "Qwen4": ("qwen4", QWEN4, QWEN),
    "Qwen4-MoE": ("qwen4_moe", QWEN4 | SHARED | NGRAMS, QWEN),
    "Qwen3-VL": (
        "qwen3_vl",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
        {"vision_config": QWEN["vision_config"] | {"deepstack_visual_indexes": [0]}},
    ),
    "Mistral 3": ("mistral3", {"model_type": "mistral", "sliding_window": None}, {"vision_config": PATCHES}),
    "Muse Glimmer": (
        "muse_glimmer",
        SLIDING,
        {"vision_config": TOWER, "out_hidden_size": 128, "projector_hidden_size": 32},
    ),
    "Llama 4": (
        "llama4",
        {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 128}
        | {"no_rope_layer_interval": 2, "attention_chunk_size": 24, "floor_scale": 8},
        {
            "vision_config": PATCHES
            | {"intermediate_size": 128, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
        },
    ),
    "SmolVLM": ("idefics3", {"model_type": "llama"}, {"vision_config": PATCHES, "pad_token_id": 0}),
}


def family(name, seed=0, **changes):
    """In fp32, and the same for the same seed. `changes` go to the text model's config.

    Gemma 3n's vision tower needs timm. Where that is missing, this gives its text model.
    """
    kind, text, *wrapper = copy.deepcopy(FAMILIES[name])
    text = TEXT | text | changes
    torch.manual_seed(seed)
    if kind == "gemma3n" and not find_spec("timm"):
        kind, wrapper = "gemma3n_text", []
    if not wrapper:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text))
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, text_config=text, **wrapper[0]))


def adapted(model):
    """With LoRA on the text layers' linear layers and experts. Both of its matrices start away from zero."""
    layers = {module for layer in decoder_layers(model) for module in layer.modules()}
    inside = {name: module for name, module in model.named_modules() if module in layers}
    passed_over = ("router", "coefs", "mamba.out_proj", "mixer.out_proj")
    linear = [n for n, m in inside.items() if isinstance(m, torch.nn.Linear) and not n.endswith(passed_over)]
    stacks = [f"{n}.{key}" for n in inside if n.endswith("experts") for key in ("gate_up_proj", "up_proj", "down_proj")]
    stacks = [name for name in stacks if name in dict(model.named_parameters())]
    return with_lora(model, target_modules=linear, target_parameters=stacks, rank_pattern=dict.fromkeys(stacks, 3))
