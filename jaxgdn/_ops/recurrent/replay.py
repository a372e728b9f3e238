"""Replay decode, and the flush that folds its records in."""

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.recurrent import decode
from jaxgdn._ops.recurrent import ring_reference as xla
from jaxgdn._ops.recurrent.ring_checks import RING_FAULTS, check_ring
from jaxgdn._ops.recurrent.rowwise import rowwise
from jaxgdn._state.cache import AnyCache, parts
from pallas_kernels.ring import replay
from pallas_kernels.ring.limits import ring_obstacle
from pallas_kernels.spec import (
    Array,
    Checkpoints,
    Heads,
    Ring,
    Rule,
    Slots,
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
    out_dtype: str | None = None,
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
    decode.on_triton(triton.decode),
    backends.xla(xla.replay_decode, deterministically=rowwise),
    faults=RING_FAULTS,
)


def replay_decode(
    front: FrontEnd,
    qkv: Array,
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    cache: AnyCache,
    slots: Array,
    force_flush: Array | None = None,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> tuple[Array, AnyCache]:
    """`decode`, but the state is written only once every `ring_length` steps.

    In between, a step reads the checkpoint and appends one small record. Drafts that were
    verified and not committed are dropped.

    Args:
      cache: It is updated as the pool of `decode` is.
      force_flush: [B] bool or int32. Where set, `cache.pool` holds the true state after the step.

    Returns:
      The output [B, 1, HV, V] and the new cache. The other arguments are those of `decode`.
    """
    operands = (
        Tokens(qkv, a, b, A_log, dt_bias),
        *parts(cache, front.Cache),
        slots,
        force_flush,
        None,
    )
    rule = Rule(scale, l2norm, lower_bound, beta_scale)
    out, pool, ring = front.run(
        REPLAY, *operands, rule=rule, backend=backend, deterministic=deterministic
    )
    return out, front.join(cache, pool, ring)


def _flush(
    pool: Updated[Checkpoints], ring: Updated[Ring], slots: Slots, *, drop_drafts: bool = False
) -> tuple[()]:
    check_ring(ring)
    return ()


FLUSH = Operation(
    "flush",
    _flush,
    *backends.mosaic(replay.flush, needs=backends.TENSOR_CORES, obstacle=ring_obstacle),
    backends.xla(xla.flush, deterministically=rowwise),
    faults=RING_FAULTS,
)


def flush(
    front: FrontEnd,
    cache: AnyCache,
    slots: Array,
    *,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> AnyCache:
    """Folds the committed records of `slots` into their checkpoints.

    Afterwards `cache.pool[slots]` is their true state. Drafts can still be committed.
    """
    new = front.run(
        FLUSH, *parts(cache, front.Cache), slots, backend=backend, deterministic=deterministic
    )
    return front.join(cache, *new)
