"""Each family's `Layer`, loaded from a folder, against the layer in transformers."""

import ast
import copy
import dataclasses
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    compiled_backends,
    ints,
    lower_for_cuda,
    needs_mosaic,
    offsets,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from hub_models import (  # noqa: E402
    CONFIGS,
    HIDDEN,
    REAL_HEADS,
    build,
    edit_config,
    linear_layers,
    read_tensors,
    write_tensors,
)

import jaxgdn  # noqa: E402
from jaxgdn._cli.reference import run_sequence  # noqa: E402
from jaxgdn._core import backends  # noqa: E402
from jaxgdn._models.configs import GDN_SIZES, KDA_SIZES  # noqa: E402
from jaxgdn._models.families import FAMILIES  # noqa: E402
from jaxgdn.sharding import Specs, reorder_layer  # noqa: E402
from pallas_kernels.spec import Device  # noqa: E402

pytestmark = [pytest.mark.portability, pytest.mark.filterwarnings("error::jaxgdn.FallbackWarning")]
every_family = pytest.mark.parametrize("family", CONFIGS)
TOKENS = np.random.default_rng(0).standard_normal((76, HIDDEN)).astype(jnp.bfloat16)
TOKENS = TOKENS.astype(np.float32)


@torch.no_grad()
def original(module):
    return module(torch.from_numpy(TOKENS)[None])[0].numpy()


def in_pieces(layer, x, dispatcher=None):
    """Prefill, replay decode, a verify whose last draft is rejected, and a plain decode."""
    use, slot = {"dispatcher": dispatcher}, ints(1)
    state = layer.init_state(2, ring_length=4, max_draft=4)
    prompt, state = layer.prefill(x[:70], state, slot, offsets(70), **use)
    step, state = layer.decode(x[70:71], state, slot, **use)
    drafts, state = layer.verify(x[71:75].at[3].multiply(-9), state, slot, offsets(4), **use)
    state = layer.commit(state, slot, ints(3), **use)
    after, state = layer.decode(x[74:75], state, slot, **use)
    pool = (dispatcher or jaxgdn).flush(state.recurrent, slot).pool
    last, _ = layer.decode(x[75:], dataclasses.replace(state, recurrent=pool), slot, **use)
    return jnp.concatenate([prompt, step, drafts[:3], after, last])


# Families whose layers have the same structure share these compiles.
serve = jax.jit(in_pieces, static_argnums=2)


@jax.jit(static_argnums=(2, 3))
def serve_sharded(layer, x, mesh, dispatcher):
    @jax.shard_map(mesh=mesh, in_specs=(Specs("tp").of(layer), jax.P()), out_specs=jax.P())
    def run(layer, x):
        return jax.lax.psum(in_pieces(layer, x, dispatcher), "tp")

    return run(layer, x)


XLA, MOSAIC = jaxgdn.Dispatcher("xla", "xla", "xla"), ("mosaic",) * 3


def delta_rule_layers():
    """By `model_type`, the classes in transformers that call a function of a delta rule."""
    rule = re.compile("delta_?(rule|attention|product)|(chunk|recurrent)_(kda|gdn)")
    for path in pathlib.Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        source = path.read_text("utf-8")
        for node in ast.parse(source).body if rule.search(source) else ():
            calls = (ast.unparse(x.func) for x in ast.walk(node) if isinstance(x, ast.Call))
            if isinstance(node, ast.ClassDef) and any(map(rule.search, calls)):
                yield path.parent.name, node.name


def test_no_delta_rule_layer_of_transformers_is_missing():
    found = set(delta_rule_layers())
    ours = {(name, family.module) for name, family in FAMILIES.items() if name in CONFIGS}
    assert not found - ours, f"jaxgdn lacks {found - ours} of {transformers.__version__}"
    # The search finds every one that we know to be there.
    assert found == {x for x in ours if hasattr(transformers, f"{CONFIGS[x[0]][0]}Config")}


@every_family
def test_a_loaded_layer_on_two_shards(family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    layer, want = jaxgdn.Layer.load(tmp_path, 2), original(linear_layers(model)[1])
    assert_close(run_sequence([layer], TOKENS), want, 1e-5)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("tp",))
    with jax.default_device(jax.devices("cpu")[0]):
        shards = jax.device_get(reorder_layer(layer, 2))
        assert_close(serve_sharded(shards, TOKENS, mesh, XLA), want, 1e-4)

    heads = layer._heads
    sizes = {"num_key_heads": heads.H, "num_value_heads": heads.HV}
    sizes |= {"key_size": heads.K, "value_size": heads.V, "dtype": jnp.float32}
    new = jax.eval_shape(
        lambda: jaxgdn.Layer.random(jax.random.key(0), HIDDEN, family=family, **sizes)
    )
    if family != "olmo_hybrid":  # The test's configs set these.
        gate = "sigmoid" if family in ("qwen4_exp", "qwen4_moe") else new.activation
        new = dataclasses.replace(new, eps=1e-3, activation=gate)
    assert new == jax.eval_shape(lambda: layer)


@pytest.mark.gpu
@every_family
def test_the_kernels_at_the_real_head_sizes(family, tmp_path):
    """Under `shard_map` on one device, where a plain call runs the same kernels."""
    model = build(family, REAL_HEADS[family]).bfloat16()
    model.save_pretrained(tmp_path)
    layer, want = jaxgdn.Layer.load(tmp_path, 2), original(linear_layers(model.float())[1])
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("tp",))
    got = serve_sharded(layer, TOKENS, mesh, jaxgdn.Dispatcher(*MOSAIC))
    assert got.dtype == jnp.bfloat16
    for part in np.split(np.arange(len(TOKENS)), [70, 71, 74, 75]):
        assert_close(got[part], want[part], 2e-2)


def real_layer(family):
    H, HV, K, V = REAL_HEADS.get(family, (96, 96, 128, 128))
    sizes = {"num_key_heads": H, "num_value_heads": HV, "key_size": K, "value_size": V}
    layer = jaxgdn.Layer.random(jax.random.key(0), HIDDEN, family=family, **sizes)
    if layer._heads.kda:  # As their saved weights have it.
        layer = dataclasses.replace(layer, conv_weight=layer.conv_weight.astype(jnp.float32))
    return layer


@needs_mosaic
@pytest.mark.parametrize("family", FAMILIES)
def test_an_h100_needs_no_fallback(family, monkeypatch):
    monkeypatch.setattr(backends, "device_of", lambda array=None: Device("H100", (9, 0)))
    monkeypatch.setattr(backends, "warn_once", pytest.fail)
    layer = jax.eval_shape(lambda: real_layer(family))
    if family in ("glm5_next", "olmo_hybrid"):  # Between them they have every option.
        assert lower_for_cuda(in_pieces, layer, TOKENS).count("@mosaic_gpu") >= 10
    else:
        assert str(jax.make_jaxpr(in_pieces)(layer, TOKENS)).count("jaxgdn_kernel") >= 10


@compiled_backends
def test_kimi_k3(backend, tmp_path):
    """transformers cannot load it, but its layer is GLM's with a gate of full rank."""
    heads = (2, 2, 8, 8) if backend == "xla" else (96, 96, 128, 128)
    model = build("glm5_next", heads, linear_lower_bound=-4.0).bfloat16().float()
    module = linear_layers(model)[0]
    module.g_a_proj = torch.nn.Identity()
    module.g_b_proj = torch.nn.Linear(HIDDEN, heads[1] * heads[3], bias=False).bfloat16().float()
    tensors = {key.removeprefix("forget_gate."): x for key, x in module.state_dict().items()}
    convs = tensors.pop("conv1d.weight").chunk(3)
    tensors |= {f"{name}_conv1d.weight": x for name, x in zip("qkv", convs, strict=True)}
    tensors["g_proj.weight"] = tensors.pop("g_b_proj.weight")
    tensors["A_log"] = torch.nn.functional.pad(tensors["A_log"], (0, heads[2] - heads[1]))
    if backend != "xla":
        tensors |= {key: x.bfloat16() for key, x in tensors.items() if "_proj" in key}
    prefix = "language_model.model.layers.0.self_attn."
    write_tensors(tmp_path, {prefix + key: x for key, x in tensors.items()})
    nested = {"num_heads": heads[0], "head_dim": heads[2], "short_conv_kernel_size": 4}
    nested |= {"gate_lower_bound": -4.0, "use_full_rank_gate": True, "kda_layers": [1]}
    text = {"model_type": "kimi_linear", "hidden_size": HIDDEN, "hidden_act": "situ"}
    text |= {"rms_norm_eps": 1e-3, "linear_attn_config": nested}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k3", "text_config": text})
    )
    got = serve(jaxgdn.Layer.load(tmp_path, 0), TOKENS, jaxgdn.Dispatcher(*[backend] * 3))
    assert_close(got, original(module), 1e-4 if backend == "xla" else 2e-2)


NESTED = {"num_heads": 4, "head_dim": 4, "short_conv_kernel_size": 3}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen4_exp", {"output_gate_type": None}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}),
        ("kimi_linear", {"linear_attn_config": NESTED}),
        ("glm5_next", {"linear_lower_bound": None}),
        ("glm5_next", {"linear_attn_config": NESTED | {"gate_lower_bound": -2.0}}),
        ("glm5_next", {"linear_attn_config": {"gate_lower_bound": None}}),
        ("glm5_next", {"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}}),
        ("bailing_hybrid", {"kda_lower_bound": -2.0}),
        ("bailing_hybrid", {"kda_safe_gate": False}),
    ],
    ids=str,
)
def test_options_are_read_as_transformers_reads_them(family, options, tmp_path):
    model = build(family, **copy.deepcopy(options))
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **options)  # As they were written, before transformers resolved them.
    got = run_sequence([jaxgdn.Layer.load(tmp_path, 0)], TOKENS)
    assert_close(got, original(linear_layers(model)[0]))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm5_next", {"linear_lower_bound": 5}),
        ("kimi_linear", {"gate_lower_bound": False}),
        ("olmo_hybrid", {"rms_norm_eps": -1}),
        ("lara_mini", {"output_gate_type": "sigmoid"}),
        ("bailing_hybrid", {"kda_lower_bound": None}),
        ("bailing_hybrid", {"kda_safe_gate": "no"}),
        ("bailing_hybrid", {"no_kda_lora": False}),
        ("bailing_hybrid", {"short_conv_kernel_size": ...}),  # Ling 2.5, which has no delta rule.
    ],
    ids=str,
)
def test_a_faulty_option_is_named(family, changes, tmp_path):
    config = {"model_type": family, "hidden_size": 8, "short_conv_kernel_size": 4}
    if family == "bailing_hybrid":
        config |= {"num_attention_heads": 2, "head_dim": 8}
    else:
        sizes = KDA_SIZES if FAMILIES[family].kda else GDN_SIZES
        config |= dict.fromkeys((*sizes, "linear_conv_kernel_dim"), 4)
    (tmp_path / "config.json").write_text(json.dumps(config))
    edit_config(tmp_path, **changes)
    write_tensors(tmp_path, {})
    with pytest.raises(ValueError, match=rf"config\.json: .*`{next(iter(changes))}`"):
        jaxgdn.Layer.load(tmp_path, 0)


@pytest.mark.parametrize("family", ["lara_mini", "bailing_hybrid"])
def test_released_names_and_transformers_names_give_one_layer(family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path)
    saved, tensors = jaxgdn.Layer.load(tmp_path, 0), read_tensors(tmp_path)
    if family == "lara_mini":
        assert "model.layers.0.linear_attn.in_proj.weight" in tensors
    else:  # `save_pretrained` writes neither the config nor the output projection as released.
        sizes = dict.fromkeys(
            ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"), ...
        )
        edit_config(tmp_path, **sizes, head_dim=8, linear_silu=True, no_kda_lora=True)
        tensors = {key.replace(".dense.", ".o_proj."): x for key, x in tensors.items()}
        assert "model.layers.0.attention.o_proj.weight" in tensors
    for form in (tensors, model.state_dict()):
        write_tensors(tmp_path, form)
        assert_same_bits(jaxgdn.Layer.load(tmp_path, 0), saved)
    with pytest.raises(ValueError, match="full-attention"):
        jaxgdn.Layer.load(tmp_path, 1)


@pytest.mark.parametrize("family", ["kimi_linear", "olmo_hybrid"])
def test_a_conv_may_be_stored_whole_or_in_parts(family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path)
    saved, whole = jaxgdn.Layer.load(tmp_path, 0), model.state_dict()
    heads, released = saved._heads, dict(whole)
    for key in [key for key in whole if "conv1d" in key]:
        parts = released.pop(key).tensor_split([heads.H * heads.K, 2 * heads.H * heads.K])
        for name, part in zip("qkv", parts, strict=True):
            released[key.replace("conv1d", f"{name}_conv1d")] = part
    for tensors in (whole, released):
        write_tensors(tmp_path, tensors)
        assert_same_bits(jaxgdn.Layer.load(tmp_path, 0), saved)
    with pytest.raises(ValueError, match="full-attention"):
        jaxgdn.Layer.load(tmp_path, 1)
