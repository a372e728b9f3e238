"""A layer whose state has 8-bit checkpoints."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded_model
from helpers import assert_close, compiled_backends, ints, offsets
from jax import P

import jaxgdn
from jaxgdn._cli.reference import run_sequence

EIGHT = {"ring_length": 4, "max_draft": 3, "checkpoint_dtype": "int8"}
X = np.random.default_rng(0).standard_normal((16, sharded_model.HIDDEN), np.float32)
decode = jax.jit(jaxgdn.Layer.decode)


@compiled_backends
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_a_sequence_goes_through_every_method(family, backend):
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_size": 128, "value_size": 128}
    layer = jaxgdn.Layer.random(jax.random.key(0), X.shape[1], family=family, **sizes)
    use, x = {"dispatcher": jaxgdn.Dispatcher(backend, backend, backend)}, jnp.bfloat16(X)

    @jax.jit
    def serve(state):
        saves = {"save_at": ints(3), "save_slots": ints(2)}
        prompt, state = layer.prefill(x[:5], state, ints(0), offsets(5), **saves, **use)
        mixed, state = layer.step(x[ints(5, 3, 4)], state, ints(0), ints(2), ints(1, 3), **use)
        drafts, state = layer.verify(x[6:9], state, ints(0), offsets(3), **use)
        state = layer.commit(state, ints(0), ints(3), **use)

        def one(state, token):
            return layer.decode(token[None], state, ints(0), **use)[::-1]

        state, steps = jax.lax.scan(one, state, x[9:])
        return jnp.concatenate([prompt, mixed[:1], drafts, steps[:, 0], mixed[1:]])

    want = run_sequence([layer], np.float32(x))
    assert_close(serve(layer.init_state(3, **EIGHT)), np.concatenate([want, want[3:5]]), 2e-2)


def test_a_sequence_moves_between_formats():
    layer = sharded_model.make_layer(32)
    want, plain = run_sequence([layer], X), layer.init_state(2)
    _, state = layer.prefill(X[:4], layer.init_state(3, **EIGHT), ints(1), offsets(4))
    _, state = decode(layer, X[4:5], state, ints(1))
    taken = pickle.loads(pickle.dumps(jax.device_get(state.take(ints(1)))))
    assert taken.recurrent.shape == (1, 4, 32, 32) and taken.recurrent.dtype == np.float32
    out, plain = decode(layer, X[5:6], plain.put(ints(0), taken), ints(0))
    assert_close(out[0], want[5], 1e-2)
    state = state.put(ints(1), plain.take(ints(0))).copy_slots(ints(1), ints(2)).flush(ints(2))
    assert_close(decode(layer, X[6:7], state, ints(2))[0][0], want[6], 1e-2)
    assert not state.reset(ints(2)).take(ints(2)).recurrent.any()


@functools.cache
def prefilled(family="qwen3_next"):
    """A layer, and its state with a sequence in slot 1 and nothing pending."""
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_size": 32, "value_size": 64}
    layer = jaxgdn.Layer.random(jax.random.key(0), X.shape[1], family=family, **sizes)
    return layer, layer.prefill(X[:9], layer.init_state(3, **EIGHT), ints(1), offsets(9))[1]


def through_flax(taken, target):
    serialization = pytest.importorskip("flax.serialization")
    return serialization.from_bytes(target, serialization.to_bytes(taken))


def through_an_export(taken):
    pytest.importorskip("flatbuffers")
    exported = jax.export.export(jax.jit(lambda x: x))(taken)
    return jax.export.deserialize(exported.serialize()).call(taken)


ROADS = {
    "directly": lambda taken, _: taken,
    "pickle": lambda taken, _: pickle.loads(pickle.dumps(jax.device_get(taken))),
    "flax": lambda taken, _: through_flax(taken, taken),
    "flax-into-floats": lambda taken, layer: through_flax(taken, layer.init_state(1)),
    "export": lambda taken, _: through_an_export(taken),
}


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_a_state_with_nothing_pending_moves_unchanged(family, road):
    layer, state = prefilled(family)
    other = layer.init_state(2, ring_length=8, checkpoint_dtype="int8")
    moved = other.put(ints(0), ROADS[road](state.take(ints(1)), layer))
    np.testing.assert_array_equal(moved.recurrent.pool[0], state.recurrent.pool[1])
    np.testing.assert_array_equal(moved.conv[0], state.conv[1])


def test_only_the_first_move_rounds_pending_records_and_no_copy_does():
    layer, state = prefilled()
    _, state = decode(layer, X[9:10], state, ints(1))
    want = state.take(ints(1)).recurrent
    copied = state.copy_slots(ints(1), ints(2))
    np.testing.assert_array_equal(copied.take(ints(2)).recurrent, want)
    move = jax.jit(lambda x, slots: x.put(slots[1:], x.take(slots[:1])))
    first = state = move(state, ints(1, 0))
    assert_close(first.take(ints(0)).recurrent, want, 1e-2)
    for i in range(10):
        state = move(state, ints(i % 3, (i + 1) % 3))
    np.testing.assert_array_equal(state.recurrent.pool[1], first.recurrent.pool[0])


def test_put_follows_states_that_were_changed_after_take():
    _, state = prefilled()
    taken = state.take(ints(1, 1))
    halved = taken.recurrent.at[0, 2, 5].multiply(0.5)
    moved = state.put(ints(0, 2), dataclasses.replace(taken, recurrent=halved))
    assert_close(moved.take(ints(0)).recurrent[0, 2], halved[0, 2], 1e-2)
    kept = (moved.recurrent.pool[ints(0, 2)] == state.recurrent.pool[1]).all(axis=(2, 3))
    assert kept.tolist() == [[True, True, False, True], [True] * 4]
    fewer = dataclasses.replace(taken, conv=taken.conv[:1], recurrent=taken.recurrent[1:])
    assert_close(state.put(ints(0), fewer).take(ints(0)).recurrent, fewer.recurrent, 1e-2)


def test_what_was_saved_without_the_bytes_still_opens():
    _, state = prefilled()
    taken = state.take(ints(1))
    restored = through_flax(jaxgdn.LayerState(taken.conv, taken.recurrent), taken)
    assert_close(state.put(ints(0), restored).take(ints(0)).recurrent, taken.recurrent, 1e-2)


@pytest.mark.parametrize("kind", ["Explicit", "Manual"])
def test_a_divided_state_moves_unchanged(kind):
    layer, whole = prefilled()
    state = jaxgdn.sharding.reorder_layer(layer, 2).init_state(2, **EIGHT)
    state, taken = jax.device_get((state.put([1], whole.take([1])), whole.take([1])))
    mesh = jax.make_mesh(
        (2,), ("tp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    specs = jaxgdn.sharding.Specs(heads="tp")
    assert jax.tree.leaves(specs.of(taken)) == [P(None, "tp")] * 3

    def move(state):
        return state.put([0], state.take([1]))

    if kind == "Manual":
        move = jax.shard_map(move, in_specs=(specs.of(state),), out_specs=specs.of(state))
    with jax.set_mesh(mesh):
        shardings = jax.tree.map(lambda x: jax.NamedSharding(mesh, x), specs.of(state))
        moved = jax.device_get(jax.jit(move)(jax.device_put(state, shardings)))
    np.testing.assert_array_equal(moved.recurrent.pool[0], whole.recurrent.pool[1])


def test_a_new_state_is_made_without_floats():
    layer = sharded_model.make_layer(32)
    made = jax.make_jaxpr(lambda: layer.init_state(1000, **EIGHT))()
    assert "1000,4,32,32" not in str(made) and "i8[1000,4,44,32]" in str(made)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`checkpoint_dtype` needs a `ring_length`"),
        ({"ring_length": 4, "dtype": jnp.bfloat16}, "takes the place of `dtype`"),
        ({"ring_length": 4, "checkpoint_dtype": "fp8"}, "`checkpoint_dtype` must be"),
    ],
)
def test_options_that_do_not_go_with_it_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sharded_model.make_layer().init_state(1, **{"checkpoint_dtype": "int8"} | options)


def test_under_shard_map():
    with jax.default_device(jax.devices("cpu")[0]):
        layer, mesh = sharded_model.make_layer(), sharded_model.make_mesh(jax.devices("cpu")[:4])
        serve, slots = jax.jit(sharded_model.serve), ints(2, 0)
        want, _ = serve(layer, layer.init_state(3, ring_length=4, max_draft=3), X[:5], slots)
        state = layer.init_state(6, **EIGHT)
        run, _ = sharded_model.sharded(layer, state, mesh)
        rows = np.tile(X[:5], (2, 1)), np.tile(slots, 2)
        got, _ = jax.jit(run)(jaxgdn.sharding.reorder_layer(layer, 2), state, *rows)
    assert_close(got, np.tile(want, (2, 1)), 1e-2)


def test_on_an_explicit_mesh_the_pool_stays_where_it_is():
    kind, devices = (jax.sharding.AxisType.Explicit,), jax.devices("cpu")[:2]
    rng = np.random.default_rng(0)
    pool, qkv = (rng.standard_normal(shape, "f") for shape in [(3, 2, 8, 8), (2, 48)])
    tokens = qkv, qkv[:, :2], qkv[:, 2:4], qkv[0, :2], qkv[1, :2]

    def run(pool):
        cache = jaxgdn.ReplayCache.create(pool, num_key_heads=2, checkpoint_dtype="int8")
        if any(jax.typeof(pool).sharding.spec):
            cache = jax.reshard(cache, P(None, "tp"))
        _, cache = jaxgdn.prefill(*tokens, cache, ints(1), offsets(2), backend="xla")
        _, cache = jaxgdn.replay_decode(*tokens, cache, ints(1, 0), backend="xla")
        return cache.pool, jaxgdn.read_states(cache, ints(1, 0), backend="xla")

    want = jax.jit(run)(pool)[1]
    with jax.set_mesh(jax.make_mesh((2,), ("tp",), kind, devices=devices)):
        program = jax.jit(run).lower(pool := jax.device_put(pool, P(None, "tp"))).compile()
        heads, states = program(pool)
    assert heads.sharding.spec[1] == states.sharding.spec[1] == "tp"
    assert " all-gather" not in program.as_text()
    assert_close(states, want, 1e-2)
