"""Counters in global memory, by which a block tells later ones how much it has written.

The rule of `handover` holds: a block may wait only for blocks that have started before it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, gather, run_ptx
from pallas_kernels.mosaic.layouts import I32, per_thread
from pallas_kernels.mosaic.target import interpreting


def report(counter: Ref, count: jax.Array) -> None:
    """Raises a counter, after all the writes that a `sync` or a barrier has shown to this warp."""
    if interpreting():
        counter[...] = count
        return

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=True), SCALAR))
    def run(_: Any, memref: ir.Value, value: Any) -> None:
        operands = [mgpu.utils.memref_ptr(memref), value.registers.item()]
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            run_ptx("red.release.gpu.global.max.s32 [$0], $1;", operands, "l,r,~{memory}")

    run(counter, count)


def passed(counters: Ref, count: jax.Array) -> jax.Array:
    """Waits until all of a few `counters` are above `count`. Returns the lowest that it saw."""
    if interpreting():
        every = jnp.arange(counters.shape[0])
        lowest = gather(counters, [every], every >= 0, per_thread()).min()
        pl.when(lowest <= count)(lambda: jax.debug.callback(_never_reported))
        return lowest
    ptx = f"""{{
        .reg .b32 t; .reg .b64 counter; .reg .pred p;
        mov.b32 t, %laneid; min.s32 t, t, {counters.shape[0] - 1}; mad.wide.s32 counter, t, 4, $1;
        again: ld.acquire.gpu.b32 t, [counter]; redux.sync.min.s32 t, t, -1;
        setp.le.s32 p, t, $2; @p nanosleep.u32 200; @p bra again;
        bar.warp.sync -1; mov.b32 $0, t;
    }}"""
    result = plgpu.ShapeDtypeStruct((), I32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=False), SCALAR), return_type=result)
    def run(_: Any, memref: ir.Value, value: Any) -> Any:
        operands, i32 = [mgpu.utils.memref_ptr(memref), value.registers.item()], value.mlir_dtype
        lowest = llvm.inline_asm(i32, operands, ptx, "=r,l,r,~{memory}", has_side_effects=True)
        return mgpu.FragmentedArray.splat(lowest, (), is_signed=True)

    return run(counters, count)


def _never_reported() -> None:
    raise RuntimeError("a block waits for what no earlier block has written")
