"""The sizes of a prefill call, and where its sequences and their chunks lie."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.sequences import Packing
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index
from pallas_kernels.mosaic.launch import ceil_div
from pallas_kernels.mosaic.layouts import F32, MMA, full
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.mosaic.tiles import SQUARE, TILE
from pallas_kernels.mosaic.windows import Window, part
from pallas_kernels.spec import CHUNK, Array, Heads, ReadyTokens, Rule, Saves, Tokens

F16 = jnp.float16
#: The rows of a chunk's `scales`. For each token: the factors of V and of K S^T in R, of Q S^T in
#: O, and of O itself. From DECAY on: those of the state's columns, a row for each tile. Where
#: writes may reflect, a last row has their strengths, and later the chunk's `exact.mark`.
VALUE, KEY, QUERY, OUTPUT, DECAY = range(5)


class Chunk(NamedTuple):
    """A prepared chunk: stacks of tiles with a row for each token, and `scales`."""

    #: For GDN, the tokens' own. For KDA, times exp(G) and of about unit length.
    q: Ref
    k: Ref
    #: From R to each tile of the state, and then from R to O.
    mixers: Ref
    scales: Ref

    def at(self, *index: Index) -> "Chunk":
        return Chunk(*(None if ref is None else ref.at[index] for ref in self))


@dataclasses.dataclass(frozen=True)
class Problem:
    heads: Heads
    tokens: int
    sequences: int
    dtype: Any
    rule: Rule
    may_reflect: bool
    #: Whether the final states go to the pool.
    updates: bool = True

    @classmethod
    def of(
        cls,
        tokens: Tokens | ReadyTokens,
        pool: Array,
        slots: Array,
        rule: Rule,
        updates: bool = True,
    ) -> "Problem":
        sizes = Heads.of(tokens, pool), tokens[0].shape[0], slots.shape[0]
        return cls(*sizes, tokens[0].dtype, rule, rule.may_reflect(tokens.b is not None), updates)

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.heads.K, TILE)

    @property
    def bands(self) -> int:
        """A state's rows are independent, and a warpgroup holds a band of 64 of them."""
        return ceil_div(self.heads.V, TILE)

    @property
    def mixers(self) -> int:
        return self.key_tiles + 1

    @property
    def key_dtype(self) -> Any:
        return F16 if self.heads.kda else self.dtype

    @property
    def strengths(self) -> int:
        """Their row of `scales`."""
        return DECAY + (self.key_tiles if self.heads.kda else 1)

    @property
    def scales(self) -> int:
        return self.strengths + self.may_reflect

    def along_keys(self, matrix: Ref, row: Index, column: Index, rows: Index) -> list[Window]:
        """The windows of K columns."""
        K = self.heads.K
        return [Window(matrix, row, column + i, rows, part(K, i)) for i in range(0, K, TILE)]

    def band_rows(self, band: Index) -> Index:
        return part(self.heads.V, band * TILE)

    def band(self, state: Ref, band: Index) -> list[Window]:
        """The windows of one band of a head's state."""
        rows = self.band_rows(band) if self.heads.V % TILE else TILE
        return self.along_keys(state, band * TILE, 0, rows)


class Span(NamedTuple):
    """`length` tokens from `first` on, as one value head sees them."""

    problem: Problem
    tokens: Tokens | ReadyTokens
    head: jax.Array
    first: jax.Array
    length: jax.Array

    @property
    def q(self) -> list[Window]:
        return self._along_keys(*self._sources[0])

    @property
    def k(self) -> list[Window]:
        return self._along_keys(*self._sources[1])

    def v(self, band: Index) -> Window:
        (matrix, column), columns = self._sources[2], self.problem.band_rows(band)
        return Window(matrix, self.first, column + band * TILE, self.length, columns)

    @property
    def decays(self) -> list[Window]:
        """KDA's gates, raw or ready-made."""
        return self._along_keys(self.gates[0], self.head * self.problem.heads.K)

    def prefetch(self, bands: Iterable[Index]) -> None:
        """Starts moving q, k, the gates and some bands of v into the L2 cache."""
        narrow = [Window(x, self.first, self.head, self.length, 1) for x in self.gates]
        gates = [*self.decays, narrow[1]] if self.problem.heads.kda else narrow
        for window in (*gates, *_joined(self.q), *_joined(self.k), *_joined([*map(self.v, bands)])):
            window.prefetch()

    @property
    def gates(self) -> tuple[Ref, Ref]:
        """Of the decay, which is raw if there is an `A_log`, and of the write strength."""
        t = self.tokens
        return (t.a, t.b) if isinstance(t, Tokens) else (t.g, t.beta if t.b is None else t.b)

    @property
    def _sources(self) -> list[tuple[Ref, jax.Array]]:
        t, heads = self.tokens, self.problem.heads
        if isinstance(t, Tokens):
            return [(t.qkv, start) for start in heads.starts(self.head)]
        key_column = heads.key_head(self.head) * heads.K
        return [(t.q, key_column), (t.k, key_column), (t.v, self.head * heads.V)]

    def _along_keys(self, matrix: Ref, column: jax.Array) -> list[Window]:
        return self.problem.along_keys(matrix, self.first, column, self.length)


def _joined(windows: list[Window]) -> list[Window]:
    """Neighbours in pairs, each of which one prefetch covers."""
    pairs = (windows[i : i + 2] for i in range(0, len(windows), 2))
    return [pair[0]._replace(columns=sum(x.columns for x in pair)) for pair in pairs]


class Sequence(NamedTuple):
    """A sequence's chunks start every 64 tokens, and the one that a save falls in is cut in two."""

    row: jax.Array
    start: jax.Array
    end: jax.Array
    slot: jax.Array
    live: jax.Array
    #: The tokens before the saved state, or -1 if this sequence saves none. None if none does.
    #: A save that cannot be made has a cut past the end.
    cut: Any = None
    save_slot: Any = None

    @property
    def length(self) -> jax.Array:
        return self.end - self.start

    @property
    def chunks(self) -> jax.Array:
        whole = lax.div(self.length + CHUNK - 1, CHUNK)
        return whole if self.cut is None else whole + self._is_cut.astype(whole.dtype)

    def chunk(self, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A chunk's first token, and how many it has."""
        first, end = (jnp.minimum(self._boundary(j), self.length) for j in (i, i + 1))
        return self.start + first, end - first

    def _boundary(self, i: jax.Array) -> jax.Array:
        if self.cut is None:
            return i * CHUNK
        later = self._is_cut & (i * CHUNK > self.cut)
        return jnp.where(later, jnp.maximum((i - 1) * CHUNK, self.cut), i * CHUNK)

    @property
    def _is_cut(self) -> jax.Array:
        return (self.cut > 0) & (self.cut < self.length) & (self.cut & (CHUNK - 1) != 0)


class Batch(NamedTuple):
    """What every prefill kernel reads. Each of the `tokens` is a matrix with a row a token."""

    tokens: Tokens | ReadyTokens
    slots: Array
    packing: Packing
    fresh: Array | None
    saves: Saves | None

    def sequence(self, index: jax.Array, pool: Array) -> Sequence:
        (start, end), slot = self.packing.span(index), self.slots[index]
        sequence = Sequence(index, start, end, slot, is_live(slot, pool))
        if self.saves is None:
            return sequence
        cut, target = self.saves.save_at[index], self.saves.save_slots[index]
        cut = jnp.where((cut >= 0) & (cut <= end - start) & (target != slot), cut, end - start + 1)
        return sequence._replace(cut=jnp.where(is_live(target, pool), cut, -1), save_slot=target)

    def initial(self, sequence: Sequence, windows: list[Window]) -> list[jax.Array]:
        """Reads the `windows` of a live sequence's state, which is zero if it is fresh.

        Unsound offsets make it NaN.
        """

        def read() -> list[jax.Array]:
            return [window.read(MMA).astype(F32) for window in windows]

        sound = self.packing.is_sound(sequence.row)
        resumes = sound if self.fresh is None else sound & (self.fresh[sequence.row] == 0)
        value = jnp.where(sound, 0.0, jnp.nan)
        return lax.cond(resumes, read, lambda: [full(SQUARE, value, MMA.layout) for _ in windows])
