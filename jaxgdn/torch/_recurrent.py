"""jaxgdn's own recurrent functions on tensors. Each updates its pool or cache in place."""

from torch import Tensor

from jaxgdn._ops.decode import DECODE
from jaxgdn._ops.replay import REPLAY
from jaxgdn._ops.verify import COMMIT, RECORDS, VERIFY
from jaxgdn.torch._bridge import RULE, Bridge
from jaxgdn.torch._cache import CACHE, ReplayCache, tensors_of

TOKENS = "qkv a b A_log dt_bias"

_DECODE = Bridge("decode", DECODE, f"{TOKENS} pool slots", RULE, returns=["out"])
_REPLAY = Bridge(
    "replay_decode", REPLAY, f"{TOKENS} {CACHE} slots force_flush?", RULE, returns=["out"]
)
_VERIFY = Bridge(
    "verify",
    VERIFY,
    f"{TOKENS} {CACHE} slots cu_seqlens parents?",
    RULE | {"max_draft": "int"},
    returns=["out"],
)
_COMMIT = Bridge("commit", COMMIT, f"{' '.join(RECORDS)} slots accepted")


def decode(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    slots: Tensor,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.decode`."""
    tensors = qkv, a, b, A_log, dt_bias, pool, slots
    return _DECODE(*tensors, scale, l2norm, lower_bound, backend, deterministic), pool


def replay_decode(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    cache: ReplayCache,
    slots: Tensor,
    force_flush: Tensor | None = None,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, ReplayCache]:
    """`jaxgdn.replay_decode`."""
    tensors = qkv, a, b, A_log, dt_bias, *tensors_of(cache), slots, force_flush
    return _REPLAY(*tensors, scale, l2norm, lower_bound, backend, deterministic), cache


def verify(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    cache: ReplayCache,
    slots: Tensor,
    cu_seqlens: Tensor,
    *,
    max_draft: int,
    parents: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, ReplayCache]:
    """`jaxgdn.verify`."""
    tensors = qkv, a, b, A_log, dt_bias, *tensors_of(cache), slots, cu_seqlens, parents
    return _VERIFY(*tensors, scale, l2norm, lower_bound, max_draft, backend, deterministic), cache


def commit(
    cache: ReplayCache, slots: Tensor, accepted: Tensor, *, backend: str = "auto"
) -> ReplayCache:
    """`jaxgdn.commit`."""
    _COMMIT(*tensors_of(cache)[1:], slots, accepted, backend, False)
    return cache
