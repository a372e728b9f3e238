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
    cast,
    compiled_decode_backends,
    e,
    every_decode_backend,
    ints,
    on_device,
    plain_tokens,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Oracle

import jaxgdn
from pallas_kernels.spec import HEAD_SIZES

MODELS = [
    Model(K=128, V=128, dtype="bfloat16"),
    Model(H=2, HV=6, K=64, V=128, state="bfloat16"),
    Model(K=256, V=64, dtype="float16", state="float16"),
    Model(HV=1, K=64, V=256, kda=True),
    Model(K=128, V=64, kda=True, dtype="bfloat16", state="bfloat16"),
]


def check_step(model, slots, backend, **options):
    tokens, pool = model.tokens(len(slots)), model.pool(4)
    oracle = Oracle(pool, **options)
    out, new = jaxgdn.decode(*tokens, pool, slots, backend=backend, **options)
    assert (out.dtype, new.dtype) == (tokens[0].dtype, pool.dtype)
    assert_close(out, oracle.decode(tokens, slots), ROUNDING[model.dtype])
    assert_close(new, oracle.pool, ROUNDING[model.state])
    unused = np.setdiff1d(range(4), slots)
    assert_same_bits(np.asarray(new)[unused], pool[unused])


@every_decode_backend
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_matches_the_float64_loop(model, backend):
    check_step(model.fresh(), ints(3, -1, 0), backend)


@every_decode_backend
def test_options(backend):
    check_step(Model(kda=True), ints(1), backend, scale=0.3, l2norm=False, lower_bound=-5.0)


@backends("xla")
@settings(max_examples=12)
@given(
    st.builds(
        Model,
        H=st.just(2),
        HV=st.sampled_from([2, 6]),
        K=st.integers(1, 40),
        V=st.integers(1, 40),
        kda=st.booleans(),
    ),
    st.lists(st.integers(-2, 5), unique=True, max_size=5),
)
def test_any_shape(backend, model, slots):
    check_step(model, ints(*slots), backend)


@backends("interpret", "mosaic", "triton")
@settings(max_examples=4)
@given(
    st.builds(
        Model,
        HV=st.sampled_from([1, 3]),
        K=st.sampled_from(HEAD_SIZES),
        V=st.sampled_from(HEAD_SIZES),
        kda=st.booleans(),
        dtype=st.sampled_from(list(ROUNDING)),
        state=st.sampled_from(list(ROUNDING)),
    ),
    st.lists(st.integers(-1, 4), unique=True, min_size=1, max_size=2),
)
def test_any_kernel_shape(backend, model, slots):
    check_step(model, ints(*slots), backend)


@every_decode_backend
def test_empty_batch(backend):
    check_step(Model(), ints(), backend)


@every_decode_backend
def test_padding_reads_and_writes_nothing(backend):
    model = Model(HV=1)
    tokens, pool = model.tokens(5), model.pool(6)
    for x in tokens[:3]:
        x[1:] = np.nan
    slots = ints(2, -1, 6, 2**31 - 1, -(2**31))
    out, new = jaxgdn.decode(*tokens, pool, slots, backend=backend)
    assert np.isfinite(out).all() and out[0].any() and not out[1:].any()
    assert [slot for slot in range(6) if (new[slot] != pool[slot]).any()] == [2]


def one_step(backend, q, k, v, state=0.0, *, options=RAW, **gates):
    pool = np.broadcast_to(np.float32(state), (1, 1, len(v), len(k)))
    out, pool = jaxgdn.decode(
        *plain_tokens(q, k, v, **gates), pool, ints(0), backend=backend, **options
    )
    return np.asarray(out[0, 0, 0], np.float64), np.asarray(pool[0, 0])


@every_decode_backend
class TestKnownValues:
    def test_state_is_v_by_k(self, backend):
        out, state = one_step(backend, e(1, 64), e(1, 64), 5 * e(2))
        np.testing.assert_allclose(out, 5 * e(2), rtol=1e-6)
        assert state[2, 1] == pytest.approx(5)

    def test_beta_is_not_rounded(self, backend):
        _, state = one_step(backend, e(0), e(0), np.ones(128), b=1.0, dtype="bfloat16")
        np.testing.assert_allclose(state[:, 0], 0.7310586, rtol=1e-6)

    def test_normalisation(self, backend):
        out, _ = one_step(backend, 8 * e(0), 8 * e(0), np.ones(128), options={"scale": 1.0})
        np.testing.assert_allclose(out, 1, rtol=1e-5)
        out, _ = one_step(backend, e(0), 0 * e(0), np.ones(128), 2.0, options={"scale": 1.0})
        np.testing.assert_allclose(out, 2, rtol=1e-5)

    def test_float32_is_neither_tf32_nor_float16(self, backend):
        out, _ = one_step(backend, e(0), e(0), e(0), 1 + 2**-12, b=-30.0)
        np.testing.assert_allclose(out, 1.000244, rtol=1e-6)
        options = RAW | {"scale": 2**-8}
        out, _ = one_step(
            backend, e(0), e(0), e(0), 70000, b=-30.0, dtype="float16", options=options
        )
        np.testing.assert_allclose(out, 273.4, rtol=1e-3)

    def test_bounded_gate_is_not_a_clamp(self, backend):
        qkv, _, b, A_log, _ = plain_tokens(e(0), e(0), e(0), b=-30.0)
        gate, pool = np.zeros((1, 1, 128), np.float32), np.ones((1, 1, 128, 128), np.float32)
        _, pool = jaxgdn.decode(
            qkv, gate, b, A_log, gate[0], pool, ints(0), lower_bound=-5, backend=backend
        )
        np.testing.assert_allclose(pool, np.exp(-2.5), rtol=1e-5)


@compiled_decode_backends
@pytest.mark.parametrize(("state", "expected"), [("float32", 0.36788), ("bfloat16", 1.0)])
def test_weak_decay_under_scan(state, expected, backend):
    """A bfloat16 state cannot hold a decay of 2^-10 a step, as docs/accuracy.md says."""
    tokens = plain_tokens(e(0), e(0), e(0), g=-(2.0**-10), b=-30.0)

    def step(pool, _):
        return jaxgdn.decode(*tokens, pool, ints(0), backend=backend)[1], None

    pool, _ = jax.lax.scan(step, jnp.ones((1, 1, 128, 128), state), length=1024)
    np.testing.assert_allclose(cast(pool, "float32"), expected, rtol=1e-4)


@compiled_decode_backends
def test_a_donated_pool_is_not_copied(backend):
    model = Model()

    def step(pool, tokens, slots):
        return jaxgdn.decode(*tokens, pool, slots, backend=backend)

    assert_updated_in_place(step, model.pool(128), model.tokens(2), ints(5, 9))


@compiled_decode_backends
def test_scanning_layers_over_one_flat_pool_copies_nothing(backend):
    model, layers, per_layer, slots = Model(), 3, 64, ints(5, -1, 64)
    tokens = [model.tokens(3) for _ in range(layers)]

    def forward(pool, tokens):
        def layer(pool, inputs):
            index, tokens = inputs
            live = (slots >= 0) & (slots < per_layer)
            here = jnp.where(live, slots + index * per_layer, -1)
            return jaxgdn.decode(*tokens, pool, here, backend=backend)[::-1]

        return jax.lax.scan(layer, pool, (jnp.arange(layers), tokens))

    pool, stacked = model.pool(layers * per_layer), jax.tree.map(lambda *x: np.stack(x), *tokens)
    assert_updated_in_place(forward, pool, stacked)
    oracle = Oracle(pool)
    want = [oracle.decode(x, [5 + i * per_layer, -1, -1]) for i, x in enumerate(tokens)]
    pool, out = jax.jit(forward)(pool, stacked)
    assert_close(out, want)
    assert_close(pool, oracle.pool)


@compiled_decode_backends
def test_new_slots_do_not_recompile(backend):
    model = Model()
    step = jax.jit(functools.partial(jaxgdn.decode, backend=backend))
    for _ in range(20):
        step(*model.tokens(3), model.pool(4), cast(model.rng.permutation(6)[:3] - 1, "int32"))
    assert step._cache_size() == 1


@backends("mosaic", "triton", gpu_only=["triton"])
@pytest.mark.parametrize(
    ("model", "batch"), [(Model(H=16, HV=32), 2048), (Model(HV=1), 70_000)], ids=str
)
def test_grids_past_65535(model, batch, backend):
    model = model.fresh()
    tokens, pool = model.tokens(batch), model.pool(3)
    slots = np.full(batch, -1, np.int32)
    slots[[1, batch - 1]] = 2, 0
    out, new = jaxgdn.decode(*tokens, pool, slots, backend=backend)
    oracle = Oracle(pool)
    assert_close(out, oracle.decode(tokens, slots))
    assert_close(new, oracle.pool)


@backends("interpret")
def test_the_race_detector_is_on(backend, interpreter, capsys):
    """Two rows that share a slot are a race."""
    model = Model(HV=1)
    jax.block_until_ready(
        jaxgdn.decode(*model.tokens(2), model.pool(1), on_device(0, 0), backend=backend)
    )
    assert interpreter and "RACE DETECTED" in capsys.readouterr().out
    interpreter.clear()
