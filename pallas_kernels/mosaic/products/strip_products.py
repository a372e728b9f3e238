"""Products with strips: a warp's own, and those of a warpgroup's band with one in shared memory."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from pallas_kernels.mosaic.blocks import ROWS, STRIP
from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import run_ptx, vector_ptx
from pallas_kernels.mosaic.layouts import F32, MMA
from pallas_kernels.mosaic.products.tile_products import Right, issue, kind_of
from pallas_kernels.mosaic.registers import elements_of, from_elements, from_words, words_of
from pallas_kernels.mosaic.strips import Strip
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.tiles import TILE

Pairs = Sequence[tuple[jax.Array, jax.Array]]


def inner(pairs: Pairs, start: jax.Array | None = None, dtype: DTypeLike = F32) -> jax.Array:
    """`start` plus each `left @ right.T`. A left one is a warp's strip, or a warpgroup's band."""
    shape = pairs[0][0].shape[0], pairs[0][1].shape[0]
    if interpreting():
        terms = (jnp.dot(x.astype(F32), y.astype(F32).T, precision="highest") for x, y in pairs)
        return sum(terms, jnp.zeros(shape, F32) if start is None else start).astype(dtype)
    layout, starts = (STRIP if shape[0] == ROWS else MMA).layout, [start] * (start is not None)
    result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=layout)
    types = [layout] * len(starts), [(layout, STRIP.layout)] * len(pairs)
    wide, kinds = result.dtype == F32, [kind_of(x.dtype) for x, _ in pairs]

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def run(_: Any, firsts: list[Any], arrays: list[Any]) -> Any:
        size, element = (4, ir.F32Type.get()) if wide else (2, ir.IntegerType.get_signless(32))
        own = elements_of(firsts[0]) if firsts else [mgpu.c(0, element)] * (shape[1] // 8 * size)
        sums = [own[i : i + size] for i in range(0, len(own), size)]  # Each of 8 columns.
        for kind, (left, right) in zip(kinds, arrays, strict=True):
            lefts, rights = words_of(left), words_of(right)
            for first, n in itertools.product(range(0, len(lefts), 4), range(len(sums))):
                place = n // 2 * len(lefts) + first + n % 2
                sums[n] = _mma(
                    kind, lefts[first : first + 4], rights[place : place + 3 : 2], sums[n]
                )
        return (from_elements if wide else from_words)([*itertools.chain(*sums)], result)

    return run(starts, [tuple(pair) for pair in pairs])


def _mma(kind: str, left: list[Any], right: list[Any], start: list[Any]) -> list[Any]:
    """For inline code: 16 x 16 times 16 x 8, plus four float32 or two words of float16."""
    size, numbers = len(start), itertools.count()
    total, letter = ("f32", "f") if size == 4 else ("f16", "r")
    operands = ", ".join(
        vector_ptx(itertools.islice(numbers, count)) for count in (size, 4, 2, size)
    )
    ptx = f"mma.sync.aligned.m16n8k16.row.col.{total}.{kind}.{kind}.{total} {operands};"
    constraints = ",".join([f"={letter}"] * size + ["r"] * 6 + [letter] * size)
    return [*run_ptx(ptx, [*left, *right, *start], constraints)]


def begin_inner(*terms: tuple[Sequence[jax.Array], Ref]) -> list[jax.Array]:
    """Starts `inner` of a band, given as parts side by side, with each `Strip` of a matrix.

    Several such `terms` are added up. Nothing but `finish` may use the results.
    """
    strips = terms[0][1].shape[0] // ROWS
    if interpreting() or not has("wgmma"):
        sums: list[Any] = [None] * strips
        for lefts, matrix in terms:
            for (i, left), j in itertools.product(enumerate(lefts), range(strips)):
                width = left.shape[1]
                rows = Strip(matrix, ROWS * j).get_right(i * width, width, left.dtype)
                sums[j] = inner([(left, rows)], sums[j])
        return sums

    def right(lefts: Sequence[jax.Array], matrix: Ref) -> Right:
        columns = range(0, lefts[0].shape[1] * len(lefts), 16)
        offsets = [2 * (x // TILE * TILE * matrix.shape[0] + x % TILE) for x in columns]
        return Right(matrix, ref_type(writes=True), offsets, None, Strip(matrix).row_bytes)

    parts = [x for lefts, _ in terms for x in lefts]
    return issue(parts, [right(*term) for term in terms], [(TILE, ROWS)] * strips, [])


def begin_outer(
    lefts: Sequence[jax.Array], matrix: Ref, starts: Sequence[jax.Array]
) -> list[jax.Array]:
    """Starts adding bands of 16 columns, each times a strip, to `starts` that lie side by side."""
    if interpreting() or not has("wgmma"):
        pairs = [(x, Strip(matrix, ROWS * i)) for i, x in enumerate(lefts)]
        return [
            inner([(x, y.get_transposed(i * TILE, TILE, x.dtype)) for x, y in pairs], start)
            for i, start in enumerate(starts)
        ]
    offsets = [2 * ROWS * TILE * i for i in range(len(lefts))]
    right = Right(matrix, ref_type(writes=True), offsets, across=2 * matrix.shape[0] * TILE)
    return issue(lefts, [right], [x.shape for x in starts], starts)
