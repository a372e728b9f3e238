import dataclasses
import os
import pickle
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded_model
from helpers import (
    Model,
    assert_close,
    backends,
    cache_for,
    ints,
    lower_for_cuda,
    needs_mosaic,
    offsets,
    true_pool,
)
from oracle import Oracle

import jaxgdn
from jaxgdn.sharding import Specs, channel_order, reorder_layer

SPECS = Specs(heads="tp", rows="dp")
COLLECTIVES = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


@pytest.fixture
def mesh():
    with jax.default_device(jax.devices("cpu")[0]):
        yield sharded_model.make_mesh(jax.devices("cpu")[:4])


@pytest.mark.parametrize("kda", [False, True])
@pytest.mark.parametrize("name", ["decode", "replay_decode", "verify", "prefill"])
@pytest.mark.portability
def test_the_recurrence_is_local_and_in_place(name, kda, mesh):
    model, packed, per_replica = (
        Model(H=2, HV=6, K=8, V=16, kda=kda),
        name in ("verify", "prefill"),
        1024,
    )
    tokens, slots, cu = model.tokens(8 if packed else 4), ints(3, -1, 0, 3), offsets(3, 1)
    state = (
        cache_for(model, 2 * per_replica, 4)
        if name in ("replay_decode", "verify")
        else model.pool(2 * per_replica)
    )
    oracle = Oracle(getattr(state, "pool", state))
    want = oracle.prefill(
        tokens, [3, -1, per_replica, per_replica + 3], offsets(3, 1, 3, 1) if packed else range(5)
    )

    output = SPECS.by_row_and_head if packed else SPECS.decode_output
    in_specs = SPECS.of(state), SPECS.tokens, SPECS.by_row

    @jax.jit(donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=(output, SPECS.of(state)))
    def step(state, tokens, slots):
        options = {"max_draft": 3} if name == "verify" else {}
        out, state = getattr(jaxgdn, name)(*tokens, state, slots, *[cu] * packed, **options)
        return out, jaxgdn.commit(state, slots, jnp.diff(cu)) if name == "verify" else state

    order = channel_order(2, num_key_heads=2, num_value_heads=6, key_size=8, value_size=16)
    args = state, (tokens[0][:, order], *tokens[1:]), slots
    args = jax.tree.map(
        lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec)), args, in_specs
    )
    compiled = step.lower(*args).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    pool = f"f32[{per_replica},3,16,8]"
    assert pool in compiled.as_text() and not re.search(
        rf"= {re.escape(pool)}\S* copy\(", compiled.as_text()
    )
    assert compiled.memory_analysis().alias_size_in_bytes >= oracle.pool.size
    out, state = jax.device_get(compiled(*args))
    assert_close(out.reshape(want.shape), want)
    assert_close(true_pool(state) if hasattr(state, "pool") else state, oracle.pool)


def test_moe_by_rows(mesh):
    logits, x = Model().normal(2, 8, 5)

    def block(logits, x):
        weights, ids, _, _ = jaxgdn.route(logits, 2)
        rows, src2dst, _ = jaxgdn.moe_permute(x, ids, 5)
        return jaxgdn.moe_unpermute(rows, src2dst, ids, weights)

    assert_close(
        jax.shard_map(block, mesh=mesh, in_specs=SPECS.by_row, out_specs=SPECS.by_row)(logits, x), x
    )


def test_a_layer_on_four_devices(mesh):
    sharded_model.check_against_one_device(mesh.devices)


def test_a_layer_on_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    root = os.path.dirname(os.path.dirname(jaxgdn.__file__))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": root}
    command = sys.executable, sharded_model.__file__, str(port)
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@needs_mosaic
@pytest.mark.portability
def test_the_sharded_mosaic_path_lowers_for_cuda(mesh):
    layer = reorder_layer(sharded_model.make_layer(128, jnp.bfloat16), 2)
    state = layer.init_state(6, ring_length=4, max_draft=3)
    run, _ = sharded_model.sharded(
        layer, state, mesh, jaxgdn.Dispatcher("mosaic", "mosaic", "mosaic")
    )
    text = lower_for_cuda(
        run, layer, state, np.zeros((10, sharded_model.HIDDEN), np.float32), ints(0, 1, 0, 1)
    )
    assert text.count("@mosaic_gpu") >= 10 and text.count("all_reduce") == 1


@backends("mosaic", "triton", gpu_only=["triton"])
def test_kernels_run_under_shard_map(backend):
    model, mesh = Model(), jax.sharding.Mesh(np.array(jax.devices()[:1])[None], ("dp", "tp"))
    tokens, pool = model.tokens(2), model.pool(3)
    in_specs, out_specs = (
        (*SPECS.tokens, SPECS.of(pool), SPECS.by_row),
        (SPECS.decode_output, SPECS.of(pool)),
    )
    step = jax.shard_map(
        lambda *x: jaxgdn.decode(*x, backend=backend),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
    )
    assert_close(jax.jit(step)(*tokens, pool, ints(2, 0))[0], Oracle(pool).decode(tokens, [2, 0]))


def test_heads_that_do_not_divide():
    with pytest.raises(ValueError, match="`shards` = 4 must divide the 2 key heads"):
        jaxgdn.sharding.reorder_layer(sharded_model.make_layer(), 4)


def four_heads():
    sizes = {"num_key_heads": 4, "num_value_heads": 4, "key_size": 4, "value_size": 4}
    return jaxgdn.Layer.random(jax.random.key(0), 8, dtype=jnp.float32, **sizes)


def rebuilt(layer):
    public = (field.name for field in dataclasses.fields(layer) if not field.kw_only)
    return jaxgdn.Layer(*(getattr(layer, name) for name in public))


def step(layer):
    return layer.decode(Model().normal(1, 8), layer.init_state(1), ints(0))[0]


def step_on(shards, specs, **options):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:shards], ("tp",))
    options |= {"mesh": mesh, "in_specs": (specs,), "out_specs": jax.P()}
    return jax.jit(jax.shard_map(lambda layer: jax.lax.psum(step(layer), "tp"), **options))


@pytest.mark.portability
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_layer_runs_only_on_the_shards_that_it_is_ordered_for(check_vma, mesh):
    layer = four_heads()
    run = step_on(2, Specs("tp").of(layer), check_vma=check_vma)
    assert_close(run(reorder_layer(layer, 2)), step(layer))
    for shards, wrong in ((1, layer), (4, reorder_layer(layer, 4))):  # Not from jit's cache.
        with pytest.raises(ValueError, match=rf"for {shards} shard.*reorder_layer\(layer, 2\)"):
            run(wrong)


@pytest.mark.portability
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: dataclasses.replace(layer, eps=1e-5),
        lambda layer: jax.tree.map(np.asarray, layer),
        lambda layer: pickle.loads(pickle.dumps(layer)),
        jax.jit(lambda layer: layer),
    ],
)
def test_a_reordered_layer_does_not_run_whole(change):
    layer = four_heads()
    assert_close(step(change(rebuilt(layer))), step(change(layer)))
    with pytest.raises(ValueError, match=r"for 2 shard\(s\), but runs on 1"):
        step(change(reorder_layer(layer, 2)))


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_reordering_undoes_the_order_before(shards):
    layer = four_heads()
    twice, once = reorder_layer(reorder_layer(layer, 2), shards), reorder_layer(layer, shards)
    assert jax.tree.all(jax.tree.map(np.array_equal, twice, once))


@pytest.mark.portability
def test_a_constructed_layer_is_in_a_checkpoints_order(mesh):
    layer = four_heads()
    run = step_on(2, rebuilt(Specs("tp").of(layer)))
    assert_close(run(reorder_layer(rebuilt(layer), 2)), step(layer))
    with pytest.raises(ValueError, match=r"for 1 shard.*reorder_layer\(layer, 2\)"):
        run(rebuilt(layer))


def test_a_constructed_layer_stacks_with_a_loaded_one():
    layer = four_heads()
    stacked = jax.tree.map(lambda *x: jnp.stack(x), layer, rebuilt(layer))
    assert_close(step(jax.tree.map(lambda x: x[1], stacked)), step(layer))


@pytest.mark.portability
def test_shardings_fit_a_layer_in_any_order(mesh):
    layer = four_heads()
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), SPECS.of(layer))
    place = jax.jit(lambda layer: layer, in_shardings=(shardings,), out_shardings=shardings)
    for given in (layer, reorder_layer(layer, 2), rebuilt(layer)):
        for placed in (place(given), jax.device_put(given, shardings)):
            assert jax.tree.structure(placed) == jax.tree.structure(given)
            assert placed.A_log.sharding == shardings.A_log
