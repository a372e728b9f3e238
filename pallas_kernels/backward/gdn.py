"""A chunk's decays under GDN, where each token's factors out of every product."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.backward.chunk import (
    NET,
    PASSING,
    STRONGEST,
    SUMS,
    Chunk,
    by_row,
    floats_of,
    indicator,
    indices,
    repeat,
    row_sums,
    zero_rows,
    zeros,
)
from pallas_kernels.common import gates
from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.intrinsics import Index, gather, scatter, sync
from pallas_kernels.mosaic.layouts import F32, MMA, WARP, iota, load
from pallas_kernels.mosaic.products.square_products import begin, multiply
from pallas_kernels.mosaic.products.tile_products import finish
from pallas_kernels.mosaic.tiles import TILE, get, get_transposed
from pallas_kernels.mosaic.warps import warp_cumsum, warp_sum
from pallas_kernels.prefill.pairs import LOG2_E
from pallas_kernels.prefill.problem import F16


@dataclasses.dataclass
class Decays:
    """Making one starts its loads. `prepare` and a `sync` come before the rest."""

    chunk: Chunk

    def __post_init__(self) -> None:
        span = self.chunk.given
        self._tokens = [first + iota(WARP) for first in range(0, TILE, WARP)]
        self._gates = [
            gather(span.gates[0], [span.first + t, span.head], t < span.length, LANES)
            for t in self._tokens
        ]

    def prepare(self) -> None:
        early, late = (self._log_decay(*x) for x in zip(self._tokens, self._gates, strict=True))
        sums = warp_cumsum(early), warp_cumsum(late) + warp_sum(early)
        for token, x in zip(self._tokens, sums, strict=True):
            scatter(self.chunk.memory.numbers, [SUMS, token], x * LOG2_E, token >= 0, LANES)

    def pairs(self) -> tuple[jax.Array, jax.Array]:
        """<K, K> below the diagonal, and the transpose of <Q, K> from it on, among other things."""
        memory = self.chunk.memory

        def add(tile: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            k, both = get(memory.k.at[tile], F16), zip((memory.k, memory.q), sums, strict=True)
            return finish([begin((k, x.at[tile]), start=y, transposed=True) for x, y in both])

        keys, queries = repeat(self.chunk.problem.key_tiles, add, [zeros(), zeros()])
        between = self.between()
        return keys * between, queries * between

    def between(self) -> jax.Array:
        """The part of the decay between two tokens that all channels share."""
        row, column = indices()
        difference = by_row(self._sums()) - self.chunk.memory.by_column(SUMS)
        return jnp.exp2(jnp.where(column < row, difference, -difference))

    def by_token(self) -> tuple[Any, Any]:
        """That part of each token's decay since the chunk began, and until it ends."""
        sums = self._sums()
        return jnp.exp2(sums), jnp.exp2(self.chunk.memory.numbers[SUMS, TILE - 1] - sums)

    def by_channel(self, tile: Index) -> tuple[Any, Any]:
        """The rest of those two, for a tile of the channels."""
        return 1.0, 1.0

    def probes(self, tile: Index) -> tuple[jax.Array, list[jax.Array]]:
        """The keys times the first of those, and terms of the keys times the second."""
        keys = get(self.chunk.memory.k.at[tile], F16)
        return keys, [keys]

    def reduce(self, x: jax.Array) -> jax.Array:
        """Sums over the channels that share a gate."""
        return row_sums(x)

    def add_pairs(self, tile: Index, scale: jax.Array, *sums: jax.Array) -> tuple[jax.Array, ...]:
        """To dq, dk and the net change of dg. The spare tile has the pairs' gradients."""
        memory, (dq, dk, net), (row, column) = self.chunk.memory, sums, indices()
        q, k, lower = memory.q.at[tile], memory.k.at[tile], indicator(column < row)
        own, mirrored = get(memory.spare, F16), get_transposed(memory.spare, F16)
        of_queries, of_keys = own * lower, mirrored * lower
        later = multiply((of_queries, k))
        dq, net = dq + later * scale, net + row_sums(later * floats_of(q)) * scale
        begun = begin((of_keys, k)), begin((own - of_queries, k), (mirrored - of_keys, q))
        later, earlier = finish(begun)
        net += row_sums((later - earlier) * floats_of(k)) * scale
        return dq, dk + (later + earlier) * scale, net

    def no_sums(self) -> Any:
        return zero_rows(), zero_rows()

    def take(self, tile: Index, sums: Any, net: jax.Array, passing: jax.Array) -> Any:
        """A token's dg is the `net` of all from it on, plus all that is `passing`."""
        return sums[0] + net, sums[1] + passing

    def write(self, sums: Any) -> None:
        chunk, span, memory = self.chunk, self.chunk.found, self.chunk.memory
        for row, x in zip((NET, PASSING), sums, strict=True):
            memory.set_numbers(row, x)
        sync()
        (early, late), passing = (
            [gather(memory.numbers, [row, t], t >= 0, LANES) for t in self._tokens]
            for row in (NET, PASSING)
        )
        total = warp_sum(passing[0] + passing[1])
        halves = warp_cumsum(early, True) + warp_sum(late), warp_cumsum(late, True)
        for token, gate, x in zip(self._tokens, self._gates, halves, strict=True):
            place, inside, dg = [span.first + token, span.head], token < span.length, x + total
            if chunk.given.tokens.A_log is not None:
                g = self._log_decay(token, gate)
                slope, of_rate = gates.log_decay_slopes(gate.astype(F32), *self._parameters(), g)
                scatter(span.tokens.A_log, place, dg * of_rate, inside, LANES)
                dg *= slope
            scatter(span.tokens.g, place, dg, inside, LANES)

    def _sums(self) -> jax.Array:
        return load(self.chunk.memory.numbers.at[SUMS], MMA.per_row)

    def _log_decay(self, token: jax.Array, gate: jax.Array) -> jax.Array:
        span, g = self.chunk.given, gate.astype(F32)
        g = g if span.tokens.A_log is None else gates.log_decay(g, *self._parameters())
        return jnp.where(token < span.length, jnp.maximum(g, STRONGEST), 0.0)

    def _parameters(self) -> tuple[jax.Array, jax.Array, float | None]:
        span = self.chunk.given
        A_log, dt_bias = (load(x.at[span.head]) for x in (span.tokens.A_log, span.tokens.dt_bias))
        return A_log, dt_bias, span.problem.rule.lower_bound
