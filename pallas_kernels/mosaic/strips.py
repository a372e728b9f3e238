"""Matrices of 16 rows in shared memory, which one warp fills, reads and empties."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from pallas_kernels.mosaic.blocks import ROWS, STRIP
from pallas_kernels.mosaic.compat import Layout, Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, Index, ptx_function, run_ptx, vector_ptx
from pallas_kernels.mosaic.layouts import F32, I32, MMA
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.registers import from_words, words_of
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.mosaic.windows import Window

#: From lane `t`, the `row` and the byte `x` that it names in a block. That is a row of an 8 x 8
#: quarter, with the second quarter below the first or beside it, or its own word of the first.
DOWN = "and.b32 row, t, 15; and.b32 x, t, 16;"
ACROSS = """and.b32 row, t, 7; bfe.u32 x, t, 4, 1; mad.lo.s32 row, x, 8, row;
    and.b32 x, t, 8; shl.b32 x, x, 1;"""
WORDS = "bfe.u32 row, t, 2, 3; and.b32 x, t, 3; shl.b32 x, x, 2;"
_SWIZZLE = "mad.lo.s32 own, row, 128, x; and.b32 x, row, 7; shl.b32 x, x, 4; xor.b32 own, own, x;"
_NARROW_SWIZZLE = """mad.lo.s32 own, row, 32, x; and.b32 x, row, 4; shl.b32 x, x, 2;
    xor.b32 own, own, x;"""
_SMEM = ref_type(writes=True)
#: See `band_place`.
Place = tuple[jax.Array, jax.Array]


class Strip(NamedTuple):
    """16 rows, from `row` on, of a 16-bit matrix in shared memory.

    That lies as wgmma wants it, in swizzled tiles of 64 columns, so nothing else may index it.
    A matrix of 16 columns has a narrower swizzle, and can neither `fetch` nor `send`.
    Columns are given in multiples of the width that is moved, which is at most 64.
    """

    matrix: Ref
    row: int = 0

    @property
    def row_bytes(self) -> int:
        """Of a tile."""
        return 2 * min(self.matrix.shape[1], TILE)

    def get(self, column: Index, width: int, dtype: DTypeLike) -> jax.Array:
        """The bits of [16, width] as `dtype`."""
        return self._get(column, (ROWS, width), dtype, STRIP.layout, transposed=False)

    def get_right(self, column: Index, width: int, dtype: DTypeLike) -> jax.Array:
        """The same, into the registers in which a product wants its right operand."""
        return self._get(column, (ROWS, width), dtype, STRIP.layout, transposed=False, right=True)

    def get_transposed(self, column: Index, width: int, dtype: DTypeLike) -> jax.Array:
        return self._get(column, (width, ROWS), dtype, STRIP.layout, transposed=True)

    def get_band(self, place: Place, dtype: DTypeLike) -> jax.Array:
        """For a warpgroup: the transpose of 64 columns, of which each warp reads its own 16."""
        return self._get(place[0], (TILE, ROWS), dtype, MMA.layout, transposed=True)

    def put(self, column: Index, value: jax.Array) -> None:
        """The reverse of `get`. float32 is rounded, and the rest keeps its bits."""
        self._put(column, value, STRIP.layout)

    def put_band(self, place: Place, value: jax.Array) -> None:
        self._put(place[1], value, MMA.layout)

    def fetch(self, window: Window, tiles: Index | None = None) -> None:
        """Starts copying bits, with zeros beyond the window. It may fill only the first `tiles`."""
        if interpreting():
            bits = window.read(STRIP, (ROWS, self.matrix.shape[1]))
            self._part(0, bits.shape[1])[...] = lax.bitcast_convert_type(bits, self.matrix.dtype)
            return
        move = "not.pred p, p; cp.async.cg.shared.global [{near}], [{far}], 16, p;"
        self._copy(window, tiles, move, writes=False)

    def send(self, window: Window, tiles: Index) -> None:
        """The reverse of `fetch`. When it returns, this warp may fetch into the strip again."""
        if interpreting():
            whole = self._part(0, self.matrix.shape[1])
            pl.when(tiles > 0)(lambda: window.write(whole[...], STRIP))
            return
        words = "{{w0, w1, w2, w3}}"
        move = f"ld.shared.v4.b32 {words}, [{{near}}]; @p st.global.v4.b32 [{{far}}], {words};"
        self._copy(window, tiles, move, writes=True)

    def _part(self, column: Index, width: int) -> Ref:
        return self.matrix.at[pl.ds(self.row, ROWS), pl.ds(column, width)]

    def _get(
        self,
        column: Index,
        shape: tuple[int, int],
        dtype: DTypeLike,
        layout: Layout,
        transposed: bool,
        right: bool = False,
    ) -> jax.Array:
        if interpreting():
            bits = self._part(column, max(shape))[...]
            return lax.bitcast_convert_type(bits.T if transposed else bits, dtype)
        result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=layout)
        blocks = 1 if layout is MMA.layout else max(shape) // ROWS
        ptx = self._address_ptx(4 * blocks, layout, ACROSS if right else DOWN)
        for i, words in enumerate(_block_words(blocks, transposed or right)):
            ptx += f"""xor.b32 x, own, {32 * i}; add.s32 x, x, tile;
                ldmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.shared.b16 {words}, [x];"""

        @plgpu.inline_mgpu(arg_types=(_SMEM, SCALAR), return_type=result)
        def run(_: Any, memref: ir.Value, first: Any) -> Any:
            operands = [mgpu.utils.memref_ptr(memref), first.registers.item()]
            constraints = "=r," * 4 * blocks + "r,r,~{memory}"
            return from_words([*run_ptx(f"{{ {ptx} }}", operands, constraints)], result)

        return run(self.matrix, jnp.asarray(column, I32))

    def _put(self, column: Index, value: jax.Array, layout: Layout) -> None:
        value = narrow(value, self.matrix.dtype) if value.dtype == F32 else value
        transposed = layout is MMA.layout
        if interpreting():
            bits = lax.bitcast_convert_type(value.T if transposed else value, self.matrix.dtype)
            self._part(column, bits.shape[1])[...] = bits
            return
        blocks = value.shape[1] // ROWS
        ptx = self._address_ptx(4 * blocks, layout, DOWN if has("wgmma") else WORDS)
        for i, words in enumerate(_block_words(blocks, transposed)):
            if has("wgmma"):
                ptx += f"""xor.b32 x, own, {32 * i}; add.s32 x, x, tile;
                    stmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.shared.b16 [x], {words};"""
                continue
            for j, word in enumerate(words.strip("{}").split(", ")):
                move = "movmatrix.sync.aligned.m8n8.trans.b16" if transposed else "mov.b32"
                ptx += f"""{move} t, {word}; xor.b32 x, own, {32 * i + 16 * (j // 2)};
                    add.s32 x, x, tile; st.shared.b32 [x + {8 * self.row_bytes * (j % 2)}], t;"""

        @plgpu.inline_mgpu(arg_types=(_SMEM, SCALAR, layout))
        def run(_: Any, memref: ir.Value, first: Any, array: Any) -> None:
            operands = [*words_of(array), mgpu.utils.memref_ptr(memref), first.registers.item()]
            run_ptx(f"{{ {ptx} }}", operands, "r," * len(operands) + "~{memory}")

        run(self.matrix, jnp.asarray(column, I32), value)

    def _address_ptx(self, operand: int, layout: Layout, place: str) -> str:
        """Sets the `tile`'s address, and this lane's `own` offset in it for the first block."""
        matrix, column = f"${operand}", f"${operand + 1}"
        if layout is MMA.layout:
            return f".reg .b32 t, x, own, tile; mov.b32 own, {column}; mov.b32 tile, {matrix};"
        ptx = ".reg .b32 t, x, row, own, tile; mov.b32 t, %tid.x;"
        if self.matrix.shape[1] == ROWS:
            return f"{ptx} add.s32 tile, {matrix}, {32 * self.row}; {place} {_NARROW_SWIZZLE}"
        ptx += f"""shr.u32 x, {column}, 6; add.s32 tile, {matrix}, {128 * self.row};
            mad.lo.s32 tile, x, {128 * self.matrix.shape[0]}, tile;"""
        ptx += place + _SWIZZLE
        return f"{ptx} and.b32 x, {column}, 63; shl.b32 x, x, 1; xor.b32 own, own, x;"

    def _copy(self, window: Window, tiles: Index | None, move: str, writes: bool) -> None:
        """Runs `move` on each of a lane's pieces of 16 bytes. `p` says if one is in the window."""
        height, width = self.matrix.shape

        def ptx(stride: int) -> str:
            code = f""".reg .b32 t, row, piece, near<2>, w<4>; .reg .b64 far; .reg .pred some, p;
                mov.b32 t, %tid.x; bfe.u32 row, t, 3, 2; and.b32 piece, t, 7;
                xor.b32 t, row, piece; mad.lo.s32 t, row, 8, t; mad.lo.s32 near0, t, 16, $1;
                xor.b32 t, t, 4; mad.lo.s32 near1, t, 16, $1; shl.b32 piece, piece, 3;
                add.s32 t, row, $2; mad.wide.s32 far, t, {stride}, $0;
                add.s32 t, piece, $3; mad.wide.s32 far, t, 2, far;
                sub.s32 row, $4, row; sub.s32 piece, $5, piece;"""
            for column in range(0, width, TILE):
                if tiles is not None:
                    code += f"setp.le.s32 p, $6, {column // TILE}; @p bra.uni done;"
                code += f"setp.gt.s32 some, piece, {column};"
                if isinstance(window.columns, int) and column + TILE <= window.columns:
                    code += "setp.eq.s32 some, 0, 0;"
                for i, row in enumerate(range(0, ROWS, 4)):
                    near = f"near{i % 2} + {2 * column * height + 128 * (self.row + row)}"
                    code += f"setp.gt.and.s32 p, row, {row}, some;"
                    code += move.format(near=near, far=f"far + {row * stride + 2 * column}")
            return f"{{ {code} done: }}"

        window.run_copy(ptx, self.matrix, _SMEM, 0 if tiles is None else tiles, writes=writes)


def band_place(band: Index) -> Place:
    """Where this thread gets and puts its share of a `band` of 64 columns, in a matrix of 16 rows.

    A loop keeps them in registers, where it would otherwise work them out anew.
    """
    if interpreting():
        return (jnp.asarray(band * TILE),) * 2

    def place(lane: str) -> jax.Array:
        ptx = f"""{{ .reg .b32 t, x, row, own; mov.b32 t, %tid.x; {lane} {_SWIZZLE}
            and.b32 x, t, 96; xor.b32 own, own, x; mad.lo.s32 own, $1, {2 * ROWS * TILE}, own;
            shfl.sync.bfly.b32 $0, own, 0, 31, -1; }}"""
        return ptx_function(ptx, "=r,r", SCALAR)(jnp.asarray(band, I32))

    return (down := place(DOWN)), down if has("wgmma") else place(WORDS)


def _block_words(blocks: int, transposed: bool) -> Iterator[str]:
    """Each block's operands, in the order in which its quarters lie in memory."""
    order = (0, 2, 1, 3) if transposed else range(4)
    return (vector_ptx(4 * i + j for j in order) for i in range(blocks))
