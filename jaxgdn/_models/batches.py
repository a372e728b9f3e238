"""A layer's projections of whole batches, which keep the batch and the heads sharded."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

from jaxgdn._core import meshes
from pallas_kernels.spec import Heads


def product(x: jax.Array, *factors: jax.Array) -> jax.Array:
    """x [B, T, inputs] times each of `factors` in turn. Float32 is not cut to TF32."""
    # On a CPU, XLA would add up a weight's gradient over two axes in 16 bits.
    batch, x = x.shape[:2], lax.collapse(meshes.replicated(x, 1), 0, 2)
    for weight in factors:
        precision = "highest" if weight.dtype == jnp.float32 else None
        sharding = _product_sharding(x, weight)
        x = jnp.dot(x.astype(weight.dtype), weight, precision=precision, out_sharding=sharding)
    return x.reshape(*batch, x.shape[1])


def _product_sharding(x: jax.Array, weight: jax.Array) -> Any:
    """Explicit axes need one named: the batch's for the rows, and the weight's for the outputs."""
    if not (mesh := meshes.explicit_mesh([x, weight])):
        return None
    rows, _ = jax.typeof(x).sharding.spec
    free = [y for y in _over(weight, 1) if y not in _over(x, 0)]
    return jax.NamedSharding(mesh, P(rows, tuple(free) or None))


def unpack(weight: jax.Array, axis: int, heads: Heads, parts: int) -> list[jax.Array]:
    """The channels of q, of k and of v, from `parts` packed `qkv` that lie side by side.

    Cutting the weights spares the kernels a copy of each slice of the activations.
    """
    sharding = jax.typeof(weight).sharding
    if parts % math.prod(sharding.mesh.shape[name] for name in _over(weight, axis)):
        # The shards do not follow the heads, as they would after `reorder_layer`.
        return jax.reshard(unpack(meshes.replicated(weight, axis), axis, heads, parts), sharding)
    before, after = weight.shape[:axis], weight.shape[axis + 1 :]
    widths = [size // parts for size in (heads.H * heads.K, heads.H * heads.K, heads.HV * heads.V)]
    pieces = lax.split(weight.reshape(*before, parts, sum(widths), *after), widths, axis + 1)
    return [lax.collapse(x, axis, axis + 2) for x in pieces]


def _over(x: jax.Array, axis: int) -> list[Any]:
    """The explicit mesh axes that divide an axis."""
    return jax.tree.leaves(jax.typeof(x).sharding.spec[axis])
