"""Finds the state at the start of each piece of a sequence, so that the pieces can run at once.

A run of chunks is an affine map S -> S M + B. B is what the run makes of a zero state, and M what
it makes of the identity with all values zero, so both come from the ordinary scan, for all pieces
in parallel. Chaining the maps is then exact: nothing relies on old tokens having decayed.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, sync
from pallas_kernels.mosaic.launch import Count, Output, launch, unravel, warpgroup
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, floats, load
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tensor_cores import significant_pairs, split
from pallas_kernels.mosaic.tile_products import Product, begin, finish
from pallas_kernels.mosaic.tiles import SQUARE, TILE, tiles
from pallas_kernels.mosaic.windows import LINES
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.feeder import Run, feed
from pallas_kernels.prefill.jobs import slots
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.problem import F16, Batch, Chunk, Problem
from pallas_kernels.prefill.results import Results, Writer
from pallas_kernels.prefill.stored import Stored, engine_copies
from pallas_kernels.spec import CHUNK, Array, Device, InPlace

#: The fewest chunks that are worth a piece.
PIECE_CHUNKS = 8
#: M must fit shared memory twice.
WIDEST_KEYS = 128


def useful_pieces(problem: Problem, device: Device) -> int:
    """As many as there are SMs for, if each still has a few chunks."""
    bands, chunks = problem.sequences * problem.heads.HV * problem.bands, problem.tokens // CHUNK
    return min(device.sms // bands, chunks // (PIECE_CHUNKS * problem.sequences), 16)


def summarize(problem: Problem, batch: Batch, stored: Stored, pool: Array, pieces: int) -> Array:
    """`maps[link, head, band, tile]`, for every piece but the last of each sequence in turn.

    M's bands follow B's. They lie past the values' last column, so their values are zero.
    """
    bands, HV = problem.bands + problem.key_tiles, problem.heads.HV
    workers = 1 if bands % 2 else 2
    pipeline, smem = _plan(problem, workers, outputs=False)

    def body(
        block: jax.Array, batch: Batch, stored: Stored, smem: Stages, maps: Ref, pieces: Count
    ) -> None:
        index, piece, head, part = unravel(block, (0, pieces - 1, HV, bands // workers))
        pipeline.start(smem)
        run = Run.of(batch.sequence(index, pool), head, piece, pieces)

        def work(worker: jax.Array) -> None:
            band, (row, column) = part * workers + worker, MMA.indices(SQUARE)
            row += (band - problem.bands) * TILE
            eye = [jnp.where(row == column + i * TILE, 1.0, 0.0) for i in range(problem.key_tiles)]
            last = pipeline.walk(smem, worker, run.length, Band.of(problem, eye))
            for i, value in enumerate(last.values):
                store(maps.at[index * (pieces - 1) + piece, head, band, i], value)

        _specialize(pipeline, batch, stored, smem, run, part * workers, work)

    shape = problem.sequences * (pieces - 1), HV, bands
    maps = Output((*shape, problem.key_tiles, *SQUARE), F32)
    buffers, blocks = (batch, stored, smem, maps, Live(pieces)), math.prod(shape) // workers
    return launch(body, *buffers, name="prefill_summarize", blocks=blocks, warpgroups=workers + 1)[
        0
    ]


def chain(problem: Problem, batch: Batch, pool: Array, maps: Array, pieces: int) -> Array:
    """`starts[piece, head]`: the state before each piece, for each sequence in turn."""
    grid, count = (problem.sequences, problem.heads.HV, problem.bands), problem.key_tiles
    places = [(i, j) for i in range(count) for j in range(count)]

    def body(block: jax.Array, links: Count, batch: Batch, *refs: Ref) -> None:
        pool, maps, starts, linear = refs
        index, head, band = unravel(block, grid)
        await_inputs()
        sequence = batch.sequence(index, pool)

        def record(piece: Count, state: list[jax.Array]) -> None:
            windows = problem.band(starts.at[index * (links + 1) + piece, head], band)
            for window, value in zip(windows, state, strict=True):
                window.write(value, MMA)

        def link(piece: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
            own = maps.at[index * links + piece, head]
            loaded = [load(own.at[problem.bands + i, j], LINES.layout) for i, j in places]
            sync()  # Every warp has finished with the last piece's matrix.
            for place, tile in zip(places, loaded, strict=True):
                for term, value in enumerate(split(tile, 2)):
                    store(linear.at[*place, term], value)
            record(piece, state)
            offsets = [load(own.at[band, j], MMA.layout) for j in range(count)]
            plgpu.commit_smem()
            terms = [split(x, 2) for x in state]

            def products(j: int) -> list[Product]:
                right = [[linear.at[i, j, term] for term in range(2)] for i in range(count)]
                pairs = map(significant_pairs, terms, right)
                return [Product(*pair) for pair in itertools.chain(*pairs)]

            mapped = finish([begin(products(j), x) for j, x in enumerate(offsets)])
            empty = Run.of(sequence, head, piece, links + 1).length == 0
            return [jnp.where(empty, x, y) for x, y in zip(state, mapped, strict=True)]

        @pl.when(sequence.live)
        def _live() -> None:
            windows = problem.band(pool.at[sequence.slot, head], band)
            record(links, pl.loop(0, links, init_carry=batch.initial(sequence, windows))(link))

    starts = Output((problem.sequences * pieces, *pool.shape[1:]), F32)
    buffers = Live(pieces - 1), batch, pool, maps, starts, tiles(count, count, 2, dtype=BF16)
    return launch(body, *buffers, name="prefill_chain", blocks=math.prod(grid))[0]


def resume(
    problem: Problem,
    batch: Batch,
    stored: Stored,
    pool: InPlace,
    results: Results,
    starts: Array,
    pieces: int,
) -> tuple[Array, ...]:
    """Takes each band of each piece from its entry of `starts` through its chunks."""
    pipeline, smem = _plan(problem, workers=1, outputs=True)
    grid = problem.sequences, pieces, problem.heads.HV, problem.bands

    def body(block: jax.Array, batch: Batch, stored: Stored, smem: Stages, *refs: Any) -> None:
        pool, results, starts, pieces = refs
        index, piece, head, band = unravel(block, (0, pieces, *grid[2:]))
        pipeline.start(smem)
        run = Run.of(batch.sequence(index, pool), head, piece, pieces)
        writer = Writer(problem, results, pool, run.sequence, head, band, run.begin)

        def work(worker: jax.Array) -> None:
            windows = problem.band(starts.at[index * pieces + piece, head], band)
            first = Band.of(problem, [window.read(MMA) for window in windows])
            last = pipeline.walk(smem, worker, run.length, first, writer)
            pl.when(piece == pieces - 1)(lambda: writer.finish(last))

        _specialize(pipeline, batch, stored, smem, run, band, work)
        pl.when((piece == 0) & (warpgroup(2) == 1))(lambda: writer.zero_unused(batch.packing))

    buffers = batch, stored, smem, pool, results, starts, Live(pieces)
    return launch(body, *buffers, name="prefill_resume", blocks=math.prod(grid), warpgroups=2)


def _plan(problem: Problem, workers: int, outputs: bool) -> tuple[Pipeline, Stages]:
    """Without `outputs`, a stage has no q."""
    stages, count = slots(problem), problem.key_tiles
    keys, mixers = (
        tiles(stages, count, dtype=problem.key_dtype),
        tiles(stages, problem.mixers, dtype=F16),
    )
    chunks = Chunk(keys if outputs else None, keys, mixers, floats(stages, problem.scales, CHUNK))
    pipeline = Pipeline(problem, workers, stages, engine_copies(problem, outputs))
    return pipeline, pipeline.scratch(chunks)


def _specialize(
    pipeline: Pipeline,
    batch: Batch,
    stored: Stored,
    smem: Stages,
    run: Run,
    first_band: jax.Array,
    work: Callable[[jax.Array], None],
) -> None:
    """For a live run, calls `work(worker)` while the last warpgroup feeds it."""
    worker = warpgroup(pipeline.workers + 1)
    fetch = functools.partial(feed, pipeline, batch, stored, smem, run, first_band)
    pl.when(run.sequence.live)(
        lambda: lax.cond(worker == pipeline.workers, fetch, lambda: work(worker))
    )
