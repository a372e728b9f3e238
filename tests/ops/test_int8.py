"""The 8-bit checkpoint, from JAX."""

import dataclasses
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    RAW,
    Model,
    assert_close,
    assert_same_bits,
    assert_updated_in_place,
    backends,
    compiled_backends,
    e,
    every_backend,
    ints,
    memory_of,
    offsets,
    plain_tokens,
    qwen,
    relative_error,
)
from oracle import Oracle

import jaxgdn
from benchmarks import checkpoint_accuracy

#: A Gaussian state is rounded by 0.55%, and these tests round each a few times.
EIGHT_BITS = 1.5e-2
SMALL = [Model(HV=1), Model(HV=1, K=96, V=96, kda=True, dtype="bfloat16")]
LARGE = [
    qwen(H=2, HV=4),
    qwen(kda=True),
    Model(K=96, V=192, dtype="float16"),
    Model(HV=1, K=256, V=256, kda=True),
    Model(HV=3, K=160, V=224, dtype="bfloat16"),
]


def create(model, pool, ring_length=4, **options):
    """With NaN in every ring entry."""
    options |= {"ring_length": ring_length, "kda": model.kda, "checkpoint_dtype": "int8"}
    cache = jaxgdn.ReplayCache.create(pool, num_key_heads=model.H, **options)
    rings = {k: jnp.full_like(getattr(cache, k), np.nan) for k in ("deltas", "keys", "log_decays")}
    return dataclasses.replace(cache, **rings)


def states_of(cache, backend="xla"):
    return jaxgdn.read_states(cache, np.arange(len(cache.pool)), backend=backend)


def slot_of(cache, slot):
    return jax.tree.map(lambda x: x[slot], cache)


def check_steps(model, ring_length, steps, backend, **options):
    cache = first = create(model, model.pool(3), ring_length, **options)
    oracle = Oracle(states_of(cache))
    for step in range(steps):
        tokens, slots = model.tokens(2), ints(0, 2 if step else -1)
        force = np.array([step == 2 and ring_length > 3, False])
        out, cache = jaxgdn.replay_decode(*tokens, cache, slots, force, backend=backend)
        # Until something is folded, only the output's own dtype rounds it.
        exact = step == 0 and model.dtype == "float32"
        assert_close(out, oracle.decode(tokens, slots), 2e-4 if exact else EIGHT_BITS)
    assert_close(states_of(cache, backend), states_of(cache), 1e-4)
    cache = jaxgdn.flush(cache, ints(2, -1, 0), backend=backend)
    assert not cache.cursors.any()
    assert_close(states_of(cache), oracle.pool, EIGHT_BITS)
    assert_same_bits(slot_of(cache, 1), slot_of(first, 1))


@every_backend
@pytest.mark.parametrize("model", SMALL, ids=str)
def test_replay_matches_the_float64_loop(model, backend):
    check_steps(model.fresh(), 2, 3, backend)


@compiled_backends
@pytest.mark.parametrize("model", LARGE, ids=str)
def test_long_rings(model, backend):
    check_steps(model.fresh(), 16, 39, backend)


@compiled_backends
def test_a_ring_of_another_length_and_dtype(backend):
    check_steps(qwen(), 27, 30, backend, ring_dtype="float32")


def test_any_shape():
    check_steps(Model(H=2, HV=6, K=24, V=7, kda=True), 5, 7, "xla")


def check_drafts(model, rounds, backend):
    cache, slots = create(model, model.pool(2)), ints(1, 0)
    oracle, parents = Oracle(states_of(cache)), np.array([[-1, 0, 0], [-1, 0, 1]], np.int32)
    for _ in range(rounds):
        tokens, rows, paths = model.tokens(5), (slots, offsets(3, 2)), np.array([[0, 2], [0, 1]])
        out, cache = jaxgdn.verify(
            *tokens, cache, *rows, max_draft=3, parents=parents, backend=backend
        )
        assert_close(out, oracle.verify(tokens, *rows, parents), EIGHT_BITS)
        cache = jaxgdn.commit(cache, slots, paths, backend=backend)
        oracle.commit(slots, paths)
    assert_close(states_of(cache), oracle.pool, EIGHT_BITS)


@every_backend
def test_verify_and_commit(backend):
    check_drafts(SMALL[0].fresh(), 2, backend)


@compiled_backends
@pytest.mark.parametrize("model", LARGE[:3], ids=str)
def test_many_rounds_of_drafts(model, backend):
    check_drafts(model.fresh(), 5, backend)


@compiled_backends
def test_drafts_and_pending_records_never_pass_through_8_bits(backend):
    model, options = Model(), {"backend": backend}
    cache = first = create(model, np.zeros((1, 2, 64, 64), "f"), 8, ring_dtype="float32")
    oracle, tokens, rows = Oracle(states_of(cache)), model.tokens(4), (ints(0), offsets(4))
    out, cache = jaxgdn.verify(*tokens, cache, *rows, max_draft=4, **options)
    assert_close(out, oracle.prefill(tokens, *rows), 1e-4)
    cache = jaxgdn.commit(cache, ints(0), ints(4), **options)
    assert_same_bits(cache.pool, first.pool)
    assert_close(states_of(cache, backend), oracle.pool, 1e-4)


def check_prefill(model, backend):
    cache = create(model, model.pool(6))
    oracle = Oracle(states_of(cache))
    tokens, slots = model.tokens(4), ints(0, 1, 2, 4)
    _, cache = jaxgdn.replay_decode(*tokens, cache, slots, backend="xla")
    oracle.decode(tokens, slots)
    tokens, before = model.tokens(20), cache
    rows = ints(1, -1, 0, 2), offsets(9, 2, 9, 0), ints(0, 0, 1, 0)
    saves = {"save_at": ints(5, 1, 3, 0), "save_slots": ints(4, 3, 99, 5)}
    out, cache = jaxgdn.prefill(*tokens, cache, *rows, **saves, backend=backend)
    assert_close(out, oracle.prefill(tokens, *rows, **saves), EIGHT_BITS)
    assert not cache.cursors.any()
    for slot, state in enumerate(states_of(cache)):
        assert_close(state, oracle.pool[slot], EIGHT_BITS)
    assert_same_bits(slot_of(cache, 3), slot_of(before, 3))


@every_backend
def test_prefill_with_saves(backend):
    check_prefill(Model(HV=1, V=96, dtype="bfloat16"), backend)


@compiled_backends
@pytest.mark.parametrize("model", LARGE[:3], ids=str)
def test_prefill_at_real_sizes(model, backend):
    check_prefill(model.fresh(), backend)


@compiled_backends
def test_nothing_pending_wears_nothing(backend):
    model = qwen()
    cache = first = create(model, model.pool(2))
    for _ in range(3):
        cache = jaxgdn.flush(cache, ints(0, 1), backend=backend)
        _, cache = jaxgdn.prefill(*model.tokens(1), cache, ints(1), offsets(0), backend=backend)
    assert_same_bits(cache, first)


@every_backend
@pytest.mark.parametrize("kda", [False, True])
def test_a_fold_that_only_decays_rounds_nothing(kda, backend):
    model = Model(HV=1, kda=kda, log_rate=-9.0)
    cache = create(model, model.pool(1), 1)
    oracle, (qkv, a, b, *gates) = Oracle(states_of(cache)), model.tokens(1)
    tokens = qkv, a, np.full_like(b, -30), *gates
    _, cache = jaxgdn.replay_decode(*tokens, cache, ints(0), backend=backend)
    oracle.decode(tokens, [0])
    assert_close(states_of(cache), oracle.pool, 1e-6)


@compiled_backends
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e4, 1e15])
def test_states_of_any_size(size, backend):
    model = Model()
    pool = model.pool(1) * np.float32(size)
    cache, (qkv, *gates) = create(model, pool, 1), model.tokens(1)
    oracle, tokens = Oracle(pool), (qkv * np.repeat(np.float32([1, size]), 128), *gates)
    assert_close(states_of(cache, backend), pool, EIGHT_BITS)
    out, cache = jaxgdn.replay_decode(*tokens, cache, ints(0), backend=backend)
    assert_close(out, oracle.decode(tokens, [0]), EIGHT_BITS)
    assert_close(states_of(cache, backend), oracle.pool, EIGHT_BITS)


@compiled_backends
def test_a_small_write_beside_a_huge_column_is_kept(backend):
    model, pool = Model(HV=1), np.zeros((1, 1, 64, 64), "f")
    pool[..., 0] = 1e4 * model.normal(64)
    value, options = model.normal(64), RAW | {"backend": backend}
    tokens = plain_tokens(e(5, 64), e(5, 64), value)
    _, cache = jaxgdn.replay_decode(*tokens, create(model, pool, 1), ints(0), **options)
    assert_close(states_of(cache)[0, 0, :, 5], value, EIGHT_BITS)


@compiled_backends
def test_nan_stays_in_its_slot_and_bits_do_not_depend_on_the_batch(backend):
    model = qwen()
    start, rounds = create(model, model.pool(3), 2), [model.tokens(3) for _ in range(5)]
    rounds[0][0][1] = np.nan

    def run(rows):
        cache, options = start, {"backend": backend, "deterministic": True}
        for tokens in rounds:
            chosen = *(x[rows] for x in tokens[:3]), *tokens[3:]
            out, cache = jaxgdn.replay_decode(*chosen, cache, rows, **options)
        return out, cache

    (outputs, together), (output, alone) = run(ints(0, 1, 2)), run(ints(2))
    assert_same_bits((outputs[2], slot_of(together, 2)), (output[0], slot_of(alone, 2)))
    assert np.isnan(np.float32(outputs)).all(axis=(1, 2, 3)).tolist() == [False, True, False]
    assert np.isnan(states_of(together)).any(axis=(1, 2, 3)).tolist() == [False, True, False]
    assert not states_of(jaxgdn.reset(together, ints(1)))[1].any()


def test_a_copied_slot_has_its_checkpoint_and_its_records():
    model = Model()
    _, cache = jaxgdn.replay_decode(*model.tokens(1), create(model, model.pool(2)), ints(0))
    states = states_of(jaxgdn.copy_slots(cache, ints(0), ints(1)))
    assert_same_bits(states, states_of(cache)[ints(0, 0)])


@every_backend
def test_reading_takes_padding_and_repeats(backend):
    model = Model(HV=1)
    pool = model.pool(2)
    states = jaxgdn.read_states(create(model, pool), ints(1, -1, 1, 2), backend=backend)
    assert_close(states, pool[ints(1, 0, 1, 0)] * ints(1, 0, 1, 0)[:, None, None, None], 7e-3)


@compiled_backends
@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.usefixtures("optimised")
def test_no_worse_than_bfloat16_after_4096_steps(kda, backend):
    inputs = [name for name in checkpoint_accuracy.INPUTS if name != "Decay of 1 a step"]
    inputs, size = (inputs, 128) if backend == "mosaic" else (inputs[kda::2], 64)
    found = checkpoint_accuracy.errors(inputs, ["bfloat16", "int8"], [4096], size, kda, backend)
    assert (found["int8"] < found["bfloat16"]).all()


@compiled_backends
@pytest.mark.usefixtures("optimised")
def test_the_error_levels_off_and_a_slow_decay_does_not_stall(backend):
    inputs = ["Weak decay", "Almost no writes, weak decay"]
    found = checkpoint_accuracy.errors(inputs, ["int8"], [4096, 32768], 64, False, backend)
    early, late = found["int8"]
    assert late[0] < 1.2 * early[0] and late[1] < 0.05


def test_an_element_takes_under_1_6_bytes():
    layer = jax.eval_shape(lambda: jaxgdn.Layer.random(jax.random.key(0), 64))
    state = jax.eval_shape(
        lambda x: x.init_state(1, ring_length=16, checkpoint_dtype="int8"), layer
    )
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state.recurrent))
    assert 1.5 < size / (32 * 128 * 128) < 1.6


@backends("xla", "mosaic")
@pytest.mark.parametrize("name", ["replay_decode", "prefill"])
def test_no_call_copies_the_pool(name, backend):
    model = Model(dtype="bfloat16")
    cache = jax.eval_shape(lambda x: create(model, x), np.zeros((4096, 2, 64, 64), "f"))
    cache = jax.tree.map(jnp.zeros_like, cache)

    def step(cache, tokens, *rows):
        return getattr(jaxgdn, name)(*tokens, cache, *rows, backend=backend)

    rows = [ints(5, 9), offsets(1, 1)][: 1 + (name == "prefill")]
    assert_updated_in_place(step, cache, model.tokens(2), *rows)


def test_creation_makes_no_float_copy():
    pool = jax.ShapeDtypeStruct((512, 2, 64, 64), jnp.bfloat16)
    memory = memory_of(jax.jit(functools.partial(create, Model())).lower(pool))
    assert memory.temp_size_in_bytes < pool.size / 8


def test_its_pool_does_not_pass_for_a_state():
    model = Model()
    pool, tokens = create(model, model.pool(2)).pool, model.tokens(1)
    qkv, a, b, *gates = tokens
    z, taps, window = model.normal(1, 2, 64), model.normal(256, 4), model.normal(2, 256, 3)
    for call in (
        lambda: jaxgdn.decode(*tokens, pool, ints(0)),
        lambda: jaxgdn.prefill(*tokens, pool, ints(0), offsets(1)),
        lambda: jaxgdn.fused_decode(qkv, z, a, b, taps, *gates, z[0, 0], window, pool, ints(0)),
        lambda: jaxgdn.read_states(pool, ints(0)),
        lambda: jaxgdn.ReplayCache.create(pool, num_key_heads=1),
    ):
        with pytest.raises(TypeError, match=r"`pool` is int8.*not states.*read_states"):
            call()


@pytest.mark.parametrize("given", ["int8", jnp.int8, np.int8, np.dtype("int8")], ids=repr)
def test_the_dtype_has_several_spellings(given):
    cache = jaxgdn.ReplayCache.create(Model().pool(1), num_key_heads=1, checkpoint_dtype=given)
    assert [x.dtype for x in (cache.pool, cache.deltas, cache.keys)] == ["int8", "bfloat16", "f2"]


def test_what_it_cannot_be_is_named():
    model = Model()
    cache, tokens = create(model, model.pool(2)), model.tokens(1)
    with pytest.raises(ValueError, match=r'`checkpoint_dtype` must be "int8".*got bfloat16'):
        jaxgdn.ReplayCache.create(model.pool(1), num_key_heads=1, checkpoint_dtype=jnp.bfloat16)
    with pytest.raises(ValueError, match="the Triton kernels do not serve an 8-bit cache"):
        jaxgdn.replay_decode(*tokens, cache, ints(0), backend="triton")
    with pytest.raises(ValueError, match=r"`deltas` must have shape|no 8-bit cache has"):
        jaxgdn.flush(dataclasses.replace(cache, pool=cache.pool[:, :, :64]), ints(0))
    saves = {"save_at": ints(0), "save_slots": ints(1)}
    with jaxgdn.debug(), pytest.raises(ValueError, match="also a live slot"):
        jaxgdn.prefill(*tokens, cache, ints(1), offsets(1), **saves)
    choice = jaxgdn.Dispatcher(prefill="xla").explain(
        "prefill", *tokens, cache, ints(0), offsets(1)
    )
    assert choice.backend == "xla"


def test_stored_checkpoints_open():
    """The file holds these states as a cache's pool, and is never written again."""
    model = Model(HV=1, K=64, V=8)
    states = np.sin(np.arange(512) ** 1.5).reshape(1, 1, 8, 64) * np.arange(1, 65)
    stored = np.load(pathlib.Path(__file__).parents[1] / "models/stored/int8_pool.npy")
    cache = dataclasses.replace(create(model, model.pool(1)), pool=stored)
    assert relative_error(states_of(cache), states) < 5e-3
