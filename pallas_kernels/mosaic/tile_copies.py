"""Has Hopper's copy engine fetch tiles of dense 16-bit matrices, with zeros beyond their edges.

Pallas's own copies need a matrix of whole tiles, which must be known when the kernel is built.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, ref_type, tile_descriptor
from pallas_kernels.mosaic.intrinsics import SCALAR, Index, gather, one_thread, run_ptx, size_of
from pallas_kernels.mosaic.layouts import I32
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import type_of


class Source(NamedTuple):
    """The corner of a tile in `matrices[which]`. Their widths are multiples of 8."""

    matrices: Sequence[Ref]
    which: Index
    row: Index
    column: Index


def fetch_tiles(pairs: Sequence[tuple[Source, Ref]], barrier: Ref) -> None:
    """Fills swizzled tiles of up to 64 columns and 256 rows. Together they pass `barrier` once."""
    if interpreting():
        for source, smem in pairs:
            _fetch_in_the_interpreter(source, smem)
        copies.arrive(barrier)
        return
    tiles = [smem for _, smem in pairs]
    ptx = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {sum(map(size_of, tiles))};"
    for i in range(len(pairs)):
        tile, descriptor, row, column = (f"${4 * i + j}" for j in range(1, 5))
        ptx += f"""cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [{tile}], [{descriptor}, {{{column}, {row}}}], [$0];"""
    types = [
        ([ref_type(writes=False)] * len(x.matrices), [SCALAR] * 3, type_of(y)) for x, y in pairs
    ]

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=True), types))
    def start(context: Any, words: ir.Value, given: Any) -> None:
        operands = [mgpu.utils.memref_ptr(words)]
        for (matrices, numbers, memref), tile in zip(given, tiles, strict=True):
            which, row, column = (x.registers.item() for x in numbers)
            chosen, *others = (tile_descriptor(context, x, tile.shape) for x in matrices)
            for i, other in enumerate(others, 1):
                is_own = arith.cmpi(arith.CmpIPredicate.eq, which, mgpu.c(i, which.type))
                chosen = llvm.select(is_own, other, chosen)
            operands += [mgpu.utils.memref_ptr(memref), chosen, row, column]
        with one_thread(mgpu.ThreadSubset.WARPGROUP):
            run_ptx(ptx, operands, "r," + "r,l,r,r," * len(pairs) + "~{memory}")

    start(barrier, [([*x.matrices], [jnp.asarray(i, I32) for i in x[1:]], y) for x, y in pairs])


def _fetch_in_the_interpreter(source: Source, smem: Ref) -> None:
    place = [start + lax.broadcasted_iota(I32, smem.shape, i) for i, start in enumerate(source[2:])]

    def read(matrix: Ref) -> None:
        inside = (place[0] < matrix.shape[0]) & (place[1] < matrix.shape[1])
        smem[...] = gather(matrix, place, inside, None)

    for i, matrix in enumerate(source.matrices):
        pl.when(source.which == i)(functools.partial(read, matrix))
