"""What a call computes: its sizes, its options, and the constants that all backends share."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax import lax

from pallas_kernels.spec.formats import state_shape
from pallas_kernels.spec.operands import Array, Ring, Tokens

L2_EPSILON = 1e-6
#: A log decay whose exp is zero. Raising smaller ones to it keeps differences of sums accurate.
NEGLIGIBLE = -104.0
#: A router's NaN score ranks as this.
NAN_SCORE = -1e30
#: A router's sigmoid of a logit x below this would soon round to zero, and tie with all others.
#: So it ranks as FAINT_SCORE / sqrt(-x), which joins the sigmoid there and keeps its order.
FAINT_LOGIT = -69.0
FAINT_SCORE = math.exp(FAINT_LOGIT) * math.sqrt(-FAINT_LOGIT)
#: The gates' weights are no wider than this.
NARROW = 128
#: Tokens in a chunk of prefill.
CHUNK = 64
#: The tokens whose gradients make one share of that of the conv's weights, and of the norm's.
CONV_SPAN, NORM_SPAN = 64, 16


class Rule(NamedTuple):
    """The options of the delta rule."""

    scale: float | None = None
    l2norm: bool = True
    lower_bound: float | None = None
    #: beta = beta_scale sigmoid(b). A ready-made beta is taken as it is.
    beta_scale: float = 1.0

    def query_scale(self, K: int) -> float:
        return K**-0.5 if self.scale is None else self.scale

    def may_reflect(self, raw_beta: bool) -> bool:
        """Whether beta |k|^2 can pass 1, so that a write reverses what is held for its key."""
        return not raw_beta or self.beta_scale > 1 or not self.l2norm


class GatedNorm(NamedTuple):
    eps: float
    activation: str


class InputNorm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (offset + weight), before a projection."""

    eps: float
    offset: float = 0.0


class Gating(NamedTuple):
    top_k: int
    scoring: str
    renormalize: bool
    scale: float
    #: The experts form this many groups of neighbours, and only the best `top_groups` are open.
    groups: int | None = None
    top_groups: int | None = None


class Sorting(NamedTuple):
    num_experts: int
    #: Whether negative ids are dropped.
    is_ep: bool = False
    #: Whether each offset is followed by a zero, which makes it a little-endian int64.
    wide: bool = False

    @property
    def offsets_shape(self) -> tuple[int, ...]:
        return (self.num_experts + 1, 2) if self.wide else (self.num_experts + 1,)


@dataclasses.dataclass(frozen=True)
class Heads:
    """H key heads of size K, and HV value heads of size V. KDA has a gate for each of K."""

    H: int
    HV: int
    K: int
    V: int
    kda: bool = False

    @classmethod
    def of(cls, given: Any, pool: Array) -> "Heads":
        """From a `Ring`, from `Tokens`, or from a bundle that starts with q, k, v and the gate."""
        _, HV, V, K = state_shape(pool)
        if isinstance(given, Ring):
            return cls(given.keys.shape[1], HV, K, V, len(given.log_decays.shape) == 4)
        if isinstance(given, Tokens):
            return cls((given.qkv.shape[1] - HV * V) // (2 * K), HV, K, V, given.a.ndim == 3)
        return cls(given[0].shape[1], HV, K, V, given[3].ndim == 3)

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


def is_sound(start: Any, end: Any, tokens: Any) -> Any:
    """Whether two neighbours in `cu_seqlens` make a row. Those that end at 0 or below are empty."""
    return (end <= 0) | ((start >= 0) & (start <= end) & (end <= tokens))


def state_rows(tokens: int, sequences: int) -> int:
    """The most chunks that `sequences` can have between them."""
    return (tokens + (CHUNK - 1) * sequences) // CHUNK


def kept_rows(tokens: int, rows: int) -> int:
    """The states of `Kept`. Rows of one length have as many each, so shards of them add up."""
    return rows * (-(-tokens // (CHUNK * rows)) + 1) if rows else 0


def kept_types(tokens: int, rows: int, HV: int, V: int, K: int) -> list[tuple[Any, str]]:
    """The shapes and dtypes of `Kept`. A state is stored in whole tiles of 64 x 64."""
    chunks, height, width = kept_rows(tokens, rows), V + -V % 64, K + -K % 64
    return [
        ((chunks, HV, height * width), "float16"),
        ((chunks, HV, height // 16), "float32"),
        ((tokens, HV, V), "float16"),
        ((tokens, HV, height // 16), "float32"),
    ]
