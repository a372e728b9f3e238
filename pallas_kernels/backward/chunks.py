"""The kernel of the chunks' gradients. A job is a chunk of a key head, with all its value heads."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backward import gdn, kda
from pallas_kernels.backward.chunk import Chunk, End, Memory, repeat
from pallas_kernels.backward.scans import Places
from pallas_kernels.backward.vectors import Vectors, add_head
from pallas_kernels.backward.writes import find_writes
from pallas_kernels.common.sequences import chunk_capacity, share
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import CACHE_LINE, await_inputs, prefetch_at, sync
from pallas_kernels.mosaic.launch import Count, Output, launch, shared_bytes, unravel
from pallas_kernels.mosaic.layouts import F32, THREADS, iota, per_thread
from pallas_kernels.mosaic.parking import PARKED
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.windows import Window, await_fetches
from pallas_kernels.prefill.problem import F16, Batch, Problem, Span
from pallas_kernels.prefill.queue import INTERPRETED_SMS
from pallas_kernels.spec import CHUNK, Array, Device, Kept, ReadyTokens

#: Each takes half of an SM's registers.
MOST_BLOCKS = 2


def blocks_per_sm(problem: Problem, device: Device) -> int:
    """The driver takes 1 KiB for each block, and Mosaic a byte."""
    return min((device.smem_bytes + 1024) // (shared_bytes(Memory.of(problem)) + 2048), MOST_BLOCKS)


def gradients(
    problem: Problem, batch: Batch, d_out: Array, states: Kept, of_states: Kept, places: Places
) -> ReadyTokens:
    """Of the batch's tokens. In the place of `A_log` is each token's share of its gradient."""
    device, tokens, H = target.current().device, batch.tokens, problem.heads.H
    sms = INTERPRETED_SMS if target.interpreting() else device.sms
    jobs = chunk_capacity(problem.tokens, problem.sequences, CHUNK) * H
    blocks = min(jobs, sms * blocks_per_sm(problem, device))

    def body(block: jax.Array, found: ReadyTokens, scratch: Any, batch: Batch, *refs: Any) -> None:
        d_out, kept, places, blocks, memory = refs
        await_inputs()
        packing = batch.packing._replace(sequences=batch.packing.used)

        def job(index: jax.Array) -> None:
            number, key_head = unravel(index, (0, H))
            document, start, end, first = packing.find_chunk(number, CHUNK)

            @pl.when((first >= start) & (first < end))
            def _chunk() -> None:
                last, row = jnp.minimum(first + CHUNK, end), batch.slots[document]

                def at(kept: Kept, token: jax.Array, is_end: jax.Array, zero: Ref) -> End:
                    place = places.before(jnp.maximum(row, 0), token, is_end)
                    return End(*kept, place, (row >= 0) & (~is_end | (zero[document] == 0)))

                before = at(kept[0], first, first == start, batch.fresh)
                after = at(kept[1], last, last == end, batch.dropped)
                own = Span(problem, found, key_head * problem.heads.group, first, last - first)
                given = own._replace(tokens=batch.tokens, length=jnp.where(row >= 0, own.length, 0))
                # Unless a document ends on the way, this is the block's next job.
                later, head = unravel(index + blocks, (0, H))
                ahead = jnp.minimum(first + (later - number) * CHUNK, packing.tokens - 1)
                count = jnp.minimum(packing.tokens - ahead, CHUNK)
                upcoming = Span(problem, batch.tokens, head * problem.heads.group, ahead, count)
                log_decays = None if scratch[1] is None else scratch[1].at[block]
                chunk = Chunk(given, d_out, own, (before, after), memory, log_decays)
                _key_head(chunk, scratch[0].at[block], upcoming)

        count = chunk_capacity(packing.tokens, packing.sequences, CHUNK)
        share(0, count * H, block, blocks, job)

    found = ReadyTokens._make([x if x is None else Output(x.shape, x.dtype) for x in tokens])
    shares = None if tokens.A_log is None else Output((problem.tokens, problem.heads.HV), F32)
    found = found._replace(A_log=shares, dt_bias=None)
    sums = Output((blocks, 2, problem.key_tiles, *PARKED), F32)
    kept = states, of_states
    log_decays = Output((blocks, CHUNK, problem.key_width), F16) if problem.heads.kda else None
    buffers = (
        found,
        (sums, log_decays),
        batch,
        d_out,
        kept,
        places,
        Live(blocks),
        Memory.of(problem),
    )
    made, tree = launch(body, *buffers, name="gradients", blocks=blocks), jax.tree.structure(found)
    return jax.tree.unflatten(tree, made[: tree.num_leaves])


def _key_head(chunk: Chunk, sums: Ref, upcoming: Span) -> None:
    problem, span, memory = chunk.problem, chunk.given, chunk.memory
    group = problem.heads.group
    sync()

    @pl.loop(0, problem.key_tiles)
    def _fetch(tile: jax.Array) -> None:
        span.q.tile(tile).fetch(memory.q.at[tile], last_use=True)
        span.k.tile(tile).fetch(memory.k.at[tile], last_use=True)

    await_fetches()
    q, k = (Vectors.of(chunk, x, sums.at[i]) for i, x in enumerate((memory.q, memory.k)))

    def value_head(member: Count, _: None) -> None:
        own = chunk.of_head(span.head + member)
        decays = (kda if problem.heads.kda else gdn).Decays(own)
        writes = find_writes(own, decays, q.length, k.length)
        add_head(own, decays, writes, q, k, group == 1 or member == 0)

    repeat(group, value_head)
    _prefetch(upcoming)
    sync()
    q.write(chunk, chunk.found.q)
    k.write(chunk, chunk.found.k)


def _prefetch(span: Span) -> None:
    """Starts moving what a job reads first into the L2 cache."""
    a, b = (Window(x, span.first, span.head, span.length, 1) for x in span.gates)
    thread = iota(THREADS)
    row = span.first + jnp.minimum(thread >> 1, span.length - 1)
    for window in (span.q, span.k, span.decays if span.problem.heads.kda else a, b):
        line = CACHE_LINE // window.matrix.dtype.itemsize
        for first in range(0, window.columns, 2 * line):
            column = window.column + jnp.minimum(first + (thread & 1) * line, window.columns - 1)
            prefetch_at(window.matrix, [row, column], per_thread())
