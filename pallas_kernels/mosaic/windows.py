"""The windows of global matrices that tiles are filled from and written to.

A window may be cut short, by the end of a sequence or of a head. What lies outside it reads as
zero and is never touched, so neither a neighbour's NaN nor the end of a buffer can matter.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic.compat import Ref, ref_type, store
from pallas_kernels.mosaic.intrinsics import (
    CACHE_LINE,
    SCALAR,
    Index,
    commit_smem,
    gather,
    prefetch_at,
    ptx_function,
    run_ptx,
    scatter,
)
from pallas_kernels.mosaic.layouts import I32, MMA, WARP, Tile, iota, load, per_thread
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE, TILE_TYPE, put
from pallas_kernels.mosaic.warps import sync_warp

#: Makes the cache `policy` of a copy to `target`. The shuffle hides that this address is a sum.
#: With a uniform term in it and a policy, CUDA 13's assembler emits an illegal instruction.
LAST_USE = """.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;
    shfl.sync.bfly.b32 target, target, 0, 31, -1;"""
#: Moves 16-bit rows in whole cache lines.
LINES = Tile.by_rows(lanes=8, vector=8)
#: The same, where each warp has the rows that it has in `MMA`.
OWN_LINES = Tile(
    plgpu.Layout.TILED(
        plgpu.Tiling(((64, 64), (16, 64), (4, 64), (8,))),
        warp_dims=(-7,),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )
)


def part(size: Index, start: Index) -> Index:
    """How much of an axis of `size` lies in the tile at `start`."""
    if isinstance(size, int) and isinstance(start, int):
        return min(size - start, TILE)
    return jnp.clip(size - start, 0, TILE)


class Window(NamedTuple):
    """`rows` by `columns` of a matrix, from `row` and `column` on.

    Columns come in 32s, or in as few as 8 where the matrix's width does.
    """

    matrix: Ref
    row: Index
    column: Index
    rows: Index = TILE
    columns: Index = TILE

    def read(self, tile: Tile = LINES, shape: tuple[int, int] = SQUARE) -> jax.Array:
        if self._is_whole and shape == SQUARE:
            return load(self._whole, tile.layout, self.matrix.dtype)
        return gather(*self._elements(tile, shape), tile.layout)

    def read_nearest(self, tile: Tile, shape: tuple[int, int] = SQUARE) -> jax.Array:
        """What lies outside repeats what is inside. The window must have a row and 32 columns.

        Under `read`'s mask the compiler may put a value's first use with its load, and wait there.
        """
        matrix, (row, column), inside = self._elements(tile, shape)
        top, left = (self.row, self.column) if interpreting() else (0, 0)
        if not isinstance(self.columns, int) or self.columns < shape[1]:
            column = jnp.where(column - left < self.columns, column, column - TILE // 2)
        row = jnp.minimum(row, top + self.rows - 1)
        return gather(matrix, [row, column], inside | True, tile.layout)

    def read_row(self, row: Index = 0) -> jax.Array:
        """As the columns of a tile. The window's width is static, and if that is 32 they repeat."""
        column = iota(TILE, MMA.per_column)
        place = [self.row + row, self.column + (column & (self.columns - 1))]
        return gather(self.matrix, place, column >= 0, MMA.per_column)

    def write(self, value: jax.Array, tile: Tile = LINES) -> None:
        if self._is_whole and value.shape == SQUARE:
            store(self._whole, value)
        elif interpreting():
            self._write_in_the_interpreter(value.astype(self.matrix.dtype))
        else:
            matrix, index, inside = self._elements(tile, value.shape)
            scatter(matrix, index, value, inside, tile.layout)

    def write_through(self, tile: Ref, value: jax.Array) -> None:
        """Writes float32 in `MMA` as 16 bits. Each warp takes its rows through a `tile`'s."""
        sync_warp()
        put(tile, narrow(value, self.matrix.dtype))
        self.send(tile)

    def send(self, tile: Ref) -> None:
        """Writes the bits that each warp has `put` in a tile."""
        if interpreting():
            self.write(lax.bitcast_convert_type(tile[...], self.matrix.dtype))
            return
        sync_warp()
        self.run_copy(_send_ptx, tile, TILE_TYPE, writes=True)

    def tile(self, number: Index) -> "Window":
        """One of those that lie side by side in a window of static width."""
        columns = part(self.columns, number * TILE) if self.columns % TILE else TILE
        return self._replace(column=self.column + number * TILE, columns=columns)

    def prefetch(self, widest: int | None = None, threads: int = WARP) -> None:
        """Starts moving a row for every two of the `threads` into the L2 cache.

        The window must have a row and a column. Unless its width is static, it is up to `widest`.
        """
        lane, lines = iota(threads), 2 * CACHE_LINE // self.matrix.dtype.itemsize
        row = self.row + jnp.minimum(lane >> 1, self.rows - 1)
        for first in range(0, widest or self.columns, lines):
            column = jnp.minimum(first + (lane & 1) * (lines - 1), self.columns - 1)
            prefetch_at(self.matrix, [row, self.column + column], per_thread(threads))

    def fetch(self, smem: Ref, last_use: bool = False) -> None:
        """Starts copying the bits to a tile. `await_fetches` follows.

        After their `last_use`, they are the first to leave the L2 cache.
        """
        if interpreting():
            smem[...] = lax.bitcast_convert_type(self.read(), smem.dtype)
            return
        self.run_copy(functools.partial(_fetch_ptx, last_use), smem, TILE_TYPE, writes=False)

    def run_copy(
        self, ptx: Callable[[int], str], smem: Ref, smem_type: Any, *more: Index, writes: bool
    ) -> None:
        """Runs `ptx(bytes from row to row)` on the matrix, `smem`, the four sizes and `more`."""
        scalars = [jnp.asarray(x, I32) for x in (*self[1:], *more)]

        @plgpu.inline_mgpu(arg_types=(ref_type(writes=writes), smem_type, [SCALAR] * len(scalars)))
        def run(_: Any, matrix: ir.Value, near: ir.Value, sizes: Any) -> None:
            stride = ir.MemRefType(matrix.type).get_strides_and_offset()[0][0]
            operands = [*map(mgpu.utils.memref_ptr, (matrix, near))]
            operands += [x.registers.item() for x in sizes]
            run_ptx(ptx(2 * stride), operands, "l,r," + "r," * len(sizes) + "~{memory}")

        run(self.matrix, smem, scalars)

    @property
    def _is_whole(self) -> bool:
        return all(isinstance(x, int) and x == TILE for x in (self.rows, self.columns))

    @property
    def _whole(self) -> Ref:
        return self.matrix.at[pl.ds(self.row, TILE), pl.ds(self.column, TILE)]

    def _elements(
        self, tile: Tile, shape: tuple[int, ...]
    ) -> tuple[Ref, list[jax.Array], jax.Array]:
        """A reference, the indices into it, and which of them are inside."""
        row, column = tile.indices(shape)
        inside = (row < self.rows) & (column < self.columns)
        if interpreting():
            return self.matrix, [self.row + row, self.column + column], inside
        # From the corner, all of a thread's addresses are one pointer plus constants.
        return self.matrix.at[pl.ds(self.row, 1), pl.ds(self.column, 1)], [row, column], inside

    def _write_in_the_interpreter(self, value: jax.Array) -> None:
        """`scatter` would count as a write of the whole matrix."""
        whole: jax.Array | bool = False
        never = isinstance(self.columns, int) and self.columns < TILE
        if value.shape == SQUARE and self.matrix.shape[0] >= TILE and not never:
            whole = (self.rows == TILE) & (self.columns == TILE)
            pl.when(whole)(lambda: store(self._whole, value))

        size = math.gcd(32, self.matrix.shape[1])

        @pl.loop(0, jnp.where(whole, 0, self.rows * (self.columns // size)))
        def _piece(i: jax.Array) -> None:
            row, nth = i % self.rows, i // self.rows
            piece = value.reshape(len(value), -1, size)[row, nth]
            self.matrix[self.row + row, pl.ds(self.column + size * nth, size)] = piece


def await_fetches() -> None:
    """Waits for this warpgroup's fetches, and shows them to the tensor cores. Includes a `sync`."""
    drain_fetches()
    commit_smem()


def end_group() -> None:
    """The fetches since the last call form a group."""
    if not interpreting():
        ptx_function("cp.async.commit_group;", "~{memory}")()


def await_groups(running: int) -> None:
    """As `await_fetches`, for all but the `running` groups that ended last."""
    if not interpreting():
        ptx_function(f"cp.async.wait_group {running};", "~{memory}")()
    commit_smem()


def drain_fetches() -> None:
    """Waits for this thread's fetches. No thread may exit while it has one in flight."""
    if not interpreting():
        ptx_function("cp.async.wait_all;", "~{memory}")()


def publish() -> None:
    """Shows the tensor cores all the shared memory that this thread can see."""
    if interpreting():
        commit_smem()
    elif has("wgmma"):
        ptx_function("fence.proxy.async.shared::cta;", "~{memory}")()


def _fetch_ptx(last_use: bool, stride: int) -> str:
    """From the matrix $0 to the tile $1, for the window $2 to $5. `stride` is in bytes.

    A thread moves the same 16 bytes of every 16th row, which the swizzle sends to the same place.
    """
    ptx = f"""
        .reg .b32 row, piece, t, size, target; .reg .b64 source, offset; .reg .pred some, p;
        mov.b32 t, %tid.x; bfe.u32 row, t, 3, 4; and.b32 piece, t, 7;
        xor.b32 t, row, piece; and.b32 t, t, 7;
        mad.lo.s32 target, row, 128, $1; mad.lo.s32 target, t, 16, target;
        shl.b32 piece, piece, 3; setp.lt.s32 some, piece, $5;
        add.s32 t, row, $2; cvt.s64.s32 offset, t; mad.lo.s64 source, offset, {stride}, $0;
        add.s32 t, piece, $3; mad.wide.s32 source, t, 2, source; sub.s32 t, $4, row;"""
    hint, policy = (".L2::cache_hint", ", policy") if last_use else ("", "")
    ptx += LAST_USE * last_use
    for row in range(0, TILE, 16):
        ptx += f"""
            setp.gt.and.s32 p, t, {row}, some; selp.b32 size, 16, 0, p;
            add.s64 offset, source, {row * stride};
            cp.async.cg.shared.global{hint} [target + {row * 128}], [offset], 16, size{policy};"""
    return f"{{ {ptx} }}"


def _send_ptx(stride: int) -> str:
    """The reverse, but a warp moves its own 16 rows, four at a time."""
    ptx = f"""
        .reg .b32 row, piece, t, near<2>, w<16>; .reg .b64 far; .reg .pred some, p;
        mov.b32 t, %tid.x; and.b32 piece, t, 7; bfe.u32 row, t, 3, 2; xor.b32 near0, row, piece;
        bfe.u32 t, t, 5, 2; mad.lo.s32 row, t, 16, row; mad.lo.s32 t, row, 8, near0;
        mad.lo.s32 near0, t, 16, $1; xor.b32 t, t, 4; mad.lo.s32 near1, t, 16, $1;
        shl.b32 piece, piece, 3; setp.lt.s32 some, piece, $5;
        add.s32 t, row, $2; mad.wide.s32 far, t, {stride}, $0;
        add.s32 t, piece, $3; mad.wide.s32 far, t, 2, far; sub.s32 t, $4, row;"""
    words = [f"{{w{i}, w{i + 1}, w{i + 2}, w{i + 3}}}" for i in range(0, 16, 4)]
    for i, x in enumerate(words):
        ptx += f"ld.shared.v4.b32 {x}, [near{i % 2} + {512 * i}];"
    for i, x in enumerate(words):
        ptx += f"""setp.gt.and.s32 p, t, {4 * i}, some;
            @p st.global.v4.b32 [far + {4 * i * stride}], {x};"""
    return f"{{ {ptx} }}"
