"""The two passes of the conv that trains, and the gated norm's backward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROUNDING, Model, assert_close, assert_same_bits, backends, ints
from oracle import f64

torch = pytest.importorskip("torch")

import layer_oracle as oracle  # noqa: E402

import jaxgdn  # noqa: E402
from jaxgdn._ops.conv.documents import CONV, links_of  # noqa: E402
from jaxgdn._ops.functions import JAX  # noqa: E402
from jaxgdn._ops.norm.api import GATED_NORM  # noqa: E402
from pallas_kernels.spec import GatedNorm  # noqa: E402

both_forms = backends("xla", "interpret", "mosaic", "mosaic-portable")
on_a_gpu = backends("mosaic", "mosaic-portable")
#: Documents of one and two tokens, an id that comes back, and a document that lies across the end
#: of a span. The first row's last id is the second row's first.
SEGMENTS = ints([0, 1, 2, 2, 1, *[3] * 12, 0, 0, *[3] * 3, *[4] * 13], [4] * 27 + [5] * 6 + [0, 6])


def passes(pair, operands, d_out, **options):
    """The output and the gradients, from the operations themselves."""

    @jax.jit
    def run(operands, d_out):
        [out] = JAX.run(pair.forward, *operands, **options)
        results = JAX.run(pair.backward, *operands, d_out, **options)
        return jax.tree.leaves([out, pair.gradients(jnp, operands, results)])

    return jax.block_until_ready(run(operands, d_out))


def assert_all_close(got, want, dtype):
    for x, y in zip(got, want, strict=True):
        assert_close(f64(x).reshape(y.shape), y, ROUNDING[dtype])


def check_conv(ids, channels, width, dtype, has_bias, activation, backend):
    normal, padding = functools.partial(Model().normal, dtype=dtype), ids == 0
    x, d_out = normal(*ids.shape, channels), normal(*ids.shape, channels)
    weights = normal(channels, width), normal(channels) if has_bias else None
    x[padding] = d_out[padding] = np.nan

    def expected(x, *weights):
        return oracle.by_document(lambda y: oracle.conv(y, *weights, activation), x, ids)

    operands = x.reshape(-1, channels), *weights, links_of(JAX, ids)
    call = functools.partial(passes, CONV, operands, d_out.reshape(-1, channels))
    got = call(activation=activation, backend=backend)
    assert_all_close(got, oracle.with_gradients(expected, (x, *weights), d_out), dtype)
    assert not any(f64(y)[padding.ravel()].any() for y in got[:2])
    if backend.startswith("mosaic"):
        assert_same_bits(call(activation=activation, backend=backend), got)


@both_forms
def test_the_conv_keeps_documents_apart(backend):
    check_conv(SEGMENTS, 12, 4, "bfloat16", True, "silu", backend)


@backends("xla", "interpret-portable", "mosaic")
def test_the_conv_with_more_taps_than_it_loads_ahead(backend):
    check_conv(np.ones((1, 8), int), 131, 7, "float32", False, None, backend)


@backends("xla", "mosaic")
def test_the_conv_of_one_token(backend):
    check_conv(ints([1]), 131, 2, "float32", False, None, backend)


@on_a_gpu
@pytest.mark.parametrize(
    ("channels", "width", "dtype"), [(2048, 4, "bfloat16"), (2880, 7, "float16")]
)
def test_the_conv_at_a_models_size(channels, width, dtype, backend):
    lengths = np.random.default_rng(0).geometric(0.05, 200)
    ids = np.repeat(np.arange(200) % 5, lengths)[:1002].reshape(2, -1)
    check_conv(ids, channels, width, dtype, False, "silu", backend)


@backends("xla", "interpret", "mosaic")
def test_nan_stays_in_its_document(backend):
    ids, normal = ints([1, 1, 2, 2, 3, 3]), Model().normal
    x, d_out = normal(6, 4), normal(6, 4)
    x[2:4] = d_out[2:4] = np.nan
    operands = x, normal(4, 4), None, links_of(JAX, ids)
    for y in passes(CONV, operands, d_out, activation="silu", backend=backend)[:2]:
        assert (np.isnan(y) == (ids.T == 2)).all()


def check_norm(shape, dtype, backend, kinds=(1, 0), gated=True, activation="silu", **options):
    """`kinds` has the rows of the weight and of the bias, or 0 for none."""
    normal = functools.partial(Model().normal, dtype=dtype)
    weights = [normal(rows, shape[2]) if rows else None for rows in kinds]
    operands, d_out = (normal(*shape), normal(*shape) if gated else None, *weights), normal(*shape)
    expected = functools.partial(oracle.norm, eps=1e-3, activation=activation, **options)
    norm = GatedNorm(1e-3, activation)
    got = passes(GATED_NORM, operands, d_out, norm=norm, backend=backend, **options)
    assert_all_close(got, oracle.with_gradients(expected, operands, d_out), dtype)


@both_forms
def test_the_norm(backend):
    check_norm((19, 5, 128), "bfloat16", backend)


@backends("xla", "interpret-portable", "mosaic")
@pytest.mark.parametrize(
    "options",
    [
        {"kinds": (2, 2), "centered": True, "activation": "sigmoid"},
        {"kinds": (1, 1), "centered": True, "gate_first": True},
        {"kinds": (0, 0), "gated": False},
    ],
    ids=["layer-norm", "gate-first", "bare"],
)
def test_the_norms_options(options, backend):
    check_norm((3, 2, 132), "float32", backend, **options)


@on_a_gpu
@pytest.mark.parametrize("shape", [(1001, 32, 128), (77, 30, 192), (50, 1, 1024)])
def test_the_norm_at_a_models_size(shape, backend):
    check_norm(shape, "bfloat16", backend, activation="sigmoid")


@backends("xla", "interpret", "mosaic")
def test_a_row_of_zeros_has_a_gradient_unless_it_is_padding(backend):
    x, z, d_out = Model().normal(3, 4, 1, 128)
    weight, x[:2] = Model(seed=1).normal(1, 128), 0
    z[0] = d_out[0] = 0
    want = oracle.with_gradients(oracle.norm, (x, z, weight), d_out)
    z[0] = d_out[0] = np.nan
    options = {"norm": GatedNorm(1e-6, "silu"), "keep_zeros": True, "backend": backend}
    assert_all_close(passes(GATED_NORM, (x, z, weight, None), d_out, **options), want, "float32")


@backends("xla", "interpret", "mosaic")
def test_the_public_norm_is_differentiable(backend):
    check_public_norm(*Model().normal(3, 2, 3, 128), backend=backend)


@pytest.mark.parametrize("shape", [(2, 8, 2, 16), (2, 3, 2, 16), (2, 4, 16)])
def test_the_public_norm_gathers_neither_the_batch_nor_the_heads(shape):
    """But for the heads of a few tokens."""
    mesh = jax.make_mesh((2, 2), ("dp", "tp"), devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh, jax.P("dp", None, "tp" if len(shape) == 4 else None))
    text = check_public_norm(*jax.device_put([*Model().normal(3, *shape)], sharding), backend="xla")
    assert ("all-gather" in text) == (shape[1] == 3)


def check_public_norm(x, z, d_out, backend):
    def run(x, z, weight, d_out):
        norm = functools.partial(jaxgdn.gated_rms_norm, backend=backend)
        out, pull_back = jax.vjp(norm, x, z, weight)
        return out, *pull_back(jax.reshard(d_out, jax.typeof(out).sharding) if sharded else d_out)

    operands, sharded = (x, z, Model(seed=1).normal(x.shape[-1])), isinstance(x, jax.Array)
    compiled = jax.jit(run).lower(*operands, d_out).compile()
    want = oracle.with_gradients(oracle.norm, operands, d_out)
    assert_all_close(compiled(*operands, d_out), want, "float32")
    return compiled.as_text()
