"""The experts' products in plain JAX, a tile of one expert's rows at a time.

On a GPU, `lax.ragged_dot` runs every expert on every row.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgdn._ops.indexing import take_tokens
from jaxgdn._ops.matmul.reference import gated

F32 = jnp.float32
_dot = functools.partial(jnp.dot, precision="highest", preferred_element_type=F32)


def product(
    rows: jax.Array,
    offsets: jax.Array,
    weights: jax.Array,
    values: jax.Array | None,
    *,
    transposed: bool,
) -> tuple[jax.Array]:
    def multiply(expert: jax.Array, places: jax.Array, out: jax.Array) -> jax.Array:
        own, matrices = take_tokens(rows, places), (x for x in (weights, values) if x is not None)
        products = [_dot(own, x[expert].T if transposed else x[expert]) for x in matrices]
        result = products[0] if values is None else gated(*products)
        return out.at[places].set(result.astype(out.dtype), mode="drop")

    out = jnp.zeros((len(rows), weights.shape[1 if transposed else 2]), rows.dtype)
    return (_for_tiles(offsets, len(rows), multiply, out),)


def outer(left: jax.Array, right: jax.Array, offsets: jax.Array) -> jax.Array:
    """For each expert, the transpose of its rows of `left` times its rows of `right`."""

    def add(expert: jax.Array, places: jax.Array, sums: jax.Array) -> jax.Array:
        return sums.at[expert].add(_dot(take_tokens(left, places).T, take_tokens(right, places)))

    sums = jnp.zeros((len(offsets) - 1, left.shape[1], right.shape[1]), F32)
    return _for_tiles(offsets, len(left), add, sums).astype(left.dtype)


def _for_tiles(
    offsets: jax.Array, rows: int, visit: Callable[..., jax.Array], carry: jax.Array
) -> jax.Array:
    """Calls `visit(expert, places of its rows, carry)`. Spare places are past the `rows`."""
    size = min(max(2 * rows // (len(offsets) - 1), 8), rows, 1024)
    offsets = offsets.clip(0, rows)
    counts = -(-jnp.diff(offsets).clip(0) // size)
    ends = counts.cumsum()

    def tile(number: jax.Array, carry: jax.Array) -> jax.Array:
        expert = (ends <= number).sum()
        places = offsets[expert] + (number - (ends - counts)[expert]) * size + jnp.arange(size)
        return visit(expert, jnp.where(places < offsets[expert + 1], places, rows), carry)

    return jax.lax.fori_loop(0, ends[-1], tile, carry)
