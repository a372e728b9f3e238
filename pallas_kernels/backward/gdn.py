"""A chunk's decays under GDN, where each token's factors out of every product."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.backward.chunk import Chunk
from pallas_kernels.backward.memory import OWN_NUMBERS, READ, REMOVED, WRITTEN, Scale
from pallas_kernels.common import gates
from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, pick, scatter, sync
from pallas_kernels.mosaic.layouts import F32, WARP, full, iota, load
from pallas_kernels.mosaic.patterns import columns_before, put_column_sums, row_dots
from pallas_kernels.mosaic.products.square_products import begin
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.products.tile_products import compute_here
from pallas_kernels.mosaic.squares import (
    by_row,
    floats_of,
    getter,
    inner_products,
    row_sums,
    tokens,
    zero_rows,
)
from pallas_kernels.mosaic.tiles import TILE, get, get_transposed, put
from pallas_kernels.mosaic.warps import warp_cumsum, warp_sum
from pallas_kernels.prefill.pairs import LOG2_E
from pallas_kernels.prefill.problem import F16, STRONGEST, Span

#: G, and two sums for its gradient.
SUMS, NET, PASSING = OWN_NUMBERS
#: What a chunk reports of dg: its first token's, the next chunk's first, and the sum of squares.
FIRST, NEXT, SQUARES = REPORTS = range(3)


@dataclasses.dataclass
class Decays:
    """Making one starts its loads. The methods follow in the order in which they are used."""

    chunk: Chunk

    def __post_init__(self) -> None:
        span = self.chunk.found
        self._tokens = [first + iota(WARP) for first in range(0, TILE, WARP)]
        rows = [span.first + jnp.minimum(t, span.length - 1) for t in self._tokens]
        self._gates = [pick(self.chunk.given.gates[0], x, span.head, size=WARP) for x in rows]

    def prepare(self) -> None:
        memory = self.chunk.memory
        early, late = (
            log_decay(self.chunk.given, *x) for x in zip(self._tokens, self._gates, strict=True)
        )
        sums = warp_cumsum(early), warp_cumsum(late) + warp_sum(early)
        for token, x in zip(self._tokens, sums, strict=True):
            scatter(memory.numbers, [SUMS, token], x * LOG2_E, token >= 0, LANES)

    def by_token(self) -> tuple[jax.Array, jax.Array]:
        """The decays since the chunk began and until it ends, as far as all channels share them."""
        sums = self._sums()
        return jnp.exp2(sums), jnp.exp2(self.chunk.memory.numbers[SUMS, TILE - 1] - sums)

    def find_pairs(self, states: Sequence[jax.Array]) -> tuple[Scale, Any]:
        """Leaves d<Q, K> in the spare tile, with the transpose of d<K, K> above the diagonal.

        Returns their scale, and the first of the sums for the gate's gradient.
        """
        memory, token = self.chunk.memory, tokens()
        scale, inverse = memory.fit_pairs(states)
        queries, keys = inner_products(
            (self.chunk.get_d_out, memory.r), (getter(memory.d), memory.r)
        )
        between = self._between() * memory.by_column(WRITTEN)
        between *= columns_before(token + 1).astype(F32)
        queries *= between * by_row(memory.get_numbers(READ) * inverse)
        keys *= between * by_row(memory.get_numbers(REMOVED) * -inverse)
        with_queries, with_keys = inner_products(
            *((getter(x), memory.k) for x in (memory.q, memory.k))
        )
        earlier = columns_before(token)
        passing = (queries * with_queries + keys * with_keys) * earlier.astype(F32)
        put_column_sums(memory.column_sums, passing)
        put(memory.spare, narrow(keys, F16) * earlier)
        sync()
        mirrored = get_transposed(memory.spare, F16)
        sync()
        put(memory.spare, narrow(queries, F16) + mirrored)
        return (scale, inverse), (row_sums(passing), zero_rows())

    def look_at(self, tile: Index) -> None:
        """Starts on what `add_pairs` will need."""

    def add_pairs(self, tile: Index, scale: jax.Array, sums: Any, *parts: jax.Array) -> Any:
        """From the states' `parts`, begins a tile of dq and of dk. Also gives the next `sums`."""
        self.chunk.fetch_states(tile + 1, 0)
        memory, (dq, later, earlier, held) = self.chunk.memory, parts
        q, k = memory.q.at[tile], memory.k.at[tile]
        own = floats_of(k)
        net = sums[0] + row_dots((floats_of(q), dq), (own, later))
        passing = row_dots((own, earlier))
        sums = compute_here((net - passing, sums[1] + passing + held))
        dk, token = compute_here(later + earlier), tokens()
        both, mirrored = get(memory.spare, F16), get_transposed(memory.spare, F16)
        queries, lower = both * columns_before(token + 1), mirrored * columns_before(token)
        transposed, keys = mirrored - lower, (both - queries) + lower
        begun = begin((queries, k), start=dq), begin((transposed, q), (keys, k), start=dk)
        return *begun, sums

    def write(self, sums: Any, scale: jax.Array) -> None:
        """A token's dg is the net change of all from it on, plus all that reaches P."""
        chunk, span, memory = self.chunk, self.chunk.found, self.chunk.memory
        for row, x in zip((NET, PASSING), sums, strict=True):
            memory.set_numbers(row, x)
        sync()

        def read(ref: Ref, row: int) -> list[jax.Array]:
            return [pick(ref, row, t, size=WARP) for t in self._tokens]

        taken = [read(memory.column_sums, warp) for warp in range(memory.column_sums.shape[0])]
        early, late = (x - sum(y) for x, *y in zip(read(memory.numbers, NET), *taken, strict=True))
        passing = read(memory.numbers, PASSING)
        total = warp_sum(passing[0] + passing[1])
        halves = warp_cumsum(early, True) + warp_sum(late), warp_cumsum(late, True)
        gradients, squares = [(x + total) * scale for x in halves], full((WARP,), 0)
        for token, gate, dg in zip(self._tokens, self._gates, gradients, strict=True):
            write_gradient(chunk.given, span, token, gate, dg)
            squares += jnp.where(token < span.length, dg * dg, 0.0)
        lane, report = self._tokens[0], (gradients[0], total * scale, warp_sum(squares))
        for kind, x in zip(REPORTS, report, strict=True):
            scatter(chunk.audits, [span.first + lane, span.head, kind], x, lane == 0, LANES)

    def _between(self) -> jax.Array:
        return jnp.exp2(-jnp.abs(by_row(self._sums()) - self.chunk.memory.by_column(SUMS)))

    def _sums(self) -> jax.Array:
        return self.chunk.memory.get_numbers(SUMS)


def write_gradient(
    given: Span, found: Span, token: jax.Array, gate: jax.Array, dg: jax.Array
) -> None:
    """That of a `token` in each of the `LANES`, from the gradient of its log decay."""
    place, inside = [found.first + token, found.head], token < found.length
    if given.tokens.A_log is not None:
        a = jnp.where(token < given.length, gate.astype(F32), 0.0)
        g = log_decay(given, token, gate)
        slope, of_rate = gates.log_decay_slopes(a, *_parameters(given), g)
        scatter(found.tokens.A_log, place, dg * of_rate, inside, LANES)
        dg *= slope
    scatter(found.gates[0], place, dg, inside, LANES)


def log_decay(span: Span, token: jax.Array, gate: jax.Array) -> jax.Array:
    g = gate.astype(F32)
    g = g if span.tokens.A_log is None else gates.log_decay(g, *_parameters(span))
    return jnp.where(token < span.length, jnp.maximum(g, STRONGEST), 0.0)


def _parameters(span: Span) -> tuple[jax.Array, jax.Array, float | None]:
    A_log, dt_bias = (load(x.at[span.head]) for x in (span.tokens.A_log, span.tokens.dt_bias))
    return A_log, dt_bias, span.problem.rule.lower_bound
