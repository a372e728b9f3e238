"""Rings that go with an engine's running requests, in all layers at once."""

import jax
import jax.numpy as jnp

from jaxgdn._ops.indexing import is_live, take, write
from jaxgdn._ops.recurrent import ring_reference as rings
from pallas_kernels.engines.spec import RequestRing, RingOwners
from pallas_kernels.spec import LENGTH, InPlace, Ring, Saves


def accept(
    pool: InPlace,
    given: RequestRing,
    owners: RingOwners,
    slots: jax.Array,
    requests: jax.Array,
    last_drafts: jax.Array,
    parents: jax.Array | None,
    saves: Saves | None,
) -> tuple[()]:
    ring, (slot_of, request_of) = Ring(*given), owners
    live, layers = is_live(slots, request_of) & is_live(requests, slot_of), _layers(pool, owners)
    most = ring.length if parents is None else parents.shape[1]
    drafts, lines = jnp.arange(most, dtype=jnp.int32), rings.ancestry(parents, len(slots), most)
    on_path = (lines & (drafts == last_drafts[:, None])[..., None]).any(axis=1)
    path = jnp.sort(jnp.where(on_path, drafts, most))

    which = _in_layers(requests, live, slot_of, layers)
    old, verified, _ = rings.cursors_of(ring, which)
    sound = jnp.tile(last_drafts, layers) < verified
    rings.keep_drafts(ring, which, jnp.tile(path, (layers, 1)))
    rings.spoil(ring, jnp.where(sound, -1, which))
    write(slot_of, requests, slots, live)
    write(request_of, slots, requests, live)
    if saves:
        saving = live & (saves.save_at >= 0) & is_live(saves.save_slots, request_of)
        kept = (on_path & (drafts <= saves.save_at[:, None])).sum(axis=1, dtype=jnp.int32)
        count = jnp.minimum(old + jnp.tile(kept, layers), rings.cursors_of(ring, which)[LENGTH])
        count = jnp.where(sound, count, 1)
        sources, targets = (_in_layers(x, saving, request_of, layers) for x in (slots, saves[1]))
        write(pool, targets, rings.current_state(pool, sources, rings.pending(ring, which, count)))
        write(request_of, saves.save_slots, jnp.int32(-1), saving)
    return ()


def settle(
    pool: InPlace,
    given: RequestRing,
    owners: RingOwners,
    slots: jax.Array,
    requests: jax.Array | None,
) -> tuple[()]:
    ring, (slot_of, request_of), layers = Ring(*given), owners, _layers(pool, owners)
    request = _entry(request_of, slots) if requests is None else requests
    owner = _entry(slot_of, request)
    follows = (_entry(request_of, owner) == request) & is_live(request, slot_of)
    is_ours = follows & (owner == slots)
    empties = (is_ours if requests is None else ~is_ours) & is_live(slots, request_of)

    which = _in_layers(request, empties, slot_of, layers)
    count = rings.cursors_of(ring, which)[LENGTH]
    states = _in_layers(owner, empties & follows, request_of, layers)
    records = rings.pending(ring, which, count)
    write(pool, states, rings.current_state(pool, states, records), count > 0)
    rings.set_cursors(ring, which, {LENGTH: 0 * count})
    return ()


def _layers(pool: InPlace, owners: RingOwners) -> int:
    return pool.shape[0] // owners.request_of.shape[0]


def _entry(table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.where(is_live(index, table), take(table, index), -1)


def _in_layers(index: jax.Array, live: jax.Array, table: jax.Array, layers: int) -> jax.Array:
    """Where `index` into one layer's `table` is in each layer of a stacked array, or else -1."""
    stacked = index + table.shape[0] * jnp.arange(layers, dtype=jnp.int32)[:, None]
    return jnp.where(live & is_live(index, table), stacked, -1).ravel()
