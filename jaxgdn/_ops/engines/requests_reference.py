"""Rings that go with an engine's running requests. All but `decode` serve every layer at once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgdn._ops.indexing import is_live, read, take, targets, write
from jaxgdn._ops.layer.reference import fused_decode
from jaxgdn._ops.recurrent import ring_reference as rings
from jaxgdn._state.compressed import compress_rows
from pallas_kernels.engines.spec import RequestRing, RingOwners, Running
from pallas_kernels.spec import DRAFTS, LENGTH, ConvAndNorm, InPlace, Ring, Saves, Tokens


def decode(
    tokens: Tokens,
    around: ConvAndNorm,
    pool: InPlace,
    ring: Ring,
    slots: jax.Array,
    requests: jax.Array,
    conv_slots: jax.Array,
    **options: Any,
) -> tuple[jax.Array]:
    live = is_live(slots, pool) & is_live(conv_slots, around.conv_state)
    slots, conv_slots = (jnp.where(live, x, -1) for x in (slots, conv_slots))
    options |= {"kernel": functools.partial(rings.replay_decode, requests=requests)}
    return fused_decode(tokens, around, pool, ring, slots, None, None, conv_slots, **options)


class Keeper(NamedTuple):
    running: Running
    ring: Ring
    owners: RingOwners

    def slot_of(self, requests: jax.Array) -> jax.Array:
        return _entries(self.owners.slot_of, requests)

    def request_of(self, slots: jax.Array) -> jax.Array:
        return _entries(self.owners.request_of, slots)

    def rings(self, requests: jax.Array) -> jax.Array:
        return _in_layers(requests, self.owners.slot_of)

    def states(self, slots: jax.Array) -> jax.Array:
        return _in_layers(slots, self.owners.request_of)

    def each_layer(self, x: jax.Array) -> jax.Array:
        return jnp.tile(x, (self.owners.slot_of.shape[0], *[1] * (x.ndim - 1)))

    def attach(self, requests: jax.Array, slots: jax.Array) -> None:
        (pool, compressed), which = self.running, self.rings(requests)
        self._pair(requests, slots, slots, requests)
        rings.set_cursors(self.ring, which, dict.fromkeys((LENGTH, DRAFTS), 0 * which))
        if compressed is not None:
            write(compressed, which, compress_rows(read(pool, self.states(slots))))

    def release(self, requests: jax.Array, keep: bool) -> None:
        slots = self.slot_of(requests)
        if keep:
            self.store(requests, slots, 0 * slots)
        self._pair(requests, slots, *[jnp.full_like(slots, -1)] * 2)

    def save(self, slots: jax.Array, save_slots: jax.Array, later: jax.Array) -> None:
        wanted = is_live(slots, _copy(self.owners.request_of)) & (save_slots != slots)
        save_slots, requests = jnp.where(wanted, save_slots, -1), self.request_of(slots)
        self.release(self.request_of(save_slots), keep=False)
        self.store(requests, jnp.where(requests >= 0, save_slots, -1), later)

    def store(self, requests: jax.Array, slots: jax.Array, later: jax.Array) -> None:
        """`slots` get the requests' states, without their `later` records."""
        (pool, compressed), which = self.running, self.rings(requests)
        length = jnp.clip(rings.cursors_of(self.ring, which)[LENGTH], 0, self.ring.length)
        count = jnp.maximum(length - self.each_layer(later), jnp.minimum(length, 1))
        own = (pool, self.states(self.slot_of(requests)))
        checkpoints = own if compressed is None else (compressed, which)
        states = rings.current_state(*checkpoints, rings.pending(self.ring, which, count))
        write(pool, self.states(slots), states)

    def _pair(self, requests: jax.Array, slots: jax.Array, *entries: jax.Array) -> None:
        for table, index, new in zip(self.owners, (requests, slots), entries, strict=True):
            place = table.value.at[:, :, targets(_copy(table), index)]
            table.value = place.set(new, mode="drop")


def claim(
    running: Running, ring: RequestRing, owners: RingOwners, slots: jax.Array, requests: jax.Array
) -> tuple[jax.Array]:
    keeper = Keeper(running, ring, owners)
    live = is_live(requests, _copy(owners.slot_of)) & is_live(slots, _copy(owners.request_of))
    new = [jnp.where(live & (keeper.slot_of(requests) != slots), x, -1) for x in (requests, slots)]
    keeper.release(jnp.concatenate([new[0], keeper.request_of(new[1])]), keep=True)
    keeper.attach(*new)
    return (jnp.where(live, requests, -1),)


def settle(
    running: Running, ring: RequestRing, owners: RingOwners, slots: jax.Array, *, keep: bool
) -> tuple[()]:
    keeper = Keeper(running, ring, owners)
    keeper.release(keeper.request_of(slots), keep)
    return ()


def save(
    running: Running, ring: RequestRing, owners: RingOwners, slots: jax.Array, save_slots: jax.Array
) -> tuple[()]:
    Keeper(running, ring, owners).save(slots, save_slots, 0 * slots)
    return ()


def accept(
    running: Running,
    ring: RequestRing,
    owners: RingOwners,
    slots: jax.Array,
    last_drafts: jax.Array,
    parents: jax.Array | None,
    saves: Saves | None,
) -> tuple[()]:
    keeper = Keeper(running, ring, owners)
    most = keeper.ring.length if parents is None else parents.shape[1]
    drafts, lines = jnp.arange(most, dtype=jnp.int32), rings.ancestry(parents, len(slots), most)
    on_path = (lines & (drafts == last_drafts[:, None])[..., None]).any(axis=1)
    path = jnp.sort(jnp.where(on_path, drafts, most))

    which = keeper.rings(keeper.request_of(slots))
    sound = keeper.each_layer(last_drafts) < rings.cursors_of(keeper.ring, which)[DRAFTS]
    rings.keep_drafts(keeper.ring, which, keeper.each_layer(path))
    rings.spoil(keeper.ring, jnp.where(sound, -1, which))
    if saves:
        later = (on_path & (drafts > saves.save_at[:, None])).sum(axis=1, dtype=jnp.int32)
        keeper.save(slots, jnp.where(saves.save_at >= 0, saves.save_slots, -1), later)
    return ()


def _copy(table: InPlace) -> jax.Array:
    return table.value[0, 0]


def _entries(table: InPlace, index: jax.Array) -> jax.Array:
    return jnp.where(is_live(index, _copy(table)), take(_copy(table), index), -1)


def _in_layers(index: jax.Array, table: InPlace) -> jax.Array:
    """Where `index` into one layer's `table` is in each layer of a stacked array, or else -1."""
    layers, _, size = table.shape
    stacked = index + size * jnp.arange(layers, dtype=jnp.int32)[:, None]
    return jnp.where(is_live(index, _copy(table)), stacked, -1).ravel()
