"""`Layer.load` on folders as people have them."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from hub_models import build, edit_config, read_tensors, write_tensors  # noqa: E402

from jaxgdn import Layer  # noqa: E402

pytestmark = pytest.mark.portability
PREFIX = "model.layers.0.linear_attn."
QKV = f"{PREFIX}in_proj_qkv.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """Its qkv is [192, 160], which blocks of 128 do not divide."""
    folder = tmp_path_factory.mktemp("clean")
    build("qwen3_5", (2, 4, 16, 32), hidden_size=160).bfloat16().save_pretrained(folder)
    # transformers' releases differ in the prefix that they write.
    write_tensors(folder, renamed(read_tensors(folder), "model.language_model.", "model."))
    return folder


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "model")


def renamed(tensors, old, new):
    return {key.replace(old, new): x for key, x in tensors.items()}


def zeroed(folder):
    return {key: x * 0 for key, x in read_tensors(folder).items()}


def edit_tensors(folder, changes):
    """By their names within layer 0. None removes one."""
    tensors = read_tensors(folder) | {PREFIX + key: x for key, x in changes.items()}
    write_tensors(folder, {key: x for key, x in tensors.items() if x is not None})


def shard(folder):
    """Puts the qkv projection in one file, and the rest in another."""
    tensors = read_tensors(folder)
    listed = dict.fromkeys(tensors, "rest.safetensors") | {QKV: "qkv.safetensors"}
    write_tensors(folder, {QKV: tensors.pop(QKV)}, "qkv.safetensors")
    write_tensors(folder, tensors, "rest.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": listed}))
    (folder / "model.safetensors").unlink()


def older_weights(folder):
    write_tensors(folder, zeroed(folder), "model_old.safetensors")


def stale_index(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {QKV: "gone.safetensors"}}))


def shards_and_older_weights(folder):
    older_weights(folder)
    shard(folder)


def adapter_without_its_config(folder):
    lora = {f"base_model.model.{PREFIX}in_proj_qkv.lora_A.weight": torch.ones(2, 160)}
    write_tensors(folder, lora, "adapter_model.safetensors")


def macos_litter(folder):
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7Mac OS X")


def shards_without_an_index(folder):
    for change in (shard, adapter_without_its_config, macos_litter):
        change(folder)
    (folder / INDEX).unlink()


def weights_named_by_the_config(folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    write_tensors(folder, zeroed(folder))
    edit_config(folder, transformers_weights="tuned.safetensors")


def byte_order_marks(folder):
    shard(folder)
    for name, encoding in (("config.json", "utf-8-sig"), (INDEX, "utf-16")):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")


def drafters(folder):
    others = renamed(zeroed(folder), "model.", "draft.") | renamed(zeroed(folder), "model.", "mtp.")
    write_tensors(folder, read_tensors(folder) | others)


def multimodal(folder):
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    write_tensors(folder, renamed(read_tensors(folder), "model.", "model.language_model."))


def another_prefix(folder):
    write_tensors(folder, renamed(read_tensors(folder), "model.", "backbone."))


def quantised_mlp(folder):
    packed = {"model.layers.0.mlp.up_proj.qweight": torch.ones(4, 4, dtype=torch.int32)}
    write_tensors(folder, read_tensors(folder) | packed)
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})


def sparse_config(folder):
    edit_config(folder, model_type=..., hidden_act=..., output_gate_type=None, linear_dt_min=0.1)


@pytest.mark.parametrize(
    "change",
    [
        older_weights,
        stale_index,
        shards_and_older_weights,
        adapter_without_its_config,
        macos_litter,
        shards_without_an_index,
        weights_named_by_the_config,
        byte_order_marks,
        drafters,
        multimodal,
        another_prefix,
        quantised_mlp,
        sparse_config,
    ],
)
def test_the_models_own_weights_are_loaded(change, folder, clean):
    change(folder)
    layer = Layer.load(folder, 0)
    assert_same_bits(layer, Layer.load(clean, 0))
    assert_same_bits(layer.qkv_proj.T, read_tensors(clean)[QKV].float().numpy())


def test_dtypes(clean):
    for given, want in ((None, jnp.bfloat16), (jnp.float16, jnp.float16)):
        dtypes = jax.tree.map(lambda x: x.dtype, Layer.load(clean, 0, dtype=given))
        assert dtypes.A_log == dtypes.dt_bias == jnp.float32
        assert jax.tree.leaves(dtypes).count(want) == 7


def test_any_qwen_may_name_its_gate(folder):
    edit_config(folder, output_gate_type="sigmoid")
    assert Layer.load(folder, 0).activation == "sigmoid"


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("name", "shape", "block"),
    [
        ("weight_scale_inv", (2, 2), (128, 128)),
        ("weight_scale_inv", (3, 5), (64, 32)),
        ("weight_scale_inv", (), (192, 160)),
        ("weight_scale", (1,), (192, 160)),
        ("weight_scale", (192, 1), (1, 160)),
    ],
)
def test_fp8_is_widened(stored, name, shape, block, folder):
    weight, scales = read_tensors(folder)[QKV].to(torch.float8_e5m2), torch.rand(shape) + 0.5
    weight, grid = weight.to(stored), np.atleast_2d(scales.numpy())
    changes = {"weight": weight, name: scales, "activation_scale": torch.ones(())}
    edit_tensors(folder, {f"in_proj_qkv.{key}": x for key, x in changes.items()})
    if shape == (3, 5):
        edit_config(folder, quantization_config={"weight_block_size": block})
    i, j = np.indices(weight.shape)
    want = weight.float().numpy() * grid[i // block[0], j // block[1]]
    assert_same_bits(Layer.load(folder, 0, dtype=jnp.float32).qkv_proj.T, want)
    usual = jnp.float32 if stored == torch.float32 else jnp.bfloat16
    assert_same_bits(Layer.load(folder, 0).qkv_proj.T, want.astype(usual))


def groups(*weights):
    """As compressed-tensors describes them."""
    activations = {"input_activations": {"group_size": 128}}
    return {"config_groups": {str(i): {"weights": x} | activations for i, x in enumerate(weights)}}


@pytest.mark.parametrize(
    ("shape", "stored", "block", "config"),
    [
        ((2, 1, 2, 1), torch.float32, (128, 128), {"quant_method": "modelopt"}),
        ((192, 5), torch.uint8, (1, 32), None),
        ((192, 5), torch.float8_e8m0fnu, (1, 32), {"quant_method": "mxfp8"}),
        ((2, 2), torch.float8_e8m0fnu, (128, 128), {"scale_fmt": "ue8m0"}),
        ((3, 3), torch.bfloat16, (64, 64), {"block_structure": [64, 64]}),
        (
            (2, 2),
            torch.float32,
            (96, 96),
            groups({"block_structure": [96, 96]}, {"group_size": -1}),
        ),
        ((192, 2), torch.float32, (1, 80), groups({"group_size": 80, "block_structure": None})),
    ],
    ids=lambda x: "" if isinstance(x, dict) else str(x),
)
def test_other_fp8_scales(shape, stored, block, config, folder):
    weight = read_tensors(folder)[QKV].to(torch.float8_e4m3fn)
    exponents = torch.randperm(np.prod(shape)).view(shape) % 11 - 7
    scales = (exponents + 127 if stored == torch.uint8 else 2.0**exponents).to(stored)
    edit_tensors(folder, {"in_proj_qkv.weight": weight, "in_proj_qkv.weight_scale": scales})
    edit_config(folder, quantization_config=config)
    i, j = np.indices(weight.shape)
    want = weight.float().numpy() * 2.0 ** exponents.squeeze().numpy()[i // block[0], j // block[1]]
    assert_same_bits(Layer.load(folder, 0, dtype=jnp.float32).qkv_proj.T, want.astype(np.float32))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"weight_block_size": [128, 0]}, r"config\.json: `weight_block_size` must be two sizes"),
        ({"weight_block_size": 128}, r"config\.json: `weight_block_size` must be two sizes"),
        (groups({"block_structure": [-128, 128.0]}), r"config\.json: `block_structure` must"),
        (groups(*({"block_structure": [x, x]} for x in (96, 128))), "fits each of the blocks"),
    ],
)
def test_a_faulty_block_size_is_named(config, message, folder):
    edit_tensors(folder, {"in_proj_qkv.weight_scale": torch.ones(2, 2)})
    edit_config(folder, quantization_config=config)
    with pytest.raises(ValueError, match=message):
        Layer.load(folder, 0)


def packed(dtype):
    return torch.ones(96, 20, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A_log": None}, "linear_attn.A_log` is missing from"),
        ({"dt_bias": torch.ones(3)}, r"dt_bias` must have shape \(4,\), got \(3,\).*safetensors"),
        ({"conv1d.weight": torch.ones(64, 1, 4)}, "conv1d.weight` in .* 192 rows"),
        ({"conv1d.bias": torch.ones(192)}, "unknown.*conv1d.bias"),
        ({"out_proj.bias": torch.ones(160)}, "unknown.*out_proj.bias"),
        ({"in_proj_z.weight": None, "in_proj_qkvz.weight": torch.ones(2)}, "unknown.*in_proj_qkvz"),
        (
            {"in_proj_z.weight": None, "in_proj_z.qweight": packed(torch.int32)},
            "qweight.*quantised",
        ),
        ({"out_proj.weight": None, "out_proj.weight_packed": packed(torch.int32)}, "quantised"),
        ({"out_proj.weight": packed(torch.uint8), "out_proj.x": torch.ones(1)}, "U8: quantised"),
        ({"out_proj.weight.absmax": torch.ones(1)}, "absmax.*quantised"),
        ({"out_proj.weight": packed(torch.float8_e4m3fn)}, "weight_scale_inv` is missing"),
        ({"in_proj_qkv.weight_scale_inv": torch.ones(3, 2)}, r"_inv` in .* shape \(2, 2\)"),
    ],
)
def test_a_faulty_tensor_is_named(changes, message, folder):
    edit_tensors(folder, changes)
    with pytest.raises(ValueError, match=message):
        Layer.load(folder, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mamba2"},
        {"hidden_act": "gelu"},
        {"output_gate_type": "tanh"},
        {"linear_allow_neg_eigval": True},
        {"linear_use_gate": False},
        {"linear_attn_config": {"use_rope": True}},
        {"linear_key_head_dim": ...},
        {"linear_key_head_dim": "16"},
        {"linear_num_key_heads": 3},
        {"linear_conv_kernel_dim": 0},
        {"hidden_size": -160},
        *({"rms_norm_eps": x} for x in (None, -1, 0, True, "1e-6", float("nan"), float("inf"))),
    ],
    ids=str,
)
def test_a_faulty_key_is_named(changes, folder):
    edit_config(folder, **changes)
    [key] = changes.get("linear_attn_config", changes)
    with pytest.raises(ValueError, match=rf"config\.json: .*`{key}`"):
        Layer.load(folder, 0)


@pytest.mark.parametrize("name", ["config.json", INDEX, "qkv.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: b"",
        lambda data: b"[]",
        lambda data: b"\xff\xfe\xfd",
        lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    ],
    ids=["cut", "empty", "list", "binary", "pointer"],
)
def test_a_damaged_file_is_named(name, damage, folder):
    shard(folder)
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=re.escape(str(folder / name))):
        Layer.load(folder, 0)


def test_only_the_layers_own_shards_are_needed(folder):
    shard(folder)
    write_tensors(folder, {"other": torch.ones(1)}, "qkv.safetensors")
    with pytest.raises(ValueError, match=r"missing from .*qkv\.safetensors"):
        Layer.load(folder, 0)
    (folder / "qkv.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"qkv\.safetensors, which is missing"):
        Layer.load(folder, 0)
    assert Layer.load(folder, 2).key_size == 16


def test_nothing_is_guessed(folder):
    tensors = read_tensors(folder)
    write_tensors(folder, tensors | renamed(tensors, "model.layers.0", "draft.layers.1"))
    with pytest.raises(ValueError, match="full-attention"):
        Layer.load(folder, 1)
    write_tensors(folder, renamed(tensors, "model.", "a.") | renamed(tensors, "model.", "b."))
    with pytest.raises(ValueError, match=r"under each of \['a.', 'b.'\]"):
        Layer.load(folder, 0)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no \.safetensors file"):
        Layer.load(folder, 0)
    for name in ("a.safetensors", "b.safetensors"):
        write_tensors(folder, tensors, name)
    with pytest.raises(ValueError, match=r"a\.safetensors and .*b\.safetensors"):
        Layer.load(folder, 0)
