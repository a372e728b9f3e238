"""A chunk's `Pairs` under KDA, where each channel decays at a rate of its own.

The decay between two tokens factors into each one's decay to a common boundary. Within a small
block that is the block's middle, and the factors lie on both sides of 1. Blocks are as large as
bfloat16's exponent allows under the strongest gate. Any other pair of tokens lies in the two halves
of exactly one larger block, whose middle is between them, so both factors are at most 1.

Sums of the log decay come from the tensor cores too, as products with a matrix of zeros and ones.
No sum is subtracted from another, so a fast channel or token costs a slow one no accuracy.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import Index, commit_smem, gather, scatter, sync
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, iota, load
from pallas_kernels.mosaic.products.tensor_cores import narrow, power_of_two, split
from pallas_kernels.mosaic.products.tile_products import (
    Product,
    begin,
    compute_here,
    finish,
    gram,
    multiply,
    repeat,
    row_squares,
)
from pallas_kernels.mosaic.registers import select_vectors
from pallas_kernels.mosaic.tiles import SQUARE, TILE, above_diagonal, get, put, row_numbers
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.pairs import (
    LOG2_E,
    Pairs,
    note_strengths,
    read_beta,
    restore_queries,
    unit_scale,
)
from pallas_kernels.prefill.problem import DECAY, F16, KEY, VALUE, Chunk, Span
from pallas_kernels.spec import CHUNK

#: Log decays are kept times this, so that float16 holds the weakest.
GAIN = 256.0
#: A stronger log decay counts as this. What it leaves of the state is far below float32's rounding.
STRONGEST = -20.0
#: exp of this, and of its negative, leave bfloat16 a margin.
WIDEST = 80.0
#: log2(1 + y) / y for y from 0 to 1, to 6e-5. The highest power comes first.
LOGARITHM = 0.059652, -0.227122, 0.441902, -0.716988, 1.442613


def pairs(span: Span, chunk: Chunk, scratch: Ref) -> Pairs:
    """`scratch` has a tile for each of the keys'. The log decays wait in the mixers' place."""
    q, k, g, scaled = (
        [ref.at[i] for i in range(span.problem.key_tiles)]
        for ref in (chunk.q, chunk.k, chunk.mixers, scratch)
    )
    _load(span, q, k, g, chunk.scales)
    first, second = (scratch.at[i] for i in range(2))
    block = next(n for n in (64, 32, 16, 8) if -_strongest(span) * n / 2 <= WIDEST)

    def passed(boundary: jax.Array | int) -> jax.Array:
        """Sums, for each token, the log decay between it and the gap before token `boundary`."""
        token = row_numbers()
        middle, reach = (
            MMA.rows((x.astype(F32) * 0.5).astype(F16), SQUARE)
            for x in (boundary + token, jnp.abs(boundary - token - 1))
        )
        column = MMA.columns(iota(CHUNK, MMA.per_column).astype(F32).astype(F16), SQUARE)
        return jnp.clip(reach - jnp.abs(column - middle), F16(0), F16(1 / GAIN))

    def decays(*sums: tuple[jax.Array, Ref]) -> list[jax.Array]:
        return [jnp.exp2(x) for x in multiply(*([Product(*pair)] for pair in sums))]

    def within_blocks() -> tuple[jax.Array, jax.Array]:
        token = row_numbers()
        middle = (token & -block) + block // 2
        ones = passed(middle) * MMA.rows(jnp.where(token < middle, -1.0, 1.0).astype(F16), SQUARE)

        def add(i: Index, sums: list[Any]) -> list[Any]:
            [exponent], (kk, qk) = multiply([Product(ones, chunk.mixers.at[i])]), sums
            key, later = get(chunk.k.at[i], F16).astype(F32), jnp.exp2(exponent)
            if kk is not None:
                sync()  # Slower warps may still be multiplying by the last keys.
            for tile, term in zip(
                (first, second), split(key * jnp.exp2(-exponent), 2), strict=True
            ):
                put(tile, term)
            commit_smem()
            head, tail = split(key * later, 2)
            kk = begin(gram([head, tail, head], [second, first, first]), kk)
            query = narrow(get(chunk.q.at[i], F16).astype(F32) * later, BF16)
            return finish([kk, begin(gram([query, query], [second, first]), qk)])

        kk, qk = repeat(len(k), add, sums=2)
        # Other pairs may have overflowed.
        above, behind = above_diagonal(), MMA.rows(token & (block - 1), SQUARE)
        inside = (above <= 0) & (above >= -behind)
        return jnp.where(inside, kk, 0.0), narrow(jnp.where(inside, qk, 0.0), F16)

    def level(i: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Overwrites the pairs that lie in different blocks of `half` tokens."""
        half, token = block << i, row_numbers()
        ones = passed((token & (-2 * half)) + half)
        factors = [narrow(x, F16) for x in decays(*((ones, x) for x in g))]
        sync()
        for key, tile, factor in zip(k, scaled, factors, strict=True):
            put(tile, get(key, F16) * factor)
        commit_smem()
        qk = begin(gram([get(x, F16) * y for x, y in zip(q, factors, strict=True)], scaled))
        qk, kk = finish([qk, begin(gram(scaled, scaled))])
        earlier = above_diagonal() < MMA.rows(-(token & (half - 1)), SQUARE)
        queries = select_vectors(earlier, narrow(qk, F16), found[1], MMA.layout)
        return jnp.where(earlier, kk, found[0]), queries

    def to_state(head: jax.Array, tail: jax.Array) -> list[list[Product]]:
        """Also leaves q and k times their decay since the chunk began."""
        sync()
        put(chunk.mixers.at[len(k)], qk)
        ones, (row, column) = [passed(0), passed(CHUNK)], MMA.indices(SQUARE)

        def decay(i: Index, _: list[Any]) -> list[Any]:
            own = chunk._replace(scales=None).at(i)
            since, until = decays(*((x, own.mixers) for x in ones))
            sync()
            scatter(chunk.scales, [DECAY + i, column], since, row == CHUNK - 1, MMA.layout)
            key, since = get(own.k, F16), narrow(since, F16)
            put(own.k, key * since)
            put(own.q, get(own.q, F16) * since)
            terms = split(key.astype(F32) * until, 2, F16)
            for tile, term in zip((scratch.at[i], own.mixers), terms, strict=True):
                put(tile, term)
            return []

        repeat(len(k), decay)
        commit_smem()
        return [
            [Product(head, y), Product(tail, x), Product(head, x)]
            for x, y in zip(scaled, g, strict=True)
        ]

    halves = [n for n in (8, 16, 32) if n >= block]
    levels = sum((span.length > n).astype(jnp.int32) for n in halves)
    kk, qk = lax.fori_loop(0, levels, level, within_blocks())
    sync()
    kk *= MMA.rows(load(chunk.scales.at[KEY], MMA.per_row), SQUARE)
    spare = [first, second, chunk.mixers.at[len(k)]]
    return Pairs(jnp.where(above_diagonal() == 0, -1.0, kk), spare, to_state)


def _strongest(span: Span) -> float:
    bound = None if span.tokens.A_log is None else span.problem.rule.lower_bound
    return STRONGEST if bound is None else max(bound, STRONGEST)


def _load(span: Span, q: list[Ref], k: list[Ref], g: list[Ref], scales: Ref) -> None:
    """Keys are scaled by a power of two, which rounds nothing. The rest goes to `scales`."""
    problem, gate_dtype = span.problem, span.gates[0].dtype
    wide = gate_dtype == F32
    for window, tile in zip(span.k + span.q + span.decays * (not wide), k + q + g, strict=False):
        window.fetch(tile)
    beta = read_beta(span, iota(CHUNK, MMA.per_row), MMA.per_row)
    rules = [_gate_rule(span, i * TILE) for i in range(len(g))]
    compute_here(())  # Or those loads would start only after the wait.
    await_fetches()

    def normalize(tiles: list[Ref], exactly: bool) -> tuple[jax.Array, jax.Array]:
        """Returns what would bring them to unit length, and what undoes their scaling."""
        values = [get(tile, problem.dtype) for tile in tiles]
        unit = unit_scale(problem, row_squares(values))
        scale, inverse = power_of_two(unit) if exactly else (unit, 1.0 / unit)
        for tile, x in zip(tiles, values, strict=True):
            put(tile, x.astype(F32) * MMA.rows(scale, SQUARE))
        return unit, inverse

    unit, length = normalize(k, exactly=True)
    length = length * unit if problem.rule.l2norm else length
    store(scales.at[VALUE], beta() * length)
    store(scales.at[KEY], -beta() * length * length)
    note_strengths(problem, scales, beta(), unit)
    restore_queries(problem, scales, normalize(q, exactly=False)[0])
    for window, tile, rule in zip(span.decays, g, rules, strict=True):
        log_decays = rule(window.read(MMA) if wide else get(tile, gate_dtype).astype(F32))
        put(tile, jnp.maximum(narrow(log_decays, F16), F16(_strongest(span) * LOG2_E * GAIN)))
    commit_smem()


def _gate_rule(span: Span, first: int) -> Callable[[jax.Array], jax.Array]:
    """From the gates of a tile of channels to log decays, in base 2 and times GAIN.

    There is one for every element of k, so this does only the work that float16 can show.
    """
    tokens, bound = span.tokens, span.problem.rule.lower_bound
    if tokens.A_log is None:
        return lambda g: g * (LOG2_E * GAIN)
    channel = first + iota(TILE, MMA.per_column)
    exists = channel < span.problem.heads.K
    bias = gather(tokens.dt_bias.at[span.head], [channel], exists, MMA.per_column)
    A_log = load(tokens.A_log.at[span.head])

    def log_decays(a: jax.Array) -> jax.Array:
        rate, gain = jnp.exp(A_log), jnp.where(iota(CHUNK, MMA.per_row) < span.length, GAIN, 0.0)
        slope = LOG2_E if bound is None else -LOG2_E * rate
        x = a * slope + MMA.columns(bias.astype(F32) * slope, SQUARE)
        if bound is not None:
            root = lax.rsqrt(1.0 + jnp.exp2(x))
            return root * root * MMA.rows(gain * (bound * LOG2_E), SQUARE)
        y = jnp.exp2(-jnp.abs(x))
        series: Any = LOGARITHM[0]
        for coefficient in LOGARITHM[1:]:
            series = series * y + coefficient
        softplus = jnp.maximum(x, 0.0) + y * series
        return softplus * MMA.rows(gain * -rate, SQUARE)

    return log_decays
