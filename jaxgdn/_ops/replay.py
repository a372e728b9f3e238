"""Replay decode."""

from typing import Any

import jax

from jaxgdn import _contracts as contracts
from jaxgdn._contracts import Args
from jaxgdn._operation import Operation
from jaxgdn._ops import decode
from jaxgdn._ops.cache import FIELDS, ReplayCache, cache_faults, check_rings, fields, updated
from jaxgdn._xla import ring
from jaxgdn._xla.rowwise import rowwise
from pallas_kernels.portable import launch as portable
from pallas_kernels.ring import replay
from pallas_kernels.ring.block import ring_obstacle


def check(x: Args, **_: Any) -> None:
    heads = decode.check(x)
    check_rings(x, heads.H, kda=x["a"].ndim == 3)
    contracts.flags(x, "force_flush", x["qkv"].shape[0])


REPLAY = Operation(
    "replay_decode",
    check,
    {"mosaic": replay.replay_decode, "triton": portable.decode, "xla": ring.replay_decode},
    obstacle=lambda x, **_: ring_obstacle(x),
    updates=FIELDS,
    faults=cache_faults,
    invariant_xla=rowwise(ring.replay_decode, FIELDS),
)


def replay_decode(
    qkv: jax.Array,
    a: jax.Array,
    b: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    cache: ReplayCache,
    slots: jax.Array,
    force_flush: jax.Array | None = None,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[jax.Array, ReplayCache]:
    """`decode`, but the state is written only once every `ring_length` steps.

    In between, a step reads the checkpoint and appends one small record. Drafts that were
    verified and not committed are dropped.

    Args:
      cache: Donate it under jit to update it in place; otherwise it is copied.
      force_flush: [B] bool or int32. Where set, `cache.pool` holds the true state after the step.

    Returns:
      The output [B, 1, HV, V] and the new cache. The other arguments are those of `decode`.
    """
    x = dict(qkv=qkv, a=a, b=b, A_log=A_log, dt_bias=dt_bias, slots=slots, force_flush=force_flush)
    rule = contracts.rule(scale, l2norm, lower_bound)
    results = REPLAY(x | fields(cache), backend, deterministic, rule=rule)
    return results["out"], updated(cache, results)
