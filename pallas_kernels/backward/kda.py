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
from jax import lax

from pallas_kernels.backward.chunk import (
    BETA,
    Chunk,
    Scale,
    Writes,
    at_level,
    by_row,
    floats_of,
    halves_by_row,
    inner_products,
    repeat,
    share,
    tokens,
    zero_rows,
    zeros,
)
from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, commit_smem, gather
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, full, iota, load
from pallas_kernels.mosaic.patterns import (
    columns_between,
    peak_of_halves,
    put_column_sums,
    row_dots,
)
from pallas_kernels.mosaic.products.square_products import begin, multiply
from pallas_kernels.mosaic.products.tensor_cores import narrow, significant_pairs, split
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, get_transposed, put
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.pairs import LOG2_E
from pallas_kernels.prefill.problem import F16, STRONGEST

LEVELS = 6
#: A write that is stronger than this along an earlier key magnifies the rounding of the pairs.
REPEATED = 1.25


@dataclasses.dataclass
class Decays:
    chunk: Chunk
    #: The gradient of each token's pair with itself. The others' wait in the spare tile.
    _own: Any = None

    def prepare(self) -> None:
        pass

    def pairs(self) -> tuple[jax.Array, jax.Array]:
        """It also writes the log decays of the `Mixers`."""
        span, memory = self.chunk.given, self.chunk.memory

        def add(tile: jax.Array, pairs: jax.Array) -> jax.Array:
            g = self._gates(tile)
            g = g if span.tokens.A_log is None else gates.log_decay(g, *self._parameters(tile))
            g = jnp.maximum(g, STRONGEST) * by_row(jnp.where(tokens() < span.length, LOG2_E, 0.0))
            self.chunk.log_decays.tile(tile).write_through(memory.spare, g)
            commit_smem()
            return self._add_tile(tile, pairs, precisely=False)

        def add_precisely(tile: jax.Array, pairs: jax.Array) -> jax.Array:
            self.fetch(tile)
            await_fetches()
            return self._add_tile(tile, pairs, precisely=True)

        tiles = span.problem.key_tiles
        pairs = repeat(tiles, add, zeros())
        strengths = narrow(pairs * memory.by_column(BETA), F16) * columns_between(0, tokens())
        repeats = memory.largest(peak_of_halves(strengths))[0] > REPEATED
        pairs = lax.cond(repeats, lambda: repeat(tiles, add_precisely, zeros()), lambda: pairs)
        return pairs, pairs

    def fetch(self, tile: Index) -> None:
        self.chunk.log_decays.tile(tile).fetch(self.chunk.memory.spare)

    def probes(self, tile: Index) -> tuple[jax.Array, list[jax.Array]]:
        """Where a key repeats, P grows in all other directions, which a rounded key would see."""
        g, keys = self.chunk.memory.spare, self.chunk.memory.k.at[tile]
        early = compute_here(get(keys, F16) * narrow(_decay(g, 0), F16))
        return early, split(_decay(g, TILE) * floats_of(keys), 2, F16)[::-1]

    def by_token(self) -> tuple[jax.Array, jax.Array]:
        return (full((TILE,), 1, MMA.per_row),) * 2

    def find_pairs(self, writes: Writes) -> tuple[Scale, Any]:
        """Unlike GDN's, they still lack their decays."""
        memory, token = self.chunk.memory, tokens()
        queries, keys = inner_products((memory.d_out, memory.r), (memory.r, memory.d))
        lower, beta = columns_between(0, token + 1).astype(F32), memory.by_column(BETA)
        keys *= by_row(memory.get_numbers(BETA) * -writes.d[0])
        both = (queries * writes.d_out[0] * lower + (keys - keys * lower)) * beta
        scale, inverse = writes.fitting(memory, both)
        put(memory.spare, both := both * inverse)
        self._own = row_dots((both, columns_between(token, token + 1).astype(F32)))
        return (scale, inverse), zero_rows()

    def add_pairs(self, tile: Index, scale: jax.Array, sums: Any, *parts: jax.Array) -> Any:
        memory, (dq, later, earlier, held) = self.chunk.memory, parts
        (g, right), q, k = memory.work, memory.q.at[tile], memory.k.at[tile]
        self.chunk.log_decays.tile(tile).fetch(g)
        await_fetches()
        to_end = _decay(g, TILE)
        earlier, held = compute_here((earlier * to_end, held * to_end))
        since = _decay(g, 0)
        put_column_sums(memory.column_sums, floats_of(k) * earlier + held * since)
        dq, later = dq * since, later * since
        net = floats_of(q) * dq + floats_of(k) * (later - earlier)

        def add_level(level: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (dq, dk, net), half = sums, 1 << level
            decay = narrow(_decay(g, _middle(half)), F16)
            late = halves_by_row(jnp.where(tokens() & half != 0, 1.0, 0.0))
            share([right], [_mixed(q, k, late) * decay])
            mask = at_level(half)
            of_queries = multiply((get(memory.spare, F16) * mask * late, right))
            dq += of_queries * decay.astype(F32)
            dq, net, decay = compute_here((dq, net + of_queries * floats_of(right), decay))
            of_keys = multiply((get_transposed(memory.spare, F16) * mask, right))
            share([right], [keys := get(k, F16) * decay])
            of_keys = multiply((get(memory.spare, F16) * mask * (1 - late), right), start=of_keys)
            net += of_keys * (keys * (late + late - 1)).astype(F32)
            return dq, dk + of_keys * decay.astype(F32), net

        dq, dk, net = repeat(LEVELS, add_level, (dq, later + earlier, net))
        sums = self._write_tile(tile, net, scale, sums)
        self.chunk.fetch_states(self.chunk.problem.bands - 1, tile - 1, last_use=True)
        own = by_row(self._own)
        return dq + floats_of(k) * own, dk + floats_of(q) * own, sums

    def write(self, sums: Any, scale: jax.Array) -> None:
        """dg is written already. The `sums` are of the gradient of `A_log`."""
        if self.chunk.given.tokens.A_log is not None:
            self.chunk.write(self.chunk.found.tokens.A_log, sums)

    def _add_tile(self, tile: Index, pairs: jax.Array, precisely: bool) -> jax.Array:
        """The spare tile has its log decays."""
        memory, token = self.chunk.memory, tokens()
        q, k, rights = memory.q.at[tile], memory.k.at[tile], memory.work[: 1 + precisely]

        def add_level(level: jax.Array, pairs: jax.Array) -> jax.Array:
            decay = _decay(memory.spare, _middle(half := 1 << level))
            both = get(k, F16), _mixed(q, k, halves_by_row(jnp.where(token & half != 0, 1.0, 0.0)))
            if precisely:
                keys, mixed = (split(x.astype(F32) * decay, 2, F16) for x in both)
            else:
                keys, mixed = ([x * narrow(decay, F16)] for x in both)
            share(rights, mixed)
            terms: Any = significant_pairs(keys, rights)
            begun, mask = begin(*terms, transposed=True), compute_here(at_level(half).astype(F32))
            return pairs + finish([begun])[0] * mask

        own = by_row(row_dots((floats_of(q), floats_of(k))))
        pairs += own * columns_between(token, token + 1).astype(F32)
        return repeat(LEVELS, add_level, pairs)

    def _write_tile(self, tile: Index, net: jax.Array, scale: jax.Array, sums: Any) -> Any:
        chunk, memory = self.chunk, self.chunk.memory
        g, right = memory.work
        later = narrow(columns_between(tokens(), TILE).astype(F32), BF16)
        warps = range(memory.column_sums.shape[0])
        first, *rest = (load(memory.column_sums.at[i], MMA.per_column) for i in warps)
        dg = MMA.columns(sum(rest, first), SQUARE)
        for term in reversed(split(net, 3)):
            share([right], [term])
            dg = multiply((later, right), start=dg)
        dg *= scale
        if chunk.given.tokens.A_log is not None:
            parameters = *self._parameters(tile), floats_of(g) * (1 / LOG2_E)
            slope, of_rate = gates.log_decay_slopes(self._gates(tile), *parameters)
            dg, sums = dg * slope, sums + row_dots((dg, of_rate))
        chunk.found.decays.tile(tile).write(dg, MMA)
        return sums

    def _gates(self, tile: Index) -> jax.Array:
        return self.chunk.given.decays.tile(tile).read(MMA).astype(F32)

    def _parameters(self, tile: Index) -> tuple[jax.Array, jax.Array, float | None]:
        span, channel = self.chunk.given, tile * TILE + iota(TILE, MMA.per_column)
        inside, biases = channel < span.problem.heads.K, span.tokens.dt_bias.at[span.head]
        dt_bias = MMA.columns(gather(biases, [channel], inside, MMA.per_column).astype(F32), SQUARE)
        return load(span.tokens.A_log.at[span.head]), dt_bias, span.problem.rule.lower_bound


def _middle(half: jax.Array) -> jax.Array:
    return (tokens() & (-2 * half)) + half


def _decay(log_decays: Ref, boundary: Index) -> jax.Array:
    """Between each token and the gap before the token at its `boundary`."""
    ends = jnp.minimum(tokens() + 1, boundary), jnp.maximum(tokens() + 1, boundary)
    return jnp.exp2(multiply((columns_between(*ends), log_decays)))


def _mixed(q: Ref, k: Ref, late: jax.Array) -> jax.Array:
    return get(q, F16) * late + get(k, F16) * (1 - late)
