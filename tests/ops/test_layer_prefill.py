"""The conv, the recurrence and the norm of a prefill, as every model and engine runs them."""

import importlib

import numpy as np
import oracle
import pytest
from helpers import TOLERANCE, assert_close, backends, conv_sequences, ints, offsets, qwen
from oracle import Oracle, f64

from jaxgdn._ops.functions import JAX
from jaxgdn._ops.layer import api as composites
from jaxgdn._ops.recurrent.prefill import Prompts
from pallas_kernels.spec import ConvAndNorm, GatedNorm, Rule, Saves, Tokens


def front_end(library, backend):
    """And what makes its arrays."""
    if library == "jax":
        return JAX, lambda *arrays: arrays
    pytest.importorskip("torch")
    tensors = importlib.import_module("torch_helpers").tensors
    return importlib.import_module("jaxgdn.torch._ops.functions").TORCH, lambda *x: tensors(
        backend, *x
    )


def check(model, lengths, slots, backend, library="jax", saves=(None, None)):
    """Two tokens before the sequences and three after are in none. Their gates are NaN."""
    count, cu = sum(lengths) + 5, offsets(*lengths) + 2
    norm = GatedNorm(1e-5, "sigmoid") if model.kda else GatedNorm(1e-6, "silu")
    shapes = (count, model.HV, model.V), (model.width, 4), (model.V,), (6, model.width, 3)
    z, taps, weight, window = (model.normal(*shape, dtype=model.dtype) for shape in shapes)
    (raw, *gates), pool = model.tokens(count), model.pool(6)
    qkv, windows = conv_sequences(raw, taps, window, None, slots, cu)
    truth, saved = Oracle(pool), Oracle(pool)
    want = oracle.gated_norm(truth.prefill((qkv, *gates), slots, cu), z, weight, *norm)
    for row, (length, slot) in enumerate(zip(*saves, strict=True) if saves[0] is not None else ()):
        own = slots[row : row + 1], cu[row] + ints(0, length)
        saved.prefill((qkv, *gates), *own)
        truth.pool[slot] = saved.pool[slots[row]]
        windows[slot] = conv_sequences(raw, taps, window, None, *own)[1][slots[row]]
    padding = ~want.any(axis=(1, 2))
    z[padding] = np.nan

    front, arrays = front_end(library, backend)
    out, window, pool = composites.prefill(
        front,
        Tokens(*arrays(raw, *gates)),
        ConvAndNorm(*arrays(z, taps, None, weight, window)),
        *arrays(pool),
        Prompts(*arrays(slots, cu, None), Saves(*arrays(*saves))),
        rule=Rule(),
        norm=norm,
        backend=backend,
    )
    assert padding.sum() >= 5 and not f64(out)[padding].any()
    assert_close(out, want, TOLERANCE)
    assert_close(pool, truth.pool, TOLERANCE)
    np.testing.assert_array_equal(f64(window), windows)


@backends("xla", "interpret", "mosaic")
def test_matches_the_float64_loop(backend):
    check(qwen(K=64, dtype="float16"), [5, 3, 70], ints(3, -1, 0), backend)


@backends("xla", "mosaic", "mosaic-fused", "mosaic-split")
@pytest.mark.parametrize(("library", "kda"), [("jax", True), ("torch", False)])
def test_sequences_with_saves(library, kda, backend):
    model, saves = qwen(H=2, HV=4, kda=kda, dtype="float16"), (ints(170, 0, 64), ints(1, 3, 5))
    check(model, [300, 0, 141], ints(4, 2, 0), backend, library, saves)


@pytest.mark.parametrize(
    ("tokens", "activation", "message"), [(4, "silu", "`z`"), (3, "relu", "`activation`")]
)
def test_bad_input_is_named(tokens, activation, message):
    model = qwen(HV=1, K=64, V=64)
    x, z, weight = model.normal(3, 1, 64), model.normal(tokens, 1, 64), model.normal(64)
    with pytest.raises(ValueError, match=message):
        composites.normed(JAX, x, z, weight, GatedNorm(1e-6, activation), "xla")
