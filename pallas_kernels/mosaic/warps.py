"""Operations among the 32 lanes of each warp, with plain twins for the interpreter."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.mosaic.compat import Layout, Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, first_element, run_ptx, with_registers
from pallas_kernels.mosaic.layouts import F32, I32, MMA, THREADS, WARP, per_thread
from pallas_kernels.mosaic.target import interpreting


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


def warp_cumsum(x: jax.Array) -> jax.Array:
    """The inclusive running sum, within each warp, of one int32 or float32 a thread."""
    if interpreting():
        return jnp.cumsum(x.reshape(-1, WARP), axis=1).ravel()
    add = "add.s32" if x.dtype == I32 else "add.f32"
    steps = "".join(
        f"shfl.sync.up.b32 t|p, $0, {1 << i}, 0, -1; @p {add} $0, $0, t;" for i in range(5)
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
    return _lane_ptx("setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;", mask.astype(I32), 1)[
        0
    ]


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
    """For 32 columns in the tensor cores' layout: each warp sets its row of float32 [4, 32]."""
    if interpreting():
        sums_smem[...] = x.reshape(-1, 4, 16, WARP).sum(axis=(0, 2))
        return
    # Eight lanes hold the same eight columns. At each step a lane gives half of its sums away.
    ptx = ".reg .b32 t, y, z, x<8>; .reg .pred p; mov.b32 t, %tid.x;"
    ptx += "".join(f"mov.b32 x{i}, ${i};" for i in range(8))
    for half in (4, 2, 1):
        ptx += f"and.b32 y, t, {4 * half}; setp.ne.u32 p, y, 0;"
        for i in range(half):
            ptx += f"""selp.b32 y, x{i}, x{i + half}, p; selp.b32 z, x{i + half}, x{i}, p;
                shfl.sync.bfly.b32 y, y, {4 * half}, 31, -1; add.f32 x{i}, y, z;"""
    ptx += """and.b32 y, t, 3; bfe.u32 z, t, 2, 1; mad.lo.s32 y, y, 2, z; and.b32 z, t, 120;
        add.s32 y, y, z; mad.lo.s32 y, y, 4, $8; st.shared.b32 [y], x0;"""

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=True), MMA.layout))
    def run(_: Any, memref: ir.Value, array: Any) -> None:
        by_column = array.registers.reshape(-1, 4, 2).swapaxes(0, 1).reshape(4, -1)
        pairs = [functools.reduce(arith.addf, registers) for registers in by_column]
        own = [vector.extract(pair, [], [i]) for pair in pairs for i in (0, 1)]
        run_ptx(f"{{ {ptx} }}", [*own, mgpu.utils.memref_ptr(memref)], "f," * 8 + "r,~{memory}")

    run(sums_smem, x)


def quarters(width: int) -> Layout:
    """For `store_row_products`: four lanes share a row, and each warp has a quarter of it."""
    vector = math.gcd(8, width // 16)
    tiling = plgpu.Tiling(((8, 16 * vector), (4 * vector,), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)


def store_row_products(first_smem: Ref, others_smem: Ref, pairs: Sequence[tuple[Any, Any]]) -> None:
    """Each warp stores its share of the sum of `left @ right.T`: one matrix, and a stack of three.

    The operands are bfloat16, in `quarters`. Their columns may meet in any order, so a thread's
    own serve as they are.
    """
    if interpreting():
        share = sum(jnp.dot(x, y.T, preferred_element_type=F32) for x, y in pairs) / 4
        first_smem[...], others_smem[...] = share, jnp.broadcast_to(share, others_smem.shape)
        return
    layout = quarters(pairs[0][0].shape[1])

    @plgpu.inline_mgpu(arg_types=([ref_type(writes=True)] * 2, [(layout, layout)] * len(pairs)))
    def run(_: Any, memrefs: Any, arrays: Any) -> None:
        i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
        operands = [(_words(x), _words(y)) for x, y in arrays]
        (warp, row, _), _ = ir.MemRefType(memrefs[1].type).get_strides_and_offset()
        place = f"""{{ .reg .b32 t, x, y; .reg .pred p; mov.b32 t, %tid.x;
            bfe.u32 x, t, 5, 2; setp.eq.u32 p, x, 0; sub.s32 x, x, 1;
            mad.lo.s32 y, x, {4 * warp}, $2; selp.b32 y, $1, y, p;
            and.b32 x, t, 3; mad.lo.s32 y, x, 8, y;
            bfe.u32 x, t, 2, 3; mad.lo.s32 $0, x, {4 * row}, y; }}"""
        corner = llvm.inline_asm(i32, [*map(mgpu.utils.memref_ptr, memrefs)], place, "=r,r,r")
        groups, columns = (size // 8 for size in first_smem.shape)
        for i, j in itertools.product(range(0, groups, 2), range(columns)):
            total = [mgpu.c(0, f32)] * 4
            for left, right in operands:
                for k in range(0, len(left[0]), 2):
                    upper, lower = (left[min(n, groups - 1)][k : k + 2] for n in (i, i + 1))
                    fragment = [upper[0], lower[0], upper[1], lower[1]]
                    total = multiply_fragments(total, fragment, right[j][k : k + 2], "bf16")
            for half in range(min(2, groups - i)):
                ptx = f"st.shared.v2.f32 [$0 + {32 * ((i + half) * row + j)}], {{$1, $2}};"
                run_ptx(ptx, [corner, *total[2 * half : 2 * half + 2]], "r,f,f,~{memory}")

    run([first_smem, others_smem], list(pairs))


def multiply_fragments(
    total: Sequence[ir.Value], left: Sequence[ir.Value], right: Sequence[ir.Value], kind: str
) -> list[ir.Value]:
    """For inline code: a warp's product of 16 x 16 and 16 x 8, added to `total`."""
    ptx = f"""mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
        {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};"""
    return [*run_ptx(ptx, [*left, *right, *total], "=f," * 4 + "r," * 6 + "f,f,f,f")]


def _words(array: Any) -> list[list[ir.Value]]:
    """For each eight rows in `quarters`, a thread's words. A zero makes their number even."""
    i32, count = ir.IntegerType.get_signless(32), array.layout.vector_length // 2
    groups = []
    for registers in array.registers.reshape(len(array.registers), -1):
        vectors = (vector.bitcast(ir.VectorType.get((count,), i32), x) for x in registers)
        words = [vector.extract(x, [], [i]) for x in vectors for i in range(count)]
        groups.append(words + [mgpu.c(0, i32)] * (len(words) % 2))
    return groups


def uniform(x: jax.Array) -> jax.Array:
    """One int32 a thread, which is the same in all of them, as a scalar."""
    if interpreting():
        return x[0]
    result = plgpu.ShapeDtypeStruct((), I32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(per_thread(),), return_type=result)
    def run(_: Any, array: Any) -> Any:
        return mgpu.FragmentedArray.splat(first_element(array.registers.item()), (), is_signed=True)

    return run(x)


def sync_warp() -> None:
    """Like `sync`, among the lanes of each warp."""
    if not interpreting():
        plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()


def _lane_ptx(ptx: str, x: jax.Array, outputs: int) -> list[jax.Array]:
    """Runs PTX, with scratch `t` and predicate `p`, from one word a thread to `outputs` more."""
    result = plgpu.ShapeDtypeStruct((THREADS,), I32, layout=per_thread())

    @plgpu.inline_mgpu(arg_types=(per_thread(),), return_type=[result] * outputs)
    def run(_: Any, array: Any) -> list[Any]:
        register = array.registers.item()
        code = f"{{ .reg .b32 t; .reg .pred p; {ptx} }}"
        values = [*run_ptx(code, [first_element(register)], "=r," * outputs + "r")]
        return [with_registers(array, [vector.broadcast(register.type, v)], True) for v in values]

    return [lax.bitcast_convert_type(y, x.dtype) for y in run(lax.bitcast_convert_type(x, I32))]
