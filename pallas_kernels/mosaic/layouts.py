"""How arrays are dealt out to the 128 threads of a warpgroup, and moved in those layouts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic.compat import Layout, Ref

F32, BF16, I32, I8 = jnp.float32, jnp.bfloat16, jnp.int32, jnp.int8
THREADS, WARP, WARPS = 128, 32, 4


def per_thread(size: int = THREADS, vector: int = 1) -> Layout:
    """A vector dealt out `vector` elements a thread, in as many rounds as it takes.

    Where that would not come out even, it goes to two warps or to one, and the others hold copies.
    """
    threads = math.gcd(THREADS, size // vector)
    tiling = plgpu.Tiling(((threads * vector,), (WARP * vector,), (vector,))).canonicalize()
    warps = {THREADS: (-3,), 2 * WARP: (plgpu.Replicated(2), -3), WARP: (plgpu.Replicated(4),)}
    return plgpu.Layout.TILED(tiling, warp_dims=warps[threads], lane_dims=(-2,), vector_dim=-1)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A matrix layout, with the layouts of the vectors that broadcast along its axes."""

    layout: Layout

    @classmethod
    def by_rows(cls, lanes: int, vector: int) -> "Tile":
        """`lanes` lanes of one warp, 16 at most, share a row, so row sums need no shared memory."""
        rows, width = WARP // lanes, lanes * vector
        tiling = plgpu.Tiling(((4 * rows, width), (rows, width), (vector,)))
        return cls(plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1))

    @classmethod
    def spanning(cls, width: int) -> "Tile":
        """Eight rows at a time, half a warp to each. `per_row` is the same for every `width`."""
        return cls.by_rows(lanes=16, vector=math.gcd(4, width // 16))

    @property
    def per_row(self) -> Layout:
        return self.layout.reduce(1)

    @property
    def per_column(self) -> Layout:
        return self.layout.reduce(0)

    def rows(self, x: jax.Array, shape: Sequence[int]) -> jax.Array:
        """Broadcasts one value for each row."""
        return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (0,)), self.layout)

    def columns(self, x: jax.Array, shape: Sequence[int]) -> jax.Array:
        """Broadcasts one value for each column."""
        return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (1,)), self.layout)

    def load_rows(self, ref: Ref, shape: Sequence[int]) -> jax.Array:
        return self.rows(load(ref, self.per_row), shape)

    def load_columns(self, ref: Ref, shape: Sequence[int]) -> jax.Array:
        return self.columns(load(ref, self.per_column), shape)

    def indices(self, shape: Sequence[int]) -> tuple[jax.Array, jax.Array]:
        """Each element's row and column."""
        return (
            self.rows(iota(shape[0], self.per_row), shape),
            self.columns(iota(shape[1], self.per_column), shape),
        )


#: The layout of tensor-core accumulators and left operands.
MMA = Tile(plgpu.Layout.WGMMA)
#: The same elements, each in a vector of its own, so that they can be stored transposed.
SINGLES = Tile(
    plgpu.Layout.TILED(
        plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))),
        warp_dims=(-8,),
        lane_dims=(-4, -3),
        vector_dim=-1,
    )
)
#: The same rows, after `trade_pairs`. A thread has four neighbours in every 16 columns.
FOURS = Tile(
    plgpu.Layout.TILED(
        plgpu.Tiling(((64, 16), (16, 16), (8, 16), (8,), (4,))),
        warp_dims=(-8,),
        lane_dims=(-4, -2, -3),
        vector_dim=-1,
    )
)
#: The same rows, and of every 32 columns eight neighbours in place of four scattered pairs.
#: Shared memory serves those in fewer and wider accesses, without conflicts.
EIGHTS = Tile(
    plgpu.Layout.TILED(
        plgpu.Tiling(((64, 32), (16, 32), (8, 32), (8,), (4,))),
        warp_dims=(-8,),
        lane_dims=(-4, -3),
        vector_dim=-1,
    )
)
#: Those columns for the transpose of a right operand, all of which every warp holds.
RIGHT_EIGHTS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 32), (8,), (4,))),
    warp_dims=(plgpu.Replicated(4),),
    lane_dims=(-4, -3),
    vector_dim=-1,
)
#: The rows that the tensor cores take at once.
BAND = 64


def load(ref: Ref, layout: Layout | None = None, dtype: DTypeLike = F32) -> jax.Array:
    """Loads as `dtype`. A vector with no layout named is dealt out one element a thread."""
    if not ref.shape:
        return ref[...].astype(dtype)
    layout = per_thread(ref.shape[0]) if layout is None else layout
    return plgpu.load(ref, layout=layout, optimized=False).astype(dtype)


def full(
    shape: Sequence[int], value: Any, layout: Layout | None = None, dtype: DTypeLike = F32
) -> jax.Array:
    """A scalar spread over `shape`, by default in the per-thread layout."""
    x = jnp.full(shape, value, dtype)
    if not shape:
        return x
    return plgpu.layout_cast(x, per_thread(shape[0]) if layout is None else layout)


def iota(size: int, layout: Layout | None = None) -> jax.Array:
    layout = per_thread(size) if layout is None else layout
    return plgpu.layout_cast(lax.iota(I32, size), layout)


def widest_swizzle(columns: int, dtype: DTypeLike) -> int:
    """In bytes, for rows of `columns` elements."""
    return math.gcd(128, columns * jnp.dtype(dtype).itemsize)


def swizzle_transforms(dtype: DTypeLike, width: int = 128) -> tuple[Any, ...]:
    tile = 8, width // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform(tile), plgpu.SwizzleTransform(width)  # type: ignore[abstract]


def swizzled(shape: Sequence[int], dtype: DTypeLike, width: int | None = None) -> Any:
    """Shared memory that the tensor cores and the copy engine can both address.

    A product's inner dimension must be a multiple of `width` bytes. Copies take only the default.
    """
    width = width or widest_swizzle(shape[-1], dtype)
    return plgpu.SMEM(shape, dtype, transforms=swizzle_transforms(dtype, width))


def floats(*shape: int) -> Any:
    """Plain float32 shared memory."""
    return plgpu.SMEM(shape, F32)
