"""The likeliest word, against float64 logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import backends, lower_for_cuda, needs_mosaic
from oracle import f64

from jaxgdn._core.backends import device_of
from jaxgdn._ops.matmul.head import likeliest
from pallas_kernels import projection
from pallas_kernels.mosaic.target import Target, building
from pallas_kernels.projection.plan import Plan

pytestmark = pytest.mark.hopper


def check(run, rows, inputs, words, dtype=jnp.bfloat16):
    """Small integers give exact sums and many ties. Every logit is negative, and one row is NaN."""
    rng = np.random.default_rng(0)
    x, head = rng.integers(-1, 2, (rows, inputs)), rng.integers(-1, 2, (words, inputs))
    head[-1], head[words // 2 :: 97][:-1] = x[0], x[-1]
    x[:, 0], head[:, 0] = 64, -64
    x, head = x.astype(dtype), head.astype(dtype)
    x[1:2] = np.nan
    want = (f64(x) @ f64(head).T).argmax(axis=1)
    np.testing.assert_array_equal(jax.jit(run)(x, head), want)


@backends("interpret", "mosaic")
@pytest.mark.parametrize(
    ("rows", "plan"), [(3, Plan(1, 3, 1, 1, 8, 2, 128)), (131, Plan(3, 2, 1, 2, 64, 2, 64))]
)
def test_ragged_edges(backend, rows, plan):
    with building(Target(device_of(), interpret=backend == "interpret")):
        check(lambda x, head: projection.likeliest(x, head, plan)[0], rows, 136, 299)


@backends("xla", "mosaic")
@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, jnp.bfloat16), (40, jnp.float16), (256, "bfloat16")]
)
def test_a_whole_vocabulary(backend, rows, dtype):
    sizes = (64, 1001) if backend == "xla" else (520, 100_277)
    check(lambda x, head: likeliest(x, head, backend), rows, *sizes, dtype)


@needs_mosaic
@pytest.mark.parametrize(
    ("rows", "inputs", "words", "dtype", "kernels"),
    [
        (256, 64, 256, "bfloat16", 1),
        (257, 64, 256, "bfloat16", 0),
        (2, 60, 256, "bfloat16", 0),
        (2, 64, 255, "bfloat16", 0),
        (2, 64, 256, "float32", 0),
    ],
)
def test_what_the_kernel_does_not_serve_goes_to_xla(rows, inputs, words, dtype, kernels):
    arrays = (jax.ShapeDtypeStruct((n, inputs), dtype) for n in (rows, words))
    text = lower_for_cuda(lambda x, head: likeliest(x, head, "mosaic"), *arrays)
    assert text.count("custom_call @mosaic_gpu") == kernels
