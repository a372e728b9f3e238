"""Gathers and scatters by slot and by packed token, in which no index can go out of bounds."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.spec import InPlace, is_live


def where_rows(keep: jax.Array, x: jax.Array, other: Any = 0) -> jax.Array:
    """`jnp.where` with `keep` over the leading axes."""
    return jnp.where(keep.reshape(keep.shape + (1,) * (x.ndim - keep.ndim)), x, other)


def take(pool: jax.Array, slots: jax.Array) -> jax.Array:
    """`pool[slots]`, with some other slot's values for padding."""
    return pool.at[slots].get(mode="clip", wrap_negative_indices=False)


def targets(pool: Any, slots: jax.Array, keep: Any = True) -> jax.Array:
    """`slots` for a scatter with mode "drop", in which a negative index would wrap."""
    return jnp.where(is_live(slots, pool) & keep, slots, pool.shape[0])


def put(pool: jax.Array, slots: jax.Array, values: jax.Array, keep: Any = True) -> jax.Array:
    """Sets `pool[slots]` in the live rows for which `keep` holds."""
    return pool.at[targets(pool, slots, keep)].set(values.astype(pool.dtype), mode="drop")


def read(pool: InPlace, slots: jax.Array) -> jax.Array:
    """`take`, ordered before every later `write`. That costs a copy of the rows.

    Without the order, XLA may copy a whole pool whose new rows do not depend on the old ones.
    """
    rows, pool.value = lax.optimization_barrier((take(pool.value, slots), pool.value))
    return rows


def write(pool: InPlace, slots: jax.Array, values: jax.Array, keep: Any = True) -> None:
    pool.value = put(pool.value, slots, values, keep)


def clear(pool: InPlace, slots: jax.Array, keep: Any = True) -> None:
    write(pool, slots, jnp.zeros(()), keep)


def draft_places(cu_seqlens: jax.Array, tokens: int, max_draft: int) -> tuple[jax.Array, jax.Array]:
    """For each row and place [rows, max_draft]: the packed token, and whether there is a draft."""
    starts = jnp.clip(cu_seqlens[:-1], 0, tokens)
    places = starts[:, None] + jnp.arange(max_draft, dtype=jnp.int32)
    return places, places < jnp.clip(cu_seqlens[1:], 0, tokens)[:, None]


def take_tokens(packed: jax.Array, places: jax.Array) -> jax.Array:
    """`packed[places]`, with zeros for places past its end."""
    if not packed.shape[0]:
        return jnp.zeros(places.shape + packed.shape[1:], packed.dtype)
    return packed.at[places].get(mode="fill", fill_value=0)


def put_tokens(values: jax.Array, places: jax.Array, keep: jax.Array, tokens: int) -> jax.Array:
    """The reverse of `take_tokens`, with zeros for the tokens that nothing fills."""
    packed = jnp.zeros((tokens, *values.shape[places.ndim :]), values.dtype)
    return packed.at[jnp.where(keep, places, tokens)].set(values, mode="drop")
