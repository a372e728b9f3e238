"""`Layer.load` on a folder that has a LoRA adapter beside its weights."""

import json

import jax
import pytest
from helpers import assert_close, assert_same_bits

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from hub_models import build, write_tensors  # noqa: E402

from jaxgdn import Layer  # noqa: E402

pytestmark = pytest.mark.portability
FILE, LAYER = "adapter_model.safetensors", "base_model.model.model.layers.0.linear_attn."
#: Among PEFT's defaults, each that is not empty.
CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "bias": "none", "init_lora_weights": True}
CONFIG |= {"megatron_core": "megatron.core", "qalora_group_size": 16, "inference_mode": True}


def write_adapter(folder, tensors, **changes):
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | changes))
    write_tensors(folder, tensors, FILE)


@pytest.mark.parametrize(
    ("family", "changes", "scale"),
    [
        ("qwen3_next", {}, 2),
        ("qwen3_5", {"use_rslora": True}, 4),
        ("qwen3_5", {"r": 1, "rank_pattern": {"[a-z_]+": 4}, "alpha_pattern": {"model.*": 2}}, 0.5),
        ("kimi_linear", {"use_dora": True}, 2),
        ("lara_mini", {}, 2),
    ],
    ids=str,
)
@torch.no_grad()
def test_an_adapter_is_merged(family, changes, scale, tmp_path):
    model, tensors = build(family), {}
    model.save_pretrained(tmp_path / "base")
    untouched = Layer.load(tmp_path / "base", 2)
    for name, module in model.model.layers[0].named_modules(
        prefix="base_model.model.model.layers.0"
    ):
        if isinstance(module, torch.nn.Linear):
            A, B = torch.randn(4, module.in_features), torch.randn(module.out_features, 4)
            tensors |= {f"{name}.lora_A.weight": A, f"{name}.lora_B.weight": B}
            module.weight += scale * B @ A
            if changes.get("use_dora"):
                norms = tensors[f"{name}.lora_magnitude_vector"] = torch.rand(len(B))
                module.weight.copy_(torch.nn.functional.normalize(module.weight) * norms[:, None])
        elif name.endswith((".norm", ".o_norm")):  # As for `modules_to_save`.
            tensors[f"{name}.weight"] = module.weight.normal_()
    model.save_pretrained(tmp_path / "merged")
    write_adapter(tmp_path / "base", tensors, **changes)
    got, want = (Layer.load(tmp_path / name, 0) for name in ("base", "merged"))
    for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert_close(*pair, 1e-6)
    assert_same_bits(Layer.load(tmp_path / "base", 2), untouched)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    build("qwen3_5").save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "adapter_config.json has `peft_type` = 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "`init_lora_weights` = 'pissa'"),
        ({"alora_invocation_tokens": [7]}, {}, "`alora_invocation_tokens`"),
        ({"layer_replication": [[0, 2], [0, 3]]}, {}, "`layer_replication`"),
        ({"r": 0}, {}, "adapter_config.json: `r` must be at least 1"),
        ({"lora_alpha": "8"}, {}, "adapter_config.json: `lora_alpha` must be a number"),
        ({"r": 2}, {}, rf"lora_A.weight` must have shape \(2, 64\), .*{FILE}"),
        ({"use_dora": True}, {}, f"lora_magnitude_vector` is missing from .*{FILE}"),
        ({}, {"out_proj.lora_B.bias": (32,)}, "cannot be merged, .*out_proj.lora_B.bias"),
        ({}, {"conv1d.lora_A.weight": (4, 96, 4)}, "no matrix with .*conv1d.lora_A"),
    ],
    ids=str,
)
def test_any_other_adapter_is_refused_by_name(changes, tensors, message, folder):
    shapes = {"out_proj.lora_A.weight": (4, 64), "out_proj.lora_B.weight": (32, 4)} | tensors
    write_adapter(folder, {LAYER + key: torch.ones(x) for key, x in shapes.items()}, **changes)
    with pytest.raises(ValueError, match=message):
        Layer.load(folder, 0)


def test_an_adapter_needs_its_safetensors_file_and_its_base(folder, tmp_path):
    write_adapter(folder, {})
    (folder / FILE).rename(folder / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match=f"adapter_config.json and no {FILE}"):
        Layer.load(folder, 0)
    write_adapter(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="base model's folder"):
        Layer.load(tmp_path, 0)
