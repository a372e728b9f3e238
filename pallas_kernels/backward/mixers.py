"""The kernel of what a chunk needs that does not depend on the states.

It is apart from the other one so that each fits the instruction cache.
"""

import functools

import jax
from jax.experimental import pallas as pl

from pallas_kernels.backward import gdn, kda
from pallas_kernels.backward.chunk import Chunk, Memory, Mixers, tokens
from pallas_kernels.backward.jobs import Job, Work, count_blocks, count_per_sm, run_jobs
from pallas_kernels.backward.scans import Places
from pallas_kernels.backward.solve import solve
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import THREADS
from pallas_kernels.mosaic.patterns import columns_between
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.tiles import TILE, get, put
from pallas_kernels.prefill.problem import F16, Batch, Problem

#: They are in one block, because only that makes the assembler share out an SM's registers.
MOST_WARPGROUPS = 3


def find_mixers(problem: Problem, batch: Batch, places: Places) -> Mixers:
    fitting = count_per_sm(Memory.for_mixers(problem), target.current().device)
    groups = 1 if target.interpreting() else min(fitting, MOST_WARPGROUPS)
    heads, memory = problem.heads, Memory.for_mixers(problem, groups)
    widths = 2 * TILE, problem.key_width * heads.kda
    mixers = Mixers(*(Output((problem.tokens, heads.HV * x), F16) if x else None for x in widths))
    blocks, serve = count_blocks(problem, 1), functools.partial(_serve, problem)
    made = run_jobs(problem, Work(batch, places, mixers), memory, serve, blocks, name="mixers")
    return Mixers(made[0], made[1] if heads.kda else None)


def _serve(problem: Problem, work: Work, memory: Memory, job: Job) -> None:
    sync()
    upcoming = work.chunk(problem, memory, Job.upcoming(memory)).given
    pl.when(upcoming.length > 0)(lambda: upcoming.prefetch(THREADS))

    @pl.loop(0, problem.heads.group)
    def _head(member: jax.Array) -> None:
        _find(work.chunk(problem, memory, job._replace(head=job.head + member)))


def _find(chunk: Chunk) -> None:
    decays, memory = (kda if chunk.problem.heads.kda else gdn).Decays(chunk), chunk.memory
    conclude = chunk.begin_beta()
    sync()
    _, beta = conclude()
    decays.prepare()
    keys, queries = decays.pairs()
    sync()
    put(memory.spare, narrow(queries, F16) * columns_between(tokens(), TILE))
    head, tail = solve(memory, keys, beta)
    head += get(memory.spare, F16)
    for i, (tile, value) in enumerate(zip(memory.work, (head, tail), strict=True)):
        put(tile, value)
        chunk.pairs.tile(i).send(tile)
