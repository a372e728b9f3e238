"""Rings that go with an engine's running requests: their commit, and making a slot's state true.

The pool and the rings hold one layer after another, and a launch serves them all. A commit has
several light blocks for each row in each layer. A fold has one, which takes the heads in turn,
because few rows have anything to fold and its blocks need much shared memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.engines.spec import RequestRing, RingOwners
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import agree, await_inputs, commit_smem
from pallas_kernels.mosaic.launch import launch, unravel
from pallas_kernels.mosaic.layouts import I32
from pallas_kernels.mosaic.target import current, is_live
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.commit import CURSOR, keep_drafts, set_cursors, spoil
from pallas_kernels.ring.records import ARRIVED, Memory, Records
from pallas_kernels.spec import DRAFTS, LENGTH, Array, Heads, InPlace, Ring, Saves

#: The most blocks that commit a row in a layer.
PARTS = 4


class Folder(NamedTuple):
    """A block that may fold one row's records in one layer."""

    row: jax.Array
    layer: jax.Array
    pool: Ref
    ring: Ring
    owners: RingOwners
    smem: Memory

    def ring_of(self, request: jax.Array) -> jax.Array:
        return self.layer * self.owners.slot_of.shape[0] + request

    def length(self, request: jax.Array) -> jax.Array:
        length = self.ring.cursors[self.ring_of(request), 0, LENGTH]
        return agree(jnp.clip(length, 0, self.ring.length))

    def fold(self, request: jax.Array, count: jax.Array, source: Any, target: Any) -> None:
        """Slot `target` gets the state in `source`, advanced by `count` records."""
        heads, first = Heads.of(self.ring, self.pool), self.layer * self.owners.request_of.shape[0]

        @pl.loop(0, heads.HV)
        def _head(head: jax.Array) -> None:
            records = Records(self.ring, self.smem, heads, self.ring_of(request), head)
            checkpoint = Checkpoint(self.pool, self.smem, first + source, head)
            records.fetch(count)
            checkpoint.fetch()
            history = records.history(count, records.load_logs())
            records.wait()
            checkpoint.fold(history, multiplied=False, into=first + target)
            commit_smem()  # Every warp has finished with what the next head's copies replace.
            ARRIVED.initialize(self.smem.arrived, again=True)


def accept(
    pool: InPlace,
    ring: RequestRing,
    owners: RingOwners,
    slots: Array,
    requests: Array,
    last_drafts: Array,
    parents: Array | None,
    saves: Saves | None,
) -> tuple[()]:
    H, group = ring.keys.shape[1], ring.deltas.shape[1] // ring.keys.shape[1]
    grid = slots.shape[0], _layers(pool, owners), math.gcd(H, PARTS)

    def commit(block: jax.Array, ring: Ring, owners: RingOwners, cursor: Ref, *refs: Any) -> None:
        (accepted, slots, requests, last_drafts, parents), (slot_of, request_of) = refs, owners
        row, layer, part = unravel(block, grid)
        await_inputs()
        slot, request, owned = slots[row], requests[row], (part * (H // grid[2]), H // grid[2])

        @pl.when(is_live(slot, request_of) & is_live(request, slot_of))
        def _live() -> None:
            which, last = layer * slot_of.shape[0] + request, last_drafts[row]
            _write_path(accepted, last, None if parents is None else parents.at[row])
            keep_drafts(ring, which, *owned, accepted, 0, cursor)
            spoiled = last >= cursor[DRAFTS]
            pl.when(spoiled)(lambda: spoil(ring, which, *(x * group for x in owned)))

            @pl.when((layer == 0) & (part == 0))
            def _own() -> None:
                slot_of[request], request_of[slot] = slot, request

    def save(f: Folder, saves: Saves, slots: Ref, requests: Ref, *path: Any) -> None:
        (slot_of, request_of), (last_drafts, parents) = f.owners, path
        slot, request, draft, target = (x[f.row] for x in (slots, requests, *saves))
        live = is_live(slot, request_of) & is_live(request, slot_of) & is_live(target, request_of)

        @pl.when(live & (draft >= 0))
        def _save() -> None:
            last, length = last_drafts[f.row], f.length(request)
            later: Any = jnp.maximum(last - draft, 0)
            if parents is not None:
                on_path = _on_path(last, parents.at[f.row])
                later = sum((on & (t > draft)).astype(I32) for t, on in on_path.items())
            # A spoiled ring has one record, which the save must get too.
            f.fold(request, jnp.maximum(length - later, jnp.minimum(length, 1)), slot, target)
            pl.when(f.layer == 0)(lambda: store(request_of.at[target], jnp.int32(-1)))

    accepted = plgpu.SMEM((1,) if parents is None else (1, parents.shape[1] + 1), I32)
    rows = slots, requests, last_drafts, parents
    launch(
        commit, Ring(*ring), owners, CURSOR, accepted, *rows, name="accept", blocks=math.prod(grid)
    )
    if saves is not None:
        _launch_folds(save, pool, ring, owners, saves, *rows, name="save_draft", rows=grid[0])
    return ()


def _on_path(last: jax.Array, parents: Ref) -> dict[int, jax.Array]:
    """For each draft, whether it is `last` or one of its ancestors."""
    on_path, node = {}, last
    for t in reversed(range(parents.shape[0])):
        on_path[t] = node == t
        node = jnp.where(on_path[t], parents[t], node)
    return on_path


def _write_path(accepted: Ref, last: jax.Array, parents: Ref | None) -> None:
    """Writes what `commit` takes for the drafts down to `last`."""
    if parents is None:
        accepted[0] = last + 1
        return
    count = jnp.int32(0)
    for t, on in sorted(_on_path(last, parents).items()):
        pl.when(on)(functools.partial(store, accepted.at[0, count], jnp.int32(t)))
        count += on.astype(I32)
    accepted[0, count] = jnp.int32(-1)


def settle(
    pool: InPlace, ring: RequestRing, owners: RingOwners, slots: Array, requests: Array | None
) -> tuple[Array, ...]:
    def body(f: Folder, slots: Ref, requests: Ref | None) -> None:
        (slot_of, request_of), slot = f.owners, slots[f.row]
        request = _entry(request_of, slot) if requests is None else requests[f.row]
        owner = _entry(slot_of, request)
        follows = (_entry(request_of, owner) == request) & is_live(request, slot_of)
        is_ours = follows & (owner == slot)
        empties = is_ours if requests is None else ~is_ours & is_live(request, slot_of)

        @pl.when(empties & is_live(slot, request_of))
        def _empty() -> None:
            count = f.length(request)
            # Two requests can copy one cached prefix, and only the first of them must fold it.
            earlier = jnp.where(count > 0, f.row, 0)
            twins = lax.fori_loop(0, earlier, lambda i, n: n + (slots[i] == slot).astype(I32), 0)

            @pl.when((count > 0) & (twins == 0))
            def _fold() -> None:
                pl.when(follows)(lambda: f.fold(request, count, owner, owner))
                set_cursors(f.ring, f.ring_of(request), jnp.int32(0), pool.shape[1], {LENGTH: 0})

    rows = slots.shape[0]
    return _launch_folds(body, pool, ring, owners, slots, requests, name="settle", rows=rows)


def _entry(table: Ref, index: jax.Array) -> jax.Array:
    """`table[index]`, or -1 outside it."""
    return jnp.where(is_live(index, table), table[jnp.clip(index, 0, table.shape[0] - 1)], -1)


def _layers(pool: InPlace, owners: RingOwners) -> int:
    return pool.shape[0] // owners.request_of.shape[0]


def _launch_folds(
    work: Callable[..., None],
    pool: InPlace,
    ring: RequestRing,
    owners: RingOwners,
    *buffers: Any,
    name: str,
    rows: int,
) -> tuple[Array, ...]:
    """Runs `work(folder, *refs)`."""
    grid = rows, _layers(pool, owners)

    def body(block: jax.Array, shared: Any, *refs: Any) -> None:
        folder = Folder._make([*unravel(block, grid), *shared])
        ARRIVED.initialize(folder.smem.arrived)
        await_inputs()
        work(folder, *refs)

    smem = Memory.of(pool, Ring(*ring), current().device)._replace(arrived=ARRIVED.scratch())
    shared = pool, Ring(*ring), owners, smem
    return launch(body, shared, *buffers, name=name, blocks=math.prod(grid))
