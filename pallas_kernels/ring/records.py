"""Reads and appends ring records."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import copies, gates
from pallas_kernels.compat import Ref, store
from pallas_kernels.intrinsics import gather, sync
from pallas_kernels.launch import round_up
from pallas_kernels.layouts import Tile, full, iota, load
from pallas_kernels.model import Heads

#: The layout of a few records or tokens, one a row, eight at a time.
ROWS = Tile.by_rows(lanes=16, vector=4)
#: The same rows, with a column for each record.
_PAIRS = Tile.by_rows(lanes=16, vector=1)
#: The barriers of a ring kernel.
CHECKPOINT, DELTAS, KEYS, LOG_DECAYS = range(4)
ARRIVED = copies.Barriers(count=4, copies=1)


def factor(log: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """exp(log) in the `ROWS` layout, from a value for each row (GDN) or each element (KDA)."""
    return jnp.exp(log) if log.ndim == 2 else ROWS.rows(jnp.exp(log), shape)


@dataclasses.dataclass(frozen=True)
class History:
    """A ring's live records, in shared memory. What lies past them there is never used."""

    refs: SimpleNamespace
    count: jax.Array
    #: The checkpoint's decay since it was written: a scalar, or a channel a thread for KDA.
    decay: jax.Array
    #: Each record's log decay since it was written. KDA keeps it in shared memory.
    ages: jax.Array | None

    @property
    def depth(self) -> int:
        return self.refs.keys_smem.shape[0]

    def deltas(self, channels: pl.Slice) -> jax.Array:
        return self._live(load(self.refs.deltas_smem.at[:, channels], ROWS.layout))

    def keys(self) -> jax.Array:
        """Each key times the decay since it was written."""
        keys = load(self.refs.keys_smem, ROWS.layout)
        ages = load(self.refs.ages_smem, ROWS.layout) if self.ages is None else self.ages
        return self._live(keys * factor(ages, keys.shape))

    def _live(self, x: jax.Array) -> jax.Array:
        return jnp.where(ROWS.rows(iota(self.depth, ROWS.per_row), x.shape) < self.count, x, 0.0)


@dataclasses.dataclass(frozen=True)
class Ring:
    """The ring of one value head."""

    refs: SimpleNamespace
    heads: Heads
    slot: jax.Array
    head: jax.Array

    @staticmethod
    def scratch(x: Mapping[str, Any]) -> dict[str, Any]:
        rings = {"deltas_smem": x["deltas"], "keys_smem": x["keys"]}
        if x["log_decays"].ndim == 4:
            rings["ages_smem"] = x["log_decays"]
        depth = round_up(x["deltas"].shape[2], 16)  # The tensor cores fold 16 records at once.
        return {k: plgpu.SMEM((depth, v.shape[3]), v.dtype) for k, v in rings.items()}

    @property
    def entries(self) -> tuple[Ref, Ref, Ref]:
        """This head's deltas, keys and log decays."""
        r, slot, head = self.refs, self.slot, self.head
        keys = r.keys.at[slot, self.heads.key_head(head)]
        return r.deltas.at[slot, head], keys, r.log_decays.at[slot, head]

    def fetch(self, count: jax.Array) -> None:
        """Starts loading the first `count` records, and never touches the rest."""
        r, (deltas, keys, logs) = self.refs, self.entries
        copies.copy_rows_in(keys, count, r.keys_smem, r.arrived.at[KEYS])
        copies.copy_rows_in(deltas, count, r.deltas_smem, r.arrived.at[DELTAS])
        if len(logs.shape) == 2:
            copies.copy_rows_in(logs, count, r.ages_smem, r.arrived.at[LOG_DECAYS])

    def history(self, count: jax.Array) -> History:
        """Follows `fetch`. The deltas and keys may be used after `await_records`."""
        kda = len(self.refs.log_decays.shape) == 4
        total, ages = self._channel_ages(count) if kda else self._ages(count)
        return History(self.refs, count, gates.decay(total), ages)

    def await_records(self) -> None:
        copies.wait(self.refs.arrived.at[KEYS], 0)
        copies.wait(self.refs.arrived.at[DELTAS], 0)

    def write(self, entry: jax.Array, delta: jax.Array, key: jax.Array, log: jax.Array) -> None:
        deltas, keys, logs = self.entries
        store(deltas.at[entry], delta)
        store(logs.at[entry], log)
        pl.when(self.heads.leads(self.head))(lambda: store(keys.at[entry], key))

    def _ages(self, count: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = (self.refs.keys_smem.shape[0],) * 2
        entry = iota(shape[1], _PAIRS.per_column)
        logs = gather(self.entries[2], [entry], entry < count, _PAIRS.per_column)
        row, column = _PAIRS.indices(shape)
        later = jnp.where(column > row, _PAIRS.columns(logs, shape), 0.0)
        return jnp.sum(logs), jnp.sum(later, axis=1)

    def _channel_ages(self, count: jax.Array) -> tuple[jax.Array, None]:
        r = self.refs
        copies.wait(r.arrived.at[LOG_DECAYS], 0)

        def age(i: jax.Array, later: jax.Array) -> jax.Array:
            entry = r.ages_smem.at[count - 1 - i]
            log = load(entry)
            if self.heads.K < 128:
                sync()  # Two threads hold each channel, and both must read before one writes.
            store(entry, later)
            return later + log

        return pl.loop(0, count, init_carry=full((self.heads.K,), 0))(age), None
