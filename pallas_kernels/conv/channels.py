"""The channels that a block of the conv owns, their weights, and a block for each row."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common import gates
from pallas_kernels.conv.runs import Place, Runs
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, await_inputs
from pallas_kernels.mosaic.launch import ceil_div, launch, unravel
from pallas_kernels.mosaic.layouts import F32, THREADS, full, iota
from pallas_kernels.spec import Array

#: Consecutive inputs in float32, oldest first.
Window = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Channels:
    """A block's channels. In a buffer their axis follows the `leading` ones, before any columns."""

    runs: Runs
    #: Which of a token's blocks this is.
    part: jax.Array
    #: Each thread's first channel. Threads past the last read the first, and write nothing.
    first: jax.Array
    exists: jax.Array

    @classmethod
    def of(cls, runs: Runs, part: jax.Array, count: int) -> "Channels":
        first = (part * THREADS + iota(THREADS)) * runs.length
        return cls(runs, part, jnp.where(first < count, first, 0), first < count)

    @property
    def zeros(self) -> jax.Array:
        return full([self.runs.size], 0, self.runs.layout)

    def packed(self, ref: Ref, *leading: Index) -> jax.Array:
        """`get`, in the buffer's own dtype."""
        return self.runs.load(Place(ref, [*leading, self.first], len(leading)))[0]

    def get(self, ref: Ref, *leading: Index) -> jax.Array:
        return self.packed(ref, *leading).astype(F32)

    def set(self, ref: Ref, *leading: Index, to: jax.Array, where: Any = True) -> None:
        self.runs.store(Place(ref, [*leading, self.first], len(leading)), [to], self.exists & where)

    def fill(self, ref: Ref, token: Index, value: Any) -> None:
        self.set(ref, token, to=self.zeros + value)

    def columns(self, ref: Ref, *leading: Index, count: int, start: Index = 0) -> Window:
        place = Place(ref, [*leading, self.first, start], len(leading), count)
        return [x.astype(F32) for x in self.runs.load(place)]

    def set_columns(
        self, ref: Ref, *leading: Index, to: Window, start: Index = 0, where: Any = True
    ) -> None:
        place = Place(ref, [*leading, self.first, start], len(leading), len(to))
        self.runs.store(place, to, self.exists & where)


class Filter:
    """Constructing it loads the weights of a block's channels. It is called on a window."""

    def __init__(
        self, channels: Channels, weight: Ref, bias: Ref | None, activation: str | None
    ) -> None:
        self.taps, self.activation = channels.columns(weight, count=weight.shape[1]), activation
        self.bias: Any = 0.0 if bias is None else channels.get(bias)

    def __call__(self, window: Sequence[jax.Array]) -> jax.Array:
        y = sum((tap * x for tap, x in zip(self.taps, window, strict=True)), self.bias)
        return gates.activate(y, self.activation)


def launch_rows(
    work: Callable[..., None], *buffers: Any, rows: int, channels: int, runs: Runs, **options: Any
) -> tuple[Array, ...]:
    """Runs `work(row, channels, *refs)` for each row, and each block of its channels."""
    grid = rows, ceil_div(channels, runs.size)

    def body(block: jax.Array, *refs: Any) -> None:
        row, part = unravel(block, grid)
        owned = Channels.of(runs, part, channels)
        await_inputs()
        work(row, owned, *refs)

    return launch(body, *buffers, blocks=math.prod(grid), **options)
