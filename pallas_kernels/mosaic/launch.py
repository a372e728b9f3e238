"""Launches a kernel body, on the GPU or in Pallas's interpreter."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.layouts import THREADS
from pallas_kernels.mosaic.target import Launch, Live, Sketch
from pallas_kernels.mosaic.views import View
from pallas_kernels.spec import Array, InPlace

#: The plugin's launcher takes an array of addresses. A launch's words follow from this index on.
FIRST_WORD = 32
Output = jax.ShapeDtypeStruct
Count = jax.Array | int


def launch(
    body: Callable[..., None],
    *buffers: Any,
    name: str,
    blocks: int,
    cluster: int = 1,
    warpgroups: int = 1,
    few_registers: bool = False,
    shares_memory: bool = True,
) -> tuple[Array, ...]:
    """Runs `body(block, *refs)` once for each block, and returns the outputs in order.

    `refs` are the pytrees `buffers` with a reference for each leaf: an array to read, an `InPlace`
    to update, an `Output` to fill, or scratch. A `Live` becomes its value.

    The grid is flat because only CUDA's first axis passes 65,535.
    Consecutive runs of `cluster` blocks are scheduled together and may share a cluster barrier.
    No barriers are inserted for the body: it calls `intrinsics.sync` where threads hand over.
    A `few_registers` kernel takes fewer registers, so that an SM holds more of its blocks.
    Unless a cluster `shares_memory`, its blocks start without waiting for each other.
    """
    leaves, tree = jax.tree.flatten(buffers, is_leaf=lambda x: isinstance(x, View))
    values = [x.value if isinstance(x, InPlace) else x for x in leaves]

    def of_kind(kind: Any, among: list[Any] = leaves) -> dict[int, Any]:
        return {i: x for i, x in enumerate(among) if isinstance(x, kind)}

    views, outputs, aim = of_kind(View, values), of_kind(Output), target.current()
    sizes, pools = aim.sizes, aim.pools
    words = {i: x.value for i, x in of_kind(Live).items()}
    words |= {i: x.offset for i, x in views.items() if x.floats}
    if isinstance(sizes, Sketch):
        sizes.launches.append(Launch([blocks, *words.values(), *pools], list(outputs.values())))
        return tuple(map(View.dense, outputs.values()))

    # In a JAX program, XLA would let the kernel work on slices of larger buffers, as in a scan over
    # stacked states. Those can be misaligned, and an update loses its old value.
    whole = lax.optimization_barrier if sizes is None else lambda x: x
    arrays = of_kind(jax.Array | View, values)
    memory = whole({i: x.parent if i in views else x for i, x in arrays.items()})
    inputs = {i: memory[i] for i in of_kind(jax.Array | View)}
    updates = {i: jax.new_ref(memory[i]) for i in of_kind(InPlace)}
    scratch = {i: x for i, x in enumerate(leaves) if i not in inputs | updates | outputs | words}

    def kernel(*given: Ref) -> None:
        live, lengths = words, {}
        if few_registers and not target.interpreting():
            _hide_block_size()
        if not shares_memory and not target.interpreting():
            _start_apart()
        if sizes is not None:
            passed = _words_from_caller(len(words) + len(pools))
            live = dict(zip(words, passed, strict=False))
            lengths = dict(zip(pools, passed[len(words) :], strict=True))
        refs = live | updates | dict(zip([*inputs, *outputs, *scratch], given, strict=True))
        refs |= {i: x.within(refs[i], live.get(i, x.offset)) for i, x in views.items()}
        block = lax.axis_index("block")
        if cluster > 1:
            block = block * cluster + lax.axis_index("cluster")
        with target.building(aim._replace(lengths=lengths)):
            body(block, *jax.tree.unflatten(tree, [refs[i] for i in range(len(leaves))]))

    clusters = (blocks if sizes is None else 2**31 - 1) // cluster
    mesh: dict[str, Any] = {"grid": (clusters,), "grid_names": ("block",)}
    if cluster > 1:
        mesh |= {"cluster": (cluster,), "cluster_names": ("cluster",)}
    if warpgroups > 1:
        mesh |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    if target.interpreting():
        _require_threads(warpgroups)
    with jax.enable_x64(False):
        results = plgpu.kernel(
            kernel,
            out_type=tuple(outputs.values()),
            scratch_types=list(scratch.values()),
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=True,
                approx_math=True,
                reduction_scratch_bytes=0,
            ),
            interpret=plgpu.InterpretGPUParams() if target.interpreting() else None,
            kernel_name=f"jaxgdn_{name}",
            **mesh,
        )(*inputs.values())
    results, frozen = whole((results, {i: jax.freeze(ref) for i, ref in updates.items()}))
    for i, new in frozen.items():
        leaves[i].value = dataclasses.replace(views[i], parent=new) if i in views else new
    return tuple(results)


def _require_threads(warpgroups: int) -> None:
    """XLA has a thread for each core or CPU device, and a warpgroup that waits keeps its own."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if warpgroups > 1 and max(cores or 1, len(jax.devices("cpu"))) <= warpgroups:
        raise ValueError(
            f"`backend` cannot run: the interpreter needs {warpgroups + 1} threads for this "
            "kernel. Set JAX_NUM_CPU_DEVICES=4 before JAX starts."
        )


def _words_from_caller(count: int) -> list[jax.Array]:
    """Makes the kernel's host code take its grid, and `count` parameters, from a launch's words.

    Pallas has no way to ask for either.
    """
    scalar = plgpu.ShapeDtypeStruct((), jnp.int32, layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(return_type=[scalar] * (count + 1))
    def read(context: Any) -> list[Any]:
        i32, i64 = map(ir.IntegerType.get_signless, (32, 64))
        with ir.InsertionPoint(start := _launch_of(context)):
            words = [
                llvm.load(i32, mgpu.utils.getelementptr(context.buffers, [FIRST_WORD + i], i64))
                for i in range(count + 1)
            ]
            start.operands[1] = arith.index_cast(ir.IndexType.get(), words[0])
        return [mgpu.FragmentedArray.splat(word, (), is_signed=True) for word in words]

    return read()[1:]


@plgpu.inline_mgpu()
def _hide_block_size(context: Any) -> None:
    """Mosaic tells the assembler that one block may have the whole SM, if it knows the size.

    The compiler must still know that there is one warpgroup. Otherwise the number of its barrier
    is not a constant, a block reserves all 16 barriers, and an SM has those for only four blocks.
    """
    for axis, size in zip(gpu.Dimension, (THREADS, 1, 1), strict=True):
        index = arith.index_cast(ir.IntegerType.get_signless(32), gpu.thread_id(axis))
        llvm.intr_assume(
            arith.cmpi(arith.CmpIPredicate.ult, index, mgpu.c(size, index.type)), [], []
        )
    with ir.InsertionPoint(start := _launch_of(context)):
        size = arith.index_cast(ir.IntegerType.get_signless(32), start.operands[4])
        start.operands[4] = arith.index_cast(ir.IndexType.get(), llvm.freeze(size))


@plgpu.inline_mgpu()
def _start_apart(context: Any) -> None:
    """Mosaic starts with a cluster's barrier, for the sake of barriers that its blocks may share.

    Every wait at one empties the SM's L1 cache, also for the other blocks there.
    """
    for op in list(_launch_of(context).regions[0].blocks[0]):
        if "barrier.cluster" in str(getattr(op, "asm_string", "")):
            op.erase()


def _launch_of(context: Any) -> Any:
    [start] = [op for op in context.buffers.owner if op.operation.name == "gpu.launch"]
    return start


def warpgroup(warpgroups: int) -> jax.Array:
    """Which of a block's `warpgroups` this is."""
    return lax.axis_index("warpgroup") if warpgroups > 1 else jnp.int32(0)


def shared_bytes(scratch: Any) -> int:
    """The shared memory that a pytree of scratch takes. Each buffer is padded to 1 KiB."""
    buffers = [x for x in jax.tree.leaves(scratch) if hasattr(x, "dtype")]
    return sum(round_up(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize, 1024) for x in buffers)


def unravel(index: jax.Array, shape: Sequence[Count]) -> list[jax.Array]:
    """The coordinates of a flat, non-negative index. The first is not wrapped."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(lax.rem(index, size))
        index = lax.div(index, size)
    return [index, *reversed(coordinates)]


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple
