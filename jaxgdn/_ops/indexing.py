"""Gathers and scatters by slot and by packed token, in which no index can go out of bounds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.spec import InPlace, is_sound


def is_live(slot: jax.Array, pool: Any) -> jax.Array:
    return (slot >= 0) & (slot < pool.shape[0])


def where_rows(keep: jax.Array, x: jax.Array, other: Any = 0) -> jax.Array:
    """`jnp.where` with `keep` over the leading axes."""
    return jnp.where(keep.reshape(keep.shape + (1,) * (x.ndim - keep.ndim)), x, other)


def take(pool: jax.Array, slots: jax.Array) -> jax.Array:
    """`pool[slots]`, with some other slot's values for padding."""
    return pool.at[slots].get(mode="clip", wrap_negative_indices=False)


def targets(pool: Any, slots: jax.Array, keep: Any = True) -> jax.Array:
    """`slots` for a scatter with mode "drop", in which a negative index would wrap."""
    return jnp.where(is_live(slots, pool) & keep, slots, pool.shape[0])


def written_slots(xp: Any, count: int, slots: Any, save_slots: Any) -> Any:
    """`slots`, and then each row's save slot, or padding if the row is outside `count` slots.

    `xp` is JAX's NumPy or torch.
    """
    return xp.concatenate([slots, xp.where((slots >= 0) & (slots < count), save_slots, -1)])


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


def take_live(pool: jax.Array, slots: jax.Array) -> jax.Array:
    """`take`, with zeros for padding. Another slot's NaN would otherwise reach a gradient."""
    return where_rows(is_live(slots, pool), take(pool, slots))


def read_live(pool: InPlace, slots: jax.Array) -> jax.Array:
    """`read`, with zeros for padding."""
    return where_rows(is_live(slots, pool), read(pool, slots))


def take_tokens(packed: jax.Array, places: jax.Array) -> jax.Array:
    """`packed[places]`, with zeros for places outside it."""
    if not packed.shape[0]:
        return jnp.zeros(places.shape + packed.shape[1:], packed.dtype)
    return packed.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)


class Spans(NamedTuple):
    """Each row's packed tokens, clipped to those that exist."""

    starts: jax.Array
    ends: jax.Array
    sound: jax.Array

    @classmethod
    def of(cls, cu_seqlens: jax.Array, tokens: int) -> "Spans":
        start, end = cu_seqlens[:-1], cu_seqlens[1:]
        starts = jnp.clip(start, 0, tokens)
        return cls(starts, jnp.clip(end, starts, tokens), is_sound(start, end, tokens))

    @property
    def lengths(self) -> jax.Array:
        return self.ends - self.starts

    def spoil(self, packed: jax.Array, rows: jax.Array) -> jax.Array:
        """`packed`, with NaN for the tokens of the `rows` that are set."""
        marks, edges = rows.astype(jnp.int32), jnp.zeros(len(packed) + 1, jnp.int32)
        inside = edges.at[self.starts].add(marks).at[self.ends].add(-marks).cumsum()[:-1]
        return where_rows(inside == 0, packed, jnp.nan)


class Drafts(NamedTuple):
    """Packed tokens as [rows, max_draft]. A live row that does not fit has none, and gives NaN."""

    #: Each one's packed token, or a place past them all.
    places: jax.Array
    present: jax.Array
    spans: Spans
    misused: jax.Array
    tokens: int

    @classmethod
    def of(cls, cu_seqlens: jax.Array, live: jax.Array, tokens: int, max_draft: int) -> "Drafts":
        spans, place = Spans.of(cu_seqlens, tokens), jnp.arange(max_draft, dtype=jnp.int32)
        fits = spans.sound & (spans.lengths <= max_draft)
        present = (live & fits)[:, None] & (place < spans.lengths[:, None])
        places = jnp.where(present, spans.starts[:, None] + place, tokens)
        return cls(places, present, spans, live & ~fits, tokens)

    @property
    def counts(self) -> jax.Array:
        return self.present.sum(axis=1, dtype=jnp.int32)

    def pack(self, values: jax.Array) -> jax.Array:
        """The reverse of `take_tokens`, with zeros for padding."""
        packed = jnp.zeros((self.tokens, *values.shape[2:]), values.dtype)
        return self.spans.spoil(packed.at[self.places].set(values, mode="drop"), self.misused)
