import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    RAW,
    ROUNDING,
    Model,
    assert_close,
    assert_same_bits,
    assert_updated_in_place,
    backends,
    cache_for,
    compiled_decode_backends,
    e,
    every_decode_backend,
    ints,
    plain_tokens,
    true_pool,
)
from oracle import Oracle

import jaxgdn

CASES = [
    (Model(K=128, V=128, dtype="bfloat16"), 3, "float32"),
    (Model(HV=3, K=64, V=128, state="bfloat16"), 4, "bfloat16"),
    (Model(HV=1, K=128, V=64, kda=True), 2, "float32"),
    (Model(kda=True, dtype="float16", state="float16"), 3, "float16"),
    (Model(HV=1), 1, "float32"),
    (Model(HV=1, K=256, V=128), 2, "float32"),
]
LONG_CASES = [
    (Model(H=2, HV=4, K=128, V=128), 16, "float32"),
    (Model(H=2, HV=6, K=128, V=128, state="bfloat16", dtype="bfloat16"), 16, "bfloat16"),
    (Model(K=256, V=256, kda=True), 32, "float32"),
    (Model(K=64, V=256), 21, "float16"),
]


def check_steps(model, ring_length, ring_dtype, steps, backend):
    cache = cache_for(model, 4, ring_length, ring_dtype)
    oracle, untouched = Oracle(cache.pool), cache.pool[1]
    tolerance = max(ROUNDING[model.state], ROUNDING[ring_dtype])
    for step in range(steps):
        # Slot 3 starts late and slot 0 is flushed early, so the rows' cursors differ.
        tokens, slots = model.tokens(2), ints(0, 3 if step else -1)
        force = np.array([step == 2 and ring_length > 3, False])
        out, cache = jaxgdn.replay_decode(*tokens, cache, slots, force, backend=backend)
        assert_close(out, oracle.decode(tokens, slots), max(tolerance, ROUNDING[model.dtype]))
    cache = jaxgdn.flush(cache, ints(3, -1, 0), backend="xla" if backend == "triton" else backend)
    assert_close(cache.pool, oracle.pool, tolerance)
    assert_same_bits(cache.pool[1], untouched)


@every_decode_backend
@pytest.mark.parametrize(("model", "ring_length", "ring_dtype"), CASES, ids=str)
def test_matches_the_float64_loop(model, ring_length, ring_dtype, backend):
    check_steps(model.fresh(), ring_length, ring_dtype, ring_length + 1, backend)


@compiled_decode_backends
@pytest.mark.parametrize(("model", "ring_length", "ring_dtype"), LONG_CASES, ids=str)
def test_long_rings(model, ring_length, ring_dtype, backend):
    check_steps(model.fresh(), ring_length, ring_dtype, 2 * ring_length + 7, backend)


@backends("xla", "triton")
def test_any_shape(backend):
    check_steps(Model(H=2, HV=6, K=5, V=7, kda=True), 5, "float32", 7, backend)


@backends("xla", "triton", gpu_only=["triton"])
def test_rings_longer_than_the_mosaic_kernels_serve(backend):
    check_steps(Model(H=2, HV=6, K=5, V=7, kda=True), 40, "float32", 45, backend)


@every_decode_backend
def test_the_pool_is_written_only_by_a_flush(backend):
    model = Model(HV=1)
    cache = first = cache_for(model, 2, 4)
    oracle = Oracle(cache.pool)
    for force in ([0, 0], [0, 1]):
        tokens = model.tokens(2)
        _, cache = jaxgdn.replay_decode(*tokens, cache, ints(0, 1), ints(*force), backend=backend)
        oracle.decode(tokens, [0, 1])
    assert_same_bits(cache.pool[0], first.pool[0])
    assert_close(cache.pool[1], oracle.pool[1])


@every_decode_backend
@pytest.mark.parametrize("kda", [False, True])
def test_dead_entries_never_reach_a_result(kda, backend):
    def run(fill):
        model, outputs = Model(HV=1, kda=kda), []
        cache = cache_for(model, 1, 4, fill=fill)
        for step in range(6):
            force = np.array([step == 1])
            out, cache = jaxgdn.replay_decode(
                *model.tokens(1), cache, ints(0), force, backend=backend
            )
            outputs.append(out)
        return outputs, cache.pool

    assert_same_bits(run(np.nan), run(0.0))


@every_decode_backend
@pytest.mark.parametrize("cursor", [-7, 99])
def test_a_cursor_out_of_range_gives_nan_and_stays_inside_its_slot(cursor, backend):
    model = Model(HV=1)
    cache = cache_for(model, 3, 4, fill=0.0)
    cache = dataclasses.replace(cache, cursors=cache.cursors.at[1].set(cursor))
    out, new = jaxgdn.replay_decode(*model.tokens(1), cache, ints(1), backend=backend)
    assert np.isnan(out).all()
    assert_same_bits(*(jax.tree.map(lambda x: x[::2], c) for c in (new, cache)))


@every_decode_backend
@pytest.mark.parametrize("flushed", [False, True])
def test_a_copied_slot_has_its_records(flushed, backend):
    step = functools.partial(jaxgdn.replay_decode, backend=backend, **RAW)
    cache = jaxgdn.ReplayCache.create(jnp.zeros((3, 1, 64, 64)), num_key_heads=1)
    for i in range(3):
        _, cache = step(*plain_tokens(e(0, 64), e(i, 64), np.full(64, i + 1)), cache, ints(0))
    if flushed:
        cache = jaxgdn.flush(cache, ints(0), backend="xla" if backend == "triton" else backend)
    cache = jaxgdn.reset(jaxgdn.copy_slots(cache, ints(0, -1, 0), ints(2, 1, -1)), ints(0, -1))
    read = plain_tokens(e(1, 64), e(5, 64), np.zeros(64))
    outputs = [step(*read, cache, ints(slot))[0] for slot in range(3)]
    np.testing.assert_allclose(np.reshape(outputs, (3, 64)).T, [[0, 0, 2]] * 64, rtol=1e-6)


@every_decode_backend
def test_float32_is_neither_tf32_nor_float16(backend):
    for value, dtype, scale in ((1 + 2**-12, "float32", 1.0), (70000.0, "float16", 2**-8)):
        cache = jaxgdn.ReplayCache.create(jnp.full((1, 1, 64, 64), value), num_key_heads=1)
        tokens = plain_tokens(*[e(0, 64)] * 3, b=-30.0, dtype=dtype)
        options = RAW | {"scale": scale, "backend": backend}
        out, cache = jaxgdn.replay_decode(*tokens, cache, ints(0), ints(1), **options)
        np.testing.assert_allclose(np.float32(out), value * scale, rtol=ROUNDING[dtype] / 2)
        np.testing.assert_allclose(cache.pool, value, rtol=1e-6)


@compiled_decode_backends
@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.usefixtures("optimised")
def test_error_after_4096_steps_of_weak_decay(kda, backend):
    model, steps = Model(K=128, V=128, kda=kda, dtype="bfloat16", log_rate=-9.0), 4096
    tokens, cache = model.tokens(steps), cache_for(model, 1, 16)
    oracle = Oracle(cache.pool)
    oracle.prefill(tokens, [0], [0, steps])

    def step(cache, token):
        return jaxgdn.replay_decode(*token, *tokens[3:], cache, ints(0), backend=backend)[1], None

    cache, _ = jax.lax.scan(step, cache, [x[:, None] for x in tokens[:3]])
    assert_close(true_pool(cache), oracle.pool, 1e-5)


@backends("mosaic", "triton", gpu_only=["triton"])
def test_a_donated_cache_is_not_copied(backend):
    model = Model()

    def step(cache, tokens, slots):
        return jaxgdn.replay_decode(*tokens, cache, slots, backend=backend)

    assert_updated_in_place(step, cache_for(model, 128, 16), model.tokens(2), ints(5, 9))
