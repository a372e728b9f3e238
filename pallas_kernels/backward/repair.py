"""Finds GDN's gate gradient again, token by token in float32, where the `audit` doubts it.

Where a key repeats, the state lies along it and the state's gradient across it, so dg is far
smaller than its terms. With S the state before a token, and P the gradient that later tokens give
the state after it, the next token's dg is this one's plus

    beta v . (P k)  -  dO . (exp(g) S (1 - beta k k^T) q)

One pass in each direction finds those terms, and both fade with the decay as dg does. A long sum of
them would drift. So it starts anew every two chunks, from the sum of a state times its gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backward.audit import is_in_doubt
from pallas_kernels.backward.documents import backwards
from pallas_kernels.backward.gdn import write_gradient
from pallas_kernels.backward.jobs import Work, count_blocks
from pallas_kernels.backward.memory import BACKWARD
from pallas_kernels.common.sequences import share
from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import Index, await_inputs, gather, pick, scatter, sync
from pallas_kernels.mosaic.launch import Count, launch
from pallas_kernels.mosaic.layouts import F32, I32, MMA, WARP, floats, iota, load
from pallas_kernels.mosaic.patterns import row_dots
from pallas_kernels.mosaic.squares import row_sums, tokens, zero_rows
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE
from pallas_kernels.mosaic.warps import warp_cumsum, warp_sum
from pallas_kernels.prefill.problem import F16, Problem, Span
from pallas_kernels.prefill.token import Tiles, Token, before, times, widened, written
from pallas_kernels.spec import CHUNK, Array, InPlace, ReadyTokens


def repair(problem: Problem, work: Work, ends: tuple[Array, Array]) -> ReadyTokens:
    """Mends what was `found`. The `ends` are the first states, and the gradient of the last."""
    g, shares = InPlace(work.found.g), work.found.A_log
    shares = shares if shares is None else InPlace(shares)
    found = ReadyTokens._make([None] * len(work.found))._replace(g=g, A_log=shares)
    spare = InPlace(work.kept[BACKWARD].chunk_states)
    own = work._replace(kept=(), found=found, audits=InPlace(work.audits))

    def body(block: jax.Array, blocks: Count, work: Work, *refs: Any) -> None:
        await_inputs()
        serve = functools.partial(_serve, problem, work, *refs)
        share(0, work.batch.packing.used * problem.heads.HV, block.astype(I32), blocks, serve)

    blocks = count_blocks(problem.sequences * problem.heads.HV)
    launch(body, Live(blocks), own, ends, spare, floats(*SQUARE), name="repair", blocks=blocks)
    return work.found._replace(g=g.value, A_log=shares and shares.value)


def _serve(
    problem: Problem, work: Work, ends: tuple[Ref, Ref], spare: Ref, terms: Ref, job: jax.Array
) -> None:
    document, head = lax.div(job, problem.heads.HV), lax.rem(job, problem.heads.HV)
    own = work.batch.sequence(document, ends[0])
    span = Span(problem, work.batch.tokens, head, own.start, jnp.where(own.live, own.length, 0))

    @pl.when(is_in_doubt(span, work.audits))
    def _again() -> None:
        back = backwards(work.batch).sequence(document, ends[1])

        def initial(end: int, band: jax.Array) -> Tiles:
            return (own, back)[end].initial(problem.band(ends[end].at[own.slot, head], band))

        place = work.places.before(own.slot, own.start, jnp.bool_(False))
        passes = _Passes(span, work.d_out, work.audits, spare, place, terms)
        passes.write(passes.run(initial), span._replace(tokens=work.found))


class _Given(NamedTuple):
    """A token with a band of its v and of its dO, as they are stored."""

    token: Token
    v: jax.Array
    d_out: jax.Array


class _Passes(NamedTuple):
    span: Span
    d_out: Ref
    #: The audits are done with. A token now has the next one's dg less its own, or a sum's start.
    changes: Ref
    #: So are the backward scan's states. Two chunks' places, from this one on, hold one in float32.
    spare: Ref
    place: jax.Array
    #: A row for each token of a chunk, and a column for each row of a band.
    terms: Ref

    def run(self, initial: Callable[[int, jax.Array], Tiles]) -> jax.Array:
        """Sets the `changes`, and returns the first token's dg in all `LANES`."""

        def add_band(band: jax.Array, first: jax.Array) -> jax.Array:
            gradient = self._walk(band, initial(1, band), last_first=True)
            first += row_dots(*zip(state := initial(0, band), gradient, strict=True))
            self._walk(band, state, last_first=False)
            return first

        self._set_terms(0, lax.fori_loop(0, self.span.problem.bands, add_band, zero_rows()))
        sync()
        early, late = (pick(self.terms, 0, i + iota(WARP), size=WARP) for i in (0, WARP))
        return warp_sum(early + late)

    def write(self, first: jax.Array, found: Span) -> None:
        span = self.span

        def add(i: jax.Array, dg: jax.Array) -> jax.Array:
            token = i * WARP + iota(WARP)
            change = gather(self.changes, *self._at(token - 1), LANES)
            gate = gather(
                span.gates[0], [span.first + token, span.head], token < span.length, LANES
            )
            write_gradient(span, found, token, gate, dg + warp_cumsum(change))
            return jnp.where(lax.rem((i + 1) * WARP, 2 * CHUNK) == 0, 0.0, dg + warp_sum(change))

        lax.fori_loop(0, lax.div(span.length + WARP - 1, WARP), add, first)

    def _walk(self, band: jax.Array, tiles: Tiles, last_first: bool) -> Tiles:
        """Takes a `band` of the state or of its gradient through, and adds to the `changes`."""
        span, chunks = self.span, lax.div(self.span.length + CHUNK - 1, CHUNK)
        step, way = (_retreat, -1) if last_first else (_advance, 1)

        def in_order(i: Index, count: jax.Array) -> jax.Array:
            return count - 1 - i if last_first else 0 * count + i

        def visit(i: jax.Array, carry: tuple[Tiles, _Given]) -> tuple[Tiles, _Given]:
            first = (chunk := in_order(i, chunks)) * CHUNK
            count = jnp.minimum(span.length - first, CHUNK)
            starts_anew = (chunk & 1 == 1) & (chunk + 1 < chunks)

            def take(j: jax.Array, carry: tuple[Tiles, _Given]) -> tuple[Tiles, _Given]:
                t = in_order(j, count)
                upcoming = self._load(band, jnp.clip(first + t + way, 0, span.length - 1))
                tiles, terms = step(span, *carry)
                self._set_terms(t, terms)
                return tiles, upcoming

            def meet() -> None:
                gradient = None if last_first else self._fetch(chunk)
                terms = row_dots(*zip(carry[0], gradient, strict=True)) if gradient else zero_rows()
                self._set_terms(CHUNK - 1, terms)

            sync()
            place, inside = self._at(first + tokens())
            so_far = gather(self.changes, place, inside & ((band > 0) | (way > 0)), MMA.per_row)
            if last_first:
                pl.when(starts_anew)(lambda: self._keep(chunk, carry[0]))
            carry = lax.fori_loop(0, count, take, carry)
            pl.when(starts_anew)(meet)
            sync()
            change = so_far + row_sums(load(self.terms, MMA.layout))
            scatter(self.changes, place, change, inside, MMA.per_row)
            return carry

        tiles, _ = lax.fori_loop(
            0, chunks, visit, (tiles, self._load(band, in_order(0, span.length)))
        )
        sync()
        return tiles

    def _keep(self, chunk: jax.Array, tiles: Tiles) -> None:
        for (high, low), x in zip(self._halves(chunk), tiles, strict=True):
            bits = lax.bitcast_convert_type(x, I32)
            for ref, half in ((high, bits >> 16), (low, bits)):
                store(ref, lax.bitcast_convert_type(half.astype(jnp.int16), F16))

    def _fetch(self, chunk: jax.Array) -> Tiles:
        def bits(ref: Ref) -> jax.Array:
            return lax.bitcast_convert_type(load(ref, MMA.layout, F16), jnp.int16).astype(I32)

        words = (bits(high) << 16 | bits(low) & 0xFFFF for high, low in self._halves(chunk))
        return [lax.bitcast_convert_type(x, F32) for x in words]

    def _halves(self, chunk: jax.Array) -> list[list[Ref]]:
        states = [self.spare.at[self.place + chunk + i, self.span.head, 0] for i in range(2)]
        return [[x.at[tile] for x in states] for tile in range(self.span.problem.key_tiles)]

    def _load(self, band: jax.Array, t: jax.Array) -> _Given:
        span, V, row = self.span, self.span.problem.heads.V, band * SQUARE[0] + tokens()
        place = [span.first + t, span.head * V + row]
        both = (gather(x, place, row < V, MMA.per_row) for x in (span.tokens[2], self.d_out))
        return _Given(Token.load(span, t), *both)

    def _set_terms(self, row: Index, terms: jax.Array) -> None:
        scatter(self.terms, [row, tokens()], terms, tokens() >= 0, MMA.per_row)

    def _at(self, token: jax.Array) -> tuple[list[Index], jax.Array]:
        """The place of some tokens' `changes`, and which of them the document has."""
        inside = (token >= 0) & (token < self.span.length)
        return [self.span.first + token, self.span.head, 0], inside


def _advance(span: Span, state: Tiles, given: _Given) -> tuple[Tiles, jax.Array]:
    q, k, d_out, v = _scaled(span, given)
    left, _, _ = before(span, given.token, state)  # Under GDN that is its own transpose.
    return written(left, v, k), -times(left, q) * d_out


def _retreat(span: Span, gradient: Tiles, given: _Given) -> tuple[Tiles, jax.Array]:
    q, k, d_out, v = _scaled(span, given)
    earlier, _, _ = before(span, given.token, written(gradient, d_out, q))
    return earlier, times(gradient, k) * v


def _scaled(span: Span, given: _Given) -> tuple[Tiles, Tiles, jax.Array, jax.Array]:
    """q and k as they came, and dO and beta v with the factors that those lack."""
    problem, token = span.problem, given.token
    (q, q_scale), (k, k_scale) = (widened(problem, x) for x in (token.q, token.k))
    d_out = given.d_out.astype(F32) * (q_scale * problem.rule.query_scale(problem.heads.K))
    return q, k, d_out, given.v.astype(F32) * (span.beta(token.strength) * k_scale)
