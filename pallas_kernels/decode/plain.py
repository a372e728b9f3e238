"""One token for each row, with the state updated in place.

    S <- S diag(exp g);  d = beta (v - S k);  S <- S + d k^T;  o = S q

Rows of S are independent, so a block owns a few of one head. They go from global memory to
registers and back in wide accesses, and each byte of state is read once and written once.
Nothing depends on the batch, so neither do a row's bits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.common.tokens import DecayGate, beta_of
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, peek, prefetch, sync
from pallas_kernels.mosaic.launch import Output, launch, unravel
from pallas_kernels.mosaic.layouts import F32, Tile, floats, full, load
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.spec import Array, Heads, InPlace, Rule, Tokens, head_size_obstacle

#: Blocks on each SM that can start while the kernel before is still running.
EARLY_BLOCKS = 8
#: The most state for a block. On an H200 half of this is 2% faster in float32 at batch 256,
#: but slower at batch 1.
BLOCK_BYTES = 8192


def obstacle(pool: Array, **_: Any) -> str | None:
    return head_size_obstacle(K=pool.shape[3], V=pool.shape[2])


def state_tile(K: int, dtype: np.dtype) -> Tile:
    """Rows of a state, in accesses of up to 16 bytes.

    Eight lanes or more share a row, because each holds its share of q and k too.
    """
    vector = math.gcd(16 // dtype.itemsize, K // 8)
    return Tile.by_rows(lanes=math.gcd(16, K // vector), vector=vector)


def part_rows(heads: Heads, elements: int) -> int:
    """Rows in each of a state's equal parts, which have at most `elements` if they can."""
    fitting = (rows for rows in (128, 64, 32) if rows * heads.K <= elements and heads.V % rows == 0)
    return next(fitting, 16)


class Step:
    """One token's update, for any rows of a head's state. q and k are in `tile.per_column`."""

    def __init__(
        self, tile: Tile, q: jax.Array, k: jax.Array, decay: jax.Array, beta: jax.Array, rule: Rule
    ) -> None:
        self.tile, self.q, self.k, self.decay, self.beta = tile, q, k, decay, beta
        # The norms scale the row sums, which are fewer than the elements of q and k.
        self.q_scale: Any = rule.query_scale(q.size)
        self.k_scale: Any = 1.0
        if rule.l2norm:
            self.q_scale *= gates.inverse_norm(jnp.sum(q * q))
            self.k_scale *= gates.inverse_norm(jnp.sum(k * k))

    def __call__(self, state: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The new rows, their outputs and their deltas."""
        q, k = (self.tile.columns(x, state.shape) for x in (self.q, self.k))
        state = state.astype(F32) * self.decay
        delta = self.beta * (v - self.k_scale * jnp.sum(state * k, axis=1))
        state += self.tile.rows(delta * self.k_scale, state.shape) * k
        return state, self.q_scale * jnp.sum(state * q, axis=1), delta


def decode(
    tokens: Tokens, pool: InPlace, slots: Array, *, rule: Rule, out_dtype: str | None
) -> tuple[Array, ...]:
    heads, batch = Heads.of(tokens, pool), slots.shape[0]
    block_rows = part_rows(heads, BLOCK_BYTES // pool.dtype.itemsize)
    grid = batch, heads.HV, heads.V // block_rows
    tile = state_tile(heads.K, pool.dtype)

    def body(
        block: jax.Array, tokens: Tokens, pool: Ref, slots: Ref, out: Ref, decay_smem: Ref
    ) -> None:
        row, head, part = unravel(block, grid)
        rows = pl.ds(part * block_rows, block_rows)

        @pl.when(block < EARLY_BLOCKS * target.current().device.sms)
        def _head_start() -> None:
            slot = peek(slots.at[row])
            pl.when(is_live(slot, pool))(lambda: prefetch(pool.at[slot, head, rows]))

        await_inputs()
        slot, out = slots[row], out.at[row, 0, head, rows]
        (q_start, k_start, v_start), qkv = heads.starts(head), tokens.qkv
        q = load(qkv.at[row, pl.ds(q_start, heads.K)], tile.per_column, qkv.dtype)
        k = load(qkv.at[row, pl.ds(k_start, heads.K)], tile.per_column, qkv.dtype)
        v = load(qkv.at[row, pl.ds(v_start + rows.start, block_rows)], tile.per_row, qkv.dtype)
        b, gate = tokens.b[row, head], DecayGate.load(tokens, row, head)
        sync_warp()  # Or the compiler would start those loads one by one, to save registers.

        @pl.when(is_live(slot, pool))
        def _step() -> None:
            state = load(pool.at[slot, head, rows], tile.layout)
            beta, decay = beta_of(b, rule), gates.decay(gate.log_decay(rule))
            if heads.kda:  # Each thread has computed one channel's gate, and needs a row's worth.
                store(decay_smem, decay)
                sync()
                decay = tile.load_columns(decay_smem, state.shape)

            step = Step(tile, q.astype(F32), k.astype(F32), decay, beta, rule)
            state, output, _ = step(state, v.astype(F32))
            store(pool.at[slot, head, rows], state)
            store(out, output)

        pl.when(~is_live(slot, pool))(lambda: store(out, full(out.shape, 0, tile.per_row)))

    out = Output((batch, 1, heads.HV, heads.V), out_dtype or tokens.qkv.dtype)
    decay_smem, blocks = floats(heads.K) if heads.kda else None, grid[0] * grid[1] * grid[2]
    buffers = tokens, pool, slots, out, decay_smem
    return launch(body, *buffers, name="decode", blocks=blocks)
