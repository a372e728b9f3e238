"""Reads and appends ring records."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gates
from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import Index, agree, pick, sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import (
    BAND,
    THREADS,
    WARP,
    Tile,
    floats,
    full,
    iota,
    load,
    swizzled,
)
from pallas_kernels.mosaic.rows import store_rows
from pallas_kernels.mosaic.warps import for_warp, on_warps, warp_cumsum
from pallas_kernels.ring.rounding import Head
from pallas_kernels.spec import Array, Device, Heads, Ring, is_compressed

Vectors = Sequence[jax.Array]
#: The most of a checkpoint that is in shared memory at once, so that Hopper's SM holds two blocks.
#: A smaller GPU takes less, to leave the second figure for all else.
SLAB_BYTES, OTHER_BYTES = 72 * 1024, 64 * 1024
#: Until a block's first barrier each warp has a job of its own, so that their loads overlap:
#: the copies, the tokens' gates, the records' ages, and prefetching for later blocks.
COPIER, GATEKEEPER, HISTORIAN, SCOUT = range(4)
#: The barriers of a ring kernel.
LEAD, CHECKPOINT, DELTAS, KEYS, LOG_DECAYS = range(5)
ARRIVED = copies.Barriers(count=5, copies=1)


class Fetched(Protocol):
    """A checkpoint, as `Records.fetch` knows it."""

    def fetch_lead(self) -> None:
        """Starts copying a first part, which must be small enough not to delay the records."""

    def fetch(self) -> None:
        """Starts copying the rest."""


class Memory(NamedTuple):
    """A ring kernel's shared memory."""

    #: The checkpoint, in whole bands. The largest heads do not fit, and pass through in slabs.
    #: A compressed one is a `Head`.
    state: Ref
    deltas: Ref
    keys: Ref
    #: For KDA each record's log decay since it was written, in each channel. For GDN a row with
    #: the decay itself, and a row that starts with the checkpoint's.
    ages: Ref
    arrived: Ref = None

    @classmethod
    def of(cls, pool: Array, ring: Ring, device: Device) -> "Memory":
        heads, slab = Heads.of(ring, pool), min(SLAB_BYTES, device.smem_bytes - OTHER_BYTES)
        bands = max(slab // (BAND * heads.K * pool.dtype.itemsize), 1)
        rows = min(round_up(heads.V, BAND), bands * BAND)
        depth = round_up(ring.length, 16)  # The tensor cores fold 16 records at once.
        deltas, keys, ages = (plgpu.SMEM((depth, x.shape[-1]), x.dtype) for x in ring[:3])
        state = Head.scratch(pool) if is_compressed(pool) else swizzled((rows, heads.K), pool.dtype)
        return cls(state, deltas, keys, ages if heads.kda else floats(2, WARP))


@dataclasses.dataclass(frozen=True)
class History:
    """A ring's live records, in shared memory. What lies past them there is never used."""

    smem: Memory
    count: jax.Array
    #: The checkpoint's decay since it was written: a scalar, or a channel a thread for KDA.
    decay: jax.Array

    @property
    def depth(self) -> int:
        return self.smem.keys.shape[0]

    def deltas(self, channels: pl.Slice) -> jax.Array:
        deltas = self.smem.deltas.at[:, channels]
        return self._live(load(deltas, Tile.spanning(deltas.shape[1]).layout))

    def keys(self) -> jax.Array:
        """Each key times the decay since it was written."""
        tile = Tile.spanning(self.smem.keys.shape[1])
        keys = load(self.smem.keys, tile.layout)
        if self.decay.ndim:
            return self._live(keys * jnp.exp(load(self.smem.ages, tile.layout)))
        return self._live(keys * self.weights(tile, keys.shape))

    def weights(self, tile: Tile, shape: tuple[int, ...]) -> jax.Array:
        """For GDN, each record's decay since it was written."""
        return tile.load_rows(self.smem.ages.at[0, : self.depth], shape)

    def _live(self, x: jax.Array) -> jax.Array:
        tile = Tile.spanning(x.shape[1])
        return jnp.where(tile.rows(iota(self.depth, tile.per_row), x.shape) < self.count, x, 0.0)


@dataclasses.dataclass(frozen=True)
class Records:
    """The ring of one value head."""

    ring: Ring
    smem: Memory
    heads: Heads
    slot: jax.Array
    head: jax.Array

    @property
    def entries(self) -> tuple[Ref, Ref, Ref]:
        """This head's deltas, keys and log decays."""
        ring, slot, head = self.ring, self.slot, self.head
        keys = ring.keys.at[slot, self.heads.key_head(head)]
        return ring.deltas.at[slot, head], keys, ring.log_decays.at[slot, head]

    def fetch(self, cursor: jax.Array, checkpoint: Fetched) -> None:
        """Starts loading the checkpoint's lead, the first `cursor` records, and then the rest.

        The lead travels while the cursor does, and work on the ring overlaps the rest. A kernel
        starts its own loads before this, or they wait behind those, and first uses them afterwards.
        """
        smem, length = self.smem, self.ring.length

        def start() -> None:
            (deltas, keys, logs), count = self.entries, jnp.clip(cursor, 0, length)
            copies.copy_rows_in(keys, count, smem.keys, smem.arrived.at[KEYS])
            copies.copy_rows_in(deltas, count, smem.deltas, smem.arrived.at[DELTAS])
            if self.heads.kda:
                copies.copy_rows_in(logs, count, smem.ages, smem.arrived.at[LOG_DECAYS])
            checkpoint.fetch()

        logs = None if self.heads.kda else for_warp(HISTORIAN, self._load_logs)
        copies.start_in(checkpoint.fetch_lead)
        copies.start_in(start)
        if logs:
            on_warps(HISTORIAN)(lambda: self._age(cursor, logs))

    def history(self, cursor: jax.Array) -> History:
        """Follows `fetch`, and includes a `sync`. The deltas and keys may be used after `wait`.

        From here on a kernel uses the history's `count`, on which all its warps agree. A `cursor`
        that does not fit the ring gives a history of NaN.
        """
        smem, count = self.smem, agree(jnp.minimum(cursor, self.ring.length))
        decay = gates.decay(self._age_channels(count)) if self.heads.kda else smem.ages[1, 0]
        return History(smem, count, jnp.where(cursor == count, decay, jnp.nan))

    def wait(self, parts: Sequence[int] = (KEYS, DELTAS)) -> None:
        for part in parts:
            copies.wait(self.smem.arrived.at[part], 0)

    def write(
        self, first: jax.Array, count: Index, deltas: Vectors, keys: Vectors, log_decays: Vectors
    ) -> None:
        """The first `count` of some records, from the entry `first` on."""
        own_deltas, shared_keys, logs = self.entries
        store_rows(own_deltas, first, count, deltas)
        pl.when(self.heads.leads(self.head))(lambda: store_rows(shared_keys, first, count, keys))
        if self.heads.kda:
            store_rows(logs, first, count, log_decays)
            return

        @on_warps(HISTORIAN)
        def _scalars() -> None:
            for i, log in enumerate(log_decays):
                pl.when(i < count)(functools.partial(store, logs.at[first + i], log))

    def set_cursor(self, fields: dict[int, Index]) -> None:
        @on_warps(COPIER)
        def _store() -> None:
            for field, value in fields.items():
                self.ring.cursors[self.slot, self.head, field] = jnp.int32(value)

    def _load_logs(self) -> list[jax.Array]:
        """In a lane for each entry, its log decay and the next. They do not wait for the cursor."""
        entries = (jnp.minimum(iota(WARP) + i, self.ring.length - 1) for i in range(2))
        return [pick(self.entries[2], i, size=WARP) for i in entries]

    def _age(self, count: jax.Array, logs: Vectors) -> None:
        own, following = (jnp.where(iota(WARP) + i < count, x, 0.0) for i, x in enumerate(logs))
        ages = warp_cumsum(following, reverse=True)
        store(self.smem.ages.at[0], jnp.exp(ages))
        store(self.smem.ages.at[1], gates.decay(ages + own))

    def _age_channels(self, count: jax.Array) -> jax.Array:
        """Returns the sum of all log decays."""
        copies.wait(self.smem.arrived.at[LOG_DECAYS], 0)
        entries = [self.smem.ages.at[i] for i in range(self.ring.length)]
        logs = [jnp.where(i < count, load(entry), 0.0) for i, entry in enumerate(entries)]
        if self.heads.K % THREADS:
            sync()  # Several threads hold each channel, and all must read before one writes.
        later = full((self.heads.K,), 0)
        for entry, log in zip(entries[::-1], logs[::-1], strict=True):
            store(entry, later)
            later += log
        return later
