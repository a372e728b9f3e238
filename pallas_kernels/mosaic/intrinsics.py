"""GPU operations that Pallas does not offer, each with a plain twin for the interpreter."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from pallas_kernels.mosaic.compat import Layout, Ref, ref_type
from pallas_kernels.mosaic.layouts import I32, THREADS, WARP, iota, per_thread, swizzle_transforms
from pallas_kernels.mosaic.registers import first_element, vector_of, with_registers
from pallas_kernels.mosaic.target import has, interpreting

Index = jax.Array | int
SCALAR = plgpu.Layout.WG_SPLAT(())
CACHE_LINE = 128
#: The assembler moves no instruction across a profiler's event. This one has no counter.
KEEP_ORDER = "pmevent.mask 0;"


def sync() -> None:
    """A barrier for the warpgroup: its earlier loads and stores precede its later ones."""
    if not interpreting():
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def sync_cluster() -> None:
    """A barrier for all the threads of a cluster, which orders no memory."""
    if not interpreting():
        ptx_function("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "~{memory}")()


def commit_smem() -> None:
    """A `sync` that also shows shared memory to Hopper's tensor cores and its copy engine."""
    plgpu.commit_smem() if interpreting() or has("TMA") else sync()


def agree(count: jax.Array) -> jax.Array:
    """A `sync` for a block of one warpgroup, which gives every warp the first one's `count`.

    Each warp loads a value from global memory for itself, and another block may change it in
    between. Warps that then took different branches would wait for ever at different barriers.
    `count` is at most 32, and a negative one gives zero.
    """
    if interpreting():
        return jnp.maximum(count, 0)
    ptx = """{
        .reg .b32 t; .reg .pred p;
        mov.u32 t, %tid.x; setp.lt.s32 p, t, $1; bar.red.popc.u32 $0, 0, p;
    }"""
    return ptx_function(ptx, "=r,r,~{memory}", SCALAR)(count)


def await_inputs(starts_early: bool = True) -> None:
    """Waits for the kernels earlier in the stream, and lets the next one start its prologue.

    Every kernel calls this before it reads or writes global memory. It is what allows a launch
    to overlap the kernel before it (programmatic dependent launch), if it `starts_early`.
    """
    if not interpreting() and has("dependent launch"):
        # Mosaic asks for a dependent launch only where it sees its own form of the wait.
        if starts_early:
            plgpu.griddepcontrol_wait()
        else:
            ptx_function("griddepcontrol.wait;", "~{memory}")()
        plgpu.griddepcontrol_launch_dependents()


def peek(index: Ref) -> jax.Array:
    """Reads an int32 before `await_inputs`. It may be stale, so it can only guide a `prefetch`."""
    if interpreting():
        return index[...]

    result = plgpu.ShapeDtypeStruct((), I32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=False),), return_type=result)
    def load(_: Any, memref: ir.Value) -> Any:
        # Volatile, so that the stale value stays out of the L1 cache.
        i32 = ir.IntegerType.get_signless(32)
        value = llvm.load(i32, mgpu.utils.memref_ptr(memref), volatile_=True)
        return mgpu.FragmentedArray.splat(value, (), is_signed=True)

    return load(index)


def prefetch(*refs: Ref, by_warp: bool = False) -> None:
    """Starts moving contiguous global memory into the L2 cache.

    Safe before `await_inputs`, because that cache is coherent with later writes. It is the
    whole block's work, unless only one warp calls it, `by_warp`.
    """
    if interpreting():
        return
    in_bulk, threads = has("TMA"), WARP if by_warp else THREADS
    among = mgpu.ThreadSubset.WARP if by_warp else mgpu.ThreadSubset.BLOCK

    def instructions(size: int) -> str:
        if size <= CACHE_LINE:
            return "prefetch.global.L2 [$0];"
        if in_bulk:
            return f"cp.async.bulk.prefetch.L2.global [$0], {size};"
        ptx = f".reg .b32 t, x; .reg .b64 line; mov.b32 t, %tid.x; and.b32 t, t, {threads - 1};"
        for first in range(0, size, threads * CACHE_LINE):
            ptx += f"""mad.lo.s32 x, t, {CACHE_LINE}, {first}; min.s32 x, x, {size - 1};
                mad.wide.s32 line, x, 1, $0; prefetch.global.L2 [line];"""
        return f"{{ {ptx} }}"

    @plgpu.inline_mgpu(arg_types=[ref_type(writes=False)] * len(refs))
    def start(_: Any, *memrefs: ir.Value) -> None:
        with one_thread(among) if in_bulk else contextlib.nullcontext():
            for ref, memref in zip(refs, memrefs, strict=True):
                run_ptx(instructions(size_of(ref)), [mgpu.utils.memref_ptr(memref)], "l")

    start(*refs)


def prefetch_at(ref: Ref, indices: Sequence[jax.Array | int], layout: Layout) -> None:
    """`prefetch` for the cache lines of `ref[indices]`, all of which are in bounds."""
    if interpreting():
        return

    def start(pointer: ir.Value) -> None:
        run_ptx("prefetch.global.L2 [$0];", [pointer], "l")

    _at_each_register(start, ref, indices, layout)


def gather(ref: Ref, indices: Sequence[Index], mask: jax.Array, layout: Layout) -> jax.Array:
    """`ref[indices]` where `mask` holds, and zero elsewhere without touching memory.

    Within one vector of `layout` the mask must be constant and the elements adjacent and aligned.
    """
    if interpreting():
        return jnp.where(mask, ref[...][_in_bounds(ref, indices, mask)], 0)

    def load(pointer: ir.Value, live: ir.Value) -> ir.Value:
        element = mgpu.utils.dtype_to_ir_type(ref.dtype)
        register = ir.VectorType.get((layout.to_mgpu().vector_length,), element)
        branch = scf.IfOp(first_element(live), [register], has_else=True)  # type: ignore[call-arg,arg-type]
        with ir.InsertionPoint(branch.then_block):
            scf.yield_([llvm.load(register, pointer, alignment=mgpu.bytewidth(register))])
        with ir.InsertionPoint(branch.else_block):
            scf.yield_([mgpu.c(0, register)])
        return branch.result

    return _at_each_register(load, ref, indices, layout, mask, returns=True)


def scatter(
    ref: Ref, indices: Sequence[Index], value: jax.Array, mask: jax.Array, layout: Layout
) -> None:
    """`ref[indices] = value` where `mask` holds, under the same rules as `gather`."""
    value = value.astype(ref.dtype)
    if interpreting():
        ref[...] = ref[...].at[_dropped(ref, indices, mask)].set(value, mode="drop")
        return

    def store(pointer: ir.Value, live: ir.Value, register: ir.Value) -> None:
        with mgpu.when(first_element(live)):
            llvm.store(register, pointer, alignment=mgpu.bytewidth(register.type))

    _at_each_register(store, ref, indices, layout, mask, value, writes=True)


def pick(ref: Ref, *indices: Index, size: int = THREADS) -> jax.Array:
    """A `gather` of a vector that is dealt out `per_thread`, with no mask."""
    return gather(ref, indices, _every_thread(size), per_thread(size))


def put(ref: Ref, *indices: Index, value: jax.Array) -> None:
    """A `scatter` of one element by every thread."""
    scatter(ref, indices, value, _every_thread(), per_thread())


def store_swizzled(ref: Ref, value: jax.Array, layout: Layout, width: int) -> None:
    """A store to swizzled shared memory that may have bank conflicts, which JAX 0.11 refuses."""
    if interpreting():
        ref[...] = value
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(swizzle_transforms(ref.dtype, width)), layout))
    def store(_: Any, memref: ir.Value, array: Any) -> None:
        array.store_tiled(memref, swizzle=width, optimized=False)

    store(ref, value)


def tally(counts: Ref, indices: Sequence[Index], amount: Index = 1) -> jax.Array:
    """Each thread atomically adds its `amount` to `counts[indices]`, and gets what was there."""
    amounts = jnp.broadcast_to(jnp.asarray(amount, I32), (THREADS,))
    if interpreting():
        places, old = _in_bounds(counts, indices, _every_thread()), counts[...]
        counts[...] = old.at[places].add(amounts)
        same = jnp.stack([x[:, None] == x for x in places]).all(axis=0)
        return old[places] + (jnp.tril(same, -1) * amounts).sum(axis=1, dtype=I32)

    def add(pointer: ir.Value, register: ir.Value) -> ir.Value:
        order = llvm.AtomicOrdering.monotonic
        old = llvm.atomicrmw(llvm.AtomicBinOp.add, pointer, first_element(register), order)
        return vector_of([old])

    return _at_each_register(add, counts, indices, per_thread(), amounts, writes=True, returns=True)


def take_ticket(counter: Ref) -> jax.Array:
    """One warp atomically adds one to a `counter` in global memory, and gets what was there."""
    if interpreting():
        ticket = counter[...]
        counter[...] = ticket + 1
        return ticket
    ptx = """{
        .reg .b32 t; .reg .pred first; mov.b32 t, %laneid; setp.eq.u32 first, t, 0;
        @first atom.relaxed.gpu.global.add.u32 t, [$1], 1; shfl.sync.idx.b32 $0, t, 0, 31, -1;
    }"""
    return ptx_function(ptx, "=r,l,~{memory}", ref_type(writes=True))(counter)


def scatter_to_first_block(
    smem: Ref, index: jax.Array, value: jax.Array, mask: jax.Array, barrier: Ref
) -> None:
    """A `scatter` of one int32 a thread, into the shared memory of the cluster's first block.

    Each word counts as four of the bytes that `barrier` expects there. It has no twin, so the
    interpreter must do without the cluster.
    """
    ptx = """{
        .reg .b32 word, barrier; .reg .pred live; setp.ne.u32 live, $3, 0;
        mad.lo.s32 word, $2, 4, $0; mapa.shared::cluster.u32 word, word, 0;
        mapa.shared::cluster.u32 barrier, $1, 0;
        @live st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [word], $4, [barrier];
    }"""

    @plgpu.inline_mgpu(arg_types=([ref_type(writes=True)] * 2, [per_thread()] * 3))
    def send(_: Any, memrefs: Any, arrays: Any) -> None:
        words = [first_element(x.registers.item()) for x in arrays]
        run_ptx(ptx, [*map(mgpu.utils.memref_ptr, memrefs), *words], "r,r,r,r,r,~{memory}")

    send([smem, barrier], [index, mask.astype(I32), value])


def expect_from_cluster(barrier: Ref, size: Index) -> None:
    """Makes a new `barrier` wait for `size` bytes too. Every thread of the cluster calls this."""
    expect = "mbarrier.expect_tx.shared::cta.b64 [$0], $1; fence.mbarrier_init.release.cluster;"
    types = ref_type(writes=True), SCALAR
    in_one = ptx_function(expect, "r,r,~{memory}", *types, among=mgpu.ThreadSubset.BLOCK)
    in_one(barrier, jnp.asarray(size, I32))
    sync_cluster()  # No block may send before the first has set up its barrier.


def size_of(ref: Ref) -> int:
    """In bytes."""
    return math.prod(ref.shape) * jnp.dtype(ref.dtype).itemsize


def one_thread(
    among: mgpu.ThreadSubset = mgpu.ThreadSubset.BLOCK,
) -> contextlib.AbstractContextManager[None]:
    """For inline code that only one thread of the block, or of each warpgroup, may run.

    `mgpu.single_thread` notes in a global that it is open, and then emits no condition. So it
    would leave ours out whenever another host thread was lowering a kernel of its own.
    """
    return mgpu.when(mgpu.single_thread_predicate(among))


def run_ptx(ptx: str, operands: Sequence[ir.Value], constraints: str) -> Iterator[ir.Value]:
    """For inline code. It gives an int32 for each "=r" in `constraints`, a float32 for "=f"."""
    outputs = {"=r": ir.IntegerType.get_signless(32), "=f": ir.F32Type.get()}
    types = [outputs[x] for x in constraints.split(",") if x in outputs]
    kind: Any = types[0] if types else ir.Type.parse("!llvm.void")
    if len(types) > 1:
        kind = llvm.StructType.get_literal(types)
    made = llvm.inline_asm(kind, operands, ptx, constraints, has_side_effects=True)
    if len(types) == 1:
        return iter([made])
    return (llvm.extractvalue(x, made, [i]) for i, x in enumerate(types))


def vector_ptx(operands: Iterable[int]) -> str:
    """The operands with these numbers, in braces."""
    return f"{{{', '.join(f'${i}' for i in operands)}}}"


def ptx_function(
    ptx: str, constraints: str, *types: Any, among: mgpu.ThreadSubset | None = None
) -> Callable[..., Any]:
    """PTX as a function of references and int32 scalars, which have these `types`.

    It returns an int32 if it has an output. Otherwise `among` leaves it to `one_thread`.
    """
    result = plgpu.ShapeDtypeStruct((), I32, layout=SCALAR) if "=" in constraints else None

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def run(_: Any, *values: Any) -> Any:
        operands = [
            mgpu.utils.memref_ptr(x) if isinstance(x, ir.Value) else x.registers.item()
            for x in values
        ]
        with contextlib.nullcontext() if among is None else one_thread(among):
            outputs = run_ptx(ptx, operands, constraints)
        return mgpu.FragmentedArray.splat(next(outputs), (), is_signed=True) if result else None

    return run


def _at_each_register(
    access: Callable[..., Any],
    ref: Ref,
    indices: Sequence[Index],
    layout: Layout,
    *operands: jax.Array,
    writes: bool = False,
    returns: bool = False,
) -> Any:
    """Calls `access(pointer, *registers)` for each register of the `operands`.

    With `returns`, the registers that it gives back make an array of `ref`'s dtype.
    """
    *earlier, last = getattr(ref, "transforms", None) or [None]
    if hasattr(last, "permutation"):  # Inline code cannot take a transposed reference.
        indices = [indices[last.permutation.index(axis)] for axis in range(len(indices))]
        ref = dataclasses.replace(ref, transforms=tuple(earlier))
    shape = jnp.broadcast_shapes(*map(jnp.shape, (*indices, *operands)))
    arrays = [jnp.broadcast_to(jnp.asarray(x, I32), shape) for x in indices]
    arrays = [plgpu.layout_cast(x, layout) for x in (*arrays, *operands)]
    result = plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=layout) if returns else None
    types = ref_type(writes=writes), *[layout] * len(arrays)

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def run(_: Any, memref: ir.Value, *fragments: Any) -> Any:
        element, i64 = ir.MemRefType(memref.type).element_type, ir.IntegerType.get_signless(64)
        base, strides = mgpu.utils.memref_ptr(memref), _strides(memref)
        results = []
        for registers in zip(*(x.registers.flat for x in fragments), strict=True):
            coordinates = [arith.extsi(i64, first_element(r)) for r in registers[: len(indices)]]
            offset = mgpu.utils.dyn_dot(coordinates, [mgpu.c(s, i64) for s in strides])
            pointer = mgpu.utils.getelementptr(base, [offset], element)
            results.append(access(pointer, *registers[len(indices) :]))
        if returns:
            return with_registers(fragments[0], results, mgpu.utils.is_signed(ref.dtype))
        return None

    return run(ref, *arrays)


def _every_thread(size: int = THREADS) -> jax.Array:
    """A mask that the compiler removes."""
    return iota(size) >= 0


def _in_bounds(ref: Ref, indices: Sequence[Index], mask: jax.Array) -> tuple[jax.Array, ...]:
    """The indices, with an error for a live one outside `ref`, which a GPU would not report."""

    def require(ok: np.ndarray) -> None:
        if not ok:
            raise IndexError(f"a kernel indexed outside a buffer of shape {ref.shape}")

    arrays = tuple(jnp.where(mask, i, 0) for i in indices)
    inside = [((i >= 0) & (i < size)).all() for i, size in zip(arrays, ref.shape, strict=True)]
    jax.debug.callback(require, jnp.stack(inside).all())
    return arrays


def _dropped(ref: Ref, indices: Sequence[Index], mask: jax.Array) -> tuple[jax.Array, ...]:
    first, *rest = _in_bounds(ref, indices, mask)
    return jnp.where(mask, first, ref.shape[0]), *rest


def _strides(memref: ir.Value) -> list[int]:
    return ir.MemRefType(memref.type).get_strides_and_offset()[0]
