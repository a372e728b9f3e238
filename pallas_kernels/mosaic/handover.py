"""Hands shared memory from one block to another, through global memory and a flag.

The bytes travel as they lie, swizzled or not. A block may wait only for blocks with a lower ticket.
Those have started before it, so none waits for ever however few SMs are free.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic import thread_copies
from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import (
    SCALAR,
    await_inputs,
    one_thread,
    ptx_function,
    run_ptx,
    scatter,
    size_of,
    sync,
)
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch
from pallas_kernels.mosaic.layouts import F32, I32, THREADS, iota, per_thread
from pallas_kernels.mosaic.target import Live, has, interpreting
from pallas_kernels.mosaic.tiles import TILE_TYPE
from pallas_kernels.spec import Array

#: Each pair is global memory, and shared memory of its shape: a stack of tiles, or plain floats.
Pairs = Sequence[tuple[Ref, Ref]]


def lowered_flags(count: int) -> Array:
    """`count` flags, and after them the counter of `take_ticket`."""
    count += 1

    def body(block: jax.Array, flags: Ref, count: Count) -> None:
        index = block * THREADS + iota(THREADS)
        await_inputs()
        scatter(flags, [index], index * 0, index < count, per_thread())

    buffers = Output((count,), I32), Live(count)
    return launch(body, *buffers, name="flags", blocks=ceil_div(count, THREADS))[0]


def take_ticket(block: jax.Array, counter: Ref, smem: Ref) -> jax.Array:
    """How many blocks took one before this `block`. CUDA may start them in any order.

    Every thread of the block calls this. It borrows the first word of `smem`, and the second
    barrier keeps that word until every warp has read it.
    """
    if interpreting():  # It runs the blocks one after another.
        return block
    ptx = """{
        .reg .b32 t; .reg .pred first; mov.b32 t, %tid.x; setp.eq.u32 first, t, 0;
        @first atom.relaxed.gpu.global.add.u32 t, [$1], 1; @first st.shared.b32 [$2], t;
        bar.sync 0; ld.shared.b32 t, [$2]; redux.sync.max.s32 $0, t, -1; bar.sync 0;
    }"""
    return ptx_function(ptx, "=r,l,r,~{memory}", *[ref_type(writes=True)] * 2)(counter, smem)


def send(pairs: Pairs) -> None:
    """After `commit_smem`. When it returns, the shared memory is free again."""
    if interpreting():
        for target, smem in pairs:
            plgpu.copy_smem_to_gmem(smem, target)
        plgpu.wait_smem_to_gmem(0)
        return
    if not has("TMA"):
        _by_threads(pairs, [])
        sync()
        return
    copy = "cp.async.bulk.global.shared::cta.bulk_group [${}], [${}], {};"
    ptx = "".join(copy.format(*x) for x in _operands(pairs)) + "cp.async.bulk.commit_group;"
    _in_one_thread(f"{ptx} cp.async.bulk.wait_group.read 0;", pairs, [])
    sync()


def raise_flag(flag: Ref) -> None:
    """Once all that this warpgroup has sent has arrived."""
    if interpreting():
        flag[...] = jnp.int32(1)
        return
    # What the threads have stored precedes the `sync` in `send`, and so the release covers it.
    ptx = "cp.async.bulk.wait_group 0; fence.proxy.async.global;" if has("TMA") else ""
    ptx += "st.release.gpu.b32 [$0], 1;"

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=True),))
    def run(_: Any, memref: ir.Value) -> None:
        with one_thread(mgpu.ThreadSubset.WARPGROUP):
            run_ptx(ptx, [mgpu.utils.memref_ptr(memref)], "l,~{memory}")

    run(flag)


def await_flags(flags: Ref, first: jax.Array, stride: int, count: jax.Array) -> jax.Array:
    """Waits for the first of `count` flags. Returns how many are up in a row, as this warp saw.

    A look takes as long as the loads ahead of it, so it takes in up to 32 flags.
    """
    if interpreting():
        pl.when(flags[first] != 1)(lambda: jax.debug.callback(_never_sent))
        return jnp.int32(1)
    ptx = f"""{{
        .reg .b32 t; .reg .b64 flag; .reg .pred p;
        mov.b32 t, %laneid; min.s32 t, t, $3; mad.lo.s32 t, t, {stride}, $2;
        mad.wide.s32 flag, t, 4, $1;
        again: ld.acquire.gpu.b32 t, [flag]; setp.eq.u32 p, t, 0; vote.sync.ballot.b32 t, p, -1;
        brev.b32 t, t; clz.b32 t, t; setp.eq.u32 p, t, 0; @p bra again;
        bar.warp.sync -1; mov.b32 $0, t;
    }}"""
    look = ptx_function(ptx, "=r,l,r,r,~{memory}", ref_type(writes=False), SCALAR, SCALAR)
    return look(flags, first, count - 1)


def receive(pairs: Pairs, barrier: Ref) -> None:
    """Starts the copies, each of which passes `barrier`."""
    if interpreting():
        for source, smem in pairs:
            plgpu.copy_gmem_to_smem(source, smem, barrier)
        return
    if not has("TMA"):
        _by_threads(pairs, [barrier])
        return
    ptx, last = "", 2 * len(pairs)
    for source, smem, size in _operands(pairs):
        ptx += f"""mbarrier.arrive.expect_tx.shared::cta.b64 _, [${last}], {size};
            cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
                [${smem}], [${source}], {size}, [${last}];"""
    _in_one_thread(ptx, pairs, [barrier])


def _never_sent() -> None:
    raise RuntimeError("a block waits for what no earlier block has sent")


def _operands(pairs: Pairs) -> list[tuple[int, int, int]]:
    """The numbers of each pair's two addresses, and its size in bytes."""
    return [(2 * i, 2 * i + 1, size_of(smem)) for i, (_, smem) in enumerate(pairs)]


def _arguments(pairs: Pairs, barriers: list[Ref]) -> tuple[list[Ref], list[Any]]:
    """The references of each pair and then the barrier, if they are received. Also their types."""
    outer, plain = ref_type(writes=not barriers), ref_type(writes=True)
    types = [kind for _, x in pairs for kind in (outer, plain if x.dtype == F32 else TILE_TYPE)]
    return [ref for pair in pairs for ref in pair] + barriers, types + [plain] * len(barriers)


def _by_threads(pairs: Pairs, barriers: list[Ref]) -> None:
    refs, types = _arguments(pairs, barriers)

    @plgpu.inline_mgpu(arg_types=types)
    def copy(_: Any, *memrefs: ir.Value) -> None:
        for memory, smem, size in _operands(pairs):
            run = thread_copies.Run(memrefs[memory], memrefs[smem], size)
            if barriers:
                thread_copies.fetch(run)
                thread_copies.arrive_when_fetched(memrefs[-1])
            else:
                thread_copies.send(run)

    copy(*refs)


def _in_one_thread(ptx: str, pairs: Pairs, barriers: list[Ref]) -> None:
    constraints = "l,r," * len(pairs) + "r," * len(barriers) + "~{memory}"
    refs, types = _arguments(pairs, barriers)
    ptx_function(f"{{ {ptx} }}", constraints, *types, among=mgpu.ThreadSubset.WARPGROUP)(*refs)
