"""The head geometry and the options that all recurrent kernels share."""

import dataclasses
from typing import Protocol

import jax
from jax import lax

HEAD_SIZES = (64, 128, 256)
L2_EPSILON = 1e-6

#: The fields of `cursors[slot, value head]` in a replay cache: the committed records, the drafts
#: that await a commit, and the ring entry of the first draft.
LENGTH, DRAFTS, DRAFT_START = range(3)


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclasses.dataclass(frozen=True)
class Heads:
    """H key heads of size K, and HV value heads of size V."""

    H: int
    HV: int
    K: int
    V: int

    @classmethod
    def of(cls, qkv: Shaped, pool: Shaped) -> "Heads":
        _, HV, V, K = pool.shape
        return cls((qkv.shape[-1] - HV * V) // (2 * K), HV, K, V)

    @property
    def group(self) -> int:
        """Value heads for each key head."""
        return self.HV // self.H

    @property
    def width(self) -> int:
        """Channels of one packed token."""
        return 2 * self.H * self.K + self.HV * self.V

    def key_head(self, head: jax.Array) -> jax.Array:
        return lax.div(head, self.group)

    def leads(self, head: jax.Array) -> jax.Array:
        """Whether this value head is the one that writes what its group shares."""
        return lax.rem(head, self.group) == 0

    def starts(self, head: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Where a value head's q, k and v begin in a packed token."""
        q = self.key_head(head) * self.K
        return q, q + self.H * self.K, 2 * self.H * self.K + head * self.V


@dataclasses.dataclass(frozen=True)
class Rule:
    """The options of the delta rule."""

    scale: float | None = None
    l2norm: bool = True
    lower_bound: float | None = None

    def query_scale(self, K: int) -> float:
        return K**-0.5 if self.scale is None else self.scale


@dataclasses.dataclass(frozen=True)
class GatedNorm:
    """The options of the gated RMSNorm that ends a layer."""

    eps: float
    activation: str


def head_size_obstacle(pool: Shaped) -> str | None:
    _, _, V, K = pool.shape
    if K in HEAD_SIZES and V in HEAD_SIZES:
        return None
    return f"the Mosaic kernels serve K and V of 64, 128 and 256, not K = {K}, V = {V}"


def is_live(slot: jax.Array, pool: Shaped) -> jax.Array:
    return (slot >= 0) & (slot < pool.shape[0])
