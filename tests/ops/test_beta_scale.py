"""`beta_scale`, in every function that takes raw gates."""

import jax
import numpy as np
import oracle
import pytest
from helpers import (
    RAW,
    TOLERANCE,
    Model,
    assert_close,
    backends,
    cache_for,
    conv_inputs,
    e,
    every_backend,
    every_decode_backend,
    ints,
    offsets,
    plain_tokens,
    qwen,
    true_pool,
)
from oracle import Oracle

import jaxgdn

kinds = pytest.mark.parametrize(
    ("kda", "beta_scale"), [(False, 2), (True, 0.5)], ids=["gdn", "kda"]
)


@every_decode_backend
def test_a_full_write_at_scale_two_reflects_the_state(backend):
    pool, tokens = np.full((1, 1, 128, 128), 3, np.float32), plain_tokens(e(0), e(0), 0 * e(0))
    out, pool = jaxgdn.decode(*tokens, pool, ints(0), beta_scale=2, **RAW, backend=backend)
    assert_close(out, np.full(out.shape, -3))
    assert_close(pool[0, 0], np.tile(3 - 6 * e(0), (128, 1)))


@every_decode_backend
@kinds
def test_replay_decode(backend, kda, beta_scale):
    model = Model(HV=1, kda=kda)
    cache, options = cache_for(model, 2, 2), {"beta_scale": beta_scale, "backend": backend}
    reference = Oracle(cache.pool, beta_scale=beta_scale)
    for _ in range(2):
        tokens = model.tokens(1)
        out, cache = jaxgdn.replay_decode(*tokens, cache, ints(1), **options)
        assert_close(out, reference.decode(tokens, [1]), 1e-4)
    assert_close(true_pool(cache), reference.pool, 1e-4)


@every_backend
@kinds
def test_verify(backend, kda, beta_scale):
    model = Model(HV=1, kda=kda)
    cache, tokens, rows = cache_for(model, 2, 4), model.tokens(3), (ints(1), offsets(3))
    reference = Oracle(cache.pool, beta_scale=beta_scale)
    options = {"max_draft": 3, "beta_scale": beta_scale, "backend": backend}
    out, cache = jaxgdn.verify(*tokens, cache, *rows, **options)
    assert_close(out, reference.verify(tokens, *rows), 1e-4)
    reference.commit([1], [2])
    cache = jaxgdn.commit(cache, ints(1), ints(2), backend="xla")
    assert_close(true_pool(cache), reference.pool, 1e-4)


@every_backend
@pytest.mark.parametrize("ring", [False, True], ids=["pool", "cache"])
def test_fused_decode(backend, ring):
    model = Model(HV=1)
    (qkv, a, b, *gates), cache = model.tokens(1), cache_for(model, 4, 2)
    _, weight, conv, _ = conv_inputs(0, model.width)
    z, gain, reference = model.normal(1, 1, 64), model.normal(64), Oracle(cache.pool, beta_scale=2)
    args = qkv, z, a, b, weight, *gates, gain, conv, cache if ring else cache.pool, ints(1)
    out, _, state = jaxgdn.fused_decode(*args, beta_scale=2, backend=backend)
    want = reference.decode((oracle.conv(conv[1], qkv, weight)[0], a, b, *gates), [1])
    assert_close(out, oracle.gated_norm(want, z[:, None], gain), 1e-4)
    assert_close(true_pool(state) if ring else state, reference.pool, 1e-4)


@backends("xla", "interpret", "mosaic", "mosaic-split", "mosaic-fused", gpu_only=["mosaic-fused"])
@kinds
def test_prefill(backend, kda, beta_scale):
    model = qwen(HV=1, kda=kda)
    tokens, pool, rows = model.tokens(70), model.pool(1), (ints(0), offsets(70))
    reference = Oracle(pool, beta_scale=beta_scale)
    out, pool = jaxgdn.prefill(*tokens, pool, *rows, beta_scale=beta_scale, backend=backend)
    assert_close(out, reference.prefill(tokens, *rows), TOLERANCE)
    assert_close(pool, reference.pool, TOLERANCE)


@pytest.mark.parametrize(
    ("value", "error"),
    [(x, ValueError) for x in (0, -1.0, 2.01, np.nan, np.inf)]
    + [(x, TypeError) for x in (None, "2", np.ones(1))],
)
def test_a_bad_scale_is_named(value, error):
    model = Model(K=8, V=8)
    tokens, cache, slots = model.tokens(1), cache_for(model, 4, 2), ints(0)
    _, weight, conv, _ = conv_inputs(0, model.width)
    fused = tokens[0], model.normal(1, 2, 8), *tokens[1:3], weight, *tokens[3:], model.normal(8)
    for function, args, options in [
        (jaxgdn.decode, (*tokens, cache.pool, slots), {}),
        (jaxgdn.replay_decode, (*tokens, cache, slots), {}),
        (jaxgdn.fused_decode, (*fused, conv, cache, slots), {}),
        (jaxgdn.verify, (*tokens, cache, slots, offsets(1)), {"max_draft": 1}),
        (jaxgdn.prefill, (*tokens, cache, slots, offsets(1)), {}),
        (jaxgdn.Layer, (*[weight] * 9, 8), {}),
    ]:
        with pytest.raises(error, match="`beta_scale` must be"):
            function(*args, **options, beta_scale=value)


def test_the_dispatcher_passes_it_on():
    model, dispatcher = Model(K=8, V=8), jaxgdn.Dispatcher(decode="xla")
    args = *model.tokens(1), model.pool(1), ints(0)
    assert dispatcher.explain("decode", *args, beta_scale=2).backend == "xla"
    out, _ = jax.jit(dispatcher.decode, static_argnames="beta_scale")(*args, beta_scale=2)
    assert_close(out, Oracle(args[5], beta_scale=2).decode(args[:5], [0]))
