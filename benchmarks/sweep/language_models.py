"""A tiny random model of each of Transformers' causal model types.

Configs share most of their fields' names, so one table by name serves all, and a few types list how they differ.
"""

import dataclasses
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 128
_MOST_WEIGHTS = 30_000_000
_LAYERS = 4  # enough for most patterns of layer types to show each


def _each(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


_SIZES = {
    **_each("vocab_size vocab_size_per_layer_input", VOCABULARY),
    **_each("hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim", 64),
    **_each("num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth", _LAYERS),
    **_each("num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads", 4),
    **_each("num_key_value_heads", 2),
    **_each("head_dim v_head_dim global_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input", 16),
    **_each("qk_rope_head_dim qk_nope_head_dim rotary_dim", 8),
    **_each("intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff ffn_hidden_size", 32),
    **_each("moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp", 16),
    **_each("expert_ffn_hidden_size moe_shared_expert_intermediate_size dense_intermediate_size", 16),
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts", 4),
    **_each("num_experts_per_tok moe_k moe_topk top_k_experts", 2),
    **_each("n_group topk_group first_k_dense_replace", 1),
    **_each("num_kv_shared_layers", 0),
    **_each("mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size", 8),
    **_each("linear_key_head_dim linear_value_head_dim linear_head_dim", 8),
    **_each("linear_num_key_heads linear_num_value_heads linear_num_heads", 2),
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True, "initializer_range": 0.1},
    # Lengths at which a model starts to act otherwise. They are above the probe's, and below the sweep's.
    **_each("sliding_window attention_chunk_size floor_scale index_topk keep_window_size", 20),
}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_DIFFERENCES: dict[str, dict[str, Any]] = {
    **_each("bailing_hybrid granitemoehybrid kimi_linear", _HYBRID),
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 32, "n_groups": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def model_types() -> list[str]:
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def build(model_type: str, **changes: Any) -> Any:
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    return build_class(kind, {**_DIFFERENCES.get(model_type, {}), **changes})


def build_class(kind: Any, changes: dict[str, Any], default: Any = None) -> Any:
    """The same weights at every call. None is left at zero, where it would hide the layers before it."""
    config = _tiny(default or kind.config_class(), changes)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        if (weights := kind(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"its smallest config here has {weights} weights")
    torch.manual_seed(0)
    model = kind(config).float().eval()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a state that fades slowly, so that far tokens matter
            torch.nn.init.uniform_(weight, -4, -2)
        elif not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    return model


def _tiny(default: Any, differences: dict[str, Any]) -> Any:
    names = {field.name for field in dataclasses.fields(default)}
    sizes = {name: value for name, value in _SIZES.items() if name in names}
    if "kv_lora_rank" in names:  # latent attention derives its heads' width, and has no groups
        sizes.pop("head_dim", None)
        sizes["num_key_value_heads"] = 4
    sizes |= differences
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            sizes[name] = _tiny(part, differences.get(name, {}))
    return type(default)(**sizes)
