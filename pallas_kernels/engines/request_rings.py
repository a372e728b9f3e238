"""Rings that go with an engine's running requests: their commit, and making a slot's state true.

The pool and the rings hold one layer after another, and a launch serves them all. A block owns
some key heads of one row in one layer. Few blocks have a state to write, so they are light, and
apply the records one by one in registers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gates
from pallas_kernels.decode.plain import part_rows, state_tile
from pallas_kernels.engines.spec import RequestRing, RingOwners
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, prefetch, sync
from pallas_kernels.mosaic.launch import launch, unravel
from pallas_kernels.mosaic.layouts import I32, load
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.ring.commit import CURSOR, keep_drafts, set_cursors, spoil
from pallas_kernels.spec import DRAFTS, LENGTH, Array, Heads, InPlace, Ring, Saves

#: The most blocks for a row in a layer, and the most elements of state in registers.
PARTS, TILE = 4, 4096


class Part(NamedTuple):
    row: jax.Array
    layer: jax.Array
    first_key_head: jax.Array
    key_heads: int
    pool: Ref
    ring: Ring
    owners: RingOwners

    def ring_of(self, request: jax.Array) -> jax.Array:
        return self.layer * self.owners.slot_of.shape[0] + request

    def fold(self, request: jax.Array, count: jax.Array, source: Any, target: Any) -> None:
        """Slot `target` gets the checkpoint in `source`, advanced by `count` records."""
        heads, which = Heads.of(self.ring, self.pool), self.ring_of(request)
        source, target = (
            self.layer * self.owners.request_of.shape[0] + x for x in (source, target)
        )
        tile, shape = state_tile(heads.K, self.pool.dtype), (part_rows(heads, TILE), heads.K)
        pieces = self.key_heads * heads.group, heads.V // shape[0]

        @pl.loop(0, math.prod(pieces))
        def _piece(index: jax.Array) -> None:
            head, piece = unravel(index, pieces)
            head, rows = self.first_key_head * heads.group + head, pl.ds(piece * shape[0], shape[0])
            deltas, logs = self.ring.deltas.at[which, head], self.ring.log_decays.at[which, head]
            keys = self.ring.keys.at[which, heads.key_head(head)]
            prefetch(deltas, keys, logs)

            def apply(j: jax.Array, state: jax.Array) -> jax.Array:
                decay = gates.decay(load(logs.at[j], tile.per_column))
                state *= tile.columns(decay, shape) if heads.kda else decay
                delta = tile.load_rows(deltas.at[j, rows], shape)
                return state + delta * tile.load_columns(keys.at[j], shape)

            state = load(self.pool.at[source, head, rows], tile.layout)
            store(self.pool.at[target, head, rows], lax.fori_loop(0, count, apply, state))


def accept(
    pool: InPlace,
    ring: RequestRing,
    owners: RingOwners,
    slots: Array,
    requests: Array,
    last_drafts: Array,
    parents: Array | None,
    saves: Saves | None,
) -> tuple[Array, ...]:
    group = ring.deltas.shape[1] // ring.keys.shape[1]

    def body(part: Part, cursor: Ref, accepted: Ref, *rows: Any) -> None:
        (slots, requests, last_drafts, parents, saves), row = rows, part.row
        slot, request, (slot_of, request_of) = slots[row], requests[row], part.owners

        @pl.when(is_live(slot, request_of) & is_live(request, slot_of))
        def _live() -> None:
            tree = None if parents is None else parents.at[row]
            which, last = part.ring_of(request), last_drafts[row]
            up_to, owned = _write_path(accepted, last, tree), (part.first_key_head, part.key_heads)
            old, new = keep_drafts(part.ring, which, *owned, accepted, 0, cursor)
            sound = last < cursor[DRAFTS]
            pl.when(~sound)(lambda: spoil(part.ring, which, *(x * group for x in owned)))
            leads = (part.layer == 0) & (part.first_key_head == 0)

            @pl.when(leads)
            def _own() -> None:
                slot_of[request], request_of[slot] = slot, request

            if saves is not None:
                draft, target = saves.save_at[row], saves.save_slots[row]

                @pl.when((draft >= 0) & is_live(target, request_of))
                def _save() -> None:
                    count = jnp.where(sound, lax.min(old + up_to(draft), new), 1)
                    part.fold(request, count, slot, target)
                    pl.when(leads)(lambda: store(request_of.at[target], jnp.int32(-1)))

    accepted = plgpu.SMEM((1,) if parents is None else (1, parents.shape[1] + 1), I32)
    buffers = CURSOR, accepted, slots, requests, last_drafts, parents, saves
    return _launch(body, pool, ring, owners, *buffers, name="accept", rows=slots.shape[0])


def _write_path(accepted: Ref, last: jax.Array, parents: Ref | None) -> Callable[[Any], jax.Array]:
    """Writes what `commit` takes for the drafts down to `last`. Returns how to count a prefix."""
    if parents is None:
        accepted[0] = last + 1
        return lambda draft: jnp.minimum(draft, last) + 1
    on_path, node = {}, last
    for t in reversed(range(parents.shape[0])):
        on_path[t] = node == t
        node = jnp.where(on_path[t], parents[t], node)

    def up_to(draft: Any) -> Any:
        return sum((on & (t <= draft)).astype(I32) for t, on in on_path.items())

    def note(t: int) -> None:
        pl.when(on_path[t])(lambda: store(accepted.at[0, up_to(t - 1)], jnp.int32(t)))

    for t in on_path:
        note(t)
    accepted[0, up_to(last)] = jnp.int32(-1)
    return up_to


def settle(
    pool: InPlace, ring: RequestRing, owners: RingOwners, slots: Array, requests: Array | None
) -> tuple[Array, ...]:
    group = ring.deltas.shape[1] // ring.keys.shape[1]

    def body(part: Part, slots: Ref, requests: Ref | None) -> None:
        (slot_of, request_of), slot = part.owners, slots[part.row]
        request = _entry(request_of, slot) if requests is None else requests[part.row]
        owner = _entry(slot_of, request)
        follows = (_entry(request_of, owner) == request) & is_live(request, slot_of)
        is_ours = follows & (owner == slot)
        empties = is_ours if requests is None else ~is_ours & is_live(request, slot_of)

        @pl.when(empties & is_live(slot, request_of))
        def _empty() -> None:
            which, first_head = part.ring_of(request), part.first_key_head * group
            count = jnp.clip(part.ring.cursors[which, first_head, LENGTH], 0, part.ring.length)
            sync()  # Every warp has read the cursor.

            # Two requests can copy one cached prefix, and only the first of them must fold it.
            earlier = jnp.where(count > 0, part.row, 0)
            twins = lax.fori_loop(0, earlier, lambda i, n: n + (slots[i] == slot).astype(I32), 0)

            @pl.when((count > 0) & (twins == 0))
            def _fold() -> None:
                pl.when(follows)(lambda: part.fold(request, count, owner, owner))
                set_cursors(part.ring, which, first_head, part.key_heads * group, {LENGTH: 0})

    return _launch(body, pool, ring, owners, slots, requests, name="settle", rows=slots.shape[0])


def _entry(table: Ref, index: jax.Array) -> jax.Array:
    """`table[index]`, or -1 outside it."""
    return jnp.where(is_live(index, table), table[jnp.clip(index, 0, table.shape[0] - 1)], -1)


def _launch(
    work: Callable[..., None],
    pool: InPlace,
    ring: RequestRing,
    owners: RingOwners,
    *buffers: Any,
    name: str,
    rows: int,
) -> tuple[Array, ...]:
    """Runs `work(part, *refs)`."""
    H = ring.keys.shape[1]
    grid = rows, pool.shape[0] // owners.request_of.shape[0], math.gcd(H, PARTS)
    key_heads = H // grid[2]

    def body(block: jax.Array, pool: Ref, ring: Ring, owners: RingOwners, *refs: Any) -> None:
        row, layer, part = unravel(block, grid)
        await_inputs()
        work(Part(row, layer, part * key_heads, key_heads, pool, ring, owners), *refs)

    return launch(body, pool, Ring(*ring), owners, *buffers, name=name, blocks=math.prod(grid))
