"""Replay decode: one token for each row, appended to the ring or folded in with it."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import gates
from pallas_kernels.compat import store
from pallas_kernels.launch import Buffer, Results
from pallas_kernels.layouts import full, load
from pallas_kernels.model import DRAFTS, LENGTH, GatedNorm, Heads, Rule, is_live
from pallas_kernels.ring import fusion
from pallas_kernels.ring.block import await_group, done_reading, fetch, launch_heads
from pallas_kernels.ring.checkpoint import Checkpoint, Update
from pallas_kernels.ring.records import Ring
from pallas_kernels.ring.solve import solve
from pallas_kernels.ring.tokens import load_token

UPDATED = ("pool", "deltas", "keys", "log_decays", "cursors", "conv_state")
OPTIONAL = ("write_pos", "force_flush", "conv_weight", "conv_bias", "z", "norm_weight")


def replay_decode(
    *, rule: Rule, norm: GatedNorm | None = None, out_dtype: DTypeLike | None = None, **x: Buffer
) -> Results:
    """One step on a ring whose cursors are `cursors` (advanced here) or `write_pos` (left alone).

    With no ring this is plain decode. With `conv_state` the step starts with the causal conv, and
    with `norm` it ends with the gated RMSNorm.
    """
    heads, fused = Heads.of(x["qkv"], x["pool"]), "conv_state" in x
    ring_length = x["deltas"].shape[2] if "deltas" in x else 0

    def body(r: SimpleNamespace, row: jax.Array, head: jax.Array) -> None:
        slot, out = r.slots[row], r.out.at[row, 0, head]
        live = is_live(slot, r.pool)
        if r.write_pos is not None:
            live &= (r.write_pos[row] >= 0) & (r.write_pos[row] < ring_length)
        pl.when(live)(lambda: step(r, row, head, slot))
        pl.when(~live)(lambda: store(out, full(out.shape, 0)))

    def step(r: SimpleNamespace, row: jax.Array, head: jax.Array, slot: jax.Array) -> None:
        checkpoint, ring = Checkpoint(r, slot, head), Ring(r, heads, slot, head)
        count = jnp.int32(0)
        if ring_length:
            count = r.cursors[slot, head, LENGTH] if r.write_pos is None else r.write_pos[row]
            count = jnp.clip(count, 0, ring_length)
        fetch(checkpoint, ring if ring_length else None, count)
        full_ring = count >= ring_length - 1
        flushes = (
            full_ring if r.force_flush is None else full_ring | (load(r.force_flush.at[row]) != 0)
        )
        token = load_token(r, row, head, heads, rule)
        if fused:
            conv = fusion.Conv.load(r, heads, slot, head, (token.q, token.k, token.v))
            token = dataclasses.replace(token, **dict(zip("qkv", conv.outputs, strict=True)))
        if norm:
            gain = fusion.norm_gain(r, row, head, norm)
        history = ring.history(count) if ring_length else None

        def await_history() -> None:
            done_reading(r)
            if history:
                ring.await_records()

        solution = solve(checkpoint, history, [token], None, heads, rule, await_history)
        [output], [delta], [key] = solution.outputs, solution.deltas, solution.keys
        store(r.out.at[row, 0, head], fusion.normalize(output, norm) * gain if norm else output)
        if r.cursors is not None:
            r.cursors[slot, head, LENGTH] = jnp.where(flushes, 0, count + 1)
            r.cursors[slot, head, DRAFTS] = jnp.int32(0)
        await_group(r)
        if fused:
            conv.advance()

        def flush() -> None:
            checkpoint.fold(history, Update(gates.decay(token.log_decay), delta, key))

        if ring_length:
            # A key is appended past the entries that the group's other blocks read.
            pl.when(~flushes)(lambda: ring.write(count, delta, key, token.log_decay))
            pl.when(flushes)(flush)
        else:
            flush()

    out = jax.ShapeDtypeStruct(
        (x["qkv"].shape[0], 1, heads.HV, heads.V), out_dtype or x["qkv"].dtype
    )
    return launch_heads(
        body,
        name="fused_decode" if fused else "replay_decode",
        heads=heads,
        reads=dict.fromkeys(OPTIONAL) | {k: v for k, v in x.items() if k not in UPDATED},
        updates={k: x.get(k) for k in UPDATED},
        outputs={"out": out},
        meet=fused,
    )


def flush(*, slots: Buffer, **cache: Buffer) -> Results:
    """Folds each slot's committed records into its checkpoint. Drafts stay where they are."""
    (_, HV, V, K), (_, H, ring_length, _) = cache["pool"].shape, cache["keys"].shape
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

    return launch_heads(body, name="flush", heads=heads, reads={"slots": slots}, updates=cache)
