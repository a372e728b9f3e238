"""The commit of rings that go with an engine's running requests, in all layers at once."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.engines.keepers import Keeper, entry, launch_keepers, save_state
from pallas_kernels.engines.spec import RequestRing, RingOwners, Running
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import launch, unravel
from pallas_kernels.mosaic.layouts import I32
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.ring.commit import CURSOR, keep_drafts, spoil
from pallas_kernels.spec import DRAFTS, Array, Ring, Saves

#: The most blocks that commit a row in a layer.
PARTS = 4


def accept(
    running: Running,
    ring: RequestRing,
    owners: RingOwners,
    slots: Array,
    last_drafts: Array,
    parents: Array | None,
    saves: Saves | None,
) -> tuple[()]:
    H, group = ring.keys.shape[1], ring.deltas.shape[1] // ring.keys.shape[1]
    layers, _, requests = owners.slot_of.shape
    grid = slots.shape[0], layers, math.gcd(H, PARTS)

    def commit(block: jax.Array, ring: Ring, owners: RingOwners, cursor: Ref, *refs: Any) -> None:
        accepted, slots, last_drafts, parents = refs
        row, layer, part = unravel(block, grid)
        await_inputs()
        slot_of, request_of = (x.at[0, 0] for x in owners)
        request, owned = entry(request_of, slots[row]), (part * (H // grid[2]), H // grid[2])

        @pl.when(is_live(request, slot_of))
        def _live() -> None:
            which, last = layer * requests + request, last_drafts[row]
            _write_path(accepted, last, None if parents is None else parents.at[row])
            keep_drafts(ring, which, *owned, accepted, 0, cursor)
            spoiled = last >= cursor[DRAFTS]
            pl.when(spoiled)(lambda: spoil(ring, which, *(x * group for x in owned)))

    def save(k: Keeper, row: jax.Array, slots: Ref, lasts: Ref, parents: Ref, saves: Saves) -> None:
        draft, target = (x[row] for x in saves)

        def later() -> Any:
            if parents is None:
                return jnp.maximum(lasts[row] - draft, 0)
            on_path = _on_path(lasts[row], parents.at[row])
            return sum((on & (t > draft)).astype(I32) for t, on in on_path.items())

        save_state(k, slots[row], jnp.where(draft >= 0, target, -1), later)

    accepted = plgpu.SMEM((1,) if parents is None else (1, parents.shape[1] + 1), I32)
    rows = slots, last_drafts, parents
    launch(commit, ring, owners, CURSOR, accepted, *rows, name="accept", blocks=math.prod(grid))
    if saves is not None:
        launch_keepers(save, running, ring, owners, *rows, saves, name="save_draft")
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
