"""Has Hopper's copy engine fetch tiles of dense 16-bit matrices, with zeros beyond their edges.

Pallas's own copies need a matrix of whole tiles, and elect a thread for each copy, which takes as
long as the memory does to deliver a tile. These start several at once.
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
from pallas_kernels.mosaic.tiles import TILE, TILE_TYPE


class Source(NamedTuple):
    """The corner of a tile in `matrices[which]`. Their widths are multiples of 8."""

    matrices: Sequence[Ref]
    which: Index
    row: Index
    column: Index
    #: Whether the L2 cache should give up the tile before anything else.
    read_once: bool = False


def fetch_tiles(pairs: Sequence[tuple[Source, Ref]], barrier: Ref) -> None:
    """Fills swizzled tiles of 64 columns and up to 256 rows. Together they pass `barrier` once."""
    if interpreting():
        for source, smem in pairs:
            _fetch_in_the_interpreter(source, smem)
        copies.arrive(barrier)
        return
    sources, tiles = ([*x] for x in zip(*pairs, strict=True))
    ptx = f"""mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {sum(map(size_of, tiles))};
        .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;"""
    for i, source in enumerate(sources):
        hint, policy = (".L2::cache_hint", ", once") if source.read_once else ("", "")
        ptx += f"""cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes{hint}
            [${1 + i}], {_place(1 + len(tiles) + 3 * i)}, [$0]{policy};"""
    heights, types = [x.shape[0] for x in tiles], [TILE_TYPE] * len(tiles)
    _in_one_thread(ptx, sources, heights, [barrier, *tiles], [ref_type(writes=True), *types])


def prefetch_tiles(sources: Sequence[Source], rows: int) -> None:
    """Into the L2 cache, so it is safe before `await_inputs`."""
    if not interpreting():
        start = "cp.async.bulk.prefetch.tensor.2d.L2.global {};"
        ptx = "".join(start.format(_place(3 * i)) for i in range(len(sources)))
        _in_one_thread(ptx, sources, [rows] * len(sources), [], [])


def _place(first: int) -> str:
    """From the three operands of a source: its descriptor, its row and its column."""
    return f"[${first}, {{${first + 2}, ${first + 1}}}]"


def _in_one_thread(
    ptx: str, sources: Sequence[Source], heights: Sequence[int], smem: list[Ref], types: list[Any]
) -> None:
    """The operands are the addresses of `smem`, and then those of each source."""
    source_types = [([ref_type(writes=False)] * len(x.matrices), [SCALAR] * 3) for x in sources]

    @plgpu.inline_mgpu(arg_types=(types, source_types))
    def run(context: Any, memrefs: list[ir.Value], given: Any) -> None:
        operands = [*map(mgpu.utils.memref_ptr, memrefs)]
        for (matrices, numbers), rows in zip(given, heights, strict=True):
            which, row, column = (x.registers.item() for x in numbers)
            chosen, *others = (tile_descriptor(context, x, (rows, TILE)) for x in matrices)
            for i, other in enumerate(others, 1):
                is_own = arith.cmpi(arith.CmpIPredicate.eq, which, mgpu.c(i, which.type))
                chosen = llvm.select(is_own, other, chosen)
            operands += [chosen, row, column]
        constraints = "r," * len(smem) + "l,r,r," * len(sources) + "~{memory}"
        with one_thread(mgpu.ThreadSubset.WARPGROUP):
            run_ptx(f"{{ {ptx} }}", operands, constraints)

    run(smem, [([*x.matrices], [jnp.asarray(y, I32) for y in x[1:4]]) for x in sources])


def _fetch_in_the_interpreter(source: Source, smem: Ref) -> None:
    place = [
        start + lax.broadcasted_iota(I32, smem.shape, i) for i, start in enumerate(source[2:4])
    ]

    def read(matrix: Ref) -> None:
        inside = (place[0] < matrix.shape[0]) & (place[1] < matrix.shape[1])
        smem[...] = gather(matrix, place, inside, None)

    for i, matrix in enumerate(source.matrices):
        pl.when(source.which == i)(functools.partial(read, matrix))
