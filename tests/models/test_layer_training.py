"""`layer(x, segment_ids)`, and the gradients of all of its weights."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Model, assert_close, backends, ints, offsets, relative_error
from jax import P
from oracle import f64

torch = pytest.importorskip("torch")

import layer_oracle as oracle  # noqa: E402

import jaxgdn  # noqa: E402
from jaxgdn.sharding import Specs, reorder_layer  # noqa: E402

HIDDEN = 32
SEGMENTS = ints([0, 0, 1, 2, 2, 2, 2, 2, 0, 2, 2, 2], [2] * 7 + [1] * 3 + [0] * 2)
X, D_OUT = Model().normal(2, *SEGMENTS.shape, HIDDEN)
XLA = jaxgdn.Dispatcher(prefill="xla")


@functools.cache
def small_layer(family="qwen3_next", size=8, dtype="float32", seed=0):
    """With NumPy weights, a long memory, and a norm whose weight matters."""
    heads = {"num_key_heads": 2, "num_value_heads": 2 if family.startswith("kimi") else 4}
    sizes = {"key_size": size, "value_size": size, "dtype": dtype, "family": family}
    like = jax.eval_shape(lambda: jaxgdn.Layer.random(jax.random.key(0), HIDDEN, **heads, **sizes))
    normal = Model(seed=seed).normal
    layer = jax.tree.map(lambda y: (normal(*y.shape) * y.shape[0] ** -0.5).astype(y.dtype), like)
    return dataclasses.replace(layer, dt_bias=layer.dt_bias - 2)


def by_name(layer):
    return {jax.tree_util.keystr(path)[1:]: y for path, y in jax.tree.leaves_with_path(layer)}


def both_passes(function, layer, x, d_out, *more):
    """The output, and the gradients of `layer` and of `x`."""
    out, pull_back = jax.vjp(lambda layer, x: function(layer, x, *more), layer, x)
    return out, *pull_back(d_out.astype(out.dtype))


@functools.partial(jax.jit, static_argnums=4)
def run(layer, x, d_out, ids, backend="xla"):
    call = functools.partial(jaxgdn.Layer.__call__, dispatcher=jaxgdn.Dispatcher(prefill=backend))
    return both_passes(call, layer, x, d_out, ids)


def assert_trees_close(got, want, tolerance=2e-5):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(x, y, tolerance)


def check(layer, ids, backend, tolerance):
    x, d_out = Model().normal(2, *ids.shape, HIDDEN, dtype=layer.qkv_proj.dtype)
    x[ids == 0] = d_out[ids == 0] = np.nan

    def expected(*arrays):
        weights = dict(zip(by_name(layer), arrays, strict=False))
        return oracle.by_document(lambda y: oracle.layer(y, layer, weights), arrays[-1], ids)

    want = oracle.with_gradients(expected, [*by_name(layer).values(), x], d_out)
    out, d_layer, d_x = run(layer, x, d_out, ids, backend)
    got = {"out": out, **by_name(d_layer), "x": d_x}
    errors = dict(zip(got, map(relative_error, got.values(), want), strict=True))
    assert all(error <= tolerance for error in errors.values()), errors
    assert not f64(out)[ids == 0].any() and not f64(d_x)[ids == 0].any()
    assert jax.tree.map(jnp.result_type, d_layer) == jax.tree.map(jnp.result_type, layer)


@pytest.mark.parametrize("family", ["qwen3_next", "olmo_hybrid", "kimi_linear", "kimi_k3"])
def test_gradients_are_those_of_a_float64_loop(family):
    check(small_layer(family), SEGMENTS, "xla", 2e-5)


def test_a_weights_gradient_is_not_added_up_in_bfloat16():
    check(small_layer(size=16, dtype="bfloat16"), np.ones((8, 50), np.int32), "xla", 1e-2)


@backends("mosaic", "mosaic-portable")
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_gradients_on_the_kernels(family, backend):
    ids = np.repeat(ints([1, 2, 0, 3], [3, 3, 4, 0]), [70, 3, 9, 118], axis=1)
    # The rule's kernels may add 1% to the 1% of the roundings between the stages.
    check(small_layer(family, 128, "bfloat16"), ids, backend, 2e-2)


def test_the_output_is_that_of_prefill():
    layer, rows = small_layer(), (ints(0, 1), offsets(12, 12))
    want, _ = jax.jit(jaxgdn.Layer.prefill)(layer, X.reshape(24, -1), layer.init_state(2), *rows)
    assert_close(jax.jit(jaxgdn.Layer.__call__)(layer, X), want.reshape(X.shape))


def test_padding_needs_no_eps():
    check(dataclasses.replace(small_layer(), eps=0.0), SEGMENTS, "xla", 2e-5)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "olmo_hybrid", "glm5_next"])
def test_gradients_are_those_of_transformers(family, tmp_path):
    pytest.importorskip("transformers")
    from hub_models import build, linear_layers

    model = build(family)
    model.save_pretrained(tmp_path / "weights")
    module, x = linear_layers(model)[0], torch.tensor(X, requires_grad=True)
    (out := module(x)).backward(torch.from_numpy(D_OUT))
    for (
        parameter
    ) in module.parameters():  # The loader then lays the gradients out as it does these.
        parameter.data = parameter.grad
    model.save_pretrained(tmp_path / "gradients")
    layer, d_layer = (jaxgdn.Layer.load(tmp_path / name, 0) for name in ("weights", "gradients"))
    assert_trees_close(run(layer, X, D_OUT, None), (f64(out), d_layer, f64(x.grad)), 1e-4)


def test_stacked_layers_under_scan_checkpoint_and_vmap():
    layers = small_layer(), small_layer(seed=1)
    stacked = jax.tree.map(lambda *y: np.stack(y), *layers)

    @jax.checkpoint
    def block(x, layer):
        return jax.vmap(lambda x, ids: layer(x[None], ids[None], dispatcher=XLA)[0])(x, SEGMENTS), 0

    scanned = functools.partial(both_passes, lambda layers, x: jax.lax.scan(block, x, layers)[0])
    between, *_ = run(layers[0], X, D_OUT, SEGMENTS)
    out, d_second, d_between = run(layers[1], between, D_OUT, SEGMENTS)
    _, d_first, d_x = run(layers[0], X, d_between, SEGMENTS)
    want = out, jax.tree.map(lambda *y: np.stack(y), d_first, d_second), d_x
    assert_trees_close(jax.jit(scanned)(stacked, X, D_OUT), want, 1e-4)


def on_mesh(kind, layer):
    """The arguments of `run`, by rows and by heads."""
    axes = (getattr(jax.sharding.AxisType, kind),) * 2
    mesh = jax.make_mesh((2, 2), ("dp", "tp"), axes, devices=jax.devices("cpu"))
    specs = Specs("tp", "dp").of(layer), *[P("dp")] * 3
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    return mesh, specs, jax.device_put((layer, X, D_OUT, SEGMENTS), shardings)


@pytest.mark.parametrize(
    ("kind", "family", "shards"),
    [("Explicit", "kimi_linear", 2), ("Explicit", "qwen3_next", 1), ("Auto", "qwen3_next", 2)],
)
def test_on_a_mesh_nothing_is_gathered(kind, family, shards):
    """But for the weights of a layer that is not in the order of its shards."""
    layer = small_layer(family)
    _, _, arguments = on_mesh(kind, reorder_layer(layer, shards))
    compiled = run.lower(*arguments).compile()
    out, d_layer, d_x = jax.device_get(compiled(*arguments))
    assert_trees_close((out, reorder_layer(d_layer, 1), d_x), run(layer, X, D_OUT, SEGMENTS))
    moved = re.findall(r"= (\S+) (?:all-gather|all-to-all|collective-permute)", compiled.as_text())
    # XLA's own conv passes a token to the next shard, not knowing that a row ends there.
    allowed = r"f32\[(32,\d+|\d+,4)]" if shards == 1 else r"f32\[1,\d+]" if kind == "Auto" else "$"
    assert all(re.match(allowed, x) for x in moved), moved


def test_under_shard_map_the_output_is_a_partial_sum():
    mesh, specs, arguments = on_mesh("Auto", reorder_layer(small_layer(), 2))

    @jax.shard_map(mesh=mesh, in_specs=specs[:3], out_specs=P("dp"))
    def call(layer, x, ids):
        return jax.lax.psum(layer(x, ids, dispatcher=XLA), "tp")

    out, d_layer, d_x = jax.device_get(jax.jit(functools.partial(both_passes, call))(*arguments))
    want = run(small_layer(), X, D_OUT, SEGMENTS)
    assert_trees_close((out, reorder_layer(d_layer, 1), d_x), want)
    with pytest.raises(ValueError, match="reorder_layer"):
        call(small_layer(), X, SEGMENTS)


def test_nnx_trains_the_weights_that_a_path_selects():
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")
    layer = small_layer("kimi_linear")
    model = nnx.Dict(layer=nnx.data(jax.tree.map(lambda y: nnx.Param(jnp.array(y)), layer)))
    chosen = nnx.Any(
        nnx.PathContains("A_log"),
        nnx.All(nnx.PathContains("z_proj"), lambda path, _: path[-1] == 1),
    )
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=chosen)

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            return jnp.sum(model.layer(X, SEGMENTS, dispatcher=XLA) * D_OUT)

        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, chosen))(model))

    state = layer.init_state(1)
    decoded = (
        jax.jit(jaxgdn.Layer.decode)(y, X[0, :1], state, ints(0)) for y in (model.layer, layer)
    )
    assert_trees_close(*decoded)
    step(model, optimizer)
    gradients = by_name(run(layer, X, D_OUT, SEGMENTS)[1])
    want = [y - gradients[k] * (k in ("A_log", "z_proj[1]")) for k, y in by_name(layer).items()]
    assert_trees_close(model.layer, want)


def test_errors():
    layer = small_layer("kimi_linear")
    with pytest.raises(ValueError, match=r"`x` must have shape \[B, T, hidden\]"):
        layer(X[0])
    with pytest.raises(ValueError, match=r"`segment_ids` must have shape \[B, T\] = \(2, 12\)"):
        layer(X, SEGMENTS[0])
    with pytest.raises(TypeError, match="`segment_ids` must be bool or integers, got float32"):
        layer(X, X[..., 0])
    first, second = layer.z_proj
    for dtype in ("int8", "float8_e4m3fn"):
        quantised = dataclasses.replace(layer, z_proj=(first, second.astype(jnp.dtype(dtype))))
        with pytest.raises(TypeError, match=rf"`z_proj\[1\]` must be bfloat16, .* got {dtype}"):
            quantised(X)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_an_empty_batch(shape):
    x = np.zeros((*shape, HIDDEN), np.float32)
    out, d_layer, _ = run(small_layer(), x, x, np.ones(shape, np.int32))
    assert out.shape == x.shape and not any(y.any() for y in jax.tree.leaves(d_layer))
