"""A chunk's decays under KDA, where each channel has its own. The methods are those of GDN's.

Any two tokens lie in the two halves of just one block whose size is a power of two. Their decay is
the product of each one's to the middle of that block, and no gate makes those factors overflow.
So the pairs are taken a level at a time. There a row is either late or early, and meets only rows
of the other kind, which lets one product serve q and k.

Sums of the log decay come from the tensor cores too, as products with a matrix of zeros and ones.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.backward.chunk import Chunk
from pallas_kernels.backward.memory import OWN_NUMBERS, READ, REMOVED, WRITTEN, Scale
from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, commit_smem, gather, sync
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, THREADS, full, iota, load
from pallas_kernels.mosaic.patterns import (
    columns_before,
    columns_between,
    put_column_sums,
    row_dots,
)
from pallas_kernels.mosaic.products.square_products import multiply
from pallas_kernels.mosaic.products.tensor_cores import narrow, split
from pallas_kernels.mosaic.products.tile_products import compute_here
from pallas_kernels.mosaic.squares import (
    by_row,
    floats_of,
    getter,
    halves_by_row,
    inner_products,
    repeat,
    tokens,
    zero_rows,
)
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, get_transposed, put
from pallas_kernels.mosaic.windows import Window
from pallas_kernels.prefill.pairs import LOG2_E
from pallas_kernels.prefill.problem import F16, STRONGEST

LEVELS = 6
#: The sums of S * P, by channel.
HELD = OWN_NUMBERS[0]


@dataclasses.dataclass
class Decays:
    chunk: Chunk
    #: The gradient of each token's pair with itself. The others' wait in the spare tile.
    _own: Any = None

    def prepare(self) -> None:
        pass

    def by_token(self) -> tuple[jax.Array, jax.Array]:
        return (full((TILE,), 1, MMA.per_row),) * 2

    def find_pairs(self, states: Sequence[jax.Array]) -> tuple[Scale, Any]:
        """Unlike GDN's, they still lack their decays."""
        memory, token = self.chunk.memory, tokens()
        scale, inverse = memory.fit_pairs(states)
        queries, keys = inner_products(
            (self.chunk.get_d_out, memory.r), (getter(memory.r), memory.d)
        )
        queries *= by_row(memory.get_numbers(READ)) * memory.by_column(WRITTEN)
        keys *= by_row(-memory.get_numbers(WRITTEN)) * memory.by_column(REMOVED)
        lower = columns_before(token + 1).astype(F32)
        put(memory.spare, both := (queries * lower + (keys - keys * lower)) * inverse)
        self._own = row_dots((both, columns_between(token, token + 1).astype(F32)))
        return (scale, inverse), zero_rows()

    def look_at(self, tile: Index) -> None:
        self._window(tile).prefetch(TILE, THREADS)

    def add_pairs(self, tile: Index, scale: jax.Array, sums: Any, *parts: jax.Array) -> Any:
        memory, (dq, later, earlier, held) = self.chunk.memory, parts
        (g, right), q, k = memory.work, memory.q.at[tile], memory.k.at[tile]
        memory.set_numbers(HELD, held * (1 / TILE))
        put(g, self._log_decays(tile))
        commit_smem()
        to_end = _decay(g, TILE)
        earlier, held = compute_here((earlier * to_end, memory.by_column(HELD) * to_end))
        since = _decay(g, 0)
        put_column_sums(memory.column_sums, floats_of(k) * earlier + held * since)
        dq, later = dq * since, later * since
        net = floats_of(q) * dq + floats_of(k) * (later - earlier)

        def add_level(level: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (dq, dk, net), half = sums, 1 << level
            decay = narrow(_decay(g, _middle(half)), F16)
            late = halves_by_row(jnp.where(tokens() & half != 0, 1.0, 0.0))
            _put_right(right, _mixed(q, k, late) * decay)
            mask = _at_level(half)
            of_queries = multiply((get(memory.spare, F16) * mask * late, right))
            dq += of_queries * decay.astype(F32)
            dq, net, decay = compute_here((dq, net + of_queries * floats_of(right), decay))
            of_keys = multiply((get_transposed(memory.spare, F16) * mask, right))
            _put_right(right, keys := get(k, F16) * decay)
            of_keys = multiply((get(memory.spare, F16) * mask * (1 - late), right), start=of_keys)
            net += of_keys * (keys * (late + late - 1)).astype(F32)
            return dq, dk + of_keys * decay.astype(F32), net

        dq, dk, net = repeat(LEVELS, add_level, (dq, later + earlier, net))
        sums = self._write_tile(tile, net, scale, sums)
        self.chunk.fetch_states(tile + 1, 0)
        own = by_row(self._own)
        return dq + floats_of(k) * own, dk + floats_of(q) * own, sums

    def write(self, sums: Any, scale: jax.Array) -> None:
        """dg is written already. The `sums` are of the gradient of `A_log`."""
        if self.chunk.given.tokens.A_log is not None:
            self.chunk.write(self.chunk.found.tokens.A_log, sums)

    def _log_decays(self, tile: Index) -> jax.Array:
        """In base 2."""
        span, g = self.chunk.given, self._gates(tile)
        g = g if span.tokens.A_log is None else gates.log_decay(g, *self._parameters(tile))
        return jnp.maximum(g, STRONGEST) * by_row(jnp.where(tokens() < span.length, LOG2_E, 0.0))

    def _write_tile(self, tile: Index, net: jax.Array, scale: jax.Array, sums: Any) -> Any:
        chunk, memory = self.chunk, self.chunk.memory
        g, right = memory.work
        later = narrow(columns_between(tokens(), TILE).astype(F32), BF16)
        warps = range(memory.column_sums.shape[0])
        first, *rest = (load(memory.column_sums.at[i], MMA.per_column) for i in warps)
        dg = MMA.columns(sum(rest, first), SQUARE)
        for term in reversed(split(net, 3)):
            _put_right(right, term)
            dg = multiply((later, right), start=dg)
        dg *= scale
        if chunk.given.tokens.A_log is not None:
            parameters = *self._parameters(tile), floats_of(g) * (1 / LOG2_E)
            slope, of_rate = gates.log_decay_slopes(self._gates(tile), *parameters)
            dg, sums = dg * slope, sums + row_dots((dg, of_rate))
        chunk.found.decays.tile(tile).write(dg, MMA)
        return sums

    def _gates(self, tile: Index) -> jax.Array:
        values = self._window(tile).read_nearest(MMA).astype(F32)
        return jnp.where(by_row(tokens()) < self.chunk.given.length, values, 0.0)

    def _window(self, tile: Index) -> Window:
        """Of the gates. It must have a row, so it has those of padding too."""
        return self.chunk.given._replace(length=self.chunk.found.length).decays.tile(tile)

    def _parameters(self, tile: Index) -> tuple[jax.Array, jax.Array, float | None]:
        span, channel = self.chunk.given, tile * TILE + iota(TILE, MMA.per_column)
        inside, biases = channel < span.problem.heads.K, span.tokens.dt_bias.at[span.head]
        dt_bias = MMA.columns(gather(biases, [channel], inside, MMA.per_column).astype(F32), SQUARE)
        return load(span.tokens.A_log.at[span.head]), dt_bias, span.problem.rule.lower_bound


def _at_level(half: Index) -> jax.Array:
    """The mask of the pairs of tokens that lie in the two halves of one block of `2 * half`."""
    first = (tokens() ^ half) & -half
    return columns_between(first, first + half)


def _put_right(tile: Ref, value: jax.Array) -> None:
    """Makes a right operand of `value`, once every warp is done with what the `tile` holds."""
    sync()
    put(tile, value)
    commit_smem()


def _middle(half: jax.Array) -> jax.Array:
    return (tokens() & (-2 * half)) + half


def _decay(log_decays: Ref, boundary: Index) -> jax.Array:
    """Between each token and the gap before the token at its `boundary`."""
    ends = jnp.minimum(tokens() + 1, boundary), jnp.maximum(tokens() + 1, boundary)
    return jnp.exp2(multiply((columns_between(*ends), log_decays)))


def _mixed(q: Ref, k: Ref, late: jax.Array) -> jax.Array:
    return get(q, F16) * late + get(k, F16) * (1 - late)
