"""Reads slots and changes nothing. Plain checkpoints are copied out, and the copy is flushed."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn._core import from_jax
from jaxgdn._core.backends import BackendName
from jaxgdn._core.operands import as_int32, value_of
from jaxgdn._ops.indexing import is_live, where_rows
from jaxgdn._ops.recurrent.replay import FLUSH
from jaxgdn._ops.recurrent.slots import RESET
from jaxgdn._ops.recurrent.states import READ
from jaxgdn._state.cache import ReplayCache, split
from pallas_kernels.spec import is_compressed


def read_states(
    cache: ReplayCache | jax.Array, slots: jax.Array, *, backend: BackendName = "auto"
) -> jax.Array:
    """The true states of `slots` in a cache or a pool, as float32 [rows, HV, V, K].

    Committed records count, and drafts do not. A padding row is zero, and a slot may repeat.
    """
    FLUSH.family(backend)
    slots = checked_slots(cache, None, slots)
    if is_compressed(split(cache)[0]):
        return from_jax.run(READ, *split(cache), slots, backend=backend)[0]
    pool, ring = split(rows_of(cache, slots))
    states = pool.astype(jnp.float32)
    if not ring or not len(slots):
        return states
    rows = jnp.arange(len(slots))
    return from_jax.run(FLUSH, states, ring, rows, backend=backend)[0]


def checked_slots(recurrent: Any, conv: Any, slots: Any) -> jax.Array:
    """`slots` as int32, once they and the state have passed the contract."""
    from_jax.validate(RESET, *split(recurrent), conv, slots, backend="xla", deterministic=False)
    return as_int32(slots)


@jax.jit(inline=True)
def rows_of(state: Any, slots: jax.Array) -> Any:
    """Each array's entries for `slots`, with zeros for padding. Heads stay on their devices."""

    def rows(x: Any) -> jax.Array:
        x = value_of(x)
        whole = jax.typeof(x).sharding
        sharding = whole.update(spec=jax.P(None, *whole.spec[1:])) if any(whole.spec) else None
        return where_rows(is_live(slots, x), x.at[slots].get(mode="clip", out_sharding=sharding))

    return jax.tree.map(rows, state)
