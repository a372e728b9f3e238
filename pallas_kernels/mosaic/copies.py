"""Asynchronous copies between a window of a global array and shared memory.

Pallas's own copies take only dense arrays. A torch pool has a stride of its own, so on the GPU
these functions describe the window to the copy engine (TMA) themselves, or else have the threads
copy it. The interpreter gets Pallas's copies and barriers, and checks those for races.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, memref, nvvm

from pallas_kernels.mosaic import thread_copies
from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import (
    SCALAR,
    Index,
    one_thread,
    ptx_function,
    run_ptx,
    size_of,
    sync,
)
from pallas_kernels.mosaic.layouts import I32, THREADS, swizzle_transforms, widest_swizzle
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.thread_copies import Run
from pallas_kernels.mosaic.warps import on_warps

_REF = ref_type(writes=True)
_pointer = mgpu.utils.memref_ptr
#: Each is an offset in bytes, and dense shared memory. Offsets and sizes are multiples of 16.
Pieces = Sequence[tuple[int, Ref]]


@dataclasses.dataclass(frozen=True)
class Barriers:
    """`count` barriers, each passed by a number of `copies`, or of `warpgroups` that `arrive`."""

    count: int = 1
    copies: int = 0
    warpgroups: int = 0
    #: Of those that `warp_arrives`. To the interpreter a warpgroup is one warp.
    warps: Any = 0

    def scratch(self) -> Any:
        if interpreting():
            arrivals = self.copies + self.warpgroups + self.warps
            return plgpu.Barrier(num_arrivals=arrivals, num_barriers=self.count)
        return plgpu.SMEM((self.count, 2), I32)

    def initialize(self, ref: Ref, again: bool = False) -> None:
        """Every thread of the block calls this before any use, or `again` after the last."""
        engine = has("TMA")
        arrivals = self.copies * (1 if engine else THREADS) + THREADS * self.warpgroups + self.warps

        def initialize(_: Any, words: ir.Value, count: Any) -> None:
            first, i32 = _pointer(words), ir.IntegerType.get_signless(32)
            with one_thread():
                for i in range(self.count):
                    barrier = mgpu.utils.getelementptr(first, [2 * i], i32)
                    if again:
                        run_ptx("mbarrier.inval.shared.b64 [$0];", [barrier], "r,~{memory}")
                    nvvm.mbarrier_init(barrier, count.registers.item())
            if engine:
                nvvm.fence_mbarrier_init()
            gpu.barrier()

        if not interpreting():
            plgpu.inline_mgpu(arg_types=(_REF, SCALAR))(initialize)(ref, jnp.asarray(arrivals, I32))


def wait(barrier: Ref, passed: Index) -> None:
    """Waits for `barrier` to be passed once more than the `passed` times already waited for."""
    if interpreting():
        plgpu.barrier_wait(barrier)
        return
    sleeps = has("TMA")

    @plgpu.inline_mgpu(arg_types=(_REF, SCALAR))
    def spin(_: Any, words: ir.Value, parity: Any) -> None:
        if sleeps:
            bit = arith.trunci(ir.IntegerType.get_signless(1), parity.registers.item())
            _barrier(words).wait_parity(bit)
            return
        ptx = """{
            .reg .b32 bit; .reg .pred p; and.b32 bit, $1, 1;
            again: mbarrier.test_wait.parity.shared.b64 p, [$0], bit; @p bra passed;
            nanosleep.u32 20; bra again;
            passed: bar.warp.sync -1;
        }"""
        run_ptx(ptx, [_pointer(words), parity.registers.item()], "r,r,~{memory}")

    spin(barrier, jnp.asarray(passed, I32))


def is_passed(barrier: Ref, passed: Index) -> jax.Array:
    """Whether `wait` would return at once, and so is not needed. The interpreter cannot tell."""
    ptx = """{
        .reg .b32 bit; .reg .pred p; and.b32 bit, $2, 1;
        mbarrier.test_wait.parity.shared.b64 p, [$1], bit; selp.b32 $0, 1, 0, p;
    }"""
    return (
        ptx_function(ptx, "=r,r,r,~{memory}", _REF, SCALAR)(barrier, jnp.asarray(passed, I32)) != 0
    )


def arrive(barrier: Ref) -> None:
    if interpreting():
        plgpu.barrier_arrive(barrier)
    else:
        plgpu.inline_mgpu(arg_types=(_REF,))(lambda _, words: _barrier(words).arrive())(barrier)


def warp_arrives(barrier: Ref) -> None:
    """Whoever waits for `barrier` sees what all the lanes of this warp did before."""
    if interpreting():
        plgpu.barrier_arrive(barrier)
        return
    one = "elect.sync _|p, -1;" if has("TMA") else "mov.b32 t, %laneid; setp.eq.u32 p, t, 0;"
    ptx = f"""{{
        .reg .b32 t; .reg .pred p; bar.warp.sync -1; {one} @p mbarrier.arrive.shared.b64 _, [$0];
    }}"""
    ptx_function(ptx, "r,~{memory}", _REF)(barrier)


def stand_in(barrier: Ref) -> None:
    """On a GPU, one warp arrives for the four of a warpgroup that has nothing to hand over."""
    ptx = """{
        .reg .b32 t; .reg .pred p; mov.b32 t, %laneid; setp.lt.u32 p, t, 4;
        @p mbarrier.arrive.shared.b64 _, [$0];
    }"""
    ptx_function(ptx, "r,~{memory}", _REF)(barrier)


def start_in(copies: Callable[[], None]) -> None:
    """Every copy in is made within this. With TMA, only a thread of the first warp runs it."""
    if interpreting() or not has("TMA"):
        copies()
        return
    ptx = "{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }"
    on_warps(0)(lambda: pl.when(ptx_function(ptx, "=r")() != 0)(copies))


def copy_in(source: Ref, corner: Sequence[Index], smem: Ref, barrier: Ref) -> None:
    """Fills the swizzled matrix `smem` from the last two axes of `source`, starting at `corner`.

    The window must be whole rows of a dense matrix.
    """
    if interpreting():
        plgpu.copy_gmem_to_smem(_window(source, corner, smem), smem, barrier)
    elif has("TMA"):
        _copy(source, corner, smem, barrier)
    else:
        _by_threads(_window(source, corner, smem), [(0, smem)], barrier, swizzled=True)


def copy_rows_in(source: Ref, count: jax.Array, smem: Ref, barrier: Ref) -> None:
    """Copies the first `count` rows of a dense matrix, and reads nothing of the rest."""
    if interpreting():

        @pl.loop(0, count)
        def _row(i: jax.Array) -> None:
            smem[i] = source[i]

        plgpu.barrier_arrive(barrier)
        return
    size = count * size_of(source.at[0])
    if not has("TMA"):
        _by_threads(source, [(0, smem.at[: source.shape[0]])], barrier, limit=size)
        return
    ptx = """{
        .reg .pred some;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [$3], $2;
        setp.ne.u32 some, $2, 0;
        @some cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];
    }"""  # noqa: E501
    types = _REF, ref_type(writes=False), SCALAR, _REF
    ptx_function(ptx, "r,l,r,r", *types)(smem, source, size, barrier)


def copy_bytes_in(source: Ref, pieces: Pieces, barrier: Ref) -> None:
    """Fills each piece with the bytes at its offset in `source`. They pass `barrier` once."""
    if interpreting():
        for offset, smem in pieces:
            raw = source[...].ravel()[offset : offset + size_of(smem)]
            raw = raw if smem.dtype == raw.dtype else raw.reshape(math.prod(smem.shape), -1)
            smem[...] = lax.bitcast_convert_type(raw, smem.dtype).reshape(smem.shape)
        plgpu.barrier_arrive(barrier)
        return
    if not has("TMA"):
        _by_threads(source, pieces, barrier)
        return
    refs, total = [barrier, *(smem for _, smem in pieces)], sum(size_of(x) for _, x in pieces)
    ptx = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {total};"
    for i, (offset, smem) in enumerate(pieces, 2):
        ptx += f"""cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
            [${i}], [$0 + {offset}], {size_of(smem)}, [$1];"""
    _move_bytes(ptx, source, refs, out=False)


def copy_bytes_out(pieces: Pieces, target: Ref) -> None:
    """The reverse, after `commit_smem`. `await_copies_out` frees the pieces again."""
    if interpreting():
        raw = target[...].ravel()
        for offset, smem in pieces:
            piece = lax.bitcast_convert_type(smem[...], raw.dtype).ravel()
            raw = lax.dynamic_update_slice(raw, piece, [offset])
        target[...] = raw.reshape(target.shape)
        return
    if not has("TMA"):
        _by_threads(target, pieces, None)
        return
    ptx = "".join(
        f"cp.async.bulk.global.shared::cta.bulk_group [$0 + {offset}], [${i}], {size_of(smem)};"
        for i, (offset, smem) in enumerate(pieces, 1)
    )
    _move_bytes(f"{ptx} cp.async.bulk.commit_group;", target, [x for _, x in pieces], out=True)


def copy_out(smem: Ref, target: Ref, corner: Sequence[Index]) -> None:
    """From swizzled `smem`, after `commit_smem`. `await_copies_out` frees it again."""
    if interpreting():
        plgpu.copy_smem_to_gmem(smem, _window(target, corner, smem))
    elif has("TMA"):
        _copy(target, corner, smem, None)
    else:
        _by_threads(_window(target, corner, smem), [(0, smem)], None, swizzled=True)


def await_copies_out() -> None:
    """Waits until the copies have read their source. Includes a `sync`."""
    # The interpreter takes a copy that is still writing when its kernel ends for a fault.
    if interpreting() or has("TMA"):
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpreting())
    else:
        sync()


def _by_threads(
    array: Ref, pieces: Pieces, barrier: Ref, *, swizzled: bool = False, limit: Any = None
) -> None:
    """Into the pieces, or out of them if `barrier` is None."""
    refs, swizzle, kind = [smem for _, smem in pieces], None, _REF
    if swizzled:
        [(_, columns)], dtype = (x.shape for x in refs), refs[0].dtype
        swizzle = columns * jnp.dtype(dtype).itemsize, widest_swizzle(columns, dtype)
        kind = plgpu.RefType(swizzle_transforms(dtype, swizzle[1]))
    barriers, limits = ([] if x is None else [x] for x in (barrier, limit))
    types = [kind] * len(refs), [_REF] * len(barriers), [SCALAR] * len(limits)

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=not barriers), *types))
    def copy(_: Any, memory: ir.Value, memrefs: Any, words: Any, ends: Any) -> None:
        end = ends[0].registers.item() if ends else None
        for (offset, ref), smem in zip(pieces, memrefs, strict=True):
            run = Run(memory, smem, size_of(ref), offset, swizzle, end)
            thread_copies.fetch(run) if words else thread_copies.send(run)
        if words:
            thread_copies.arrive_when_fetched(words[0])

    copy(array, refs, barriers, limits)


def _move_bytes(ptx: str, array: Ref, smem: Sequence[Ref], out: bool) -> None:
    constraints = "l," + "r," * len(smem) + "~{memory}"
    types, among = (ref_type(writes=out), *[_REF] * len(smem)), mgpu.ThreadSubset.BLOCK
    ptx_function(f"{{ {ptx} }}", constraints, *types, among=among if out else None)(array, *smem)


def _window(ref: Ref, corner: Sequence[Index], smem: Ref) -> Ref:
    *leading, row, column = corner
    return ref.at[*leading, pl.ds(row, smem.shape[0]), pl.ds(column, smem.shape[1])]


@dataclasses.dataclass(frozen=True)
class _Box(mgpu.MemRefTransform):
    """Replaces a buffer's geometry with the one the copy engine is to see."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    corner: tuple[ir.Value, ...] = dataclasses.field(compare=False)

    def apply(self, ref: ir.Value) -> ir.Value:
        layout = ir.StridedLayoutAttr.get(self.offset, list(self.strides))
        result = ir.MemRefType.get(self.sizes, ir.MemRefType(ref.type).element_type, layout)
        return memref.reinterpret_cast(
            result, ref, [], [], [], [self.offset], self.sizes, self.strides
        )

    def transform_index(self, idx: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
        return self.corner

    def transform_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.box

    def transform_gmem_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.sizes

    def transform_strides(self, strides: Sequence[int]) -> tuple[int, ...]:
        return self.strides


def _copy(array: Ref, corner: Sequence[Index], smem: Ref, barrier: Ref) -> None:
    """Into `smem`, or out of it if `barrier` is None."""
    (rows, columns), itemsize = smem.shape, jnp.dtype(smem.dtype).itemsize
    width = widest_swizzle(columns, smem.dtype)
    tile_rows, tile_columns = 8, width // itemsize

    # Axes between the first and the last two are dense, so they count as more rows.
    *leading, row, column = (jnp.asarray(x, I32) for x in corner)
    height = array.shape[-2]
    for index, size in reversed(list(zip(leading, array.shape, strict=False))[1:]):
        row, height = row + index * height, height * size
    first = leading[0] if leading else jnp.int32(0)
    coordinates = [first, jnp.int32(0), jnp.int32(column // tile_columns), row, jnp.int32(0)]

    smem_type = plgpu.RefType(swizzle_transforms(smem.dtype, width))
    barriers = [] if barrier is None else [barrier]
    gmem_type = ref_type(writes=barrier is None)
    types = gmem_type, gmem_type, smem_type, [SCALAR] * 5, [_REF] * len(barriers)

    @plgpu.inline_mgpu(arg_types=types)
    def copy(
        ctx: Any, root: ir.Value, view: ir.Value, tiles: ir.Value, at: Any, words: Any
    ) -> None:
        strides, offset = ir.MemRefType(view.type).get_strides_and_offset()
        # Tiles of rows and rows within a tile are two axes over the same memory. The whole row
        # number goes in the second, so a window may start on any row.
        box = _Box(
            offset,
            sizes=(
                array.shape[0] if leading else 1,
                rows // tile_rows,
                array.shape[-1] // tile_columns,
                height,
                tile_columns,
            ),
            strides=(strides[0], tile_rows * strides[-2], tile_columns, strides[-2], 1),
            box=(1, rows // tile_rows, columns // tile_columns, tile_rows, tile_columns),
            corner=tuple(arith.index_cast(ir.IndexType.get(), x.registers.item()) for x in at),
        )
        tiles = mgpu.memref_reshape(tiles, box.box)
        ends: dict[str, Any] = {"src_ref": tiles, "dst_ref": root}
        if words:
            ends = {"src_ref": root, "dst_ref": tiles, "barrier": _barrier(words[0])}
            ends["predicate"] = None
        ctx.async_copy(**ends, gmem_transform=box, swizzle=width)

    copy(getattr(array, "ref", array), array, smem, coordinates, barriers)


def _barrier(words: ir.Value) -> Any:
    zero = mgpu.c(0, ir.IntegerType.get_signless(32))
    return mgpu.BarrierRef(_pointer(words), zero, None, 1)  # type: ignore[arg-type]
