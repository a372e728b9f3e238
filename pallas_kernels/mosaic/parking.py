"""Tiles that wait in global memory, in the order in which a warpgroup's threads hold them."""

import jax

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, gather, scatter
from pallas_kernels.mosaic.layouts import MMA
from pallas_kernels.mosaic.tiles import SQUARE, TILE

#: A tile lies as strips of 8 columns. A warp then moves whole cache lines.
PARKED = 8, TILE, 8


def park(ref: Ref, value: jax.Array) -> None:
    place = parked_at(*MMA.indices(SQUARE))
    scatter(ref, place, value, place[1] >= 0, MMA.layout)


def unpark(ref: Ref, rows: Index = TILE) -> jax.Array:
    """With zeros past the first `rows`."""
    place = parked_at(*MMA.indices(SQUARE))
    return gather(ref, place, place[1] < rows, MMA.layout)


def parked_at(rows: jax.Array, columns: jax.Array) -> list[jax.Array]:
    return [columns >> 3, rows, columns & 7]
