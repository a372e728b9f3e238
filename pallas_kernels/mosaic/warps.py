"""Operations among the 32 lanes of each warp, with plain twins for the interpreter."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, run_ptx
from pallas_kernels.mosaic.layouts import EIGHTS, I32, THREADS, WARP, WARPS, full, per_thread
from pallas_kernels.mosaic.registers import first_element, with_registers
from pallas_kernels.mosaic.target import interpreting

T = TypeVar("T")


def on_warps(first: int, count: int = 1) -> Callable[[Callable[[], None]], None]:
    """`pl.when`, for work that only some warps of a block of one warpgroup need do.

    It must pass no barrier, and those warps must hold all that matters of its arrays.
    """
    if interpreting() or count >= WARPS:
        return lambda work: work()
    warp = _own_warp()
    return pl.when((warp >= first) & (warp < first + count))


def for_warp(warp: int, loads: Callable[[], T]) -> T:
    """Starts loads for later work `on_warps(warp)`. They give scalars, or an element a lane."""
    if interpreting():
        return loads()

    def anything(like: jax.ShapeDtypeStruct) -> jax.Array:
        """After a constant the compiler would widen a value where it is loaded, and wait there."""
        bits = _own_warp().astype(f"int{8 * like.dtype.itemsize}")
        return full(like.shape, lax.bitcast_convert_type(bits, like.dtype), dtype=like.dtype)

    results = jax.eval_shape(loads)
    return lax.cond(_own_warp() == warp, loads, lambda: jax.tree.map(anything, results))


def warps_per_group() -> int:
    """For work that each warp does alone."""
    return 1 if interpreting() else WARPS


def own_warp() -> jax.Array:
    """Its number in the block, on a GPU."""
    return _own_warp()


@plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), I32, layout=SCALAR))
def _own_warp(_: Any) -> Any:
    # The shuffle tells the assembler that the lanes agree. Without side effects it is done once.
    ptx = "mov.b32 $0, %tid.x; shr.u32 $0, $0, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1;"
    warp = llvm.inline_asm(ir.IntegerType.get_signless(32), [], ptx, "=r")
    return mgpu.FragmentedArray.splat(warp, (), is_signed=True)


def own_of_four() -> jax.Array | slice:
    """The index of this warp's number, among one for each warp of a warpgroup. See `fill`."""
    return slice(None) if interpreting() else own_warp() & (WARPS - 1)


def fill(ref: Ref, x: jax.Array) -> None:
    """With a scalar, such as a `peak`."""
    ref[...] = jnp.broadcast_to(x, ref.shape)


def warp_rank(keys: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """For one key a thread: how many earlier lanes of its warp hold that key, and how many in all.

    Keys are under `2 ** bits`.
    """
    if interpreting():
        lanes = keys.reshape(-1, WARP)
        same = lanes[:, :, None] == lanes[:, None, :]
        return jnp.tril(same, -1).sum(-1, dtype=I32).ravel(), same.sum(-1, dtype=I32).ravel()
    # One ballot a bit: `match.any` takes a step for each distinct key, and most keys differ.
    narrow = "".join(
        f"""and.b32 t, $2, {1 << bit}; setp.ne.u32 p, t, 0; vote.sync.ballot.b32 t, p, -1;
            @!p not.b32 t, t; and.b32 same, same, t;"""
        for bit in range(bits)
    )
    count = "popc.b32 $1, same; mov.u32 t, %lanemask_lt; and.b32 t, t, same; popc.b32 $0, t;"
    ranks, totals = _lane_ptx(f".reg .b32 same; mov.b32 same, -1; {narrow} {count}", keys, 2)
    return ranks, totals


def warp_cumsum(x: jax.Array, reverse: bool = False) -> jax.Array:
    """The inclusive running sum, within each warp, of one int32 or float32 a thread."""
    if interpreting():
        return lax.cumsum(x.reshape(-1, WARP), 1, reverse).ravel()
    add = "add.s32" if x.dtype == I32 else "add.f32"
    way, end = ("down", WARP - 1) if reverse else ("up", 0)
    steps = "".join(
        f"shfl.sync.{way}.b32 t|p, $0, {1 << i}, {end}, -1; @p {add} $0, $0, t;" for i in range(5)
    )
    return _lane_ptx(f"mov.b32 $0, $1; {steps}", x, 1)[0]


def warp_max(x: jax.Array) -> jax.Array:
    """For one int32 a thread, the largest in its warp."""
    if interpreting():
        return jnp.repeat(x.reshape(-1, WARP).max(axis=1), WARP)
    return _lane_ptx("redux.sync.max.s32 $0, $1, -1;", x, 1)[0]


def warp_ballot(mask: jax.Array) -> jax.Array:
    """For one flag a thread, those of its warp as an int32, in which lane j has bit j."""
    if interpreting():
        return warp_sum(mask.astype(I32) << (jnp.arange(THREADS, dtype=I32) % WARP))
    ptx = "setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;"
    return _lane_ptx(ptx, mask.astype(I32), 1)[0]


def warp_previous(x: jax.Array) -> jax.Array:
    """For one word a thread, that of the lane before. The first lane keeps its own."""
    if interpreting():
        return x.reshape(-1, WARP)[:, jnp.maximum(jnp.arange(WARP) - 1, 0)].ravel()
    return _lane_ptx("shfl.sync.up.b32 $0, $1, 1, 0, -1;", x, 1)[0]


def count_bits(x: jax.Array) -> jax.Array:
    """How many are set, in one int32 a thread."""
    return lax.population_count(x) if interpreting() else _lane_ptx("popc.b32 $0, $1;", x, 1)[0]


def warp_sum(x: jax.Array) -> jax.Array:
    """For one int32 or float32 a thread, the sum over its warp."""
    if interpreting():
        return jnp.repeat(x.reshape(-1, WARP).sum(axis=1), WARP)
    if x.dtype == I32:
        return _lane_ptx("redux.sync.add.s32 $0, $1, -1;", x, 1)[0]
    steps = "".join(
        f"shfl.sync.bfly.b32 t, $0, {1 << i}, 31, -1; add.f32 $0, $0, t;" for i in range(5)
    )
    return _lane_ptx(f"mov.b32 $0, $1; {steps}", x, 1)[0]


def store_column_sums(sums_smem: Ref, x: jax.Array) -> None:
    """For 32 columns in `EIGHTS`: each warp sets its row of float32 [4, 32]."""
    if interpreting():
        sums_smem[...] = x.reshape(-1, 4, 16, WARP).sum(axis=(0, 2))
        return
    ptx = ".reg .b32 t, y, z, x<8>; .reg .pred p; mov.b32 t, %tid.x;"
    ptx += "".join(f"mov.b32 x{i}, ${i};" for i in range(8))
    ptx += column_sums_ptx(8)
    ptx += """and.b32 y, t, 3; bfe.u32 z, t, 2, 3; mad.lo.s32 y, y, 8, z; and.b32 z, t, 96;
        add.s32 y, y, z; mad.lo.s32 y, y, 4, $8; st.shared.b32 [y], x0;"""

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=True), EIGHTS.layout))
    def run(_: Any, memref: ir.Value, array: Any) -> None:
        add = functools.partial(arith.addf, fastmath=arith.FastMathFlags.contract)
        halves = [functools.reduce(add, half) for half in array.registers.reshape(-1, 2).T]
        own = [vector.extract(half, [], [i]) for half in halves for i in range(4)]
        run_ptx(f"{{ {ptx} }}", [*own, mgpu.utils.memref_ptr(memref)], "f," * 8 + "r,~{memory}")

    run(sums_smem, x)


def column_sums_ptx(count: int) -> str:
    """Eight lanes, four apart, each hold `count` numbers x0, x1 and so on, for the same columns.

    At each step a lane gives half of its sums away, until it has an eighth of the totals.
    """
    ptx = ""
    for half, distance in zip((count // 2, count // 4, count // 8), (16, 8, 4), strict=True):
        ptx += f"and.b32 y, t, {distance}; setp.ne.u32 p, y, 0;"
        for i in range(half):
            ptx += f"""selp.b32 y, x{i}, x{i + half}, p; selp.b32 z, x{i + half}, x{i}, p;
                shfl.sync.bfly.b32 y, y, {distance}, 31, -1; add.f32 x{i}, y, z;"""
    return ptx


def uniform(x: jax.Array) -> jax.Array:
    """One int32 a thread, which is the same in all of them, as a scalar."""
    if interpreting():
        return x[0]
    result = plgpu.ShapeDtypeStruct((), I32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(per_thread(x.size),), return_type=result)
    def run(_: Any, array: Any) -> Any:
        return mgpu.FragmentedArray.splat(first_element(array.registers.item()), (), is_signed=True)

    return run(x)


def sync_warp() -> None:
    """Like `sync`, among the lanes of each warp."""
    if not interpreting():
        plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()


def _lane_ptx(ptx: str, x: jax.Array, outputs: int) -> list[jax.Array]:
    """Runs PTX, with scratch `t` and predicate `p`, from one word a thread to `outputs` more."""
    result = plgpu.ShapeDtypeStruct(x.shape, I32, layout=per_thread(x.size))

    @plgpu.inline_mgpu(arg_types=(per_thread(x.size),), return_type=[result] * outputs)
    def run(_: Any, array: Any) -> list[Any]:
        register = array.registers.item()
        code = f"{{ .reg .b32 t; .reg .pred p; {ptx} }}"
        values = [*run_ptx(code, [first_element(register)], "=r," * outputs + "r")]
        return [with_registers(array, [vector.broadcast(register.type, v)], True) for v in values]

    return [lax.bitcast_convert_type(y, x.dtype) for y in run(lax.bitcast_convert_type(x, I32))]
