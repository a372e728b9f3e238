"""A value head's chunk of tokens, as a block has it in shared memory.

Its matrices have a row for each token, and are float16 times a power of two. q and k are scaled to
a length of about `LENGTH`, which rounds nothing. What that lacks of their true length goes to
beta, v and dO, so that the equations hold for the scaled vectors as they stand.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, commit_smem, gather, scatter, sync
from pallas_kernels.mosaic.layouts import F32, I32, MMA, THREADS, WARP, floats, full, iota, load
from pallas_kernels.mosaic.patterns import columns_between
from pallas_kernels.mosaic.products.square_products import begin
from pallas_kernels.mosaic.products.tensor_cores import fitting
from pallas_kernels.mosaic.products.tile_products import finish
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, peak, put, tiles
from pallas_kernels.mosaic.warps import own_warp
from pallas_kernels.mosaic.windows import Window, part
from pallas_kernels.prefill.problem import F16, Problem, Span

#: It leaves float16 room below for a key times its decay, and above for the product of two.
LENGTH = 16.0
#: The rows of `Memory.numbers`. Of q and of k, the factor that each lacks and the power of two
#: that scaled it. Then the scaled beta, and for GDN its G and two sums for its gradient.
NUMBERS = QUERY_LENGTH, KEY_LENGTH, QUERY_GAIN, KEY_GAIN, BETA, SUMS, NET, PASSING = range(8)
#: Of `Memory.states` and `Memory.scales`.
STATE, GRADIENT = range(2)
WARPS = THREADS // WARP
#: A power of two, and its inverse.
Scale = tuple[jax.Array, jax.Array]


class Memory(NamedTuple):
    #: q, and k.
    vectors: Ref
    #: One tile of S and the same one of P. Between their turns, they are for any work.
    states: Ref
    spare: Ref
    numbers: Ref
    peaks: Ref
    #: The words of the block's next job.
    upcoming: Ref
    #: The `mixers` need none of the rest. R takes the place of v.
    d_out: Ref = None
    r: Ref = None
    d: Ref = None
    #: Of all the rows of S and of P.
    scales: Ref = None
    #: A row for each warp.
    column_sums: Ref = None

    @classmethod
    def for_mixers(cls, problem: Problem, *stack: int) -> "Memory":
        counts = (2, problem.key_tiles), (2,), ()
        rest = (
            floats(*stack, len(NUMBERS), TILE),
            floats(*stack, 4, WARPS),
            plgpu.SMEM((*stack, 8), I32),
        )
        return cls(*(*(tiles(*stack, *x, dtype=F16) for x in counts), *rest))

    @classmethod
    def for_gradients(cls, problem: Problem) -> "Memory":
        values, scales = tiles(problem.bands, dtype=F16), floats(2, problem.bands * TILE)
        return cls(
            *cls.for_mixers(problem)[:6], values, values, values, scales, floats(WARPS, TILE)
        )

    @property
    def q(self) -> Ref:
        return self.vectors.at[0]

    @property
    def k(self) -> Ref:
        return self.vectors.at[1]

    @property
    def work(self) -> list[Ref]:
        return [self.states.at[i] for i in (STATE, GRADIENT)]

    def largest(self, *peaks: jax.Array) -> list[jax.Array]:
        """From each warp's `peak`s, those of the block. It includes a `sync`."""
        if interpreting():
            return list(peaks)
        sync()
        for i, x in enumerate(peaks):
            self.peaks[i, own_warp() & (WARPS - 1)] = x
        sync()
        fours = ([self.peaks[i, warp] for warp in range(WARPS)] for i in range(len(peaks)))
        return [jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d)) for a, b, c, d in fours]

    def set_numbers(self, row: Index, values: jax.Array) -> None:
        token = tokens()
        scatter(self.numbers, [row, token], values, token >= 0, MMA.per_row)

    def get_numbers(self, row: Index) -> jax.Array:
        """A thread may read those that it has set without a `sync`."""
        return load(self.numbers.at[row], MMA.per_row)

    def by_column(self, row: int) -> jax.Array:
        return MMA.load_columns(self.numbers.at[row], SQUARE)

    def band_scales(self, which: int, band: Index, layout: Any = MMA.per_column) -> jax.Array:
        return load(self.scales.at[which, pl.ds(band * TILE, TILE)], layout)


class End(NamedTuple):
    """The state before a chunk, or the gradient of the one after it, as a scan has kept them."""

    states: Ref
    scales: Ref
    place: jax.Array
    #: Otherwise it is zero.
    is_kept: jax.Array


class Writes(NamedTuple):
    """What goes with the tiles of R, D and dO."""

    r: Scale
    d: Scale
    d_out: Scale
    #: The largest of the scales of S, and of those of P.
    states: list[Scale]

    def fitting(self, memory: Memory, *pairs: jax.Array) -> Scale:
        """For the pairs' gradients over R's scale. What the states give cannot overflow in it."""
        [top] = memory.largest(peak(*pairs))
        return fitting(jnp.maximum(top, self.d[0] * 2.0**-40), 1024.0)


class Mixers(NamedTuple):
    """What does not depend on the states. Each is a matrix with a row for each token."""

    #: Two tiles for each head. They have the terms of `solve` below their diagonals, and the first
    #: has the transpose of <Q, K> from its diagonal on.
    pairs: Ref
    #: KDA's, in base 2.
    log_decays: Ref


class Chunk(NamedTuple):
    #: The inputs, of which padding has none, the output's gradient, and the inputs' gradients.
    given: Span
    d_out: Ref
    found: Span
    ends: Sequence[End]
    mixers: Mixers
    memory: Memory

    @property
    def problem(self) -> Problem:
        return self.given.problem

    def of_head(self, head: jax.Array) -> "Chunk":
        spans = (x._replace(head=head) for x in (self.given, self.found))
        return self._replace(given=next(spans), found=next(spans))

    @property
    def pairs(self) -> Window:
        span = self.given
        return Window(self.mixers.pairs, span.first, span.head * 2 * TILE, span.length, 2 * TILE)

    @property
    def log_decays(self) -> Window:
        span, width = self.given, self.problem.key_width
        return Window(self.mixers.log_decays, span.first, span.head * width, span.length, width)

    def begin_beta(self) -> Callable[[], tuple[jax.Array, jax.Array]]:
        """Starts the load. What it returns gives the gate as it came, and sets the scaled beta."""
        span, token = self.given, self.found.first + jnp.minimum(tokens(), self.found.length - 1)
        gate = gather(span.gates[1], [token, span.head], token >= 0, MMA.per_row)

        def conclude() -> tuple[jax.Array, jax.Array]:
            inside, length = tokens() < span.length, self.memory.get_numbers(KEY_LENGTH)
            strength = jnp.where(inside, gate.astype(F32), 0.0)
            beta = jnp.where(inside, span.beta(strength), 0.0) * length * length
            self.memory.set_numbers(BETA, beta)
            return strength, beta

        return conclude

    def fetch_states(self, band: Index, tile: Index, last_use: bool = False) -> None:
        """Once every warp is done with the last ones. A negative number fetches nothing."""
        problem = self.problem
        sync()

        @pl.when(jnp.asarray(band >= 0) & (tile >= 0))
        def _inside() -> None:
            for i, end in enumerate(self.ends):
                rows = jnp.where(end.is_kept, part(problem.heads.V, band * TILE), 0)
                state = end.states.at[end.place, self.given.head]
                window = Window(state, band * TILE, 0, rows, problem.heads.K).tile(tile)
                window.fetch(self.memory.states.at[i], last_use)

    def write(self, matrix: Ref, values: jax.Array) -> None:
        span, token = self.found, tokens()
        scatter(matrix, [span.first + token, span.head], values, token < span.length, MMA.per_row)


def floats_of(tile: Ref, dtype: Any = F16) -> jax.Array:
    return widen(get(tile, dtype), MMA.layout)


def by_row(x: jax.Array) -> jax.Array:
    return MMA.rows(x, SQUARE)


def row_sums(x: jax.Array) -> jax.Array:
    return jnp.sum(x, axis=1)


def zeros() -> jax.Array:
    return full(SQUARE, 0, MMA.layout)


def zero_rows() -> jax.Array:
    return full((TILE,), 0, MMA.per_row)


def halves_by_row(x: jax.Array) -> jax.Array:
    return by_row(x.astype(F16))


def tokens() -> jax.Array:
    return iota(TILE, MMA.per_row)


def at_level(half: Index) -> jax.Array:
    """The mask of the pairs of tokens that lie in the two halves of one block of `2 * half`."""
    first = (tokens() ^ half) & -half
    return columns_between(first, first + half)


def share(tiles: Sequence[Ref], values: Sequence[jax.Array]) -> None:
    """Makes right operands of `values`, once every warp is done with what the `tiles` hold."""
    sync()
    for tile, value in zip(tiles, values, strict=True):
        put(tile, value)
    commit_smem()


def inner_products(*pairs: tuple[Ref, Ref]) -> list[jax.Array]:
    """Those of the rows of each pair of matrices, which have the same number of tiles."""

    def add(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        terms = zip([(get(x.at[i], F16), y.at[i]) for x, y in pairs], sums, strict=True)
        return finish([begin(pair, start=total, transposed=True) for pair, total in terms])

    return repeat(pairs[0][0].shape[0], add, [zeros() for _ in pairs])


def repeat(count: int, visit: Callable[..., Any], carry: Any = None) -> Any:
    """It is a real loop, which spares registers and the instruction cache."""
    return lax.fori_loop(0, count, visit, carry)
