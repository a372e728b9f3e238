"""The sizes of a prefill call, and where its sequences and their steps lie."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.gates import sigmoid
from pallas_kernels.common.sequences import Packing
from pallas_kernels.mosaic.blocks import ROWS
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index
from pallas_kernels.mosaic.launch import ceil_div
from pallas_kernels.mosaic.layouts import F32, FOURS, MMA, WARP, full
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.mosaic.tiles import SQUARE, TILE, trade_pairs
from pallas_kernels.mosaic.windows import Window, part
from pallas_kernels.spec import Array, Heads, ReadyTokens, Rule, Saves, Tokens, is_sound

F16, STEP = jnp.float16, ROWS
#: What a sequence starts from: its slot's state, zeros, or NaN because its offsets are unsound.
RESUMED, FRESH, UNSOUND = range(3)
#: A stronger log decay counts as this. What it leaves of the state is far below float32's rounding.
STRONGEST = -20.0
#: exp of this, and of its negative, leave bfloat16 a margin.
WIDEST = 80.0


@dataclasses.dataclass(frozen=True)
class Problem:
    heads: Heads
    tokens: int
    sequences: int
    dtype: Any
    rule: Rule
    may_reflect: bool
    #: The strongest log decay that KDA's gate can have, or counts as having.
    strongest: float
    #: Whether the final states go to the pool.
    updates: bool = True
    #: Whether it finds a `Summary` of its steps, last first. Then q is not read.
    summarizes: bool = False
    #: Whether it takes a state's gradient through its steps, last first. Then v is that of O.
    retreats: bool = False
    #: Whether it is one of training's. That has the same bits whether or not it `keeps` anything.
    trains: bool = False
    #: Whether it keeps each token's error V - K S^T, or the gradient of what that token writes.
    keeps: bool = False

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
        bound = None if tokens.A_log is None else rule.lower_bound
        strongest = STRONGEST if bound is None else max(bound, STRONGEST)
        may_reflect = rule.may_reflect(tokens.b is not None)
        return cls(*sizes, tokens[0].dtype, rule, may_reflect, strongest, updates)

    @property
    def is_gentle(self) -> bool:
        return -self.strongest * STEP <= WIDEST

    @property
    def outputs(self) -> bool:
        return not self.summarizes

    @property
    def last_first(self) -> bool:
        return self.summarizes or self.retreats

    @property
    def scales_probes(self) -> bool:
        """Whether a stage has q and k in float16 and near unit length, and not as they came.

        The state then meets them in float16 too. Gradients need that, or their sums are 1% off.
        """
        return self.heads.kda or self.last_first or self.trains

    @property
    def has_unit_keys(self) -> bool:
        """Whether a stage's scales and mixers already give its keys their true length."""
        return self.rule.l2norm and not self.heads.kda

    @property
    def keeps_errors(self) -> bool:
        return self.keeps and not self.retreats

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.heads.K, TILE)

    @property
    def key_width(self) -> int:
        """K, with the zeros that fill its last tile."""
        return self.key_tiles * TILE

    @property
    def bands(self) -> int:
        """A state's rows are independent, and a warpgroup holds a band of 64 of them."""
        return ceil_div(self.heads.V, TILE)

    @property
    def key_dtype(self) -> Any:
        return F16 if self.scales_probes else self.dtype

    def store(self, state: Ref, band: Index, tiles: list[jax.Array]) -> None:
        for window, x in zip(self.band(state, band), tiles, strict=True):
            window.write(trade_pairs(x, MMA, FOURS), FOURS)

    def along_keys(self, matrix: Ref, row: Index, column: Index, rows: Index) -> list[Window]:
        """The windows of K columns, a tile each."""
        K = self.heads.K
        return [Window(matrix, row, column + i, rows, part(K, i)) for i in range(0, K, TILE)]

    def band(self, state: Ref, band: Index) -> list[Window]:
        """The windows of one band of a head's state."""
        rows = part(self.heads.V, band * TILE) if self.heads.V % TILE else TILE
        return self.along_keys(state, band * TILE, 0, rows)


class Span(NamedTuple):
    """`length` tokens from `first` on, as one value head sees them."""

    problem: Problem
    tokens: Tokens | ReadyTokens
    head: jax.Array
    first: jax.Array
    length: jax.Array

    @property
    def q(self) -> Window:
        return self._along_keys(*self._sources[0])

    @property
    def k(self) -> Window:
        return self._along_keys(*self._sources[1])

    def v(self, band: Index, bands: Index) -> Window:
        return self._along_values(*self._sources[2], band, bands)

    def output(self, out: Ref, band: Index, bands: Index) -> Window:
        return self._along_values(out, self.head * self.problem.heads.V, band, bands)

    @property
    def decays(self) -> Window:
        """KDA's gates, raw or ready-made."""
        return self._along_keys(self.gates[0], self.head * self.problem.heads.K)

    def prefetch(self, threads: int = WARP) -> None:
        """Starts moving what `prepare` reads into the L2 cache."""
        a, b = (Window(x, self.first, self.head, self.length, 1) for x in self.gates)
        gates = self.decays if self.problem.heads.kda else a
        for window in (gates, b, self.k, *[self.q] * self.problem.outputs):
            window.prefetch(threads=threads)

    @property
    def gates(self) -> tuple[Ref, Ref]:
        """Of the decay, which is raw if there is an `A_log`, and of the write strength."""
        t = self.tokens
        return (t.a, t.b) if isinstance(t, Tokens) else (t.g, t.beta if t.b is None else t.b)

    def beta(self, strength: jax.Array) -> jax.Array:
        """From what the second of the `gates` holds."""
        b, is_raw = strength.astype(F32), self.tokens.b is not None
        return self.problem.rule.beta_scale * sigmoid(b) if is_raw else b

    @property
    def _sources(self) -> list[tuple[Ref, jax.Array]]:
        t, heads = self.tokens, self.problem.heads
        if isinstance(t, Tokens):
            return [(t.qkv, start) for start in heads.starts(self.head)]
        key_column = heads.key_head(self.head) * heads.K
        return [(t.q, key_column), (t.k, key_column), (t.v, self.head * heads.V)]

    def _along_keys(self, matrix: Ref, column: jax.Array) -> Window:
        return Window(matrix, self.first, column, self.length, self.problem.heads.K)

    def _along_values(self, matrix: Ref, column: jax.Array, band: Index, bands: Index) -> Window:
        """It is empty for bands past the last."""
        V = self.problem.heads.V
        start, columns = jnp.minimum(band * TILE, V - 8), jnp.clip(V - band * TILE, 0, bands * TILE)
        return Window(matrix, self.first, column + start, self.length, columns)


class Sequence(NamedTuple):
    """A sequence's steps start every 16 tokens, and the one that a save falls in is cut in two."""

    row: jax.Array
    start: jax.Array
    end: jax.Array
    #: Negative for padding.
    slot: jax.Array
    origin: jax.Array
    #: The tokens before the saved state, or -1 if this sequence saves none. None if none does.
    #: A save that cannot be made has a cut past the end.
    cut: Any = None
    save_slot: Any = None

    @property
    def live(self) -> jax.Array:
        return self.slot >= 0

    @property
    def length(self) -> jax.Array:
        return self.end - self.start

    @property
    def steps(self) -> jax.Array:
        """Padding has none."""
        whole = lax.div(self.length + STEP - 1, STEP)
        count = whole if self.cut is None else whole + self._is_cut.astype(whole.dtype)
        return jnp.where(self.live, count, 0)

    def step(self, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A step's first token, and how many it has."""
        first, end = (jnp.minimum(self.position(j), self.length) for j in (i, i + 1))
        return self.start + first, end - first

    def position(self, i: jax.Array) -> jax.Array:
        """The tokens of the sequence before one of its steps."""
        if self.cut is None:
            return i * STEP
        later = self._is_cut & (i * STEP > self.cut)
        return jnp.where(later, jnp.maximum((i - 1) * STEP, self.cut), i * STEP)

    def initial(self, windows: list[Window]) -> list[jax.Array]:
        """The first state of a live sequence, in the `windows` of its slot."""

        def read() -> list[jax.Array]:
            return [trade_pairs(x.read(FOURS).astype(F32), FOURS, MMA) for x in windows]

        def fill() -> list[jax.Array]:
            value = jnp.where(self.origin == FRESH, 0.0, jnp.nan)
            return [full(SQUARE, value, MMA.layout) for _ in windows]

        return lax.cond(self.origin == RESUMED, read, fill)

    @property
    def _is_cut(self) -> jax.Array:
        return (self.cut > 0) & (self.cut < self.length) & (self.cut & (STEP - 1) != 0)


class Batch(NamedTuple):
    """What every prefill kernel reads. Each of the `tokens` is a matrix with a row a token."""

    tokens: Tokens | ReadyTokens
    slots: Array
    packing: Packing
    fresh: Array | None
    saves: Saves | None
    #: With these flags the pool is only read. Rows that are not `dropped` end in another array.
    dropped: Array | None = None

    def sequence(
        self, row: jax.Array, pool: Array, read: Callable[..., jax.Array] = lambda x, i: x[i]
    ) -> Sequence:
        """With a `read` that gathers, each thread can have a `row` of its own."""
        before, after = (read(self.packing.cu_seqlens, row + i) for i in range(2))
        start, slot = jnp.clip(before, 0, tokens := self.packing.tokens), read(self.slots, row)
        end = jnp.clip(after, start, tokens)
        resumes = True if self.fresh is None else read(self.fresh, row) == 0
        origin = jnp.where(resumes, RESUMED, FRESH)
        origin = jnp.where(is_sound(before, after, tokens), origin, UNSOUND)
        sequence = Sequence(row, start, end, jnp.where(is_live(slot, pool), slot, -1), origin)
        if self.saves is None:
            return sequence
        cut, target = read(self.saves.save_at, row), read(self.saves.save_slots, row)
        cut = jnp.where((cut >= 0) & (cut <= end - start) & (target != slot), cut, end - start + 1)
        return sequence._replace(cut=jnp.where(is_live(target, pool), cut, -1), save_slot=target)
