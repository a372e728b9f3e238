"""Products of tiles, which run on the tensor cores while the threads do other work.

Pallas's own products keep a 64-bit descriptor for each instruction, and zero each accumulator
first. A kernel with dozens of products then runs out of registers.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import with_registers
from pallas_kernels.mosaic.layouts import BF16, F32, MMA
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE_TYPE

_RESULT = plgpu.ShapeDtypeStruct(SQUARE, F32, layout=MMA.layout)
#: The registers of a thread's share of a result.
_SHARE = 32


class Product(NamedTuple):
    """`left @ right`, or `left @ right.T`. The left one may be in registers."""

    left: jax.Array | Ref
    right: Ref
    transposed: bool = False


def gram(left: Sequence[jax.Array | Ref], right: Sequence[Ref]) -> list[Product]:
    """The terms of the inner products between the rows of two matrices, each given as tiles."""
    return [Product(x, y, transposed=True) for x, y in zip(left, right, strict=True)]


def multiply(*sums: Sequence[Product]) -> list[jax.Array]:
    """The total of each of the `sums`."""
    return finish([begin(products) for products in sums])


def begin(products: Sequence[Product], start: jax.Array | None = None) -> jax.Array:
    """Starts adding up `products`. Nothing but `finish` may use the result."""
    if interpreting():
        terms = (
            jnp.dot(x[...], y[...].T if transposed else y[...], preferred_element_type=F32)
            for x, y, transposed in products
        )
        return sum(terms, jnp.zeros(SQUARE, F32) if start is None else start)

    operands = [x for product in products for x in product[:2]]
    types = [MMA.layout if _in_registers(x) else TILE_TYPE for x in operands]
    starts = [] if start is None else [start]

    @plgpu.inline_mgpu(arg_types=([MMA.layout] * len(starts), types), return_type=_RESULT)
    def issue(_: Any, totals: list[Any], values: list[Any]) -> Any:
        i32, words = ir.IntegerType.get_signless(32), []
        for x in values:
            if isinstance(x, mgpu.FragmentedArray):
                words += [mgpu.utils.bitcast(pair, i32) for pair in x.registers.flat]
            else:
                words.append(mgpu.utils.memref_ptr(x))
        return _update(_ptx(products, bool(totals)), 1, totals, words)[0]

    return issue(starts, operands)


def finish(totals: Sequence[jax.Array], running: int = 0) -> list[jax.Array]:
    """Waits for all sums but the `running` ones that began last."""
    if interpreting():
        return list(totals)

    @plgpu.inline_mgpu(arg_types=[MMA.layout] * len(totals), return_type=[_RESULT] * len(totals))
    def wait(_: Any, *arrays: Any) -> list[Any]:
        return _update(f"wgmma.wait_group.sync.aligned {running};", len(arrays), arrays, [])

    return wait(*totals)


def _in_registers(x: Any) -> bool:
    return isinstance(getattr(x, "aval", None), jax.core.ShapedArray)


def _update(ptx: str, count: int, old: Sequence[Any], words: list[ir.Value]) -> list[Any]:
    """Runs PTX on `count` results, which start as `old` if given. The `words` are numbered next."""
    f32, size = ir.F32Type.get(), count * _SHARE
    tied = [vector.extract(pair, [], [i]) for x in old for pair in x.registers.flat for i in (0, 1)]
    constraints = ["=f"] * size + ["r"] * len(words) + [*map(str, range(len(tied))), "~{memory}"]
    packed = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * size),
        [*words, *tied],
        ptx,
        ",".join(constraints),
        has_side_effects=True,
    )
    values = (llvm.extractvalue(f32, packed, [i]) for i in range(size))
    pairs = (vector.from_elements(ir.VectorType.get((2,), f32), [x, next(values)]) for x in values)
    like = mgpu.FragmentedArray.splat(mgpu.c(0, f32), SQUARE, MMA.layout.to_mgpu())
    return [
        with_registers(like, [*itertools.islice(pairs, _SHARE // 2)], None) for _ in range(count)
    ]


def _ptx(products: Sequence[Product], accumulate: bool) -> str:
    names = (f"${i}" for i in itertools.count())
    total = _vector(names, _SHARE)
    ptx = ".reg .b32 a, b, t; .reg .b64 left, right; wgmma.fence.sync.aligned;"
    for x, y, transposed in products:
        fragments = [_vector(names, 4) for _ in range(4)] if _in_registers(x) else None
        ptx += "" if fragments else f"bfe.u32 a, {next(names)}, 4, 14;"
        ptx += f"bfe.u32 b, {next(names)}, 4, 14;"
        kind = "bf16" if y.dtype == BF16 else "f16"
        for step in range(4):
            ptx += "" if fragments else _descriptor("left", "a", 32 * step)
            ptx += _descriptor("right", "b", (32 if transposed else 16 * 128) * step)
            ptx += f"""wgmma.mma_async.sync.aligned.m64n64k16.f32.{kind}.{kind} {total},
                {fragments[step] if fragments else "left"}, right, {int(accumulate)}, 1, 1,
                {"" if fragments else "0,"} {int(not transposed)};"""
            accumulate = True
    return f"{{ {ptx} wgmma.commit_group.sync.aligned; }}"


def _vector(names: Iterator[str], size: int) -> str:
    return f"{{{', '.join(itertools.islice(names, size))}}}"


def _descriptor(name: str, tile: str, offset: int) -> str:
    """All in units of 16 bytes: an address, twice the stride of eight rows, and the swizzle."""
    stride = 8 * 128 >> 4
    low, high = (offset >> 4) + (stride << 16), stride + (1 << 30)
    return f"add.s32 t, {tile}, {low}; mov.b64 {name}, {{t, {high}}};"
