"""Small transformers models of each family, with random weights."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN = 32
COMMON = {
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": HIDDEN,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "rms_norm_eps": 1e-3,
}
# Every token takes every expert, or rounding would change a route now and then.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN = EXPERTS | {"head_dim": 32, "shared_expert_intermediate_size": 8}
LATENT = {
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "mlp_layer_types": ["dense"] * 3,
}
INDEXER = {"indexer_n_heads": 1, "indexer_kv_heads": 1, "indexer_head_dim": 32}
INDEXER |= {"indexer_budget": 128, "indexer_compress_ratio": 4}
#: The prefix of each family's config class, and what else it needs to be small.
CONFIGS = {
    "qwen3_next": ("Qwen3Next", QWEN | {"mlp_only_layers": [0, 1, 2]}),
    "qwen3_5": ("Qwen3_5Text", {"head_dim": 32}),
    "qwen3_5_moe": ("Qwen3_5MoeText", QWEN),
    "qwen4_exp": (
        "Qwen4ExpText",
        QWEN | INDEXER | {"hc_lowrank": 4, "output_gate_type": "sigmoid"},
    ),
    "qwen4": ("Qwen4Text", INDEXER | {"head_dim": 32, "hc_lowrank": 4}),
    "qwen4_moe": (
        "Qwen4MoeText",
        QWEN | INDEXER | {"hc_lowrank": 4, "output_gate_type": "sigmoid"},
    ),
    "lara_mini": ("LaraMini", QWEN),
    "bailing_hybrid": ("BailingHybrid", LATENT | {"qk_rope_head_dim": 4}),
    "kimi_linear": ("KimiLinear", LATENT | {"qk_rope_head_dim": 8}),
    "glm5_next": (
        "Glm5NextText",
        LATENT | {"q_lora_rank": 8, "index_n_heads": 1, "index_topk": 128},
    ),
    "olmo_hybrid": ("OlmoHybrid", {}),
}
KDA = "kimi_linear", "glm5_next", "bailing_hybrid"
#: H, HV, K and V of each family's default config. Kimi-K3 is ours alone.
REAL_HEADS = dict.fromkeys(CONFIGS, (16, 32, 128, 128)) | {
    "lara_mini": (8, 16, 128, 128),
    "bailing_hybrid": (32, 32, 128, 128),
    "kimi_linear": (32, 32, 128, 128),
    "glm5_next": (64, 64, 128, 128),
    "olmo_hybrid": (30, 30, 96, 192),
}


def small_heads(family):
    return (2, 2, 8, 8) if family in KDA else (2, 4, 8, 16)


@torch.no_grad()
def build(family, heads=None, **changes):
    """Layers 0 and 2 are linear."""
    (prefix, more), (H, HV, K, V) = CONFIGS[family], heads or small_heads(family)
    if not hasattr(transformers, f"{prefix}Config"):
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    sizes = {"num_key_heads": H, "num_value_heads": HV, "key_head_dim": K, "value_head_dim": V}
    sizes = {"num_heads": H, "head_dim": K} if family in KDA else sizes
    sizes = {f"linear_{key}": size for key, size in sizes.items()}
    if family == "bailing_hybrid":
        sizes = {"num_attention_heads": H, "num_key_value_heads": H, "head_dim": K}
    config = getattr(transformers, f"{prefix}Config")(**COMMON | more | sizes | changes)
    torch.manual_seed(0)
    if family == "glm5_next":  # It has no class for text alone.
        vision = {"depth": 0, "hidden_size": 8, "num_heads": 1, "out_hidden_size": HIDDEN}
        vision |= {"projection_intermediate_size": 8}
        whole = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
        model = transformers.Glm5NextForConditionalGeneration(whole)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    for layer in linear_layers(model):
        for name, parameter in layer.named_parameters():
            if name.endswith("A_log"):  # A long memory, and a norm whose weight matters.
                parameter.normal_(0 if family in ("glm5_next", "bailing_hybrid") else -3, 0.5)
            elif name.endswith("norm.weight"):
                parameter.normal_(1, 0.5)
            elif name.endswith("b_proj.weight") and parameter.shape[1] == K != HIDDEN:
                parameter.normal_(0, K**-0.5)
    return model.eval()


def linear_layers(model):
    return [module for module in model.modules() if hasattr(module, "conv1d")]


def edit_config(folder, **changes):
    """Those of the language model. A value of `...` removes the key."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(changes)
    for key in [key for key, value in changes.items() if value is ...]:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))


def read_tensors(folder):
    return {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors, name="model.safetensors"):
    save_file({key: x.contiguous().clone() for key, x in tensors.items()}, folder / name)
