"""Hands shared memory from a warp of one block to warps of others, through global memory.

The bytes travel as they lie, swizzled or not. A counter beside them says whose turn it is.
"""

from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, ptx_function, size_of
from pallas_kernels.mosaic.layouts import WARP
from pallas_kernels.mosaic.target import interpreting

#: Each pair is dense global memory, and shared memory of its shape.
Pairs = Sequence[tuple[Ref, Ref]]


def send(pairs: Pairs) -> None:
    if interpreting():
        for memory, smem in pairs:
            memory[...] = smem[...]
        return
    words = "{{w0, w1, w2, w3}}"
    move = f"@p ld.shared.v4.b32 {words}, [{{near}}]; @p st.global.v4.b32 [{{far}}], {words};"
    _copy(pairs, move, writes=True)


def receive(pairs: Pairs) -> None:
    """Starts the copies. `drain_fetches` follows."""
    if interpreting():
        for memory, smem in pairs:
            smem[...] = memory[...]
        return
    _copy(pairs, "@p cp.async.cg.shared.global [{near}], [{far}], 16;", writes=False)


def add_one(counter: Ref, sent: bool) -> None:
    """Once this warp has `sent` something, or else once what it receives has arrived."""
    if interpreting():
        counter[...] += 1
        return
    ptx = f"""{{
        .reg .b32 t; .reg .pred p; bar.warp.sync -1; mov.b32 t, %laneid; setp.eq.u32 p, t, 0;
        @p red.{"release" if sent else "relaxed"}.gpu.global.add.u32 [$0], 1;
    }}"""
    ptx_function(ptx, "l,~{memory}", ref_type(writes=True))(counter)


def await_count(counter: Ref, count: jax.Array, receives: bool) -> None:
    """A warp that waits to send is ahead, so it looks less often and spares the L2 cache."""
    if interpreting():  # It runs the blocks one after another.
        pl.when(counter[...] < count)(lambda: jax.debug.callback(_never_reached))
        return
    ptx = f"""{{
        .reg .b32 t; .reg .pred p;
        again: ld.{"acquire" if receives else "relaxed"}.gpu.b32 t, [$0]; setp.lt.s32 p, t, $1;
        vote.sync.any.pred p, p, -1; @p nanosleep.u32 {200 if receives else 400}; @p bra.uni again;
    }}"""
    ptx_function(ptx, "l,r,~{memory}", ref_type(writes=False), SCALAR)(counter, count)


def _never_reached() -> None:
    raise RuntimeError("a block waits for what no earlier block has done")


def _copy(pairs: Pairs, move: str, writes: bool) -> None:
    """Runs `move` on each of a lane's pieces of 16 bytes, for which `p` says whether it exists."""
    ptx = """.reg .b32 own, near, w<4>; .reg .b64 far; .reg .pred p;
        mov.b32 own, %laneid; shl.b32 own, own, 4;"""
    for i, (_, smem) in enumerate(pairs):
        ptx += f"mad.wide.u32 far, own, 1, ${2 * i}; add.s32 near, own, ${2 * i + 1};"
        for first in range(0, size := size_of(smem), 16 * WARP):
            whole = first + 16 * WARP <= size
            ptx += f"setp.lt.u32 p, {0 if whole else 'own'}, {size - first};"
            ptx += move.format(near=f"near + {first}", far=f"far + {first}")
    types = [ref_type(writes=writes), ref_type(writes=True)] * len(pairs)
    copy = ptx_function(f"{{ {ptx} }}", "l,r," * len(pairs) + "~{memory}", *types)
    copy(*(ref for pair in pairs for ref in pair))
