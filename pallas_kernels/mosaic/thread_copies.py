"""Inline code for GPUs without TMA, where a warpgroup's threads copy 16 bytes each at a time.

Global memory is always one contiguous run. The twins of these copies are in `copies.py`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic.intrinsics import run_ptx
from pallas_kernels.mosaic.layouts import THREADS

PIECE = 16
#: The bytes that the warpgroup moves at once.
ROUND = PIECE * THREADS


class Run(NamedTuple):
    """`size` bytes, from `offset` on in global memory."""

    memory: ir.Value
    smem: ir.Value
    size: int
    offset: int = 0
    #: If they are swizzled in shared memory: the bytes of a row, and the swizzle's width.
    swizzle: tuple[int, int] | None = None
    #: A multiple of 16 bytes, from which on nothing is touched.
    limit: ir.Value | None = None


def fetch(run: Run) -> None:
    """Starts the copy into shared memory. `arrive_when_fetched` follows."""
    _each_piece(run, "@p cp.async.cg.shared.global [{near}], [{far}], 16;")


def send(run: Run) -> None:
    """Copies out of shared memory, which is free again after a `sync`."""
    words = "{{w0, w1, w2, w3}}"
    load = f"@p ld.shared.v4.b32 {words}, [{{near}}];"
    _each_piece(run, f"{load} @p st.global.v4.b32 [{{far}}], {words};")


def arrive_when_fetched(barrier: ir.Value) -> None:
    ptx = "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];"
    run_ptx(ptx, [mgpu.utils.memref_ptr(barrier)], "r,~{memory}")


def _each_piece(run: Run, move: str) -> None:
    ptx = f""".reg .b32 own, near, row, x, w<4>; .reg .b64 far; .reg .pred p;
        mov.b32 own, %tid.x; and.b32 own, own, {THREADS - 1}; shl.b32 own, own, 4;
        cvt.u64.u32 far, own; add.s64 far, far, $0;"""
    for first, period in _phases(run):
        ptx += _place(run, first) + "add.s32 near, near, $1;"
        for start in range(first, run.size, period):
            ptx += f"add.s32 x, own, {start}; setp.lt.s32 p, x, $2;"
            if run.limit is None and start + ROUND <= run.size:
                ptx += "setp.eq.s32 p, 0, 0;"
            ptx += move.format(near=f"near + {start - first}", far=f"far + {run.offset + start}")
    end = mgpu.c(run.size, ir.IntegerType.get_signless(32)) if run.limit is None else run.limit
    pointers = map(mgpu.utils.memref_ptr, (run.memory, run.smem))
    run_ptx(f"{{ {ptx} }}", [*pointers, end], "l,r,r,~{memory}")


def _phases(run: Run) -> Iterator[tuple[int, int]]:
    """A thread's place in a swizzle repeats after whole tiles of eight rows."""
    period = math.lcm(ROUND, 8 * run.swizzle[0]) if run.swizzle else ROUND
    return ((first, period) for first in range(0, min(period, run.size), ROUND))


def _place(run: Run, first: int) -> str:
    """Sets `near` to where the byte at `own + first` lies in shared memory."""
    ptx = f"add.s32 near, own, {first};"
    if not run.swizzle:
        return ptx
    row, width = run.swizzle
    return f"""{ptx} div.u32 row, near, {row}; rem.u32 x, near, {row};
        and.b32 near, x, {width - 1}; and.b32 x, x, {-width}; mad.lo.s32 near, x, 8, near;
        and.b32 x, row, 7; mad.lo.s32 near, x, {width}, near;
        and.b32 x, row, -8; mad.lo.s32 near, x, {row}, near;
        shr.u32 x, near, 3; and.b32 x, x, {width - PIECE}; xor.b32 near, near, x;"""
