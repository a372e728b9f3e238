"""The order in which the blocks take their jobs: longest first, so that all end together.

A small kernel sorts the sequences by length. It leaves out those that have nothing to write, so an
empty row costs no job. The order within a class of lengths is left to chance, and changes no bit.

A sequence is long if its share of the SMs is well over one for each of its jobs. Then each of its
heads gets a `Crew`. Those jobs are all the first ones of their blocks, and go to the blocks in the
order in which they start. So however few SMs are free, only one crew can be waiting for a member.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, pick, scatter, sync, take_ticket, tally
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch, unravel
from pallas_kernels.mosaic.layouts import F32, I32, THREADS, WARP, full, iota, per_thread
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.warps import warp_cumsum, warp_sum
from pallas_kernels.prefill.jobs import Crew, Job
from pallas_kernels.prefill.problem import RESUMED, STEP, Batch, Problem
from pallas_kernels.spec import Array, InPlace

#: The words before the order: the tickets taken for blocks' first and later jobs, how many
#: sequences are long and are listed, and the sizes of a crew.
HEADER = FIRSTS, LATERS, LONG, LISTED, SENDERS, RECEIVERS, PLACE_BITS = range(7)
#: The classes of length. The first is of the long sequences, and the last of those left out.
CLASSES = WARP
#: A long sequence has at least so many steps, and SMs for each of its jobs.
FEWEST_STEPS, FEWEST_SMS = 8, 1.5
#: Enough to keep a crew's receivers busy.
MOST_SENDERS, MOST_PLACES = 6, 32
#: In training a place is larger, and so much else passes through the L2 cache that more would not
#: stay there.
TRAINING_PLACES = 16
#: The interpreter runs one block after another, and each costs it time.
INTERPRETED_SMS = 4


class Sizes(NamedTuple):
    """What decides how many blocks a sequence gets."""

    sms: int
    heads: int
    bands: int
    #: The bands of a job, unless its crew has a block for each.
    workers: int
    #: Those that a crew has before it gives each band a block.
    fewest_senders: int

    @property
    def parts(self) -> int:
        """The jobs of a head."""
        return ceil_div(self.bands, self.workers)

    @property
    def most_long(self) -> int:
        return self.sms // (self.heads * (self.parts + 1))

    @classmethod
    def of(cls, problem: Problem, workers: int) -> "Sizes":
        sms = INTERPRETED_SMS if target.interpreting() else target.current().device.sms
        senders = 1 if not problem.heads.kda else 2 if problem.is_gentle else 3
        return cls(sms, problem.heads.HV, problem.bands, workers, senders)


class Queue(NamedTuple):
    #: The `HEADER`, and then the rows in their order.
    words: Any
    blocks: Any

    @classmethod
    def of(
        cls, problem: Problem, sizes: Sizes, batch: Batch, pool: Array, crews: bool
    ) -> tuple["Queue", InPlace]:
        """Also returns the counters of a `Relay`, which without `crews` has next to no places."""
        long = min(sizes.most_long, problem.sequences) * crews
        steps = problem.tokens // STEP + 2 * long  # A sequence has a last step, and one for a cut.
        most = TRAINING_PLACES if problem.trains else MOST_PLACES
        # In the interpreter a sender cannot wait for room.
        each = 2 * steps * long if target.interpreting() else min(steps, most * long)
        places = max(each * sizes.heads, 1)

        def body(_: jax.Array, batch: Batch, long: Count, places: Count, *refs: Ref) -> None:
            words, counters, counts = refs
            store(counts, full(counts.shape, 0, dtype=I32))
            await_inputs()

            @pl.loop(0, lax.div(places + THREADS - 1, THREADS))
            def _clear(i: jax.Array) -> None:
                index = i * THREADS + iota(THREADS)
                scatter(counters, [index], 0 * index, index < places, per_thread())

            count, listed, share = _sort(sizes, batch, pool, words, counts)
            count = jnp.minimum(count, long)
            for i, word in enumerate([0, 0, count, listed, *_crew(sizes, count, share, places)]):
                words[i] = jnp.asarray(word, I32)

        outputs = Output((len(HEADER) + problem.sequences,), I32), Output((places,), I32)
        buffers = Live(long), Live(places), *outputs, plgpu.SMEM((THREADS,), I32)
        rows = batch._replace(tokens=None)  # type: ignore[arg-type]
        made = launch(body, rows, *buffers, name="prefill_queue", blocks=1)
        jobs = problem.sequences * sizes.heads * (sizes.bands + MOST_SENDERS)
        return cls(InPlace(made[0]), Live(min(sizes.sms, jobs))), InPlace(made[1])

    def claim(self, sizes: Sizes, batch: Batch, pool: Ref, is_first: bool) -> Job:
        """Neighbouring tickets have the heads of one key head, which then share it in L2."""
        long, listed, senders, receivers, bits = (self.words[i] for i in HEADER[LONG:])
        ticket = take_ticket(self.words.at[FIRSTS if is_first else LATERS])
        ticket += 0 if is_first else self.blocks
        later = ticket - long * sizes.heads * (senders + receivers)
        in_crew = later < 0
        ticket, senders = jnp.where(in_crew, ticket, later), jnp.where(in_crew, senders, 0)
        receivers = jnp.where(in_crew, receivers, sizes.parts)
        rank, head, member = unravel(ticket, (0, sizes.heads, senders + receivers))
        crew = Crew(senders, receivers, (rank * sizes.heads + head) << bits, bits)
        rank += jnp.where(in_crew, 0, long)
        row = self.words[len(HEADER) + jnp.minimum(rank, batch.packing.used - 1)]
        sequence = batch.sequence(row, pool)

        each = jnp.where(receivers == sizes.bands, 1, sizes.workers)
        band, sends = jnp.maximum(member - senders, 0) * each, member < senders
        bands = jnp.where(sends | (rank >= listed), 0, jnp.minimum(sizes.bands - band, each))
        step, stop = jnp.where(sends, member, 0), jnp.where(rank < listed, sequence.steps, 0)
        return Job(head, band, bands, step, stop, crew, sequence)


def _crew(sizes: Sizes, long: jax.Array, share: jax.Array, places: Count) -> list[jax.Array]:
    """A crew's senders, receivers and `place_bits`. The `long` have a `share` of the steps."""
    crews = jnp.maximum(long, 1) * sizes.heads
    fair = (share * sizes.sms / crews.astype(F32) + 0.5).astype(I32)
    blocks = jnp.maximum(jnp.minimum(fair, lax.div(sizes.sms, crews)), sizes.parts + 1)
    receivers = jnp.where(blocks >= sizes.bands + sizes.fewest_senders, sizes.bands, sizes.parts)
    room = jnp.maximum(lax.div(places, crews), 1).astype(F32)
    bits = (lax.bitcast_convert_type(room, I32) >> 23) - 127  # Its exponent.
    return [jnp.minimum(blocks - receivers, MOST_SENDERS), receivers, bits]


def _sort(sizes: Sizes, batch: Batch, pool: Array, words: Ref, counts: Ref) -> list[jax.Array]:
    """Returns how many sequences are long and are listed, and the long ones' share of the steps.

    `counts` has zeros: for each class's size, for how many of it are placed, and for two sums.
    """
    thread, rows = iota(THREADS), batch.packing.used
    lane, (size, placed, total, of_long) = thread & (WARP - 1), range(0, THREADS, CLASSES)

    def for_rows(visit: Callable[[jax.Array, jax.Array, jax.Array], Any]) -> None:
        """Calls `visit(row, its steps, whether it is listed)`. Threads past the rows have none."""
        sync()

        @pl.loop(0, lax.div(rows + THREADS - 1, THREADS))
        def _group(i: jax.Array) -> None:
            row = i * THREADS + thread
            sequence = batch.sequence(jnp.minimum(row, rows - 1), pool, pick)
            writes = (sequence.origin != RESUMED) | (batch.dropped is not None)
            writes = writes if sequence.cut is None else writes | (sequence.cut >= 0)
            listed = (row < rows) & ((sequence.length > 0) | (sequence.live & writes))
            visit(row, jnp.where(listed, sequence.steps, 0), listed)

    def class_of(steps: jax.Array, listed: jax.Array) -> jax.Array:
        share = FEWEST_SMS * sizes.heads * sizes.parts / sizes.sms
        shortest_long = jnp.maximum(share * counts[total].astype(F32), FEWEST_STEPS)
        part = (steps.astype(F32) * ((CLASSES - 2) / shortest_long)).astype(I32)
        return jnp.where(listed, jnp.maximum(CLASSES - 2 - part, 0), CLASSES - 1)

    def count(row: jax.Array, steps: jax.Array, listed: jax.Array) -> None:
        own = class_of(steps, listed)
        tally(counts, [size + own], (row < rows).astype(I32))
        tally(counts, [of_long + lane], warp_sum(jnp.where(own == 0, steps, 0)))

    def place(row: jax.Array, steps: jax.Array, listed: jax.Array) -> None:
        rank = tally(counts, [placed + class_of(steps, listed)], (row < rows).astype(I32))
        scatter(words, [len(HEADER) + rank], row, row < rows, per_thread())

    for_rows(lambda row, steps, listed: tally(counts, [total + lane], warp_sum(steps)))
    for_rows(count)
    sync()
    members = pick(counts, size + lane)
    scatter(counts, [placed + lane], warp_cumsum(members) - members, thread < WARP, per_thread())
    for_rows(place)
    share = counts[of_long].astype(F32) / jnp.maximum(counts[total], 1).astype(F32)
    return [counts[size], rows - counts[size + CLASSES - 1], share]
