"""Reads and appends ring records."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gates
from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import gather, sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import BAND, THREADS, Tile, full, iota, load, swizzled
from pallas_kernels.ring.rounding import Head
from pallas_kernels.spec import Array, Device, Heads, Ring, is_compressed

#: The most of a checkpoint that is in shared memory at once, so that Hopper's SM holds two blocks.
#: A smaller GPU takes less, to leave the second figure for all else.
SLAB_BYTES, OTHER_BYTES = 72 * 1024, 64 * 1024
#: A row and a column for each record.
_PAIRS = Tile.spanning(16)
#: The barriers of a ring kernel.
CHECKPOINT, DELTAS, KEYS, LOG_DECAYS, SCALES = range(5)
ARRIVED = copies.Barriers(count=5, copies=1)


def factor(log: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """exp(log) for records or probes, from a value for each row (GDN) or each element (KDA)."""
    return jnp.exp(log) if log.ndim == 2 else Tile.spanning(shape[1]).rows(jnp.exp(log), shape)


class Memory(NamedTuple):
    """A ring kernel's shared memory."""

    #: The checkpoint, in whole bands. The largest heads do not fit, and pass through in slabs.
    #: A compressed one is a `Head`.
    state: Ref
    deltas: Ref
    keys: Ref
    #: Only KDA has this.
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
        return cls(state, deltas, keys, ages if heads.kda else None)


@dataclasses.dataclass(frozen=True)
class History:
    """A ring's live records, in shared memory. What lies past them there is never used."""

    smem: Memory
    count: jax.Array
    #: The checkpoint's decay since it was written: a scalar, or a channel a thread for KDA.
    decay: jax.Array
    #: Each record's log decay since it was written. KDA keeps it in shared memory.
    ages: jax.Array | None

    @property
    def depth(self) -> int:
        return self.smem.keys.shape[0]

    def deltas(self, channels: pl.Slice) -> jax.Array:
        deltas = self.smem.deltas.at[:, channels]
        return self._live(load(deltas, Tile.spanning(deltas.shape[1]).layout))

    def keys(self) -> jax.Array:
        """Each key times the decay since it was written."""
        layout = Tile.spanning(self.smem.keys.shape[1]).layout
        keys = load(self.smem.keys, layout)
        ages = load(self.smem.ages, layout) if self.ages is None else self.ages
        return self._live(keys * factor(ages, keys.shape))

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

    def fetch(self, count: jax.Array) -> None:
        """Starts loading the first `count` records, and never touches the rest."""
        smem, (deltas, keys, logs) = self.smem, self.entries
        copies.copy_rows_in(keys, count, smem.keys, smem.arrived.at[KEYS])
        copies.copy_rows_in(deltas, count, smem.deltas, smem.arrived.at[DELTAS])
        if self.heads.kda:
            copies.copy_rows_in(logs, count, smem.ages, smem.arrived.at[LOG_DECAYS])

    def load_logs(self) -> jax.Array | None:
        """GDN's log decays, dead ones too. They are few, and so need not wait for the cursor."""
        if self.heads.kda:
            return None
        entry = iota(self.smem.keys.shape[0], _PAIRS.per_column)
        return gather(self.entries[2], [entry], entry < self.ring.length, _PAIRS.per_column)

    def history(self, count: jax.Array, logs: jax.Array | None) -> History:
        """Follows `fetch`. The deltas and keys may be used after `wait`."""
        total, ages = self._channel_ages(count) if logs is None else self._ages(count, logs)
        return History(self.smem, count, gates.decay(total), ages)

    def wait(self) -> None:
        copies.wait(self.smem.arrived.at[KEYS], 0)
        copies.wait(self.smem.arrived.at[DELTAS], 0)

    def write(self, entry: jax.Array, delta: jax.Array, key: jax.Array, log: jax.Array) -> None:
        deltas, keys, logs = self.entries
        store(deltas.at[entry], delta)
        store(logs.at[entry], log)
        pl.when(self.heads.leads(self.head))(lambda: store(keys.at[entry], key))

    def _ages(self, count: jax.Array, logs: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = (self.smem.keys.shape[0],) * 2
        logs = jnp.where(iota(shape[1], _PAIRS.per_column) < count, logs, 0.0)
        row, column = _PAIRS.indices(shape)
        later = jnp.where(column > row, _PAIRS.columns(logs, shape), 0.0)
        return jnp.sum(logs), jnp.sum(later, axis=1)

    def _channel_ages(self, count: jax.Array) -> tuple[jax.Array, None]:
        copies.wait(self.smem.arrived.at[LOG_DECAYS], 0)

        def age(i: jax.Array, later: jax.Array) -> jax.Array:
            entry = self.smem.ages.at[count - 1 - i]
            log = load(entry)
            if self.heads.K % THREADS:
                sync()  # Several threads hold each channel, and all must read before one writes.
            store(entry, later)
            return later + log

        return pl.loop(0, count, init_carry=full((self.heads.K,), 0))(age), None
