"""Tiles of 16 bits that wait in global memory just as they lie in shared memory, swizzle and all.

Such an image moves in whole cache lines, and to consecutive banks. On Hopper the copy engine sends
it, so no thread waits for its stores.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, ptx_function, size_of
from pallas_kernels.mosaic.layouts import I32, THREADS, WARP, WARPS
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.tiles import TILE_TYPE, put
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.mosaic.windows import LAST_USE, publish


def send_images(values: Sequence[jax.Array], tiles: Ref, images: Ref) -> None:
    """Each warp takes its own rows of the `values` through `tiles`. `await_sent` frees those."""
    await_sent()
    for i, value in enumerate(values):
        put(tiles.at[i], value)
    if interpreting():
        images[...] = tiles[...]
        return
    publish()
    sync_warp()
    size = size_of(tiles.at[0])
    firsts, rows = range(0, size_of(tiles), size), size // WARPS
    ptx = f""".reg .b32 t, own, near, w<4>; .reg .b64 far; .reg .pred p; mov.b32 t, %tid.x;
        bfe.u32 own, t, 5, 2; mul.lo.s32 own, own, {rows}; and.b32 t, t, 31;"""
    ends = "mad.wide.s32 far, own, 1, $0; add.s32 near, own, $1;"
    if has("TMA"):
        ptx += f"shfl.sync.idx.b32 own, own, 0, 31, -1; {ends} elect.sync _|p, -1; @!p bra sent;"
        for x in firsts:
            ptx += f"cp.async.bulk.global.shared::cta.bulk_group [far + {x}], [near + {x}], {rows};"
        ptx += "cp.async.bulk.commit_group; sent:"
    else:
        ptx += f"mad.lo.s32 own, t, 16, own; {ends}"
        for x in (first + x for first in firsts for x in range(0, rows, 16 * WARP)):
            ptx += f"""ld.shared.v4.b32 {{w0, w1, w2, w3}}, [near + {x}];
                st.global.v4.b32 [far + {x}], {{w0, w1, w2, w3}};"""
    send = ptx_function(f"{{ {ptx} }}", "l,r,~{memory}", ref_type(writes=True), TILE_TYPE)
    send(images, tiles.at[0])


def await_sent() -> None:
    """No warp may exit while the copy engine still reads its rows."""
    if not interpreting() and has("TMA"):
        ptx_function("cp.async.bulk.wait_group.read 0;", "~{memory}")()
    sync_warp()


def fetch_image(image: Ref, tile: Ref, is_there: jax.Array) -> None:
    """As `Window.fetch`, for its last use. It gives zeros unless the image `is_there`."""
    if interpreting():
        tile[...] = jnp.where(is_there, image[...], 0)
        return
    ptx = f""".reg .b32 t, target; .reg .b64 far; mov.b32 t, %tid.x; and.b32 t, t, 127;
        mad.wide.s32 far, t, 16, $0; mad.lo.s32 target, t, 16, $1; {LAST_USE}"""
    for x in range(0, size_of(tile), 16 * THREADS):
        ptx += f"cp.async.cg.shared.global.L2::cache_hint [target+{x}], [far+{x}], 16, $2, policy;"
    run = ptx_function(f"{{ {ptx} }}", "l,r,r,~{memory}", ref_type(writes=False), TILE_TYPE, SCALAR)
    run(image, tile, jnp.where(is_there, 16, 0).astype(I32))
