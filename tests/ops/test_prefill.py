import functools

import jax
import numpy as np
import pytest
from helpers import (
    RAW,
    TOLERANCE,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    cache_for,
    e,
    ints,
    offsets,
    plain_tokens,
    qwen,
    separate,
    true_pool,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Oracle, f64

import jaxgdn

all_backends = backends("xla", "interpret", "mosaic", "mosaic-split")
compiled = backends("xla", "mosaic", "mosaic-split")


def check(model, lengths, slots, backend, fresh=None, spare=0, tolerance=TOLERANCE, **options):
    tokens, pool, cu = model.tokens(sum(lengths) + spare), model.pool(5), offsets(*lengths)
    oracle = Oracle(pool, **options)
    out, new = jaxgdn.prefill(*tokens, pool, slots, cu, fresh, backend=backend, **options)
    want = oracle.prefill(tokens, slots, cu, fresh)
    assert out.dtype == tokens[0].dtype and not out[~want.any(axis=(1, 2))].any()
    assert_close(out, want, tolerance)
    assert_close(new, oracle.pool, tolerance)
    unused = np.setdiff1d(range(5), slots)
    assert_same_bits(np.asarray(new)[unused], pool[unused])


@backends("xla", "interpret", "interpret-split", "mosaic", "mosaic-split")
def test_matches_the_float64_loop(backend):
    check(
        qwen(log_rate=-5),
        [67, 5, 140],
        ints(3, -1, 0),
        backend,
        np.array([True, False, False]),
        spare=3,
    )


@all_backends
def test_float16_and_options(backend):
    model = qwen(HV=1, dtype="float16", state="bfloat16")
    check(model, [70], ints(1), backend, scale=0.5, lower_bound=-2.0)


@compiled
@pytest.mark.parametrize("log_rate", [-9, -2, 3])
def test_long_sequences_at_any_decay(log_rate, backend):
    check(qwen(H=2, HV=6, log_rate=log_rate), [1500, 0, 700], ints(4, 2, 0), backend)


@backends("mosaic")
def test_more_heads_than_sms(backend):
    check(qwen(H=16, HV=32), [130, 64, 1, 200, 77], ints(4, 2, 0, 1, 3), backend)


@backends("xla")
@settings(max_examples=6)
@given(
    st.builds(
        Model,
        H=st.just(2),
        HV=st.sampled_from([2, 6]),
        K=st.integers(2, 24),
        V=st.integers(1, 24),
        kda=st.booleans(),
    ),
    st.lists(st.integers(0, 150), max_size=4),
)
def test_any_shape_in_float32(backend, model, lengths):
    check(model, lengths, ints(*range(len(lengths))), backend, spare=2, tolerance=2e-5)


def one_head(backend, tokens, lengths, state=0.0, **options):
    """Outputs [tokens, V] and states [sequences, V, K] in float64."""
    pool, slots = (
        np.full((len(lengths), 1, 128, 128), state, np.float32),
        ints(*range(len(lengths))),
    )
    out, pool = jaxgdn.prefill(
        *tokens, pool, slots, offsets(*lengths), backend=backend, **RAW | options
    )
    return f64(out)[:, 0], f64(pool)[:, 0]


bf16_tokens = functools.partial(plain_tokens, dtype="bfloat16")


@all_backends
class TestKnownValues:
    def test_repeated_keys(self, backend):
        values = np.arange(64.0)[:, None] * np.ones(128)
        out, _ = one_head(backend, bf16_tokens(e(0), e(0), values), [64])
        np.testing.assert_allclose(out, values, atol=1e-3)
        tokens = bf16_tokens(e(0), e(0), values, b=np.log(9))
        want = Oracle(np.zeros((1, 1, 128, 128)), **RAW).prefill(tokens, [0], [0, 64])
        assert_close(one_head(backend, tokens, [64])[0], want[:, 0], TOLERANCE)

    @pytest.mark.parametrize("g", [-5.0, -30.0])
    def test_strong_decay_does_not_overflow(self, g, backend):
        keys = np.eye(128)[:64]
        tokens = bf16_tokens(np.roll(keys, 1, axis=0), keys, np.ones(128), g=g)
        out, state = one_head(backend, tokens, [64])
        assert np.isfinite(state).all()
        np.testing.assert_allclose(out[1:], np.exp(g), rtol=TOLERANCE, atol=1e-9)

    def test_partial_chunks_beside_a_nan_sequence(self, backend):
        lengths = [1, 5, 63, 64, 65, 129]
        tokens = bf16_tokens(e(0), e(1), np.ones((sum(lengths), 128)), g=-1 / 64, b=-30.0)
        for x in tokens[:3]:
            x[1:6] = np.nan
        out, states = one_head(backend, tokens, lengths, state=1.0)
        assert np.isfinite(np.delete(out, range(1, 6), axis=0)).all()
        for n in (0, 2, 3, 4, 5):
            np.testing.assert_allclose(states[n], np.exp(-lengths[n] / 64), rtol=1e-4)

    def test_a_state_too_large_for_float16(self, backend):
        tokens = plain_tokens(e(0), e(0), e(0), b=-30.0, dtype="float16")
        out, _ = one_head(backend, tokens, [1], state=70000.0, scale=2**-8)
        np.testing.assert_allclose(out, 273.4, rtol=TOLERANCE)

    def test_normalisation(self, backend):
        keys = np.stack([8 * e(0), 0 * e(0)])
        out, _ = one_head(backend, bf16_tokens(8 * e(0), keys, np.ones(128)), [2], l2norm=True)
        np.testing.assert_allclose(out, 1, rtol=TOLERANCE)


@all_backends
def test_fresh_and_empty_sequences_with_chunk_states(backend):
    model, slots, lengths = qwen(HV=1), ints(0, 1, 2, -1, 3, 4), [0, 1, 0, 3, 70, 0]
    tokens, pool, fresh = model.tokens(74), model.pool(5), ints(0, 1, 0, 0, 1, 1)
    pool[[1, 3, 4]] = np.nan
    out, new, states = jaxgdn.prefill(
        *tokens, pool, slots, offsets(*lengths), fresh, chunk_states=True, backend=backend
    )
    oracle = Oracle(pool)
    assert_close(out, oracle.prefill(tokens, slots, offsets(*lengths), fresh), TOLERANCE)
    assert_close(new, oracle.pool, TOLERANCE)
    assert_same_bits(new[::2][:2], pool[::2][:2])
    oracle.prefill(tokens, [3], [4, 68], [True])
    assert states.shape == (7, 1, 128, 128) and not np.delete(states, 3, axis=0).any()
    assert_close(states[3], oracle.pool[3], TOLERANCE)


@all_backends
@pytest.mark.parametrize("tokens", [0, 4])
def test_no_tokens(tokens, backend):
    model = qwen(HV=1)
    pool = model.pool(1)
    out, new = jaxgdn.prefill(*model.tokens(tokens), pool, ints(0), ints(0, 0), backend=backend)
    assert out.shape == (tokens, 1, 128) and not out.any()
    assert_same_bits(new, pool)


@all_backends
def test_wild_offsets_stay_in_bounds(backend, interpreter):
    model, cu = qwen(HV=1), ints(-9, 70, 3, 2**31 - 1)
    pool = model.pool(5)
    _, new, _ = jaxgdn.prefill(
        *model.tokens(80), pool, ints(1, 2, 3), cu, chunk_states=True, backend=backend
    )
    assert_same_bits(new[::4], pool[::4])
    interpreter.clear()  # Rows that overlap do race for their outputs.


@compiled
def test_continues_from_and_into_the_ring(backend):
    model, slots, plain = qwen(), ints(1), backend.removesuffix("-split")
    cache = cache_for(model, 2, 8)
    oracle = Oracle(cache.pool)
    for _ in range(2):
        tokens = model.tokens(90)
        out, cache = jaxgdn.prefill(*tokens, cache, slots, offsets(90), backend=backend)
        assert_close(out, oracle.prefill(tokens, slots, offsets(90)), TOLERANCE)
        tokens = model.tokens(1)
        out, cache = jaxgdn.replay_decode(*tokens, cache, slots, backend=plain)
        assert_close(out, oracle.decode(tokens, slots), TOLERANCE)
        tokens = model.tokens(3)
        out, cache = jaxgdn.verify(*tokens, cache, slots, offsets(3), max_draft=3, backend=plain)
        assert_close(out, oracle.verify(tokens, slots, offsets(3)), TOLERANCE)
    assert_close(true_pool(cache), oracle.pool, TOLERANCE)


@compiled
def test_new_lengths_do_not_recompile(backend):
    model = qwen()
    run, tokens, pool = (
        jax.jit(functools.partial(jaxgdn.prefill, backend=backend)),
        model.tokens(200),
        model.pool(3),
    )
    for _ in range(20):
        run(
            *tokens,
            pool,
            ints(*model.rng.permutation(3)),
            ints(0, *np.sort(model.rng.integers(200, size=3))),
        )
    assert run._cache_size() == 1


@compiled
def test_temporary_memory_is_linear_in_tokens(backend):
    def temporary(count):
        model = qwen()
        types = [jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype) for x in model.tokens(1)[:3]]
        run = jax.jit(functools.partial(jaxgdn.prefill, backend=backend), donate_argnums=5)
        lowered = run.lower(
            *types, model.A_log, model.dt_bias, model.pool(1), ints(0), offsets(count)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary(327_680) <= 10 * temporary(32_768)


@backends("xla", "mosaic")
@pytest.mark.parametrize("packed", [False, True])
def test_flas_signature_has_k_by_v_states(packed, backend):
    model = qwen(H=2, HV=4) if backend == "mosaic" else Model(K=8, V=16, dtype="bfloat16")
    tokens, pool, cu = (
        model.tokens(140),
        model.pool(2),
        offsets(*((40, 100) if packed else (70, 70))),
    )
    inputs = [x.reshape(2 - packed, -1, *x.shape[1:]) for x in separate(model, tokens)]
    oracle, options = Oracle(pool), {"cu_seqlens": cu if packed else None, "backend": backend}
    out, final = jaxgdn.fla_chunk_gated_delta_rule(
        *inputs, None, pool.swapaxes(2, 3), True, True, **options
    )
    assert_close(out, oracle.prefill(tokens, [0, 1], cu).reshape(inputs[2].shape), TOLERANCE)
    assert_close(final, oracle.pool.swapaxes(2, 3), TOLERANCE)
    assert jaxgdn.fla_chunk_gated_delta_rule(*inputs, **options)[1] is None
