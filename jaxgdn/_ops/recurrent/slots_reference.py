"""Empties, fills and copies whole slots."""

from typing import Any

import jax

from jaxgdn._ops.indexing import clear, is_live, read, where_rows, write
from jaxgdn._state.compressed import compress_rows, holds
from pallas_kernels.spec import InPlace, Ring, is_compressed


def reset(pool: InPlace, ring: Ring | None, conv: InPlace | None, slots: jax.Array) -> tuple[()]:
    for held in filter(None, (pool, ring and ring.cursors, conv)):
        clear(held, slots)
    return ()


def fill(
    pool: InPlace,
    ring: Ring | None,
    conv: InPlace,
    slots: jax.Array,
    states: jax.Array,
    windows: jax.Array,
    checkpoints: jax.Array | None,
) -> tuple[()]:
    """Where 8-bit `checkpoints` hold the `states`, they are written and nothing is rounded."""
    write(conv, slots, windows)
    if is_compressed(pool):
        heads = compress_rows(states)
        if checkpoints is not None:
            heads = where_rows(holds(checkpoints, states), checkpoints, heads)
        states = heads
    write(pool, slots, states)
    if ring:
        clear(ring.cursors, slots)
    return ()


def write_states(pool: InPlace, cursors: InPlace, slots: jax.Array, states: jax.Array) -> tuple[()]:
    write(pool, slots, compress_rows(states))
    clear(cursors, slots)
    return ()


def copy(*operands: Any) -> tuple[()]:
    *states, sources, destinations = operands
    for held in jax.tree.leaves(states):
        write(held, destinations, read(held, sources), is_live(sources, held))
    return ()
