"""Between plain states and a cache of `Compressed` heads."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.head_blocks import Block, launch_heads
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import gather, scatter, sync
from pallas_kernels.mosaic.launch import Output, round_up
from pallas_kernels.mosaic.layouts import BAND, EIGHTS, F32, floats, full
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.mosaic.warps import store_column_sums
from pallas_kernels.ring.block import RingBlock, launch_ring
from pallas_kernels.ring.compressed import CompressedCheckpoint
from pallas_kernels.ring.records import History
from pallas_kernels.ring.rounding import STRIP, SUMS, Head, Strips, column_totals, unit_rows
from pallas_kernels.spec import (
    LENGTH,
    POWER_STEPS,
    Array,
    Heads,
    InPlace,
    Ring,
    head_size_obstacle,
    state_shape,
)


def obstacle(pool: Array, **_: Any) -> str | None:
    V, K = state_shape(pool)[2:]
    return head_size_obstacle(K, V)


def read(pool: Array, ring: Ring, slots: Array) -> tuple[Array, ...]:
    """The true states, in float32."""
    _, HV, V, K = state_shape(pool)

    def body(block: Block, r: RingBlock, out: Ref) -> None:
        slot, out = block.slot, out.at[block.row, block.head]

        @pl.when(is_live(slot, pool))
        def _live() -> None:
            count = r.ring.cursors[slot, block.head, LENGTH]
            checkpoint, records = r.head(block)
            records.fetch(count, checkpoint)
            history = records.history(count)
            assert isinstance(checkpoint, CompressedCheckpoint)
            records.wait()
            widen_head(checkpoint, history, out)

        @pl.when(~is_live(slot, pool))
        def _padding() -> None:
            _write_strips(out, lambda _: full((round_up(V, BAND), STRIP), 0, EIGHTS.layout))

    out = Output((slots.shape[0], HV, V, K), F32)
    return launch_ring(body, pool, ring, slots, out, name="read_states")


def write(pool: InPlace, cursors: InPlace, slots: Array, states: Array) -> tuple[Array, ...]:
    """Rounds `states` into their slots, and empties those rings."""
    _, HV, V, K = state_shape(pool)

    def body(block: Block, cursors: Ref, states: Ref, *scratch: Any) -> None:
        slot, head = block.slot, block.head

        @pl.when(is_live(slot, pool))
        def _live() -> None:
            round_head(states.at[block.row, head], block.pool.at[slot, head], *scratch)
            for field in range(cursors.shape[2]):
                cursors[slot, head, field] = jnp.int32(0)

    buffers = pool, slots, cursors, states, Head.scratch(pool), *rounding_scratch(V)
    heads = Heads(HV, HV, K, V)
    return launch_heads(
        body, *buffers, name="write_states", heads=heads, head_start=lambda *_: None
    )


def widen_head(checkpoint: CompressedCheckpoint, history: History, target: Ref) -> None:
    """Writes the state that `history` leads to. It follows `checkpoint.fetch`."""
    checkpoint.advance(history, None, lambda state, *_: _write_strips(target, state), False)


def rounding_scratch(V: int) -> tuple[Any, Any]:
    return SUMS, floats(round_up(V, BAND))


def round_head(source: Ref, target: Ref, held: Head, sums: Ref, vector: Ref) -> None:
    """Compresses a plain state. The last two are `rounding_scratch`."""
    (V, K), shape = source.shape, (vector.shape[0], STRIP)

    def state(strip: jax.Array) -> jax.Array:
        return gather(source, *_elements(strip, V), EIGHTS.layout).astype(F32)

    def iterate(_: jax.Array, left: jax.Array) -> jax.Array:
        """The direction of S S^T left."""

        def add(strip: jax.Array, total: jax.Array) -> jax.Array:
            values = state(strip)
            store_column_sums(sums.at[0], values * EIGHTS.rows(left, shape))
            sync()
            store(sums.at[1, 0], column_totals(sums.at[0]))
            sync()
            return total + jnp.sum(values * EIGHTS.load_columns(sums.at[1, 0], shape), axis=1)

        total = lax.fori_loop(0, K // STRIP, add, full(shape[:1], 0, EIGHTS.per_row))
        store(vector, total)
        sync()
        return unit_rows(vector, V)

    left = lax.fori_loop(0, POWER_STEPS, iterate, full(shape[:1], V**-0.5, EIGHTS.per_row))
    held.round(state, left, (sums, vector), target, V)


def _write_strips(target: Ref, state: Strips) -> None:
    V, K = target.shape

    @pl.loop(0, K // STRIP)
    def _strip(strip: jax.Array) -> None:
        indices, inside = _elements(strip, V)
        scatter(target, indices, state(strip), inside, EIGHTS.layout)


def _elements(strip: jax.Array, V: int) -> tuple[list[jax.Array], jax.Array]:
    """The indices of a strip in a head's state, and which of them exist."""
    row, column = EIGHTS.indices((round_up(V, BAND), STRIP))
    return [row, column + strip * STRIP], row < V
