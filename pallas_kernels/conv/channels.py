"""The channels that a block of the conv owns, their states, and their weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Layout, Ref
from pallas_kernels.mosaic.intrinsics import Index, gather, scatter
from pallas_kernels.mosaic.layouts import F32, iota

#: Consecutive inputs in float32, oldest first.
Window = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Channels:
    """A block's channels, moved an element at a time. All accesses are masked to them."""

    state: Ref
    index: jax.Array
    exists: jax.Array
    layout: Layout

    @classmethod
    def of(cls, state: Ref, part: jax.Array, count: int, layout: Layout) -> "Channels":
        """The `part`-th `count` channels."""
        index = part * count + iota(count, layout)
        return cls(state, index, index < state.shape[1], layout)

    def get(
        self, ref: Ref, *leading: Index, tap: Sequence[Index] = (), where: Any = True
    ) -> jax.Array:
        index = [*leading, self.index, *tap]
        return gather(ref, index, self.exists & where, self.layout).astype(F32)

    def set(
        self, ref: Ref, *leading: Index, to: jax.Array, tap: Sequence[Index] = (), where: Any = True
    ) -> None:
        scatter(ref, [*leading, self.index, *tap], to, self.exists & where, self.layout)

    def history(self, slot: jax.Array, where: Any) -> Window:
        return [
            self.get(self.state, slot, tap=[i], where=where) for i in range(self.state.shape[2])
        ]

    def set_history(self, slot: jax.Array, window: Window, where: Any) -> None:
        for i, value in enumerate(window):
            self.set(self.state, slot, to=value, tap=[i], where=where)


def convolve(taps: Window, bias: Any, window: Window, activation: str | None) -> jax.Array:
    y = sum((tap * x for tap, x in zip(taps, window, strict=True)), bias)
    return gates.activate(y, activation)
