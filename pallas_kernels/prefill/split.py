"""Finds the state at the start of each piece of a sequence, so that the pieces can run at once.

A run of chunks is an affine map S -> S M + B. B is what the run makes of a zero state, and M what
it makes of the identity with all values zero, so both come from the ordinary scan, for all pieces
in parallel. Chaining the maps is then exact: nothing relies on old tokens having decayed.
"""

import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, sync
from pallas_kernels.mosaic.launch import Count, Output, launch, unravel
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, Tile, load, swizzled
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tensor_cores import matmul, significant_pairs, split
from pallas_kernels.prefill.pipeline import ROWS, Pipeline, Run, Stages, initial_state
from pallas_kernels.prefill.problem import SIZE, Batch, Prepared, Problem
from pallas_kernels.spec import CHUNK, Array, Device, is_live

MATRIX = Tile.by_rows(lanes=16, vector=4)
OFFSET, LINEAR = range(2)
#: The fewest chunks that are worth a piece.
PIECE_CHUNKS = 8


def useful_pieces(problem: Problem, device: Device) -> int:
    """As many as there are SMs for both halves of a map, if each still has a few chunks."""
    heads, chunks = problem.sequences * problem.heads.HV, problem.tokens // CHUNK
    return min(1 + device.sms // (2 * heads), chunks // (PIECE_CHUNKS * problem.sequences), 16)


def summarize(problem: Problem, batch: Batch, ready: Prepared, pool: Array, pieces: int) -> Array:
    """`maps[link, head]`: B and M of every piece but the last, for each sequence in turn."""
    pipeline, HV = Pipeline(problem, workers=2, stages=3, reads=False), problem.heads.HV

    def body(
        block: jax.Array, batch: Batch, ready: Prepared, smem: Stages, maps: Ref, pieces: Count
    ) -> None:
        sequence, piece, head, part = unravel(block, (problem.sequences, pieces - 1, HV, 2))
        pipeline.start(smem)
        run = Run.of(batch.packing, sequence, piece, pieces)
        live, link = is_live(batch.slots[sequence], pool), sequence * (pieces - 1) + piece

        def work(worker: jax.Array) -> None:
            row, column = MMA.indices((ROWS, SIZE))
            state = jnp.where(row + worker * ROWS == column, (part == LINEAR).astype(F32), 0.0)
            state = pipeline.advance(smem, run, worker, state, with_values=part == OFFSET)
            store(maps.at[link, head, part, pl.ds(worker * ROWS, ROWS)], state)

        pipeline.specialize(
            lambda: pl.when(live)(lambda: pipeline.feed(batch, ready, smem, run, head, 0)),
            lambda worker: pl.when(live)(lambda: work(worker)),
        )

    grid = problem.sequences * (pieces - 1), HV, 2
    buffers = batch, ready, pipeline.scratch(), Output((*grid, SIZE, SIZE), F32), Live(pieces)
    return launch(body, *buffers, name="prefill_summarize", blocks=math.prod(grid), warpgroups=3)[0]


def chain(
    problem: Problem, pool: Array, slots: Array, fresh: Array | None, maps: Array, pieces: int
) -> Array:
    """`starts[piece, head]`: the state before each piece, for each sequence in turn."""
    grid = problem.sequences, problem.heads.HV, SIZE // ROWS

    def body(block: jax.Array, links: Count, *refs: Ref) -> None:
        pool, slots, fresh, maps, starts, linear_smem = refs
        sequence, head, half = unravel(block, grid)
        rows, first = pl.ds(half * ROWS, ROWS), sequence * (links + 1)
        await_inputs()

        def link(piece: jax.Array, state: jax.Array) -> jax.Array:
            terms = [linear_smem.at[0], linear_smem.at[1]]
            linear = load(maps.at[sequence * links + piece, head, LINEAR], MATRIX.layout)
            sync()  # Every warp has finished with the last piece's matrix.
            for ref, part in zip(terms, split(linear, 2), strict=True):
                store(ref, part)
            store(starts.at[first + piece, head, rows], state)
            offset = load(maps.at[sequence * links + piece, head, OFFSET, rows], MMA.layout)
            plgpu.commit_smem()
            return matmul(significant_pairs(split(state, 3), terms), offset)

        @pl.when(is_live(slots[sequence], pool))
        def _live() -> None:
            state = initial_state(pool.at[slots[sequence], head, rows], fresh, sequence)
            store(starts.at[first + links, head, rows], pl.loop(0, links, init_carry=state)(link))

    starts = Output((problem.sequences * pieces, problem.heads.HV, SIZE, SIZE), F32)
    buffers = Live(pieces - 1), pool, slots, fresh, maps, starts, swizzled((2, SIZE, SIZE), BF16)
    return launch(body, *buffers, name="prefill_chain", blocks=math.prod(grid))[0]
