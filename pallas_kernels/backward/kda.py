"""A chunk's decays under KDA, where each channel has its own. The methods are those of GDN's.

Any two tokens lie in the two halves of just one block whose size is a power of two. Their decay is
the product of each one's to the middle of that block, and no gate makes those factors overflow.
So the pairs are taken a level at a time. There a row is either late or early, and meets only rows
of the other kind, which lets one product serve q and k.

Sums of the log decay come from the tensor cores too, as products with a matrix of zeros and ones.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.backward.chunk import (
    STRONGEST,
    Chunk,
    at_level,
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
from pallas_kernels.mosaic.intrinsics import Index, commit_smem, gather, sync
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, iota, load
from pallas_kernels.mosaic.products.square_products import multiply
from pallas_kernels.mosaic.products.tensor_cores import narrow, significant_pairs, split
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, get_transposed, put
from pallas_kernels.prefill.kda import GAIN
from pallas_kernels.prefill.pairs import LOG2_E
from pallas_kernels.prefill.problem import F16

LEVELS = 6


@dataclasses.dataclass
class Decays:
    chunk: Chunk

    def prepare(self) -> None:
        span = self.chunk.given

        def activate(tile: jax.Array, _: None) -> None:
            g = self._gates(tile)
            g = g if span.tokens.A_log is None else gates.log_decay(g, *self._parameters(tile))
            g = jnp.where(indices()[0] < span.length, jnp.maximum(g, STRONGEST), 0.0)
            put(self.chunk.memory.g.at[tile], g * (LOG2_E * GAIN))

        repeat(span.problem.key_tiles, activate)

    def pairs(self) -> tuple[jax.Array, jax.Array]:
        memory, tiles = self.chunk.memory, self.chunk.problem.key_tiles
        rights = [memory.spare, memory.d.at[0]]

        def add_level(level: jax.Array, pairs: jax.Array) -> jax.Array:
            passed = _passed(_middle(half := 1 << level))

            def add(tile: jax.Array, total: jax.Array) -> jax.Array:
                keys, mixed = self._operands(tile, half, self._decay(passed, tile))
                self._share(rights, split(mixed, 2, F16))
                terms: Any = significant_pairs(split(keys, 2, F16), rights)
                return multiply(*terms, start=total, transposed=True)

            return jnp.where(at_level(half), repeat(tiles, add, zeros()), pairs)

        def add_own(tile: jax.Array, total: jax.Array) -> jax.Array:
            return total + row_sums(floats_of(memory.q.at[tile]) * floats_of(memory.k.at[tile]))

        pairs = repeat(LEVELS, add_level, by_row(repeat(tiles, add_own, zero_rows())))
        return pairs, pairs

    def between(self) -> float:
        return 1.0

    def by_token(self) -> tuple[Any, Any]:
        return (zero_rows() + 1.0,) * 2

    def by_channel(self, tile: Index) -> tuple[Any, Any]:
        return self._decay(_passed(0), tile), self._decay(_passed(TILE), tile)

    def probes(self, tile: Index) -> tuple[jax.Array, list[jax.Array]]:
        """Where a key repeats, P grows in all other directions, which a rounded key would see."""
        keys, (since, to_end) = floats_of(self.chunk.memory.k.at[tile]), self.by_channel(tile)
        return narrow(keys * since, F16), split(keys * to_end, 2, F16)[::-1]

    def reduce(self, x: jax.Array) -> jax.Array:
        return x

    def add_pairs(self, tile: Index, scale: jax.Array, *sums: jax.Array) -> tuple[jax.Array, ...]:
        memory = self.chunk.memory
        keys, mixed = rights = [memory.states.at[i] for i in range(2)]

        def add_level(level: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (dq, dk, net), half = sums, 1 << level
            decay = self._decay(_passed(_middle(half)), tile)
            self._share(rights, self._operands(tile, half, decay))
            late = jnp.where(iota(TILE, MMA.per_row) & half != 0, scale, 0.0)
            late, early, signed = map(by_row, (late, scale - late, 2 * late - scale))
            mask = indicator(at_level(half))
            own = multiply((get(memory.spare, F16) * mask, keys))
            net += own * floats_of(mixed) * signed
            own *= decay
            dq, dk = dq + own * late, dk + own * early
            mirrored = multiply((get_transposed(memory.spare, F16) * mask, mixed))
            return dq, dk + mirrored * decay * scale, net + mirrored * floats_of(keys) * signed

        return repeat(LEVELS, add_level, sums)

    def no_sums(self) -> Any:
        return zero_rows()

    def take(self, tile: Index, sums: Any, net: jax.Array, passing: jax.Array) -> Any:
        """It writes this tile of dg, and sums the gradient of `A_log`."""
        chunk, memory, (row, column) = self.chunk, self.chunk.memory, indices()
        rights, dg = [memory.states.at[i] for i in range(2)], zeros()
        lefts = [indicator(column >= first, dtype=BF16) for first in (row, 0)]
        for terms in reversed([*zip(split(net, 3), split(passing, 3), strict=True)]):
            self._share(rights, terms)
            dg = multiply(*zip(lefts, rights, strict=True), start=dg)
        if chunk.given.tokens.A_log is not None:
            g = floats_of(memory.g.at[tile]) * (1 / (LOG2_E * GAIN))
            slope, of_rate = gates.log_decay_slopes(self._gates(tile), *self._parameters(tile), g)
            dg, sums = dg * slope, sums + row_sums(dg * of_rate)
        chunk.found.decays.tile(tile).write(dg, MMA)
        return sums

    def write(self, sums: Any) -> None:
        if self.chunk.given.tokens.A_log is not None:
            self.chunk.write(self.chunk.found.tokens.A_log, sums)

    def _decay(self, passed: jax.Array, tile: Index) -> jax.Array:
        return jnp.exp2(multiply((passed, self.chunk.memory.g.at[tile])))

    def _operands(self, tile: Index, half: jax.Array, decay: jax.Array) -> list[jax.Array]:
        """The keys times their `decay`, and the same with the queries in the late rows."""
        q, k = (floats_of(x.at[tile]) for x in (self.chunk.memory.q, self.chunk.memory.k))
        return [k * decay, jnp.where(indices()[0] & half != 0, q, k) * decay]

    def _share(self, tiles: Any, values: Any) -> None:
        sync()
        for tile, value in zip(tiles, values, strict=True):
            put(tile, value)
        commit_smem()

    def _gates(self, tile: Index) -> jax.Array:
        return self.chunk.given.decays.tile(tile).read(MMA).astype(F32)

    def _parameters(self, tile: Index) -> tuple[jax.Array, jax.Array, float | None]:
        span, channel = self.chunk.given, tile * TILE + iota(TILE, MMA.per_column)
        inside, biases = channel < span.problem.heads.K, span.tokens.dt_bias.at[span.head]
        dt_bias = MMA.columns(gather(biases, [channel], inside, MMA.per_column).astype(F32), SQUARE)
        return load(span.tokens.A_log.at[span.head]), dt_bias, span.problem.rule.lower_bound


def _middle(half: jax.Array) -> jax.Array:
    return (indices()[0] & (-2 * half)) + half


def _passed(boundary: Any) -> jax.Array:
    """Sums, for each token, the log decay between it and the gap before token `boundary`."""
    row, column = indices()
    return indicator((column <= row) == (column >= boundary), 1 / GAIN)
