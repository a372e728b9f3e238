"""Hands shared memory from one block to another, through global memory and a flag.

The bytes travel as they lie, swizzled or not. A block may wait only for blocks with a lower number.
Those have started before it, so none waits for ever however few SMs are free.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import await_inputs, run_ptx, scatter, sync
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch
from pallas_kernels.mosaic.layouts import F32, I32, THREADS, iota, per_thread
from pallas_kernels.mosaic.target import Live, interpreting
from pallas_kernels.mosaic.tiles import TILE_TYPE
from pallas_kernels.spec import Array

#: Each pair is global memory, and shared memory of its shape: a stack of tiles, or plain floats.
Pairs = Sequence[tuple[Ref, Ref]]


def lowered_flags(count: int) -> Array:
    def body(block: jax.Array, flags: Ref, count: Count) -> None:
        index = block * THREADS + iota(THREADS)
        await_inputs()
        scatter(flags, [index], index * 0, index < count, per_thread())

    buffers = Output((count,), I32), Live(count)
    return launch(body, *buffers, name="flags", blocks=ceil_div(count, THREADS))[0]


def send(pairs: Pairs, flag: Ref | None) -> None:
    """After `plgpu.commit_smem`. When it returns, the shared memory is free again."""
    if interpreting():
        for target, smem in pairs:
            plgpu.copy_smem_to_gmem(smem, target)
        plgpu.wait_smem_to_gmem(0)
        if flag is not None:
            flag[...] = jnp.int32(1)
        return
    copy = "cp.async.bulk.global.shared::cta.bulk_group [${}], [${}], {};"
    ptx = "".join(copy.format(*x) for x in _operands(pairs)) + "cp.async.bulk.commit_group;"
    if flag is None:
        ptx += "cp.async.bulk.wait_group.read 0;"
    else:
        ptx += "cp.async.bulk.wait_group 0; fence.proxy.async.global;"
        ptx += f"st.release.gpu.b32 [${2 * len(pairs)}], 1;"
    _in_one_thread(ptx, pairs, [] if flag is None else [flag], [], writes=True)
    sync()


def receive(pairs: Pairs, flag: Ref | None, barrier: Ref) -> None:
    """Waits for the flag, and starts the copies. Each of them passes `barrier`."""
    if interpreting():
        if flag is not None:
            pl.when(flag[...] != 1)(lambda: jax.debug.callback(_never_sent))
        for source, smem in pairs:
            plgpu.copy_gmem_to_smem(source, smem, barrier)
        return
    ptx, last = "", 2 * len(pairs) + (flag is not None)
    if flag is not None:
        ptx = f""".reg .b32 t; .reg .pred p;
            again: ld.acquire.gpu.b32 t, [${last - 1}]; setp.eq.u32 p, t, 0; @p bra again;
            fence.proxy.async.global;"""
    for source, smem, size in _operands(pairs):
        ptx += f"""mbarrier.arrive.expect_tx.shared::cta.b64 _, [${last}], {size};
            cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
                [${smem}], [${source}], {size}, [${last}];"""
    _in_one_thread(ptx, pairs, [] if flag is None else [flag], [barrier], writes=False)


def _never_sent() -> None:
    raise RuntimeError("a block waits for what no earlier block has sent")


def _operands(pairs: Pairs) -> list[tuple[int, int, int]]:
    """The numbers of each pair's two addresses, and its size in bytes."""
    sizes = (math.prod(smem.shape) * jnp.dtype(smem.dtype).itemsize for _, smem in pairs)
    return [(2 * i, 2 * i + 1, size) for i, size in enumerate(sizes)]


def _in_one_thread(
    ptx: str, pairs: Pairs, flags: list[Ref], barriers: list[Ref], writes: bool
) -> None:
    outer, plain = ref_type(writes=writes), ref_type(writes=True)
    types = [kind for _, x in pairs for kind in (outer, plain if x.dtype == F32 else TILE_TYPE)]
    constraints = "l,r," * len(pairs) + "l," * len(flags) + "r," * len(barriers) + "~{memory}"

    @plgpu.inline_mgpu(arg_types=types + [outer] * len(flags) + [plain] * len(barriers))
    def run(_: Any, *memrefs: ir.Value) -> None:
        pointers = [mgpu.utils.memref_ptr(x) for x in memrefs]
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            run_ptx(f"{{ {ptx} }}", pointers, constraints)

    run(*(ref for pair in pairs for ref in pair), *flags, *barriers)
