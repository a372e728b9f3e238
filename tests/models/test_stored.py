"""`jax.export` and Flax. The files in `stored/` hold `sample()`, and are never written again."""

import dataclasses
import os
import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, ints

import jaxgdn
from jaxgdn.sharding import reorder_layer

pytestmark = pytest.mark.portability
STORED = pathlib.Path(__file__).parent / "stored"
STATES = [{}, {"ring_length": 2}, {"ring_length": 2, "max_draft": 2}]


@pytest.fixture
def flax():
    return pytest.importorskip("flax.serialization")


@pytest.fixture
def export():
    pytest.importorskip("flatbuffers")
    return jax.export


def small_layer(**options):
    sizes = {"num_key_heads": 2, "num_value_heads": 2, "key_size": 2, "value_size": 2}
    return jaxgdn.Layer.random(jax.random.key(0), 2, dtype=jnp.float32, **sizes, **options)


def numbered(tree):
    """Each array is filled with a number that depends on its name, and not on its place."""

    def fill(path, x):
        return np.full_like(x, sum(jax.tree_util.keystr(path).encode()))

    return jax.tree.map_with_path(fill, tree)


def sample():
    layer = small_layer()
    layout = jaxgdn.RaggedVerifyLayout.from_verify_lens(verify_lens_cpu=[1, 2], grid=[4])
    model = reorder_layer(layer, 2), [layer.init_state(1, **options) for options in STATES]
    others = (
        layout,
        jaxgdn.plan_verify("compact", layout, num_draft_tokens=2),
        jaxgdn.build_ragged_target_verify_geometry(seq_lens=ints(1, 1), layout=layout),
        jaxgdn.route(jnp.zeros((1, 4)), 2, backend="xla"),
    )
    return numbered(model), numbered(others)


def assert_same_tree(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), got, want)


@pytest.mark.parametrize("options", STATES, ids=str)
def test_an_exported_step_is_the_step(options, export):
    def step(layer, x, state):
        return layer, *layer.decode(x, state, ints(1))

    layer = small_layer()
    args = layer, jnp.ones((1, 2)), layer.init_state(2, **options)
    loaded = export.deserialize(export.export(jax.jit(step))(*args).serialize())
    jax.tree.map(assert_close, loaded.call(*args), jax.jit(step)(*args))
    with pytest.raises(ValueError, match="same pytree structure"):
        loaded.call(reorder_layer(layer, 2), *args[1:])


def test_every_type_can_be_exported(export):
    tree = sample()
    loaded = export.deserialize(export.export(jax.jit(lambda tree: tree))(tree).serialize())
    assert_same_tree(loaded.call(tree), jax.device_put(tree))


def test_a_stored_program_opens(export):
    tree, loaded = sample(), export.deserialize(bytearray((STORED / "program.bin").read_bytes()))
    assert loaded.in_tree == jax.tree.structure(((tree,), {}))
    # For each array it returns one as long as that array's number, which shows their order.
    stored = loaded.out_tree.unflatten(aval.shape[0] for aval in loaded.out_avals)
    assert stored == [int(x.flat[0]) for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize("options", STATES, ids=str)
def test_flax_restores_a_layer_and_its_state(options, flax):
    layer, x, decode = small_layer(), jnp.ones((1, 2)), jax.jit(jaxgdn.Layer.decode)
    empty = layer.init_state(2, dtype=jnp.bfloat16, **options)
    _, state = decode(layer, x, empty, ints(1))
    target = reorder_layer(numbered(layer), 2), empty
    restored = flax.from_bytes(target, flax.to_bytes((layer, state)))
    assert_same_tree(restored, (layer, state))
    assert_same_tree(decode(restored[0], x, restored[1], ints(1)), decode(layer, x, state, ints(1)))


def test_beta_scale_is_stored_where_it_is_not_one(flax, export):
    plain = small_layer()
    scaled = dataclasses.replace(plain, beta_scale=2)
    assert "beta_scale" not in flax.to_state_dict(plain)["static"]
    assert flax.from_bytes(plain, flax.to_bytes(scaled)).beta_scale == 2
    assert flax.from_bytes(scaled, flax.to_bytes(plain)).beta_scale == 1
    loaded = export.deserialize(export.export(jax.jit(lambda x: x))(scaled).serialize())
    assert loaded.call(scaled).beta_scale == reorder_layer(scaled, 2).beta_scale == 2


def test_a_kda_layer_is_stored_with_its_options_and_factors(flax, export):
    layer, target = small_layer(family="glm5_next"), small_layer(family="kimi_linear")
    assert_same_tree(flax.from_bytes(numbered(target), flax.to_bytes(layer)), layer)
    loaded = export.deserialize(export.export(jax.jit(lambda x: x))(layer).serialize())
    assert_same_tree(loaded.call(layer), layer)
    with pytest.raises(ValueError, match="whose `z_proj` is an array"):
        flax.from_bytes(small_layer(), flax.to_bytes(layer))
    with pytest.raises(ValueError, match="does not fit the target's"):
        flax.from_bytes(layer, flax.to_bytes(small_layer()))


def test_a_state_is_stored_with_the_order_of_its_channels(flax, export):
    plain, split = (reorder_layer(small_layer(), n).init_state(1) for n in (1, 2))
    assert_same_tree(flax.from_bytes(plain, flax.to_bytes(split)), split)
    loaded = export.deserialize(export.export(jax.jit(lambda x: x))(split).serialize())
    assert_same_tree(loaded.call(split), split)
    assert_same_tree(flax.from_bytes(split, flax.to_bytes(plain)), plain)
    without = {name: x for name, x in flax.to_state_dict(split).items() if name != "static"}
    assert_same_tree(flax.from_state_dict(split, without), split)


def test_stored_pickles_open():
    layer, state = pickle.loads((STORED / "model.pickle").read_bytes())
    assert_same_tree((layer, state), sample()[0])


def test_flax_refuses_a_target_of_another_kind(flax):
    plain, ring = (small_layer().init_state(1, **options) for options in STATES[:2])
    for target, saved in ((plain, ring), (ring, plain)):
        with pytest.raises(ValueError, match="does not fit the target's jaxgdn"):
            flax.from_bytes(target, flax.to_bytes(saved))


def test_a_stored_state_opens(flax):
    model, _ = sample()
    target = jax.tree.map(np.zeros_like, (small_layer(), model[1]))
    assert_same_tree(flax.from_bytes(target, (STORED / "flax.msgpack").read_bytes()), model)


@pytest.mark.usefixtures("flax")
@pytest.mark.parametrize("imports", ["import flax, jaxgdn", "import jaxgdn"])
def test_flax_is_imported_before_or_after(imports):
    save = "print(flax.serialization.to_state_dict(jaxgdn.LayerState(1, 2)))"
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(jaxgdn.__file__).parents[1])}
    command = sys.executable, "-c", f"{imports}; import flax; {save}"
    printed = subprocess.check_output(command, env=environment, text=True)
    assert printed == "{'conv': 1, 'recurrent': 2, 'conv_drafts': None}\n"
