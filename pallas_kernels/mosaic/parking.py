"""Tiles that wait in global memory, in the order in which a warpgroup's threads hold them."""

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, Index, gather, ptx_function, scatter
from pallas_kernels.mosaic.layouts import I32, MMA
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE, TILE_TYPE
from pallas_kernels.mosaic.windows import LAST_USE

#: A tile lies as strips of 8 columns. A warp then moves whole cache lines.
PARKED = 8, TILE, 8


def park(ref: Ref, value: jax.Array) -> None:
    place = parked_at(*MMA.indices(SQUARE))
    scatter(ref, place, value, place[1] >= 0, MMA.layout)


def unpark(ref: Ref, rows: Index = TILE) -> jax.Array:
    """With zeros past the first `rows`."""
    place = parked_at(*MMA.indices(SQUARE))
    return gather(ref, place, place[1] < rows, MMA.layout)


def fetch_parked(ref: Ref, tile: Ref, is_there: jax.Array) -> None:
    """As `Window.fetch`, for the last use of 16 bits. It gives zeros unless the tile `is_there`."""
    if interpreting():
        tile[...] = unpark(ref, jnp.where(is_there, TILE, 0))
        return
    ptx = f""".reg .b32 t, x, target; .reg .b64 far; mov.b32 t, %tid.x; and.b32 t, t, 127;
        mad.wide.s32 far, t, 16, $0; shr.u32 target, t, 6; and.b32 x, t, 7; and.b32 t, t, 63;
        xor.b32 x, target, x; mad.lo.s32 x, t, 8, x; mad.lo.s32 target, x, 16, $1; {LAST_USE}"""
    for i in range(4):
        ptx += f"""xor.b32 x, target, {32 * i};
            cp.async.cg.shared.global.L2::cache_hint [x], [far + {2048 * i}], 16, $2, policy;"""
    run = ptx_function(f"{{ {ptx} }}", "l,r,r,~{memory}", ref_type(writes=False), TILE_TYPE, SCALAR)
    run(ref, tile, jnp.where(is_there, 16, 0).astype(I32))


def parked_at(rows: jax.Array, columns: jax.Array) -> list[jax.Array]:
    return [columns >> 3, rows, columns & 7]
