"""The kernel of the chunks' gradients. A job is a chunk of a key head, with all its value heads."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backward import gdn, kda
from pallas_kernels.backward.chunk import Chunk, End, Memory, zero_rows
from pallas_kernels.backward.scans import Places
from pallas_kernels.backward.vectors import Vectors, add_head
from pallas_kernels.backward.writes import find_writes
from pallas_kernels.common.sequences import chunk_capacity, share
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, prefetch, sync
from pallas_kernels.mosaic.launch import Count, Output, launch, shared_bytes, unravel
from pallas_kernels.mosaic.layouts import F32
from pallas_kernels.mosaic.parking import PARKED
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.problem import Batch, Problem, Span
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

    def body(block: jax.Array, found: ReadyTokens, sums: Ref, batch: Batch, *refs: Any) -> None:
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
                _key_head(Chunk(given, d_out, own, (before, after), memory), sums.at[block])

        count = chunk_capacity(packing.tokens, packing.sequences, CHUNK)
        share(0, count * H, block, blocks, job)

    found = ReadyTokens._make([x if x is None else Output(x.shape, x.dtype) for x in tokens])
    shares = None if tokens.A_log is None else Output((problem.tokens, problem.heads.HV), F32)
    found = found._replace(A_log=shares, dt_bias=None)
    sums = Output((blocks, 2, problem.key_tiles, *PARKED), F32)
    kept = states, of_states
    buffers = found, sums, batch, d_out, kept, places, Live(blocks), Memory.of(problem)
    *made, _ = launch(body, *buffers, name="gradients", blocks=blocks)
    return jax.tree.unflatten(jax.tree.structure(found), made)


def _key_head(chunk: Chunk, sums: Ref) -> None:
    problem, span, memory = chunk.problem, chunk.given, chunk.memory
    group = problem.heads.group
    sync()

    @pl.loop(0, problem.key_tiles)
    def _fetch(tile: jax.Array) -> None:
        span.q.tile(tile).fetch(memory.q.at[tile])
        span.k.tile(tile).fetch(memory.k.at[tile])

    _prefetch(chunk)
    await_fetches()
    q, k = (Vectors.of(chunk, x, sums.at[i]) for i, x in enumerate((memory.q, memory.k)))

    def value_head(member: Count, _: Any) -> list[jax.Array]:
        own = chunk.of_head(span.head + member)
        decays = (kda if problem.heads.kda else gdn).Decays(own)
        if group > 1:
            pl.when(member + 1 < group)(lambda: _prefetch(own.of_head(own.given.head + 1)))
        writes = find_writes(own, decays, q.length, k.length)
        return add_head(own, decays, writes, q, k, group == 1 or member == 0)

    along = lax.fori_loop(0, group, value_head, [zero_rows(), zero_rows()])
    sync()
    for vectors, window, x in zip((q, k), (chunk.found.q, chunk.found.k), along, strict=True):
        vectors.write(chunk, window, x)


def _prefetch(chunk: Chunk) -> None:
    """Starts moving a value head's states into the L2 cache."""
    for end in chunk.ends:
        pl.when(end.is_kept)(
            functools.partial(prefetch, end.states.at[end.place, chunk.given.head])
        )
