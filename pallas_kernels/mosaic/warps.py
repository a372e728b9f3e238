"""Operations among the 32 lanes of each warp, with plain twins for the interpreter."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.mosaic.intrinsics import SCALAR, first_element, with_registers
from pallas_kernels.mosaic.layouts import I32, THREADS, WARP, per_thread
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


def warp_sum(x: jax.Array) -> jax.Array:
    """For one float32 a thread, the sum over its warp."""
    if interpreting():
        return jnp.repeat(x.reshape(-1, WARP).sum(axis=1), WARP)
    steps = "".join(
        f"shfl.sync.bfly.b32 t, $0, {1 << i}, 31, -1; add.f32 $0, $0, t;" for i in range(5)
    )
    return _lane_ptx(f"mov.b32 $0, $1; {steps}", x, 1)[0]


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
        types = [array.mlir_dtype] * outputs
        packed = llvm.inline_asm(
            llvm.StructType.get_literal(types) if outputs > 1 else types[0],
            [first_element(register)],
            f"{{ .reg .b32 t; .reg .pred p; {ptx} }}",
            "=r," * outputs + "r",
            has_side_effects=True,
        )
        values = [packed]
        if outputs > 1:
            values = [llvm.extractvalue(types[0], packed, [i]) for i in range(outputs)]
        return [with_registers(array, [vector.broadcast(register.type, v)], True) for v in values]

    return [lax.bitcast_convert_type(y, x.dtype) for y in run(lax.bitcast_convert_type(x, I32))]
