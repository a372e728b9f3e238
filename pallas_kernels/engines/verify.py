"""Takes each row's tokens through its state in registers, and keeps what an engine asks for.

This is plain decode in a loop. It serves engines that keep a state or a record for each draft in
buffers of their own. `ring/verify.py` is faster where the format is ours to choose.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.common.sequences import Packing
from pallas_kernels.common.tokens import channels
from pallas_kernels.decode.plain import Step, part_rows, state_tile
from pallas_kernels.engines.spec import RawRing, Scratch, SplitTokens
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, sync
from pallas_kernels.mosaic.launch import Output, launch, unravel
from pallas_kernels.mosaic.layouts import F32, Tile, floats, full, load
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.spec import Array, Heads, InPlace, Rule, Tokens

#: The most elements of state for a block. Each block works out every token's gates and norms.
TILE = 4096


class Draft(NamedTuple):
    """A token that has been applied: its place in its row, and the block's share of its values."""

    place: jax.Array
    state: jax.Array
    delta: jax.Array
    v: jax.Array
    #: Not yet loaded, because few blocks need it a channel a thread. `k_scale` normalises it.
    k: Ref
    k_scale: Any
    log_decay: jax.Array
    beta: jax.Array


@dataclasses.dataclass(frozen=True)
class Walk:
    """What a block works on: some `rows` of the state of one `head`, in one `row` of the batch."""

    row: jax.Array
    head: jax.Array
    rows: pl.Slice
    heads: Heads
    tile: Tile
    tokens: Tokens | SplitTokens
    packing: Packing
    pool: Ref
    out: Ref
    decay_smem: Ref

    def state(self, slot: jax.Array) -> Ref:
        return self.pool.at[slot, self.head, self.rows]

    def run(
        self,
        slot: jax.Array,
        rule: Rule,
        keep: Callable[[Draft], None],
        start_from: Callable[[jax.Array, jax.Array], jax.Array] = lambda place, state: state,
        finish: Callable[[jax.Array], None] = lambda state: None,
        round_beta: bool = False,
    ) -> None:
        start, live = self.packing.start(self.row), is_live(slot, self.pool)
        count = self.packing.served(self.row, live, self.packing.tokens)
        end = start + count

        def advance(token: jax.Array, carry: Any) -> Any:
            state, (q, k, v, a, b) = carry
            upcoming, place = self._load(lax.min(token + 1, end - 1)), token - start
            A_log, dt_bias = (load(x.at[self.head]) for x in self.tokens[-2:])
            log_decay = gates.log_decay(a.astype(F32), A_log, dt_bias, rule.lower_bound)
            beta = rule.beta_scale * gates.sigmoid(b.astype(F32))
            beta = beta.astype(b.dtype).astype(F32) if round_beta else beta
            decay, (q, k, v) = gates.decay(log_decay), (x.astype(F32) for x in (q, k, v))
            if self.heads.kda:  # Tokens take turns with two buffers, so one barrier is enough.
                store(self.decay_smem.at[token & 1], decay)
                sync()
                decay = self.tile.load_columns(self.decay_smem.at[token & 1], state.shape)
            step = Step(self.tile, q, k, decay, beta, rule)
            state, output, delta = step(start_from(place, state), v)
            store(self.out.at[token, self.head, self.rows], output)
            key = self._vectors(token)[1]
            keep(Draft(place, state, delta, v, key, step.k_scale, log_decay, beta))
            return state, upcoming

        @pl.when(count > 0)
        def _walk() -> None:
            first = self._load(start)
            state = load(self.state(slot), self.tile.layout)
            finish(lax.fori_loop(start, end, advance, (state, first))[0])

        def fill(token: jax.Array, value: Any) -> None:
            out = self.out.at[token, self.head, self.rows]
            store(out, full(out.shape, value, self.tile.per_row))

        self.packing.fill_others(self.row, live, count, fill)

    def _vectors(self, token: jax.Array) -> list[Ref]:
        if isinstance(self.tokens, Tokens):
            return [self.tokens.qkv.at[token, part] for part in channels(self.heads, self.head)]
        key_head = self.heads.key_head(self.head)
        pairs = zip(self.tokens, (key_head, key_head, self.head), strict=False)
        return [x.at[token, head] for x, head in pairs]

    def _load(self, token: jax.Array) -> list[jax.Array]:
        """In their own dtypes, because a cast would wait for the load."""
        (q, k, v), tile = self._vectors(token), self.tile
        a, b = self.tokens.a.at[token, self.head], self.tokens.b.at[token, self.head]
        layouts = tile.per_column, tile.per_column, tile.per_row, None, None
        pairs = zip((q, k, v.at[self.rows], a, b), layouts, strict=True)
        return [load(ref, layout, ref.dtype) for ref, layout in pairs]


def record(
    tokens: SplitTokens,
    pool: InPlace,
    slots: Array,
    cu_seqlens: Array,
    parents: Array | None,
    scratch: Scratch | None,
    raw: RawRing | None,
    *,
    rule: Rule,
    update: bool,
    round_beta: bool,
) -> tuple[Array, ...]:
    def body(w: Walk, slots: Ref, parents: Ref, scratch: Ref, raw: RawRing) -> None:
        slot, leads = slots[w.row], w.rows.start == 0
        row = scratch and scratch.scratch_rows[w.row]

        def in_scratch(place: jax.Array) -> jax.Array:
            buffer = scratch.deltas if scratch.snapshots is None else scratch.snapshots
            return is_live(row, buffer) & (place >= 0) & (place < buffer.shape[1])

        def snapshot(place: jax.Array) -> Ref:
            return scratch.snapshots.at[row, place, w.head, w.rows]

        def start_from(place: jax.Array, state: jax.Array) -> jax.Array:
            if parents is None:
                return state
            parent = parents[w.row, lax.min(place, parents.shape[1] - 1)]
            jumps = in_scratch(parent) & (parent < place - 1)
            return lax.cond(jumps, lambda: load(snapshot(parent), w.tile.layout), lambda: state)

        def keep_scratch(draft: Draft) -> None:
            if scratch.snapshots is not None:
                store(snapshot(draft.place), draft.state)
            if scratch.deltas is not None:
                deltas, keys, log_decays = (x.at[row, draft.place, w.head] for x in scratch[1:4])
                store(deltas.at[w.rows], draft.delta)

                @pl.when(leads)
                def _shared() -> None:
                    store(keys, load(draft.k) * draft.k_scale)
                    store(log_decays, draft.log_decay)

        def keep_raw(draft: Draft, ring: jax.Array) -> None:
            store(raw.raw_values.at[ring, w.head, draft.place, w.rows], draft.v)

            @pl.when(leads)
            def _shared() -> None:
                store(raw.raw_log_decays.at[ring, w.head, draft.place], draft.log_decay)
                store(raw.betas.at[ring, w.head, draft.place], draft.beta)
                key = raw.raw_keys.at[ring, w.heads.key_head(w.head), draft.place]
                pl.when(w.heads.leads(w.head))(lambda: store(key, load(draft.k)))

        def keep(draft: Draft) -> None:
            if scratch:
                pl.when(in_scratch(draft.place))(lambda: keep_scratch(draft))
            if raw:
                ring = raw.ring_rows[w.row]
                fits = is_live(ring, raw.betas) & (draft.place < raw.betas.shape[2])
                pl.when(fits)(lambda: keep_raw(draft, ring))

        def finish(state: jax.Array) -> None:
            if update:
                store(w.state(slot), state)

        w.run(slot, rule, keep, start_from, finish, round_beta)

    return _launch(body, tokens, pool, cu_seqlens, slots, parents, scratch, raw, name="record")


def into_slots(
    tokens: Tokens, pool: InPlace, slots: Array, cu_seqlens: Array, accepted: Array, *, rule: Rule
) -> tuple[Array, ...]:
    def body(w: Walk, slots: Ref, accepted: Ref) -> None:
        def slot_of(place: jax.Array) -> jax.Array:
            inside = jnp.clip(place, 0, slots.shape[1] - 1)
            return jnp.where(inside == place, slots[w.row, inside], -1)

        def keep(draft: Draft) -> None:
            slot = slot_of(draft.place)
            pl.when(is_live(slot, pool))(lambda: store(w.state(slot), draft.state))

        last = accepted[w.row] - 1
        sound = (last >= 0) & (last < slots.shape[1])
        first = slots[w.row, jnp.where(sound, last, 0)]
        w.run(first, rule, keep, lambda place, state: jnp.where(sound, state, jnp.nan))

    return _launch(body, tokens, pool, cu_seqlens, slots, accepted, name="verify_into_slots")


def _launch(
    work: Callable[..., None],
    tokens: Tokens | SplitTokens,
    pool: InPlace,
    cu_seqlens: Array,
    *buffers: Any,
    name: str,
) -> tuple[Array, ...]:
    """Runs `work(walk, *refs)`."""
    heads, total = Heads.of(tokens, pool), tokens[0].shape[0]
    tile, height = state_tile(heads.K, pool.dtype), part_rows(heads, TILE)
    grid = cu_seqlens.shape[0] - 1, heads.HV, heads.V // height

    def body(block: jax.Array, shared: Any, *refs: Any) -> None:
        row, head, part = unravel(block, grid)
        await_inputs()
        work(Walk(row, head, pl.ds(part * height, height), heads, tile, *shared), *refs)

    out = Output((total, heads.HV, heads.V), tokens[0].dtype)
    decay_smem = floats(2, heads.K) if heads.kda else None
    shared = tokens, Packing.of(cu_seqlens, total), pool, out, decay_smem
    return launch(body, shared, *buffers, name=name, blocks=math.prod(grid))
