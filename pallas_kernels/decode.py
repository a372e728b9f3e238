"""One token for each row, with the state updated in place.

    S <- S diag(exp g);  d = beta (v - S k);  S <- S + d k^T;  o = S q

Rows of S are independent, so a block owns a few of one head. They go from global memory to
registers and back in 16-byte accesses, and each byte of state is read once and written once.
Nothing depends on the batch, so neither do a row's bits.
"""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import gates
from pallas_kernels.compat import store
from pallas_kernels.intrinsics import await_inputs, peek, prefetch, sync
from pallas_kernels.launch import SM_COUNT, Buffer, Results, launch, unravel
from pallas_kernels.layouts import F32, Tile, floats, full, load
from pallas_kernels.model import Heads, Rule, is_live

#: Blocks that can start while the kernel before is still running.
EARLY_BLOCKS = 8 * SM_COUNT
#: State for each block. 16 KiB is as fast from batch 64 on, and 4% slower at batch 8.
BLOCK_BYTES = 8192


def state_tile(K: int, dtype: np.dtype) -> Tile:
    """Rows of a state, in 16-byte accesses."""
    vector = 16 // dtype.itemsize
    return Tile.by_rows(lanes=min(16, K // vector), vector=vector)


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

    def __call__(self, state: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The new rows and their outputs."""
        q, k = (self.tile.columns(x, state.shape) for x in (self.q, self.k))
        state = state.astype(F32) * self.decay
        delta = self.beta * (v - self.k_scale * jnp.sum(state * k, axis=1))
        state += self.tile.rows(delta * self.k_scale, state.shape) * k
        return state, self.q_scale * jnp.sum(state * q, axis=1)


def decode(
    *,
    qkv: Buffer,
    a: Buffer,
    b: Buffer,
    A_log: Buffer,
    dt_bias: Buffer,
    pool: Buffer,
    slots: Buffer,
    rule: Rule,
    out_dtype: DTypeLike | None = None,
) -> Results:
    heads, batch, kda = Heads.of(qkv, pool), qkv.shape[0], a.ndim == 3
    block_rows = max(16, BLOCK_BYTES // (heads.K * pool.dtype.itemsize))
    grid = batch, heads.HV, heads.V // block_rows
    shape = block_rows, heads.K
    tile = state_tile(heads.K, pool.dtype)

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        row, head, part = unravel(block, grid)
        rows = pl.ds(part * block_rows, block_rows)

        @pl.when(block < EARLY_BLOCKS)
        def _head_start() -> None:
            slot = peek(r.slots.at[row])
            pl.when(is_live(slot, pool))(lambda: prefetch(r.pool.at[slot, head, rows]))

        await_inputs()
        slot = r.slots[row]
        out = r.out.at[row, 0, head, rows]

        @pl.when(is_live(slot, pool))
        def _step() -> None:
            state = load(r.pool.at[slot, head, rows], tile.layout)
            q_start, k_start, v_start = heads.starts(head)
            q = load(r.qkv.at[row, pl.ds(q_start, heads.K)], tile.per_column)
            k = load(r.qkv.at[row, pl.ds(k_start, heads.K)], tile.per_column)
            v = load(r.qkv.at[row, pl.ds(v_start + rows.start, block_rows)], tile.per_row)
            beta = gates.sigmoid(load(r.b.at[row, head]))
            raw = load(r.a.at[row, head]), load(r.A_log.at[head]), load(r.dt_bias.at[head])
            decay = gates.decay(gates.log_decay(*raw, rule.lower_bound))
            if kda:  # Each thread has computed one channel's gate, and needs a row's worth.
                store(r.decay_smem, decay)
                sync()
                decay = tile.load_columns(r.decay_smem, shape)

            state, output = Step(tile, q, k, decay, beta, rule)(state, v)
            store(r.pool.at[slot, head, rows], state)
            store(out, output)

        pl.when(~is_live(slot, pool))(lambda: store(out, full(out.shape, 0, tile.per_row)))

    return launch(
        body,
        name="decode",
        blocks=grid[0] * grid[1] * grid[2],
        reads={"qkv": qkv, "a": a, "b": b, "A_log": A_log, "dt_bias": dt_bias, "slots": slots},
        updates={"pool": pool},
        outputs={
            "out": jax.ShapeDtypeStruct((batch, 1, heads.HV, heads.V), out_dtype or qkv.dtype)
        },
        scratch={"decay_smem": floats(heads.K)} if kda else {},
    )
