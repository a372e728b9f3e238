"""A layer served across a mesh. Run as a script, it is one process of a distributed run."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxgdn

HEADS, ROWS, HIDDEN = 2, 2, 16


def make_layer(size=8, dtype=jnp.float32):
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_size": size, "value_size": size}
    return jaxgdn.Layer.random(jax.random.key(0), HIDDEN, dtype=dtype, **sizes)


def serve(layer, state, x, slots, dispatcher=None):
    """Two requests through prefill, decode, verify, commit and a slot copy."""
    cu, use = jnp.array([0, 3, 5]), {"dispatcher": dispatcher}
    prompt, state = layer.prefill(x, state.reset(slots), slots, cu, **use)
    step, state = layer.decode(x[:2], state, slots, **use)
    drafts, state = layer.verify(x, state, slots, cu, **use)
    state = layer.commit(state, slots, jnp.array([2, 1]), **use).copy_slots(slots[:1], slots[1:])
    last, state = layer.decode(x[2:4], state, slots, **use)
    return jnp.concatenate([prompt, step, drafts, last]), state


def sharded(layer, state, mesh, dispatcher=None):
    specs = jaxgdn.sharding.Specs(heads="tp", rows="dp")
    in_specs = specs.of(layer), specs.of(state), specs.by_row, specs.by_row

    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=(specs.by_row, specs.of(state)))
    def run(*args):
        out, state = serve(*args, dispatcher)
        return jax.lax.psum(out, "tp"), state

    return run, in_specs


def make_mesh(devices):
    return jax.sharding.Mesh(np.reshape(devices, (ROWS, HEADS)), ("dp", "tp"))


def check_against_one_device(devices):
    layer, mesh = make_layer(), make_mesh(devices)
    x = np.random.default_rng(0).standard_normal((ROWS, 5, HIDDEN), np.float32)
    slots = np.array([[2, 0], [1, 2]], np.int32)
    state = layer.init_state(3, ring_length=4, max_draft=3)
    want = np.concatenate(
        [jax.jit(serve)(layer, state, *replica)[0] for replica in zip(x, slots, strict=True)]
    )

    state = layer.init_state(ROWS * 3, ring_length=4, max_draft=3)
    run, specs = sharded(layer, state, mesh)
    args = jaxgdn.sharding.reorder_layer(layer, HEADS), state, x.reshape(-1, HIDDEN), slots.ravel()
    args = jax.tree.map(
        lambda y, spec: jax.device_put(np.asarray(y), jax.NamedSharding(mesh, spec)), args, specs
    )
    for shard in jax.jit(run)(*args)[0].addressable_shards:
        np.testing.assert_allclose(shard.data, want[shard.index], atol=1e-5 * np.abs(want).max())


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        2,
        int(sys.argv[2]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    check_against_one_device(jax.devices())
