"""A warpgroup's products by wgmma, which run on the tensor cores while its threads do other work.

Pallas's own products keep a 64-bit descriptor for each instruction, and zero each accumulator
first. A kernel with many products then runs out of registers.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import KEEP_ORDER, ptx_function, run_ptx, size_of, vector_ptx
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, THREADS
from pallas_kernels.mosaic.registers import elements_of, from_elements, words_of
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE, TILE_TYPE, type_of

T = TypeVar("T")
Shapes = Sequence[tuple[int, ...]]


class Right(NamedTuple):
    """A right operand, in swizzled tiles of 64 columns."""

    matrix: Ref
    ref_type: Any
    #: In bytes, where each 16 terms of the sums start.
    offsets: Sequence[int]
    #: The bytes from one tile to the next beside it. None if the operand lies transposed.
    across: int | None
    #: Those of a tile's row. With only 16 or 32 columns it has fewer.
    row_bytes: int = 128


def begin_wide(lefts: Sequence[jax.Array], rights: Ref, starts: Sequence[jax.Array]) -> list[Any]:
    """Starts adding `lefts`, side by side, times one of `rights` to each of up to four `starts`.

    Nothing but `finish` may use the results, or another such product as the `starts` of its sums.
    """
    if interpreting():
        left = jnp.concatenate(lefts, axis=1)
        dot = functools.partial(jnp.dot, preferred_element_type=F32)
        return [x + dot(left, rights[i]) for i, x in enumerate(starts)]
    first, row_bytes = rights.at[0], 2 * rights.shape[-1]
    offsets = [16 * row_bytes * step for step in range(4 * len(lefts))]
    right = Right(first, type_of(first), offsets, size_of(first), row_bytes)
    return issue(lefts, [right], [x.shape for x in starts], starts)


def begin_across(
    lefts: Sequence[jax.Array], rights: Ref, starts: Sequence[jax.Array] = ()
) -> list[Any]:
    """As `begin_wide`, for the sum of each of `lefts` times the transpose of one of `rights`."""
    count = rights.shape[1] // TILE
    if interpreting():
        terms = (jnp.dot(x, rights[i].T, preferred_element_type=F32) for i, x in enumerate(lefts))
        return jnp.split(sum(terms, jnp.concatenate(starts, axis=1) if starts else 0.0), count, 1)
    size = size_of(rights.at[0])
    offsets = [i * size + 32 * step for i in range(len(lefts)) for step in range(4)]
    return issue(lefts, [Right(rights.at[0], TILE_TYPE, offsets, None)], [SQUARE] * count, starts)


def issue(
    lefts: Sequence[jax.Array], rights: Sequence[Right], shapes: Shapes, starts: Sequence[jax.Array]
) -> list[jax.Array]:
    """Starts a product. Each instruction serves all the results, which lie side by side.

    The `lefts` lie side by side too, and meet the `rights` one after another.
    """
    width, kind = sum(x[1] for x in shapes), kind_of(lefts[0].dtype)
    numbers, adds = itertools.count(), bool(starts)
    total = vector_ptx(itertools.islice(numbers, width // 2))
    ptx = f".reg .b32 b<{len(rights)}>, t; .reg .b64 right;"
    ptx += "".join(f"bfe.u32 b{i}, ${next(numbers)}, 4, 14;" for i in range(len(rights)))
    ptx += "wgmma.fence.sync.aligned;"
    for i, right in enumerate(rights):
        for offset in right.offsets:
            # The address, the bytes to the next 64 columns and to the next 8 rows, and the swizzle.
            low = (offset >> 4) + ((right.across or 1024) >> 4 << 16)
            high = (8 * right.row_bytes >> 4) + ({128: 1, 64: -2, 32: -1}[right.row_bytes] << 30)
            ptx += f"""add.s32 t, b{i}, {low}; mov.b64 right, {{t, {high}}};
                wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {total},
                {vector_ptx(itertools.islice(numbers, 4))}, right,
                {int(adds)}, 1, 1, {int(bool(right.across))};"""
            adds = True
    types = [MMA.layout] * len(starts), [MMA.layout] * len(lefts), [x.ref_type for x in rights]

    @plgpu.inline_mgpu(arg_types=types, return_type=_results(shapes))
    def run(_: Any, totals: list[Any], arrays: list[Any], firsts: list[ir.Value]) -> list[Any]:
        words = [*map(mgpu.utils.memref_ptr, firsts), *(y for x in arrays for y in words_of(x))]
        return _update(f"{{ {ptx} wgmma.commit_group.sync.aligned; }}", shapes, totals, words)

    return run([*starts], [*lefts], [x.matrix for x in rights])


def finish(totals: Sequence[jax.Array], running: int = 0) -> list[jax.Array]:
    """Waits for all sums but the `running` ones that began last."""
    if interpreting() or not totals or not has("wgmma"):
        return list(totals)
    shapes = [x.shape for x in totals]

    @plgpu.inline_mgpu(arg_types=[MMA.layout] * len(totals), return_type=_results(shapes))
    def wait(_: Any, *arrays: Any) -> list[Any]:
        return _update(f"wgmma.wait_group.sync.aligned {running};", shapes, arrays, [])

    return wait(*totals)


def compute_here(values: T) -> T:
    """Has `values` worked out at this point. The compiler would move that wherever it likes.

    Not for 16-bit arrays in vectors of more than two, which JAX 0.11's barrier shuffles on a GPU.
    """
    values = lax.optimization_barrier(values)
    if not interpreting():
        ptx_function(KEEP_ORDER, "")()
    return values


def kind_of(dtype: Any) -> str:
    """PTX's name for a 16-bit dtype."""
    return "bf16" if dtype == BF16 else "f16"


def _results(shapes: Shapes) -> list[Any]:
    return [plgpu.ShapeDtypeStruct(shape, F32, layout=MMA.layout) for shape in shapes]


def _update(ptx: str, shapes: Shapes, old: Sequence[Any], words: list[ir.Value]) -> list[Any]:
    """Runs PTX on results that start as `old` if given. The `words` are numbered next."""
    shares, tied = (
        [math.prod(x) // THREADS for x in shapes],
        [y for x in old for y in elements_of(x)],
    )
    inputs = ["r"] * len(words) + [*map(str, range(len(tied)))]
    values = run_ptx(ptx, [*words, *tied], ",".join(["=f"] * sum(shares) + inputs + ["~{memory}"]))
    results = zip(shares, _results(shapes), strict=True)
    return [from_elements([*itertools.islice(values, share)], like) for share, like in results]
