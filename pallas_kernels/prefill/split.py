"""Finds the state at the start of each piece of a sequence, so that the pieces can run at once.

A run of chunks is an affine map S -> S M + B. B is what the run makes of a zero state, and M what
it makes of the identity with all values zero, so both come from the ordinary scan, for all pieces
in parallel. Chaining the maps is then exact: nothing relies on old tokens having decayed.
"""

import math
from collections.abc import Mapping
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.compat import store
from pallas_kernels.intrinsics import await_inputs, sync
from pallas_kernels.launch import SM_COUNT, Buffer, Results, launch, unravel
from pallas_kernels.layouts import BF16, F32, MMA, Tile, load, swizzled
from pallas_kernels.model import is_live
from pallas_kernels.prefill.pipeline import ROWS, Pipeline, Run, initial_state
from pallas_kernels.prefill.problem import CHUNK, SIZE, Problem
from pallas_kernels.tensor_cores import matmul, significant_pairs, split

MATRIX = Tile.by_rows(lanes=16, vector=4)
OFFSET, LINEAR = range(2)


def useful_pieces(problem: Problem) -> int:
    """As many as there are SMs for both halves of a map, if each still has a few chunks."""
    heads, chunks = problem.sequences * problem.heads.HV, problem.tokens // CHUNK
    return min(1 + SM_COUNT // (2 * heads), chunks // (8 * problem.sequences), 16)


def summarize(problem: Problem, x: Mapping[str, Buffer], pieces: int) -> Results:
    """`maps[sequence, piece, head]`: B and M of every piece but the last."""
    pipeline = Pipeline(problem, workers=2, stages=3, reads=False)
    grid, pool = (problem.sequences, pieces - 1, problem.heads.HV, 2), x["pool"]

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        sequence, piece, head, part = unravel(block, grid)
        pipeline.start(r)
        run, live = Run.of(problem, r, sequence, piece, pieces), is_live(r.slots[sequence], pool)

        def work(worker: jax.Array) -> None:
            row, column = MMA.indices((ROWS, SIZE))
            state = jnp.where(row + worker * ROWS == column, (part == LINEAR).astype(F32), 0.0)
            state = pipeline.advance(r, run, worker, state, with_values=part == OFFSET)
            store(r.maps.at[sequence, piece, head, part, pl.ds(worker * ROWS, ROWS)], state)

        pipeline.specialize(
            lambda: pl.when(live)(lambda: pipeline.feed(r, run, head, 0)),
            lambda worker: pl.when(live)(lambda: work(worker)),
        )

    return launch(
        body,
        name="prefill_summarize",
        blocks=math.prod(grid),
        reads={k: v for k, v in x.items() if k != "pool"},
        outputs={"maps": jax.ShapeDtypeStruct((*grid, SIZE, SIZE), F32)},
        scratch=pipeline.scratch(),
        warpgroups=3,
    )


def chain(x: Mapping[str, Buffer], maps: jax.Array) -> Results:
    """`starts[sequence, piece, head]`: the state before each piece."""
    sequences, links, HV = maps.shape[:3]
    grid = sequences, HV, SIZE // ROWS

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        sequence, head, half = unravel(block, grid)
        rows = pl.ds(half * ROWS, ROWS)
        await_inputs()

        def link(piece: jax.Array, state: jax.Array) -> jax.Array:
            terms = [r.linear_smem.at[0], r.linear_smem.at[1]]
            linear = load(r.maps.at[sequence, piece, head, LINEAR], MATRIX.layout)
            sync()  # Every warp has finished with the last piece's matrix.
            for ref, part in zip(terms, split(linear, 2), strict=True):
                store(ref, part)
            store(r.starts.at[sequence, piece, head, rows], state)
            offset = load(r.maps.at[sequence, piece, head, OFFSET, rows], MMA.layout)
            plgpu.commit_smem()
            return matmul(significant_pairs(split(state, 3), terms), offset)

        @pl.when(is_live(r.slots[sequence], r.pool))
        def _live() -> None:
            state = pl.loop(0, links, init_carry=initial_state(r, sequence, head, rows))(link)
            store(r.starts.at[sequence, links, head, rows], state)

    return launch(
        body,
        name="prefill_chain",
        blocks=math.prod(grid),
        reads={k: x[k] for k in ("pool", "slots", "fresh") if k in x} | {"maps": maps},
        outputs={"starts": jax.ShapeDtypeStruct((sequences, links + 1, HV, SIZE, SIZE), F32)},
        scratch={"linear_smem": swizzled((2, SIZE, SIZE), BF16)},
    )
