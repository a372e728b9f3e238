"""Moves states between an engine's slots and its running requests, in all layers at once.

A block keeps some heads of one layer, and goes through the rows in turn. Few rows have anything to
move, so a launch for a large batch is still brief. Each block has its own copy of the owners, and
therefore shares nothing that it writes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.engines.spec import RequestRing, RingOwners, Running
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, commit_smem, sync
from pallas_kernels.mosaic.launch import Output, launch, unravel
from pallas_kernels.mosaic.layouts import I32
from pallas_kernels.mosaic.target import Live, current, is_live
from pallas_kernels.ring import states
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.commit import set_cursors
from pallas_kernels.ring.compressed import CompressedCheckpoint
from pallas_kernels.ring.records import ARRIVED, Memory, Records
from pallas_kernels.spec import DRAFTS, LENGTH, Array, Heads, Ring


class Keeper(NamedTuple):
    layer: jax.Array
    first_head: jax.Array
    heads: int
    slot_of: Ref
    request_of: Ref
    running: Running
    ring: Ring
    smem: Memory

    def attach(self, request: jax.Array, slot: jax.Array) -> None:
        """Neither may have a partner."""
        pool, compressed = self.running
        self._pair(request, slot, slot, request)
        set_cursors(self.ring, self._ring(request), *self[1:3], {LENGTH: 0, DRAFTS: 0})
        if compressed is None:
            return

        def compress(head: jax.Array, *scratch: Ref) -> None:
            ends = pool.at[self._state(slot), head], compressed.at[self._ring(request), head]
            states.round_head(*ends, self.smem.state, *scratch)

        room = states.rounding_scratch(pool.shape[2])
        self._each_head(lambda head: pl.run_scoped(lambda *x: compress(head, *x), *room))

    def release(self, request: jax.Array, keep: bool) -> None:
        """Parts a request from its slot, if it has one. With `keep` the slot gets its state."""
        slot = entry(self.slot_of, request)

        @pl.when(is_live(slot, self.request_of))
        def _release() -> None:
            if keep:
                length = self.length(request)
                is_behind = (length > 0) | (self.running.compressed is not None)
                pl.when(is_behind)(lambda: self.store(request, length, slot, slot))
            self._pair(request, slot, -1, -1)

    def length(self, request: jax.Array) -> jax.Array:
        length = self.ring.cursors[self._ring(request), self.first_head, LENGTH]
        return jnp.clip(length, 0, self.ring.length)

    def store(self, request: jax.Array, count: jax.Array, slot: Any, target: Any) -> None:
        """Slot `target` gets the checkpoint of a request, advanced by `count` of its records."""
        (pool, compressed), which = self.running, self._ring(request)
        heads = Heads.of(self.ring, pool)

        def store_head(head: jax.Array) -> None:
            records = Records(self.ring, self.smem, heads, which, head)
            checkpoint: Any = Checkpoint(pool, self.smem, self._state(slot), head)
            if compressed is not None:
                checkpoint = CompressedCheckpoint(compressed, self.smem, which, head)
            records.fetch(count, checkpoint)
            history = records.history(count)
            records.wait()
            if compressed is None:
                checkpoint.fold(history, multiplied=False, into=self._state(target))
            else:
                states.widen_head(checkpoint, history, pool.at[self._state(target), head])
            commit_smem()  # Every warp has finished with what the next head's copies replace.
            ARRIVED.initialize(self.smem.arrived, again=True)

        self._each_head(store_head)

    def _pair(self, request: jax.Array, slot: jax.Array, *entries: Any) -> None:
        sync()  # Every warp has read the old entries, so all have taken the same branches.
        self.slot_of[request], self.request_of[slot] = map(jnp.int32, entries)
        sync()

    def _each_head(self, work: Callable[[jax.Array], None]) -> None:
        pl.loop(self.first_head, self.first_head + self.heads)(work)

    def _ring(self, request: jax.Array) -> jax.Array:
        return self.layer * self.slot_of.shape[0] + request

    def _state(self, slot: jax.Array) -> jax.Array:
        return self.layer * self.request_of.shape[0] + slot


def claim(
    running: Running, ring: RequestRing, owners: RingOwners, slots: Array, requests: Array
) -> tuple[Array, ...]:
    def visit(k: Keeper, row: jax.Array, slots: Ref, requests: Ref, out: Ref) -> None:
        slot, request = slots[row], requests[row]
        live = is_live(slot, k.request_of) & is_live(request, k.slot_of)
        is_first = (k.layer == 0) & (k.first_head == 0)
        pl.when(is_first)(lambda: store(out.at[row], jnp.where(live, request, -1)))

        @pl.when(live & (entry(k.slot_of, request) != slot))
        def _new() -> None:
            @pl.loop(0, 2)
            def _old_partners(i: jax.Array) -> None:
                k.release(jnp.where(i == 0, request, k.request_of[slot]), keep=True)

            k.attach(request, slot)

    rows = slots, requests, Output(slots.shape, I32)
    return launch_keepers(visit, running, ring, owners, *rows, name="claim")


def settle(
    running: Running, ring: RequestRing, owners: RingOwners, slots: Array, *, keep: bool
) -> tuple[Array, ...]:
    def visit(k: Keeper, row: jax.Array, slots: Ref) -> None:
        k.release(entry(k.request_of, slots[row]), keep)

    return launch_keepers(visit, running, ring, owners, slots, name="settle")


def save(
    running: Running, ring: RequestRing, owners: RingOwners, slots: Array, save_slots: Array
) -> tuple[Array, ...]:
    def visit(k: Keeper, row: jax.Array, slots: Ref, save_slots: Ref) -> None:
        save_state(k, slots[row], save_slots[row], lambda: 0)

    return launch_keepers(visit, running, ring, owners, slots, save_slots, name="save")


def save_state(k: Keeper, slot: jax.Array, target: jax.Array, later: Callable[[], Any]) -> None:
    """`target` gets the state of the request that follows `slot`, but for its `later()` records."""

    @pl.when(is_live(slot, k.request_of) & is_live(target, k.request_of) & (target != slot))
    def _save() -> None:
        k.release(k.request_of[target], keep=False)
        request = k.request_of[slot]

        @pl.when(is_live(request, k.slot_of))
        def _ahead() -> None:
            length = k.length(request)
            # A spoiled ring has one record, which the save must get too.
            k.store(request, jnp.maximum(length - later(), jnp.minimum(length, 1)), slot, target)


def entry(table: Ref, index: jax.Array) -> jax.Array:
    """`table[index]`, or -1 outside it."""
    return jnp.where(is_live(index, table), table[jnp.clip(index, 0, table.shape[0] - 1)], -1)


def launch_keepers(
    visit: Callable[..., None],
    running: Running,
    ring: RequestRing,
    owners: RingOwners,
    slots: Array,
    *buffers: Any,
    name: str,
) -> tuple[Array, ...]:
    """Runs `visit(keeper, row, slots, *refs)`."""
    grid = owners.slot_of.shape[:2]
    heads = running.pool.shape[1] // grid[1]

    def body(block: jax.Array, rows: Any, owners: RingOwners, shared: Any, *refs: Any) -> None:
        layer, part = unravel(block, grid)
        keeper = Keeper._make(
            [layer, part * heads, heads, *(x.at[layer, part] for x in owners), *shared]
        )
        ARRIVED.initialize(keeper.smem.arrived)
        await_inputs()
        pl.loop(0, rows)(lambda row: visit(keeper, row, *refs))

    checkpoints = running.pool if running.compressed is None else running.compressed
    smem = Memory.of(checkpoints, ring, current().device)
    shared = running, ring, smem._replace(arrived=ARRIVED.scratch())
    leading = Live(slots.shape[0]), owners, shared
    return launch(body, *leading, slots, *buffers, name=name, blocks=math.prod(grid))
