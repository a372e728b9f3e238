import functools
import itertools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ROUNDING,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    ints,
    lower_for_cuda,
    needs_mosaic,
    offsets,
)
from oracle import f64

import jaxgdn
from jaxgdn import project
from jaxgdn._core.backends import device_of
from pallas_kernels import projection
from pallas_kernels.mosaic.cluster_sums import Exchange
from pallas_kernels.mosaic.launch import shared_bytes
from pallas_kernels.mosaic.target import Target, building
from pallas_kernels.projection.plan import Plan, plan_for
from pallas_kernels.spec import NARROW, Device, InputNorm


def inputs(rows, depth, widths, dtype="bfloat16"):
    normal = Model().normal
    return normal(rows, depth, dtype=dtype), [normal(depth, n, dtype=dtype) for n in widths]


def around(x, weights, parts):
    """The keywords of `project`, for those of "norm", "offset", "swiglu" and "residual" named."""
    rng, options = np.random.default_rng(1), {"swiglu": "swiglu" in parts}
    if "norm" in parts:
        options["norm"] = rng.normal(size=x.shape[1]).astype(x.dtype), 0.25, int("offset" in parts)
    if "residual" in parts:
        shape = len(x), weights[0].shape[1]
        options["residual"] = rng.normal(0, x.shape[1] ** 0.5, shape).astype(x.dtype)
    return options


def exact(x, weights, norm=None, swiglu=False, residual=None):
    x = f64(x)
    if norm:
        x = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + norm[1]) * (f64(norm[0]) + norm[2])
    products = [x @ f64(weight) for weight in weights]
    if swiglu:
        gate, up = products
        products = [gate * (1 + np.tanh(gate / 2)) / 2 * up]
    return products if residual is None else [products[0] + f64(residual)]


def check(products, x, weights, roundings=1, **options):
    """A norm adds a rounding to each product's input."""
    roundings += ("norm" in options) * (1 + options.get("swiglu", 0))
    for got, want in zip(products, exact(x, weights, **options), strict=True):
        assert got.dtype == weights[0].dtype
        assert_close(got, want, roundings * ROUNDING[got.dtype.name] / 2)


def run_kernel(backend, plan, x, weights, norm=(None, 0.0), swiglu=False, residual=None):
    settings = {"norm": InputNorm(*norm[1:]), "swiglu": swiglu, "plan": plan}
    with building(Target(device_of(), interpret=backend == "interpret")):
        run = jax.jit(lambda *arrays: projection.project(*arrays, **settings))
        return run(x, weights, norm[0], residual)


def launches(function, *args, **options):
    """Those of kernels, and those of XLA's products."""
    text = lower_for_cuda(lambda *args: function(*args, **options), *args)
    return text.count("custom_call @mosaic_gpu"), text.count("stablehlo.dot")


@backends("interpret", "mosaic")
@pytest.mark.parametrize(
    ("rows", "widths", "parts", "plan"),
    [
        (131, [72, 8], "norm offset", Plan(2, 2, 1, 2, 64, 2, 64)),
        (131, [152, 152], "norm swiglu residual", Plan(2, 2, 1, 2, 64, 2, 64, 16)),
        (5, [168, 168], "swiglu", Plan(2, 1, 1, 1, 8, 2, 64, 32)),
        (3, [72], "norm residual", Plan(1, 1, 2, 1, 8, 2, 64)),
        (27, [40, 40], "norm swiglu residual", Plan(2, 1, 2, 1, 32, 2, 128)),
        (9, [72, 72], "swiglu", Plan(4, 1, 1, 1, 16, 2, 128)),
        (2, [200], "residual", Plan(1, 3, 1, 1, 8, 4, 128)),
    ],
)
@pytest.mark.hopper
def test_ragged_edges(backend, rows, widths, parts, plan):
    x, weights = inputs(rows, 264, widths)
    options = around(x, weights, parts)
    check(run_kernel(backend, plan, x, weights, **options), x, weights, **options)


@backends("interpret", "mosaic")
@pytest.mark.hopper
def test_a_cluster_of_two_panels_with_two_workers(backend, request):
    """The interpreter needs a thread for each of 12 warpgroups, and each CPU device brings one."""
    if backend == "interpret" and len(jax.devices("cpu")) < 16:
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", request.node.nodeid]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "16"}
        subprocess.run(
            command, env=environment, cwd=request.config.rootpath, check=True, timeout=300
        )
        return
    x, weights = inputs(200, 264, [72])
    options, plan = around(x, weights, "norm residual"), Plan(2, 1, 2, 2, 64, 2, 64)
    check(run_kernel(backend, plan, x, weights, **options), x, weights, **options)


@backends("xla", "interpret", "mosaic")
@pytest.mark.hopper
def test_the_norm_has_the_range_and_accuracy_of_float32(backend):
    """1 + weight is no bfloat16 here, and a row of NaN reaches no other."""
    x, norm = np.ones((4, 64), np.float32), (np.full(64, 2.0**-8, jnp.bfloat16), 0.0, 1)
    x[:, ::2] = 1.75
    x = (x * np.array([[2.0**-50], [1], [2.0**50], [np.nan]])).astype(jnp.bfloat16)
    weights = [np.eye(64, dtype=jnp.bfloat16)]
    if backend == "xla":
        [got] = project(x, *weights, norm=norm, backend=backend)
    else:
        [got] = run_kernel(backend, None, x, weights, norm)
    check([got[:3]], x[:3], weights, norm=norm)
    assert_same_bits([got[0], got[2]], [got[1], got[1]])
    assert np.isnan(f64(got[3])).all() and f64(got[1, 0]) > f64(x[1, 0]) / np.sqrt(2.03125)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("most", "depth", "widths", "dtype", "parts"),
    [
        (256, 2560, [8192, 4096, 32, 32], "bfloat16", ""),
        (256, 2560, [8192, 4096, 32, 32], "bfloat16", "norm offset"),
        (64, 4096, [2560], "float16", "residual"),
        (256, 2560, [9216, 9216], "bfloat16", "norm swiglu"),
        (256, 520, [12288, 12288], "float16", "swiglu"),
        (256, 320, [17408, 17408], "bfloat16", "norm swiglu residual"),
        (256, 2560, [128, 40], "bfloat16", "norm"),
        (64, 1024, [512, 512], "bfloat16", "norm swiglu"),
        (64, 128, [4104], "bfloat16", ""),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch(most, depth, widths, dtype, parts):
    x, weights = inputs(most, depth, widths, dtype)
    options, weights = around(x, weights, parts), jax.device_put(weights)

    @jax.jit
    def run(x, weights):
        own = {k: y[: len(x)] if k == "residual" else y for k, y in options.items()}
        return project(x, *weights, **own, backend="mosaic")

    whole = run(x, weights)
    check(whole, x, weights, **options)
    for rows in (1, len(x) // 4 + 6):
        assert "mosaic_gpu" in run.lower(x[:rows], weights).as_text()
        for _ in range(20):
            assert_same_bits(run(x[:rows], weights), [y[:rows] for y in whole])


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("rows", "depth", "widths", "dtype", "parts"),
    [
        (256, 9216, [2560], "bfloat16", "residual"),
        (131, 4104, [2568], "float16", "residual"),
        (65, 4096, [2560], "bfloat16", "norm offset"),
        (200, 2048, [512, 512], "bfloat16", "norm swiglu residual"),
        (256, 6144, [5120], "bfloat16", ""),
    ],
)
def test_many_rows_of_a_tall_weight(rows, depth, widths, dtype, parts):
    """A cluster's blocks send each other their sums, into memory that their rings have used."""
    x, weights = inputs(rows, depth, widths, dtype)
    options, weights = around(x, weights, parts), jax.device_put(weights)
    run = jax.jit(lambda x, weights: project(x, *weights, **options, backend="mosaic"))
    assert "mosaic_gpu" in run.lower(x, weights).as_text()
    check(first := run(x, weights), x, weights, **options)
    for _ in range(50):
        assert_same_bits(run(x, weights), first)


@pytest.mark.parametrize("parts", ["norm", "norm offset swiglu residual", "residual"])
def test_the_reference(parts):
    x, weights = inputs(5, 24, [10] * (1 + ("swiglu" in parts)), "float32")
    options = around(x, weights, parts)
    check(project(x, *weights, **options), x, weights, **options)


def test_gradients_are_right_and_ignore_a_padding_row():
    x, weights = inputs(3, 8, [4, 4], "float32")
    options = around(x, weights, "norm offset swiglu residual")
    arrays = [x, *weights, options["norm"][0], options["residual"]]
    x[2] = np.nan

    def loss(function, x, gate, up, norm_weight, residual):
        settings = {"norm": (norm_weight, 0.25, 1), "swiglu": True, "residual": residual}
        return function(x, [gate, up], **settings)[0][:2].sum()

    ours = functools.partial(loss, lambda x, weights, **more: project(x, *weights, **more))
    for i, got in enumerate(jax.jit(jax.grad(ours, range(5)))(*arrays)):
        step = 1e-6 * np.random.default_rng(i).normal(size=got.shape)
        ends = [[*arrays[:i], f64(arrays[i]) + h, *arrays[i + 1 :]] for h in (step, -step)]
        want = (loss(exact, *ends[0]) - loss(exact, *ends[1])) / 2
        np.testing.assert_allclose((f64(got) * step).sum(), want, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.filterwarnings("ignore::jaxgdn.FallbackWarning")
def test_auto_differentiates_what_the_kernel_would_serve():
    x, weights = inputs(3, 64, [64, 64])
    options = around(x, weights, "norm swiglu residual")

    def loss(x, weights, backend):
        return project(x, *weights, **options, backend=backend)[0].astype(jnp.float32).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    pairs = (jax.tree.leaves(gradient(x, weights, backend)) for backend in ("auto", "xla"))
    for got, want in zip(*pairs, strict=True):
        assert_close(got, want, ROUNDING["bfloat16"])


@pytest.mark.parametrize(
    ("widths", "options", "error", "message"),
    [
        ([], {}, ValueError, "1 to 4 `weights`, not 0"),
        ([8] * 5, {}, ValueError, "1 to 4 `weights`, not 5"),
        ([8], {"swiglu": True}, ValueError, "`swiglu` needs two weights"),
        ([8, 24], {"swiglu": True}, ValueError, "`weights[1]` must have the gate's shape (16, 8)"),
        ([8, 8], {"residual": np.ones((2, 8))}, ValueError, "one output, and there are 2"),
        ([8], {"residual": np.ones((2, 16))}, ValueError, "[tokens, outputs] = (2, 8), got"),
        ([8], {"norm": np.ones(16)}, TypeError, "`norm` must be (weight, eps) or"),
        ([8], {"norm": (None, 0.1)}, TypeError, "`norm[0]` must be a JAX or NumPy array"),
        (
            [8],
            {"norm": (np.ones(8), 0.1)},
            ValueError,
            "`norm[0]` must have shape [inputs] = (16,)",
        ),
        ([8], {"norm": (np.ones(16), -1)}, ValueError, "`eps` must not be negative"),
        ([8], {"norm": (np.ones(16), np.ones(1))}, TypeError, "`eps` must be a Python number"),
        ([8], {"backend": "cuda"}, ValueError, "Unsupported `backend` 'cuda'"),
    ],
)
def test_wrong_input_is_named(widths, options, error, message):
    x, weights = inputs(2, 16, widths)
    with pytest.raises(error, match=re.escape(message)):
        project(x, *weights, **options)


def test_a_wrong_weight_is_named():
    x, [weight] = inputs(2, 16, [8])
    with pytest.raises(ValueError, match=r"`weights\[1\]` must have shape .* the transpose of"):
        project(x, weight, weight.T)
    with pytest.raises(TypeError, match=r"`weights\[0\]` must be floating-point, got int8"):
        project(x, weight.astype(np.int8))


@pytest.mark.parametrize("method", ["decode", "prefill", "step", "verify"])
def test_a_layer_takes_a_norm_and_a_residual(method):
    sizes = {"num_key_heads": 1, "num_value_heads": 2, "key_size": 8, "value_size": 8}
    layer = jaxgdn.Layer.random(jax.random.key(0), 16, **sizes, dtype=jnp.float32)
    x, [square] = inputs(2, 16, [16], "float32")
    options = around(x, [square], "norm offset residual")
    norm, residual = options["norm"], options["residual"]
    rows = {"decode": [ints(0, 1)], "step": [ints(0), ints(1), ints(1, 2)]}
    rows = rows.get(method, [ints(0), offsets(2)])

    def run(x, **more):
        state = layer.init_state(2, ring_length=2, max_draft=2)
        call = functools.partial(getattr(layer, method), dispatcher=jaxgdn.Dispatcher("xla", "xla"))
        return jax.jit(lambda x, state: call(x, state, *rows, **more)[0])(x, state)

    normed = exact(x, [np.eye(16)], norm)[0].astype(np.float32)
    assert_close(run(x, norm=norm, residual=residual), f64(run(normed)) + residual, 1e-5)
    with pytest.raises(ValueError, match="`residual` must have shape"):
        run(x, residual=residual[:1])


@needs_mosaic
@pytest.mark.portability
def test_a_decode_step_is_three_kernels_and_its_block_five():
    layer = jax.eval_shape(lambda: jaxgdn.Layer.random(jax.random.key(0), 2560))
    state = jax.eval_shape(lambda layer: layer.init_state(4), layer)
    decode = functools.partial(jaxgdn.Layer.decode, dispatcher=jaxgdn.Dispatcher("mosaic"))
    shapes = (2, 2560), (2560,), (2560, 9216), (9216, 2560)
    x, *weights = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)

    def block(layer, x, state, slots, norm_weight, up, down):
        norm = norm_weight, 1e-6, 1
        x, state = decode(layer, x, state, slots, norm=norm, residual=x)
        [inner] = project(x, up, up, norm=norm, swiglu=True, backend="mosaic")
        return project(inner, down, residual=x, backend="mosaic"), state

    for count, function, more in ((3, decode, []), (5, block, weights)):
        text = lower_for_cuda(function, layer, x, state, ints(0, 1), *more)
        assert text.count("custom_call @mosaic_gpu") == count
        assert not re.search(r"stablehlo\.(dot|slice|concatenate|transpose|convert|add|red)", text)


@pytest.mark.parametrize("sms", [16, 114, 132])
def test_every_plan_fits_and_sums_in_one_order(sms):
    device = Device("a Hopper", (9, 0), sms)
    for depth, width, swiglu in itertools.product(
        (8, 520, 4096), (8, 128, 1000, 2560, 4104, 9216, 248320), (False, True)
    ):
        weights = [jax.ShapeDtypeStruct((depth, width), jnp.bfloat16)] * (1 + swiglu)
        batches = (jax.ShapeDtypeStruct((n, depth), jnp.bfloat16) for n in (1, 20, 64, 65, 256))
        plans = [plan_for(x, weights, swiglu, device) for x in batches]
        is_tall = NARROW < width < depth
        assert len({plan.splits for plan in plans[: 3 if is_tall else None]}) == 1
        # A worker holds one stage while it waits for the next.
        assert all(plan.stages >= 2 and not plan.bands % (1 + swiglu) for plan in plans)
        assert all(plan.splits == 1 or plan.turns == 1 for plan in plans)
        for plan in plans:
            terms = Exchange(plan.splits, plan.workers, plan.height, plan.bands).terms()
            assert plan.splits == 1 or shared_bytes(terms) + 3 * 1024 < device.smem_bytes


@needs_mosaic
@pytest.mark.portability
def test_the_kernel_asks_for_no_early_start():
    x, [weight] = inputs(2, 64, [64])
    assert "uses_pdl" not in lower_for_cuda(functools.partial(project, backend="mosaic"), x, weight)
    norm = functools.partial(jaxgdn.gated_rms_norm, backend="mosaic")
    assert "uses_pdl" in lower_for_cuda(norm, x, x, x[0])


@needs_mosaic
def test_xla_takes_over_if_mosaic_loses_its_private_descriptors(monkeypatch):
    monkeypatch.delattr("jax.experimental.mosaic.gpu.LaunchContext._get_tma_desc")
    x, weights = inputs(2, 64, [64])
    assert launches(project, x, *weights, backend="mosaic") == (0, 1)


@needs_mosaic
def test_the_kernel_serves_its_most_rows_of_an_mlp():
    """These plans have slivers, and clusters whose terms take the place of the ring."""
    shapes = (projection.MAX_ROWS, 2560), (2560, 9216), (9216, 2560)

    def mlp(x, up, down):
        [inner] = project(x, up, up, swiglu=True, backend="mosaic")
        return project(inner, down, residual=x, backend="mosaic")

    assert launches(mlp, *(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes)) == (2, 0)


@needs_mosaic
def test_what_the_kernel_does_not_serve_goes_to_xla():
    def count(x, weights):
        return launches(project, x, *weights, backend="mosaic")

    x, weights = inputs(2, 64, [64, 30, 8])
    assert count(x, weights) == (1, 1)
    check(project(x, *weights), x, weights)
    assert count(*inputs(projection.MAX_ROWS + 1, 64, [64])) == (0, 1)
    assert count(*inputs(2, 64, [64], "float32")) == (0, 1)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "model")
    divided = jax.device_put(weights[0], jax.NamedSharding(mesh, jax.P(None, "model")))
    assert count(x, [divided]) == (0, 1)


@needs_mosaic
@pytest.mark.hopper
@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_xla_does_the_parts_that_the_kernel_cannot(runs):
    """The norm in float16, where these inputs times its weight overflow, and a wider residual."""
    x, weights = inputs(2, 64, [64], "float16")
    x, options = x * np.float16(1e4), around(x, weights, "norm offset residual")
    options["residual"] = options["residual"].astype(np.float32)
    assert launches(project, x, *weights, **options, backend="mosaic") == (1, 0)
    [got] = project(x, *weights, **options, backend="mosaic" if runs else "xla")
    assert got.dtype == np.float32
    assert_close(got, exact(x, weights, **options)[0], ROUNDING["float16"])


@needs_mosaic
def test_the_kernel_serves_each_shard_of_an_mlp():
    x, (gate, up) = inputs(2, 64, [128, 128])
    norm, P = around(x, [gate], "norm")["norm"], jax.P
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "tp")

    def mlp(x, gate, up, down, backend):
        @jax.shard_map(mesh=mesh, in_specs=(P(), *[P(None, "tp")] * 2, P("tp")), out_specs=P())
        def shard(x, gate, up, down):
            [inner] = project(x, gate, up, norm=norm, swiglu=True, backend=backend)
            share = jnp.where(jax.lax.axis_index("tp") == 0, x, 0)
            return jax.lax.psum(project(inner, down, residual=share, backend=backend)[0], "tp")

        return shard(x, gate, up, down)

    assert launches(mlp, x, gate, up, up.T, backend="mosaic") == (2, 0)
    [want] = exact(*exact(x, [gate, up], norm, swiglu=True), [up.T], residual=x)
    assert_close(mlp(x, gate, up, up.T, "xla"), want, 2 * ROUNDING["bfloat16"])
