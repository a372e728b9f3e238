"""Reading sequences out of a state, and putting them into another."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded_model
from helpers import (
    Model,
    assert_close,
    assert_same_bits,
    assert_updated_in_place,
    cache_for,
    compiled_backends,
    ints,
    memory_of,
    offsets,
)
from oracle import Oracle

import jaxgdn
from jaxgdn._cli.reference import run_sequence
from jaxgdn.sharding import Specs, reorder_layer

X = np.random.default_rng(0).standard_normal((7, sharded_model.HIDDEN), np.float32)
decode = jax.jit(jaxgdn.Layer.decode)


@pytest.fixture(scope="module")
def layer():
    return sharded_model.make_layer()


@pytest.fixture(scope="module")
def state(layer):
    """Slot 1 has seen five tokens, of which the last two are in its ring. Two drafts wait."""

    @jax.jit
    def fill(state):
        _, state = layer.prefill(X[:3], state, ints(1), offsets(3))
        for t in (3, 4):
            _, state = decode(layer, X[t : t + 1], state, ints(1))
        return layer.verify(X[5:], state, ints(1), offsets(2))[1]

    return fill(layer.init_state(3, ring_length=4, max_draft=2))


def assert_continues(layer, state, slot, seen=5, tolerance=1e-4):
    out, _ = decode(layer, X[seen : seen + 1], state, ints(slot))
    assert_close(out[0], run_sequence([layer], X)[seen], tolerance)


def pending(model):
    """A cache with NaN in its dead entries, two records in two slots, and drafts."""
    cache, slots = cache_for(model, 4, 4), ints(3, 0)
    oracle = Oracle(cache.pool)
    for _ in range(2):
        tokens = model.tokens(2)
        _, cache = jaxgdn.replay_decode(*tokens, cache, slots, backend="xla")
        oracle.decode(tokens, slots)
    drafts = *model.tokens(2), cache, slots, offsets(1, 1)
    return jaxgdn.verify(*drafts, max_draft=1, backend="xla")[1], oracle.pool


SLOTS = np.array([3, -1, 1, 4, 0, 3, 2**32])
LIVE = np.array([1, 0, 1, 0, 1, 1, 0])[:, None, None, None]


@compiled_backends
@pytest.mark.parametrize(
    "model", [Model(state="bfloat16"), Model(H=2, kda=True)], ids=["gdn", "kda"]
)
def test_read_states_gives_the_true_states(model, backend):
    cache, want = pending(model.fresh())
    got = jaxgdn.read_states(cache, SLOTS, backend=backend)
    assert got.dtype == jnp.float32
    assert_close(got, LIVE * want[SLOTS % 4])
    assert_same_bits(jaxgdn.read_states(cache.pool, [2]), cache.pool[2:3])
    assert jaxgdn.read_states(cache, [], backend=backend).shape == (0, *want.shape[1:])


@compiled_backends
def test_read_states_from_torch_changes_nothing(backend):
    ops = pytest.importorskip("jaxgdn.torch")
    from torch_helpers import tensors

    cache, want = pending(Model(state="bfloat16"))
    slots, *held = tensors(backend, SLOTS, *jax.tree.leaves(cache))
    got = ops.read_states(ops.ReplayCache(*held), slots, backend=backend)
    assert_close(got, LIVE * want[SLOTS % 4])
    assert_same_bits(held, cache)
    assert_same_bits(ops.read_states(held[0], slots[:1]), cache.pool[3:])
    assert ops.read_states(ops.ReplayCache(*held), slots[:0]).shape == (0, *want.shape[1:])
    with pytest.raises(TypeError, match="`slots`"):
        ops.read_states(held[0], slots.float())


@pytest.mark.parametrize(
    "options",
    [{}, {"ring_length": 2}, {"ring_length": 8, "dtype": jnp.bfloat16}],
    ids=["plain", "ring", "bfloat16"],
)
def test_a_sequence_moves_through_the_host_to_any_state(layer, state, options):
    taken = pickle.loads(pickle.dumps(jax.device_get(state.take([-1, 1, 1]))))
    assert not taken.conv[0].any() and not taken.recurrent[0].any()
    other = layer.init_state(5, **options)
    _, other = decode(layer, X[6:], other, ints(2))  # The slot is reused.
    moved = other.put([5, 2, -1], taken)
    assert_continues(layer, moved, 2, tolerance=2e-2 if "dtype" in options else 1e-4)
    assert not any(x[ints(0, 1, 3, 4)].any() for x in jax.tree.leaves(moved))


def test_flush_keeps_drafts_and_put_drops_them(layer, state):
    commit, taken = jax.jit(jaxgdn.Layer.commit), state.take([1])
    flushed = state.flush([1, -1])
    assert_close(flushed.recurrent.pool[1:2], taken.recurrent)
    assert_continues(layer, commit(layer, flushed, ints(1), ints(1)), 1, seen=6)
    assert_continues(layer, commit(layer, state.put([1], taken), ints(1), ints(0)), 1)
    with pytest.raises(ValueError, match="0 await a commit"):
        layer.commit(state.put([1], taken), [1], [1])
    assert taken.flush([0]) is taken


def test_refs_are_read_and_written_in_place(layer, state):
    refs = jax.tree.map(lambda x: jax.new_ref(x.copy()), state)
    assert refs.put([0], refs.take([1])).conv is refs.conv
    refs.flush([1])
    assert_close(refs.recurrent.pool[1], refs.recurrent.pool[0])
    assert_continues(layer, jax.tree.map(lambda x: x[...], refs), 0)


def test_the_cost_follows_the_rows(layer):
    big, slots = jax.eval_shape(lambda: layer.init_state(4096, ring_length=4)), ints(1, 2)
    big = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), big)
    memory = memory_of(jax.jit(jaxgdn.LayerState.take).lower(big, slots))
    assert memory.temp_size_in_bytes < big.conv.nbytes / 8
    assert_updated_in_place(lambda state: state.put(slots + 2, state.take(slots)), big)


def decode_on_two(layer, state):
    """Token 5 in slot 0."""
    mesh, specs = jax.sharding.Mesh(jax.devices("cpu")[:2], ("tp",)), Specs(heads="tp")

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(specs.of(layer), specs.of(state)), out_specs=(jax.P(), specs.of(state))
    )
    def step(layer, state):
        out, state = layer.decode(X[5:6], state, [0])
        return jax.lax.psum(out, "tp"), state

    return jax.device_get(step(*jax.device_get((layer, state))))


def test_a_sequence_moves_between_a_whole_layer_and_a_sharded_one(layer, state):
    split = reorder_layer(layer, 2)
    out, divided = decode_on_two(
        split, split.init_state(2, ring_length=4).put([0], state.take([1]))
    )
    assert_close(out[0], run_sequence([layer], X)[5], 1e-4)
    assert_close(divided.take([0]).conv, decode(layer, X[5:6], state, ints(1))[1].take([1]).conv)
    assert_continues(layer, state.put([2], divided.take([0])), 2, seen=6)


def test_a_state_in_another_order_is_refused(layer, state):
    split, message = reorder_layer(layer, 2), "`state` has its channels in order for another"
    with pytest.raises(ValueError, match=message):
        layer.decode(X[:1], split.init_state(1), [0])
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        decode_on_two(split, state)
    jax._src.dispatch.runtime_tokens.clear()  # Or the next barrier raises the same error.


@pytest.mark.portability
def test_a_state_on_an_explicit_mesh_stays_divided(layer, state):
    mesh = jax.make_mesh(
        (2,), ("tp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    shardings = jax.tree.map(lambda x: jax.NamedSharding(mesh, x), Specs(heads="tp").of(state))
    move = jax.jit(lambda state: state.put([0], state.take([1])))
    with jax.set_mesh(mesh):
        divided = jax.device_put(jax.device_get(state), shardings)
        move = move.lower(divided).compile()
        moved = jax.device_get(move(divided))
    assert "all-gather" not in move.as_text()
    assert_continues(layer, moved, 0)


def test_errors(state):
    taken = state.take([1])
    for wrong in (state, {"conv": taken.conv}):
        with pytest.raises(TypeError, match="`taken` must be a LayerState from `take`"):
            state.put([0], wrong)
    with pytest.raises(ValueError, match="`taken_recurrent` must have shape"):
        state.put([0, 2], taken)
    with pytest.raises(ValueError, match="`taken_conv` must have shape"):
        state.put([0], dataclasses.replace(taken, conv=taken.conv[..., :1]))
    with pytest.raises(ValueError, match="duplicate live slot"):
        state.put([0, 0], state.take([1, 1]))
    for method in (state.take, state.flush, taken.flush):
        with pytest.raises(TypeError, match="`slots`"):
            method(np.ones(1, np.float32))
    with pytest.raises(ValueError, match="`backend`"):
        jaxgdn.read_states(taken.recurrent, [0], backend="fast")
