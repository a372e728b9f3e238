import functools
import re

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
)
from oracle import f64

import jaxgdn
from jaxgdn._core.backends import device_of
from jaxgdn._ops.matmul.api import project
from pallas_kernels import projection
from pallas_kernels.mosaic.target import Target, building


def inputs(rows, depth, widths, dtype="bfloat16"):
    normal = Model().normal
    return normal(rows, depth, dtype=dtype), [normal(depth, n, dtype=dtype) for n in widths]


def check(products, x, weights):
    for got, weight in zip(products, weights, strict=True):
        assert got.dtype == weight.dtype
        assert_close(got, f64(x) @ f64(weight), ROUNDING[weight.dtype.name] / 2)


@backends("interpret", "mosaic")
@pytest.mark.parametrize(("rows", "splits"), [(67, 1), (3, 2)])
@pytest.mark.hopper
def test_ragged_edges(backend, rows, splits, monkeypatch):
    x, weights = inputs(rows, 264, [72, 8])
    monkeypatch.setattr(projection, "BANDS", 2 // splits)
    monkeypatch.setattr(projection, "STAGES", 2)
    monkeypatch.setattr(projection, "count_splits", lambda *_: splits)
    with building(Target(device_of(), interpret=backend == "interpret")):
        check(jax.jit(lambda *args: projection.project(*args))(x, weights), x, weights)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("depth", "widths", "dtype"),
    [
        (2560, [8192, 4096, 32, 32], "bfloat16"),
        (4096, [2560], "float16"),
        (128, [4104], "bfloat16"),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch(depth, widths, dtype):
    x, weights = inputs(projection.MAX_ROWS if len(widths) > 1 else 64, depth, widths, dtype)
    run = jax.jit(functools.partial(project, backend="mosaic"))
    whole = run(x, *weights)
    check(whole, x, weights)
    for rows in (1, len(x) // 4 + 6):
        assert "mosaic_gpu" in run.lower(x[:rows], *weights).as_text()
        for _ in range(20):
            assert_same_bits(run(x[:rows], *weights), [y[:rows] for y in whole])


@needs_mosaic
@pytest.mark.portability
def test_a_decode_step_is_three_kernels():
    layer = jax.eval_shape(lambda: jaxgdn.Layer.random(jax.random.key(0), 2560))
    state = jax.eval_shape(lambda layer: layer.init_state(4), layer)
    decode = functools.partial(jaxgdn.Layer.decode, dispatcher=jaxgdn.Dispatcher("mosaic"))
    text = lower_for_cuda(decode, layer, jnp.zeros((2, 2560), jnp.bfloat16), state, ints(0, 1))
    assert text.count("custom_call @mosaic_gpu") == 3
    assert not re.search(r"stablehlo\.(dot|slice|concatenate|transpose|convert)", text)


@needs_mosaic
def test_what_the_kernel_does_not_serve_goes_to_xla():
    run = functools.partial(project, backend="mosaic")

    def launches(x, weights):
        text = lower_for_cuda(run, x, *weights)
        return text.count("custom_call @mosaic_gpu"), text.count("stablehlo.dot")

    x, weights = inputs(2, 64, [64, 30, 8])
    assert launches(x, weights) == (1, 1)
    check(project(x, *weights, backend="auto"), x, weights)
    assert launches(*inputs(projection.MAX_ROWS + 1, 64, [64])) == (0, 1)
    assert launches(*inputs(65, 256, [136])) == (0, 1)
    assert launches(*inputs(2, 64, [64], "float32")) == (0, 1)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "model")
    divided = jax.device_put(weights[0], jax.NamedSharding(mesh, jax.P(None, "model")))
    assert launches(x, [divided]) == (0, 1)
