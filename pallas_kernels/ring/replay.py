"""Replay decode: one token for each row, appended to the ring or folded in with it."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import gates
from pallas_kernels.compat import Ref, store
from pallas_kernels.fusion import Fusion
from pallas_kernels.head_blocks import done_reading
from pallas_kernels.intrinsics import sync
from pallas_kernels.launch import Buffer, Results
from pallas_kernels.layouts import floats, full
from pallas_kernels.model import DRAFTS, LENGTH, GatedNorm, Heads, Rule, is_live
from pallas_kernels.ring.block import fetch, launch_ring
from pallas_kernels.ring.checkpoint import Checkpoint, Update
from pallas_kernels.ring.records import Ring
from pallas_kernels.ring.solve import solve
from pallas_kernels.tokens import load_token


def replay_decode(
    *, rule: Rule, norm: GatedNorm | None = None, out_dtype: DTypeLike | None = None, **x: Buffer
) -> Results:
    """One step on a ring whose cursors are `cursors` (advanced here) or `write_pos` (left alone).

    With `norm` the step is fused with the conv before it and the gated norm after it.
    """
    heads, ring_length = Heads.of(x["qkv"], x["pool"]), x["deltas"].shape[2]

    def body(r: SimpleNamespace, row: jax.Array, head: jax.Array) -> None:
        slot, out = r.slots[row], r.out.at[row, 0, head]
        live = is_live(slot, r.pool)
        if "write_pos" in x:
            live &= (r.write_pos[row] >= 0) & (r.write_pos[row] < ring_length)
        pl.when(live)(lambda: step(r, row, head, slot))
        pl.when(~live)(lambda: store(out, full(out.shape, 0)))

    def step(r: SimpleNamespace, row: jax.Array, head: jax.Array, slot: jax.Array) -> None:
        checkpoint, ring = Checkpoint(r, slot, head), Ring(r, heads, slot, head)
        count = r.write_pos[row] if "write_pos" in x else r.cursors[slot, head, LENGTH]
        count = jnp.clip(count, 0, ring_length)
        flushes = count >= ring_length - 1
        if "force_flush" in x:
            flushes |= r.force_flush[row] != 0
        token = load_token(r, row, head, heads, rule)
        if norm:
            fusion = Fusion(r, heads, row, slot, head, token, norm)
            token = fusion.token
        fetch(checkpoint, ring, count)
        history = ring.history(count)

        def await_history() -> None:
            done_reading(r)
            ring.await_records()

        solution = solve(checkpoint, history, [token], None, heads, rule, await_history)
        [output], [delta], [key] = solution.outputs, solution.deltas, solution.keys
        if norm:
            fusion.advance_conv()
            output = pl.run_scoped(functools.partial(_normalize, fusion, output), floats(heads.V))
        store(r.out.at[row, 0, head], output)
        if "cursors" in x:
            r.cursors[slot, head, LENGTH] = jnp.where(flushes, 0, count + 1)
            r.cursors[slot, head, DRAFTS] = jnp.int32(0)
        # A key is appended past the entries that the group's other blocks read.
        pl.when(~flushes)(lambda: ring.write(count, delta, key, token.log_decay))

        @pl.when(flushes)
        def _flush() -> None:
            checkpoint.fold(history, Update(gates.decay(token.log_decay), delta, key))

    shape = x["qkv"].shape[0], 1, heads.HV, heads.V
    return launch_ring(
        body,
        x,
        name="fused_replay_decode" if norm else "replay_decode",
        heads=heads,
        outputs={"out": jax.ShapeDtypeStruct(shape, out_dtype or x["qkv"].dtype)},
        meet=norm is not None,
        latency_bound=True,
    )


def _normalize(fusion: Fusion, output: jax.Array, outputs_smem: Ref) -> jax.Array:
    sync()  # The scratch reuses memory that other warps may still be reading.
    store(outputs_smem, output)
    sync()
    return fusion.normalize(outputs_smem)


def flush(**x: Buffer) -> Results:
    """Folds each slot's committed records into its checkpoint. Drafts stay where they are."""
    (_, HV, V, K), (_, H, ring_length, _) = x["pool"].shape, x["keys"].shape
    heads = Heads(H, HV, K, V)

    def body(r: SimpleNamespace, row: jax.Array, head: jax.Array) -> None:
        slot = r.slots[row]

        @pl.when(is_live(slot, r.pool))
        def _live() -> None:
            count = jnp.minimum(r.cursors[slot, head, LENGTH], ring_length)

            @pl.when(count > 0)
            def _fold() -> None:
                checkpoint, ring = Checkpoint(r, slot, head), Ring(r, heads, slot, head)
                fetch(checkpoint, ring, count)
                history = ring.history(count)
                ring.await_records()
                checkpoint.fold(history, multiplied=False)
                r.cursors[slot, head, LENGTH] = jnp.int32(0)

    return launch_ring(body, x, name="flush", heads=heads)
