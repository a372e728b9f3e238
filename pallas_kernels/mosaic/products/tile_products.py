"""Products of tiles, which run on the tensor cores while the threads do other work.

Pallas's own products keep a 64-bit descriptor for each instruction, and zero each accumulator
first. A kernel with dozens of products then runs out of registers. Without wgmma, each warp loads
the operands itself, and a product has finished once it has begun.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import ptx_function, run_ptx, size_of
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, full
from pallas_kernels.mosaic.products.tensor_cores import in_registers
from pallas_kernels.mosaic.registers import elements_of, from_elements
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE_TYPE, get, words_of

T = TypeVar("T")
_RESULT = plgpu.ShapeDtypeStruct(SQUARE, F32, layout=MMA.layout)
#: The registers of a thread's share of a result.
_SHARE = 32


class Product(NamedTuple):
    """`left @ right`, or `left @ right.T`.

    A left one that is in registers decides which dtype the right one's bits are.
    """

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
        rights = (get(y, x.dtype, transposed) for x, y, transposed in products)
        terms = (
            jnp.dot(product.left[...], y, preferred_element_type=F32)
            for product, y in zip(products, rights, strict=True)
        )
        return sum(terms, jnp.zeros(SQUARE, F32) if start is None else start)

    operands = [x for product in products for x in product[:2]]
    types = [MMA.layout if in_registers(x) else TILE_TYPE for x in operands]
    starts = [] if start is None else [start]
    ptx = (_ptx if has("wgmma") else _warp_ptx)(products, bool(starts))

    @plgpu.inline_mgpu(arg_types=([MMA.layout] * len(starts), types), return_type=_RESULT)
    def issue(_: Any, totals: list[Any], values: list[Any]) -> Any:
        words = []
        for x in values:
            is_array = isinstance(x, mgpu.FragmentedArray)
            words += words_of(x) if is_array else [mgpu.utils.memref_ptr(x)]
        return _update(ptx, 1, totals, words)[0]

    return issue(starts, operands)


def begin_wide(lefts: Sequence[jax.Array], rights: Ref, starts: Sequence[jax.Array]) -> list[Any]:
    """Starts adding `lefts`, side by side, times `rights[i]` to each of up to four `starts`.

    One wgmma instruction serves all of them.
    """
    if interpreting():
        left = jnp.concatenate(lefts, axis=1)
        terms = (jnp.dot(left, rights[i], preferred_element_type=F32) for i in range(len(starts)))
        return [x + y for x, y in zip(starts, terms, strict=True)]
    count, kind, names = len(starts), _kind(rights.dtype), (f"${i}" for i in itertools.count())
    total = _vector(names, count * _SHARE)
    ptx = f".reg .b32 b, t; .reg .b64 right; bfe.u32 b, {next(names)}, 4, 14;"
    ptx += "wgmma.fence.sync.aligned;"
    for step in range(4 * len(lefts)):
        ptx += _descriptor("right", "b", 16 * 128 * step, across=size_of(rights.at[0]))
        ptx += f"""wgmma.mma_async.sync.aligned.m64n{64 * count}k16.f32.{kind}.{kind} {total},
            {_vector(names, 4)}, right, 1, 1, 1, 1;"""
    types = [MMA.layout] * count, [MMA.layout] * len(lefts), TILE_TYPE

    @plgpu.inline_mgpu(arg_types=types, return_type=[_RESULT] * count)
    def issue(_: Any, totals: list[Any], arrays: list[Any], first: ir.Value) -> list[Any]:
        words = [mgpu.utils.memref_ptr(first), *(word for x in arrays for word in words_of(x))]
        return _update(f"{{ {ptx} wgmma.commit_group.sync.aligned; }}", count, totals, words)

    return issue([*starts], [*lefts], rights.at[0])


def finish(totals: Sequence[jax.Array], running: int = 0) -> list[jax.Array]:
    """Waits for all sums but the `running` ones that began last."""
    if interpreting() or not totals or not has("wgmma"):
        return list(totals)

    @plgpu.inline_mgpu(arg_types=[MMA.layout] * len(totals), return_type=[_RESULT] * len(totals))
    def wait(_: Any, *arrays: Any) -> list[Any]:
        return _update(f"wgmma.wait_group.sync.aligned {running};", len(arrays), arrays, [])

    return wait(*totals)


def repeat(count: int, step: Callable[[Any, list[Any]], list[Any]], sums: int = 0) -> list[Any]:
    """Passes `sums` totals through `step(i, totals)`, as the `start` of its products.

    With `mma` this is a real loop, or the kernel would outgrow the instruction cache.
    """
    if not has("wgmma"):
        return lax.fori_loop(0, count, step, [full(SQUARE, 0, MMA.layout)] * sums)
    totals: list[Any] = [None] * sums
    for i in range(count):
        totals = step(i, totals)
    return totals


def compute_here(values: T) -> T:
    """Has `values` worked out at this point. The compiler would move that behind the next wait.

    Not for 16-bit arrays in vectors of more than two, which JAX 0.11's barrier shuffles on a GPU.
    """
    values = lax.optimization_barrier(values)
    if not interpreting():
        # A loop that never repeats, because instructions are reordered only between branches.
        ptx = """{
            .reg .b32 t; .reg .pred p;
            again: activemask.b32 t; setp.eq.u32 p, t, 0; @p bra.uni again;
        }"""
        ptx_function(ptx, "")()
    return values


def row_squares(tiles: Sequence[jax.Array]) -> jax.Array:
    """The sum of the squares in each row of 16-bit tiles, as a diagonal of their product."""
    if interpreting():
        return sum(jnp.sum(jnp.square(x.astype(F32)), axis=1) for x in tiles)  # type: ignore[return-value]
    # $0 and $1 are for the two halves of a warp's rows. Lane 4 r + r / 2 has row r's diagonal.
    ptx = ".reg .f32 x<8>; .reg .b32 t, row; .reg .pred odd;"
    ptx += "".join(f"mov.b32 x{i}, 0;" for i in range(8))
    kind = _kind(tiles[0].dtype)
    for first, half in itertools.product(range(2, 2 + 16 * len(tiles), 4), range(2)):
        words, total = [f"${first + i}" for i in range(4)], [f"x{4 * half + i}" for i in range(4)]
        c, a, b = (_vector(iter(x), 4) for x in (total, words, words[half::2]))
        ptx += f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {c}, {a}, {b}, {c};"
    ptx += """mov.b32 t, %laneid; shr.u32 row, t, 2; and.b32 t, t, 4; setp.ne.u32 odd, t, 0;
        shr.u32 t, row, 1; mad.lo.s32 t, row, 4, t;
        selp.f32 x0, x1, x0, odd; shfl.sync.idx.b32 $0, x0, t, 31, -1;
        selp.f32 x6, x7, x6, odd; shfl.sync.idx.b32 $1, x6, t, 31, -1;"""
    result = plgpu.ShapeDtypeStruct(SQUARE[:1], F32, layout=MMA.per_row)

    @plgpu.inline_mgpu(arg_types=[MMA.layout] * len(tiles), return_type=result)
    def run(_: Any, *arrays: Any) -> Any:
        words = [word for x in arrays for word in words_of(x)]
        sums = run_ptx(f"{{ {ptx} }}", words, "=f,=f" + ",r" * len(words))
        return from_elements([*sums], result)

    return run(*tiles)


def _kind(dtype: Any) -> str:
    return "bf16" if dtype == BF16 else "f16"


def _update(ptx: str, count: int, old: Sequence[Any], words: list[ir.Value]) -> list[Any]:
    """Runs PTX on `count` results, which start as `old` if given. The `words` are numbered next."""
    size, tied = count * _SHARE, [element for x in old for element in elements_of(x)]
    constraints = ["=f"] * size + ["r"] * len(words) + [*map(str, range(len(tied))), "~{memory}"]
    values = run_ptx(ptx, [*words, *tied], ",".join(constraints))
    return [from_elements([*itertools.islice(values, _SHARE)], _RESULT) for _ in range(count)]


def _ptx(products: Sequence[Product], accumulate: bool) -> str:
    names = (f"${i}" for i in itertools.count())
    total = _vector(names, _SHARE)
    ptx = ".reg .b32 a, b, t; .reg .b64 left, right; wgmma.fence.sync.aligned;"
    for x, _, transposed in products:
        fragments = [_vector(names, 4) for _ in range(4)] if in_registers(x) else None
        ptx += "" if fragments else f"bfe.u32 a, {next(names)}, 4, 14;"
        ptx += f"bfe.u32 b, {next(names)}, 4, 14;"
        kind = _kind(x.dtype)
        for step in range(4):
            ptx += "" if fragments else _descriptor("left", "a", 32 * step)
            ptx += _descriptor("right", "b", (32 if transposed else 16 * 128) * step)
            ptx += f"""wgmma.mma_async.sync.aligned.m64n64k16.f32.{kind}.{kind} {total},
                {fragments[step] if fragments else "left"}, right, {int(accumulate)}, 1, 1,
                {"" if fragments else "0,"} {int(not transposed)};"""
            accumulate = True
    return f"{{ {ptx} wgmma.commit_group.sync.aligned; }}"


def _warp_ptx(products: Sequence[Product], accumulate: bool) -> str:
    """`_ptx` with `mma`. Neighbours with the same right operand load it once.

    A lane names 16 bytes of one of the four 8 x 8 blocks that `ldmatrix` loads: `down` has the
    second block below the first, and `across` beside it.
    """
    names = (f"${i}" for i in itertools.count(_SHARE))
    ptx = f""".reg .b32 t, x, y, down, across, own, at, a<{4 * len(products)}>, b<4>;
        .reg .f32 sum<{_SHARE}>; mov.b32 t, %tid.x; shfl.sync.bfly.b32 t, t, 0, 31, -1;
        and.b32 x, t, 7; mul.lo.s32 x, x, 144;
        bfe.u32 y, t, 4, 1; shl.b32 at, y, 4; xor.b32 down, x, at; mad.lo.s32 across, y, 1024, x;
        bfe.u32 y, t, 3, 1; shl.b32 at, y, 4; xor.b32 across, across, at;
        mad.lo.s32 down, y, 1024, down; bfe.u32 y, t, 5, 2; mad.lo.s32 own, y, 2048, down;"""
    ptx += "".join(f"mov.f32 sum{i}, {f'${i}' if accumulate else '0.0'};" for i in range(_SHARE))

    def load(words: str, tile: str, lane: str, rows: int, columns: int, how: str = "") -> str:
        return f"""xor.b32 at, {lane}, {32 * columns}; add.s32 at, at, {tile};
            ldmatrix.sync.aligned.m8n8.x4{how}.shared.b16 {words}, [at + {2048 * rows}];"""

    for _, same in itertools.groupby(products, lambda x: (id(x.right), x.transposed)):
        lefts: list[Any] = []
        for product in same:
            is_array = in_registers(product.left)
            lefts.append([_vector(names, 4) for _ in range(4)] if is_array else next(names))
            right, kind = next(names), _kind(product.left.dtype)
        for step in range(4):
            fragments = []
            for i, left in enumerate(lefts):
                loaded = _vector((f"a{4 * i + j}" for j in range(4)), 4)
                fragments.append(loaded if isinstance(left, str) else left[step])
                ptx += load(loaded, left, "own", 0, step) if isinstance(left, str) else ""
            for n in range(4):
                where = ("across", n, step) if product.transposed else ("down", step, n, ".trans")
                ptx += load("{b0, b1, b2, b3}", right, *where)
                for fragment, half in itertools.product(fragments, range(2)):
                    total = _vector((f"sum{8 * n + 4 * half + j}" for j in range(4)), 4)
                    ptx += f"""mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
                        {total}, {fragment}, {{b{2 * half}, b{2 * half + 1}}}, {total};"""
    return f"{{ {ptx} {''.join(f'mov.f32 ${i}, sum{i};' for i in range(_SHARE))} }}"


def _vector(names: Iterator[str], size: int) -> str:
    return f"{{{', '.join(itertools.islice(names, size))}}}"


def _descriptor(name: str, tile: str, offset: int, across: int = 8 * 128) -> str:
    """An address, the bytes to the next 64 columns and to the next 8 rows, and the swizzle."""
    low, high = (offset >> 4) + (across >> 4 << 16), (8 * 128 >> 4) + (1 << 30)
    return f"add.s32 t, {tile}, {low}; mov.b64 {name}, {{t, {high}}};"
