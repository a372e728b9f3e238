"""Empties, fills and copies whole slots."""

from typing import Any

import jax

from jaxgdn._ops.indexing import clear, is_live, read, write
from jaxgdn._state.compressed import compress_rows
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
) -> tuple[()]:
    write(conv, slots, windows)
    return write_states(pool, ring and ring.cursors, slots, states)


def write_states(
    pool: InPlace, cursors: InPlace | None, slots: jax.Array, states: jax.Array
) -> tuple[()]:
    write(pool, slots, compress_rows(states) if is_compressed(pool) else states)
    if cursors:
        clear(cursors, slots)
    return ()


def copy(*operands: Any) -> tuple[()]:
    *states, sources, destinations = operands
    for held in jax.tree.leaves(states):
        write(held, destinations, read(held, sources), is_live(sources, held))
    return ()
