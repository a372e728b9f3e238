"""Replay decode."""

import jax

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.recurrent import decode
from jaxgdn._ops.recurrent import ring_reference as xla
from jaxgdn._state.cache import RING_FAULTS, ReplayCache, check_ring, join, parts
from pallas_kernels.ring import replay
from pallas_kernels.ring.block import ring_obstacle
from pallas_kernels.spec import (
    Checkpoints,
    Heads,
    Ring,
    Rule,
    TokenFlags,
    Tokens,
    TokenSlots,
    Updated,
    WritePos,
)
from pallas_kernels.triton import launch as triton


def contract(
    tokens: Tokens,
    pool: Updated[Checkpoints],
    ring: Updated[Ring],
    slots: TokenSlots,
    force_flush: TokenFlags | None,
    write_pos: WritePos | None,
    *,
    rule: Rule,
    out_dtype: str | None,
) -> tuple[Result]:
    results = decode.contract(tokens, pool, slots, rule=rule, out_dtype=out_dtype)
    check_ring(ring, Heads.of(tokens, pool).H)
    contracts.require(
        ring.cursors or write_pos, "`cursors` or `write_pos` must be given", TypeError
    )
    return results


REPLAY = Operation(
    "replay_decode",
    contract,
    *backends.mosaic(replay.replay_decode, needs=backends.TENSOR_CORES, obstacle=ring_obstacle),
    backends.triton(triton.decode),
    backends.xla(xla.replay_decode, rowwise=True),
    faults=RING_FAULTS,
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
    beta_scale: float = 1.0,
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
    operands = Tokens(qkv, a, b, A_log, dt_bias), *parts(cache), slots, force_flush, None
    rule = Rule(scale, l2norm, lower_bound, beta_scale)
    out, pool, ring = REPLAY(
        *operands, rule=rule, out_dtype=None, backend=backend, deterministic=deterministic
    )
    return out, join(pool, ring)
