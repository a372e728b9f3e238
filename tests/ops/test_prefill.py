import functools

import jax
import numpy as np
import pytest
from helpers import (
    RAW,
    ROUNDING,
    TOLERANCE,
    Model,
    assert_close,
    assert_same_bits,
    backends,
    cache_for,
    cast,
    e,
    ints,
    memory_of,
    offsets,
    on_device,
    plain_tokens,
    qwen,
    relative_error,
    separate,
    true_pool,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Oracle, f64

import jaxgdn

GPU = "mosaic", "mosaic-fused", "mosaic-split"
all_backends = backends("xla", "interpret", *GPU)
compiled = backends("xla", *GPU)
both_gates = pytest.mark.parametrize("kda", [False, True], ids=["gdn", "kda"])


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


@backends("xla", "interpret", "interpret-fused", "interpret-split", *GPU)
@both_gates
def test_matches_the_float64_loop(kda, backend):
    check(
        qwen(log_rate=-5, kda=kda, HV=2 - kda),
        [67, 5, 140],
        ints(3, -1, 0),
        backend,
        np.array([True, False, False]),
        spare=3,
    )


@all_backends
@both_gates
def test_float16_and_options(kda, backend):
    model = qwen(HV=1, dtype="float16", state="bfloat16", kda=kda)
    check(model, [70], ints(1), backend, scale=0.5, lower_bound=-2.0, beta_scale=1.5)


@compiled
@both_gates
@pytest.mark.parametrize("log_rate", [-9, -2, 3])
@pytest.mark.usefixtures("optimised")
def test_long_sequences_at_any_decay(log_rate, kda, backend):
    check(qwen(H=2, HV=6, log_rate=log_rate, kda=kda), [1500, 0, 700], ints(4, 2, 0), backend)


@backends("mosaic", "mosaic-fused")
@both_gates
@pytest.mark.parametrize(
    ("K", "V"), [(64, 224), (96, 192), (128, 64), (160, 96), (192, 256), (224, 128), (256, 160)]
)
def test_every_head_size(K, V, kda, backend):
    check(qwen(K=K, V=V, kda=kda, log_rate=-4), [200, 0, 71], ints(4, 2, 0), backend, spare=2)


@backends("interpret", "mosaic-split")
@both_gates
def test_heads_that_end_within_a_tile(kda, backend):
    check(qwen(HV=1, K=96, V=96, kda=kda), [70, 3], ints(4, -1), backend, spare=1)


@backends("interpret-split", "mosaic-split")
@pytest.mark.parametrize(
    "model",
    [
        qwen(HV=1, K=64, V=160, dtype="float16", log_rate=-6),
        qwen(HV=1, K=96, V=64, kda=True, log_rate=-6),
    ],
    ids=str,
)
def test_pieces_of_heads_that_are_not_square(model, backend):
    check(model, [75], ints(4), backend)


@backends("mosaic-split")
@both_gates
@pytest.mark.parametrize(("K", "V"), [(96, 192), (128, 256)])
def test_pieces_with_a_worker_for_each_band_of_the_keys(K, V, kda, backend):
    check(qwen(H=4, HV=8, K=K, V=V, kda=kda, log_rate=-6), [1100], ints(4), backend)


@backends("mosaic")
@pytest.mark.parametrize(
    "model",
    [qwen(H=16, HV=32), qwen(H=96, HV=96, kda=True), qwen(H=30, HV=30, K=96, V=192)],
    ids=str,
)
def test_long_and_short_sequences_with_more_heads_than_sms(model, backend):
    check(model, [64, 400, 1, 77, 20], ints(4, 2, 0, 1, 3), backend, spare=2)


@backends("interpret", "mosaic")
@pytest.mark.parametrize(
    ("V", "dtype", "lengths"),
    [(64, "float16", [3, 140, 0, 17, 135]), (128, "bfloat16", [2, 0, 150, 0, 5])],
)
def test_crews_for_long_sequences_beside_short_and_empty_ones(V, dtype, lengths, backend):
    """The interpreter has four SMs: for two crews of two, or for one with a block for each band."""
    check(qwen(HV=1, K=64, V=V, dtype=dtype), lengths, ints(4, 2, 0, 1, 3), backend, spare=2)


@backends("interpret", "mosaic")
def test_more_rows_than_the_queue_sorts_at_once(backend):
    model, lengths = qwen(HV=1, K=64, V=64), np.zeros(300, int)
    lengths[[0, 127, 128, 299]] = 1, 20, 3, 40
    slots = np.full(300, -1, np.int32)
    slots[[0, 127, 200, 299]] = 3, 0, 4, 1
    check(model, lengths, slots, backend)


@backends("mosaic")
@both_gates
def test_uneven_sequences_keep_their_bits_in_any_order(kda, backend):
    model = qwen(H=4, HV=8, kda=kda)
    lengths = [3000, *model.rng.integers(0, 200, 60)]
    tokens, pool, cu = model.tokens(sum(lengths)), model.pool(61), offsets(*lengths)

    def run(order):
        rows = np.concatenate([np.arange(cu[n], cu[n + 1]) for n in order])
        own, ends = [x[rows] for x in tokens[:3]], offsets(*[lengths[n] for n in order])
        out, new = jaxgdn.prefill(*own, *tokens[3:], pool, ints(*order), ends, backend=backend)
        return out[np.argsort(rows)], new

    out, new = first = run(range(61))
    oracle = Oracle(pool)
    assert_close(out, oracle.prefill(tokens, range(61), cu), TOLERANCE)
    assert_close(new, oracle.pool, TOLERANCE)
    assert_same_bits(run(model.rng.permutation(61)), first)


@backends("mosaic")
@both_gates
def test_a_sequence_has_the_same_bits_in_every_form(kda, backend):
    """Alone it has a large crew, among short ones a smaller one, and among its like none."""
    model = qwen(H=16, HV=16, kda=kda)
    tokens, pool = model.tokens(3600), model.pool(12)

    def first(*lengths):
        own, slots = [x[: sum(lengths)] for x in tokens[:3]], ints(*range(len(lengths)))
        out, new = jaxgdn.prefill(
            *own, *tokens[3:], pool, slots, offsets(*lengths), backend=backend, deterministic=True
        )
        return out[:300], new[0]

    assert_same_bits(first(300, *[9] * 11), first(300))
    assert_same_bits(first(*[300] * 12), first(300))


@backends("interpret-split", "mosaic-split")
@pytest.mark.parametrize(("dtype", "b"), [("bfloat16", 0.0), ("float16", -12.0)])
def test_a_piece_keeps_early_values_that_have_decayed_far(dtype, b, backend):
    """Only its first step writes, and billionths of that reach the next piece."""
    keys, values = np.random.default_rng(0).standard_normal((2, 128, 128))
    values[16:] = 0
    tokens = plain_tokens(keys, keys, 1e3 * values, g=-0.4, b=b, dtype=dtype)
    tokens[1][64:] = -30
    oracle = Oracle(np.zeros((1, 1, 128, 128)))
    oracle.prefill(tokens, [0], [0, 128])
    assert_close(one_head(backend, tokens, [128], l2norm=True)[1], oracle.pool[0], TOLERANCE)


@backends("xla", "interpret", *GPU)
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_channels_that_forget_at_once_beside_ones_that_never_do(lower_bound, backend):
    model = qwen(HV=1, kda=True)
    qkv, a, b, A_log, dt_bias = model.tokens(100)
    a = model.rng.choice([-100.0, -100.0, 30.0], a.shape)
    a[:, :, 0], a[:, :, 1], a[40, :, 2] = -100, 30, 1e30
    tokens, pool = (qkv, cast(a, "bfloat16"), b, 0 * A_log, 0 * dt_bias), model.pool(1)
    options = {"lower_bound": lower_bound}
    out, new = jaxgdn.prefill(*tokens, pool, ints(0), offsets(100), backend=backend, **options)
    oracle = Oracle(pool, **options)
    assert_close(out, oracle.prefill(tokens, [0], [0, 100]), TOLERANCE)
    assert_close(new, oracle.pool, TOLERANCE)


def parallel_keys(kda, betas, length, noise, g):
    """A sequence for each beta and for each of three keys: e0, a repeated one and a noisy one."""
    rng, count = np.random.default_rng(0), 3 * len(betas) * length
    keys = np.stack([e(0), *rng.standard_normal((2, 128))])[:, None].repeat(length, axis=1)
    keys[2] += noise * rng.standard_normal((length, 128))
    keys = np.tile(keys.reshape(-1, 128), (len(betas), 1))
    qkv, a, _, *weights = bf16_tokens(keys, keys, 3 + rng.standard_normal((count, 128)), g=g)
    b = np.repeat([30 if x == 2 else np.log(x / (2 - x)) for x in betas], 3 * length)
    return with_gates((qkv, a, cast(b[:, None], "float32"), *weights), kda)


@all_backends
@both_gates
def test_repeated_and_nearly_parallel_keys_up_to_beta_2(kda, backend):
    betas, length = ([1.9], 70) if backend == "interpret" else ([0.5, 0.97, 1.5, 1.9, 2], 200)
    for g in (-1e-4,) if backend == "interpret" else (0.0, -1e-4, -1e-2):
        tokens, lengths = parallel_keys(kda, betas, length, 0.02, g), [length] * 3 * len(betas)
        one_head(backend, tokens, lengths, compare=True, l2norm=True, beta_scale=2.0)


@backends("xla", "interpret")
@both_gates
def test_a_repeated_key_with_a_ready_made_beta_of_almost_2(kda, backend):
    keys = np.stack([e(0), np.random.default_rng(0).standard_normal(128)])
    keys = cast(np.broadcast_to(keys[:, None, None], (2, 64, 1, 128)), "bfloat16")
    values, beta = np.full_like(keys, 3), np.full((2, 64, 1), 1.9, np.float32)
    g = np.zeros(keys.shape if kda else beta.shape, np.float32)
    _, final = jaxgdn.fla_chunk_gated_delta_rule(
        keys, keys, values, g, beta, None, None, True, True, backend=backend
    )
    unit = f64(keys[:, 0]) / np.linalg.norm(f64(keys[:, 0]), axis=-1, keepdims=True)
    want = 3 * (1 - 0.9**64) * unit[..., None] * np.ones(128)
    assert_close(final, want, TOLERANCE)


@compiled
@both_gates
@pytest.mark.usefixtures("optimised")
def test_repeated_keys_over_a_long_sequence(kda, backend):
    tokens = parallel_keys(kda, [0.97, 1.9], 4096, 0.02, -1e-4)
    one_head(backend, tokens, [4096] * 6, compare=True, l2norm=True, beta_scale=2.0)


def reflections(backend, kda, raw, betas, count):
    """The errors of outputs and states, for a repeated and a random key at each beta."""
    heads, rng = 2 * len(betas), np.random.default_rng(0)
    model = qwen(H=heads, HV=heads, kda=kda, **{"K": 64, "V": 64} if count < 999 else {})
    qkv, a, _, A_log, dt_bias = model.tokens(count)
    keys = qkv[:, heads * model.K :][:, : len(betas) * model.K]
    keys[:] = rng.standard_normal(keys.shape[1])
    b = np.tile([30 if x == 2 else np.log(x / (2 - x)) for x in betas], (count, 2))
    tokens = qkv, np.full(a.shape, -9.2, np.float32), np.float32(b), 0 * A_log, 0 * dt_bias
    pool = model.pool(1)
    oracle = Oracle(pool, beta_scale=2)
    want = oracle.prefill(tokens, [0], [0, count]).swapaxes(0, 1), oracle.pool[0]
    if raw:
        out, pool = jaxgdn.prefill(*tokens, pool, [0], [0, count], beta_scale=2, backend=backend)
    else:
        q, k, v, g, beta = (x[None] for x in separate(model, tokens))
        options = {"use_qk_l2norm_in_kernel": True, "state_v_first": True, "backend": backend}
        [out], pool = jaxgdn.fla_chunk_gated_delta_rule(
            q, k, v, g, 2 * beta, None, pool, True, **options
        )
    pairs = zip((out.swapaxes(0, 1), pool[0]), want, strict=True)
    return [relative_error(x, y) for got, wanted in pairs for x, y in zip(got, wanted, strict=True)]


@compiled
@both_gates
@pytest.mark.parametrize("raw", [True, False], ids=["raw", "ready"])
@pytest.mark.usefixtures("optimised")
def test_beta_near_2_over_8192_tokens_of_weak_decay(raw, kda, backend):
    betas = [2] if backend == "xla" else [1.7, 1.99, 2]
    assert max(reflections(backend, kda, raw, betas, 8192)) < TOLERANCE


@backends(*GPU)
@both_gates
def test_a_repeated_key_below_the_limit_for_other_keys(kda, backend):
    """On the tensor cores its state would be up to 1.1% off."""
    assert max(reflections(backend, kda, True, [1.54, 1.65, 1.76], 8192)) < 7e-3


@backends("interpret-fused")
@both_gates
def test_only_a_repeated_key_leaves_the_tensor_cores_at_beta_1_7(kda, backend):
    *_, repeated, random = reflections(backend, kda, not kda, [1.7], 80)
    assert repeated < 2e-5 < random < TOLERANCE


@pytest.mark.parametrize("pairs", [4, pytest.param(14, marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("optimised")
def test_xla_takes_reflections_one_token_at_a_time(pairs):
    """In chunks, the worst of these heads was 0.4% off on a CPU, and others 1.2% on a GPU."""
    assert max(reflections("xla", True, True, [2] * pairs, 8192)) < 4e-3


@pytest.mark.parametrize(
    ("backend", "kda", "raw"), [("interpret-fused", True, False), ("interpret-split", False, True)]
)
def test_strained_chunks_keep_the_state_in_float32(backend, kda, raw):
    """The tensor cores would leave it a hundred times further off."""
    errors = reflections(backend, kda, raw, [2], 80)
    assert max(errors[:2]) < ROUNDING["bfloat16"] and max(errors[2:]) < 2e-5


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


def with_gates(tokens, kda):
    """For KDA, gives every channel the head's gate."""
    qkv, a, b, A_log, dt_bias = tokens
    if kda:
        a, dt_bias = (np.repeat(x[..., None], 128, axis=-1) for x in (a, dt_bias))
    return qkv, a, b, A_log, dt_bias


def one_head(backend, tokens, lengths, state=0.0, compare=False, **options):
    """Outputs [tokens, V] and states [sequences, V, K] in float64.

    With `compare`, those of each sequence must match the float64 loop.
    """
    pool, slots = np.full((len(lengths), 1, 128, 128), state, np.float32), range(len(lengths))
    cu, options = offsets(*lengths), RAW | options
    out, new = jaxgdn.prefill(*tokens, pool, ints(*slots), cu, backend=backend, **options)
    if compare:
        oracle = Oracle(pool, **options)
        want = oracle.prefill(tokens, slots, cu)
        for n in slots:
            assert_close(out[cu[n] : cu[n + 1]], want[cu[n] : cu[n + 1]], TOLERANCE)
            assert_close(new[n], oracle.pool[n], TOLERANCE)
    return f64(out)[:, 0], f64(new)[:, 0]


bf16_tokens = functools.partial(plain_tokens, dtype="bfloat16")


@all_backends
@both_gates
class TestKnownValues:
    @pytest.fixture
    def run(self, kda, backend):
        return lambda tokens, *args, **options: one_head(
            backend, with_gates(tokens, kda), *args, **{"compare": True} | options
        )

    def test_repeated_keys(self, run):
        values = np.arange(64.0)[:, None] * np.ones(128)
        np.testing.assert_allclose(run(bf16_tokens(e(0), e(0), values), [64])[0], values, atol=1e-3)
        run(bf16_tokens(e(0), e(0), values, b=np.log(9)), [64])
        _, state = run(bf16_tokens(e(0), e(0), np.full((64, 128), 3), b=3.47), [64])
        np.testing.assert_allclose(state[0, :, 0], 3, rtol=2e-3)

    def test_large_keys_that_are_not_normalised(self, run):
        rng = np.random.default_rng(0)
        keys = rng.standard_normal((64, 128)) * 300 / 128**0.5
        run(bf16_tokens(keys, keys, rng.standard_normal((64, 128)), b=-12.5), [64])

    def test_large_float16_keys(self, run):
        keys, values = np.random.default_rng(0).standard_normal((2, 128, 128))
        keys[64:] = keys[0]
        run(plain_tokens(keys, 1e4 * keys, values, dtype="float16"), [64, 64], l2norm=True)

    def test_values_far_outside_float16(self, run):
        rng = np.random.default_rng(0)
        keys, values = rng.standard_normal((2, 64, 128))
        for size in (1e-12, 1e12):
            run(bf16_tokens(keys / 16, keys / 16, values * size), [64], state=size)

    @pytest.mark.parametrize("change", [1e-9, 1e9])
    def test_values_that_change_their_size_within_a_sequence(self, change, run, kda):
        rng = np.random.default_rng(0)
        keys, values = rng.standard_normal((2, 96, 128))
        values[32:] *= change
        tokens = bf16_tokens(keys / 16, keys / 16, values, g=-1.0)
        oracle = Oracle(np.zeros((1, 1, 128, 128)), **RAW)
        want = oracle.prefill(with_gates(tokens, kda), [0], [0, 96])
        out, _ = run(tokens, [96], compare=False)  # A step's tokens share one scale.
        for rows in slice(32), slice(64, None):
            assert_close(out[rows], want[rows, 0], TOLERANCE)

    def test_writes_that_make_the_state_grow(self, run):
        """With beta |k|^2 = 4 it triples along the key, and strong decay takes only half."""
        run(bf16_tokens(e(0), 2 * e(0), np.ones((64, 128)), g=-0.7), [64])

    @pytest.mark.parametrize("g", [-5.0, -30.0])
    def test_strong_decay_does_not_overflow(self, g, run):
        keys = np.eye(128)[:64]
        tokens = bf16_tokens(np.roll(keys, 1, axis=0), keys, np.ones(128), g=g)
        out, state = run(tokens, [64], compare=False)
        np.testing.assert_allclose(out[1:], np.exp(g), rtol=TOLERANCE, atol=1e-9)
        np.testing.assert_allclose(state[0, 0, :64], np.exp(g * np.arange(64))[::-1], atol=1e-4)

    def test_partial_chunks_beside_a_nan_sequence(self, run, kda):
        lengths = [1, 5, 63, 64, 65, 129]
        tokens = bf16_tokens(e(0), e(1), np.ones((sum(lengths), 128)), g=-1 / 64, b=-30.0)
        for x in tokens[:3]:
            x[1:6] = np.nan
        out, states = run(tokens, lengths, state=1.0, compare=False)
        assert np.isfinite(np.delete(out, range(1, 6), axis=0)).all()
        for n in (0, 2, 3, 4, 5):  # KDA's kernel rounds each log decay to float16.
            want = np.exp(-lengths[n] / 64)
            np.testing.assert_allclose(states[n], want, rtol=1e-3 if kda else 1e-4)

    def test_a_state_too_large_for_float16(self, run):
        tokens = plain_tokens(e(0), e(0), e(0), b=-30.0, dtype="float16")
        out, _ = run(tokens, [1], state=70000.0, scale=2**-8)
        np.testing.assert_allclose(out, 273.4, rtol=TOLERANCE)

    def test_normalisation(self, run):
        keys = np.stack([8 * e(0), 0 * e(0)])
        out, _ = run(bf16_tokens(8 * e(0), keys, np.ones(128)), [2], l2norm=True)
        np.testing.assert_allclose(out, 1, rtol=TOLERANCE)


@backends(*GPU)
@both_gates
def test_weak_writes_that_add_up_past_float16(kda, backend):
    """The state comes to 15,000 times what a token writes, and its scale must follow."""
    tokens = bf16_tokens(e(0), e(0), np.full((16384, 128), 1e3), b=-12.0)
    one_head(backend, with_gates(tokens, kda), [16384], compare=True)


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


@backends("interpret")
def test_the_interpreter_refuses_to_wait_for_threads_that_it_lacks(backend, monkeypatch):
    model, devices = qwen(HV=1, K=64, V=96), jax.devices("cpu")[:1]
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1}, raising=False)
    monkeypatch.setattr(jax, "devices", lambda *_: devices)
    with pytest.raises(ValueError, match="JAX_NUM_CPU_DEVICES=4"):
        jaxgdn.prefill(*model.tokens(3), model.pool(1), [0], [0, 3], backend="interpret-fused")


@all_backends
def test_wild_offsets_stay_in_bounds(backend, interpreter):
    model, cu = qwen(HV=1), on_device(-9, 70, 3, 2**31 - 1)
    pool = model.pool(5)
    _, new, _ = jaxgdn.prefill(
        *model.tokens(80), pool, ints(1, 2, 3), cu, chunk_states=True, backend=backend
    )
    assert_same_bits(new[::4], pool[::4])
    interpreter.clear()  # Rows that overlap do race for their outputs.


@backends("mosaic")
@pytest.mark.parametrize("HV", [2, 32])
def test_no_offsets_make_a_crew_wait_for_ever(HV, backend):
    model, slots = qwen(HV=HV), ints(1, 2, 3, -1, 9)
    tokens, pool = model.tokens(900), model.pool(5)
    for _ in range(30):
        cu = on_device(*model.rng.integers(-100, 1000, 6))
        _, new = jaxgdn.prefill(*tokens, pool, slots, cu, backend=backend)
        assert_same_bits(new[::4], pool[::4])


@compiled
def test_continues_from_and_into_the_ring(backend):
    model, slots, plain = qwen(), ints(1), backend.partition("-")[0]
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


def temporary_bytes(backend, tokens, rows=1, kda=False):
    model = qwen(H=16, HV=32, kda=kda)
    types = [jax.ShapeDtypeStruct((tokens, *x.shape[1:]), x.dtype) for x in model.tokens(1)[:3]]
    run = jax.jit(functools.partial(jaxgdn.prefill, backend=backend), donate_argnums=5)
    indices = ints(*range(rows)), offsets(*[tokens // rows] * rows)
    pool = jax.ShapeDtypeStruct((rows, 32, 128, 128), np.float32)
    lowered = run.lower(*types, model.A_log, model.dt_bias, pool, *indices)
    return memory_of(lowered).temp_size_in_bytes


@backends("xla")
def test_xlas_temporary_memory_is_linear_in_tokens(backend):
    assert temporary_bytes(backend, 327_680) <= 10 * temporary_bytes(backend, 32_768)


@backends(*GPU)
@both_gates
def test_the_kernels_temporary_memory_does_not_follow_the_tokens(kda, backend):
    assert temporary_bytes(backend, 2**20, kda=kda) < 32 * 2**20
    if backend != "mosaic-split":  # That has a state for each piece of each sequence.
        assert temporary_bytes(backend, 8000 * 33, 8000, kda) < 32 * 2**20


@backends("mosaic")
def test_many_tiny_sequences_need_memory_for_their_tokens_only(backend):
    model, count = qwen(HV=1), 8000
    tokens, pool, slots = model.tokens(2 * count), model.pool(count), ints(*range(count))
    run = jax.jit(functools.partial(jaxgdn.prefill, chunk_states=True, backend=backend))
    arguments = *tokens, pool, slots, offsets(*[2] * count)
    temporary = run.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 2 * count * 512
    out, new, states = run(*arguments)
    oracle = Oracle(pool[-1:])
    last = [x[-2:] for x in tokens[:3]]
    assert_close(out[-2:], oracle.prefill([*last, *tokens[3:]], [0], [0, 2])[-2:], TOLERANCE)
    assert_close(new[-1:], oracle.pool, TOLERANCE)
    assert_same_bits(states[count - 1], cast(pool[-1], "bfloat16"))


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
