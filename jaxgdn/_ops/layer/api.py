"""A decode step, which is one launch, and a prefill. Every model and engine goes through these."""

import functools
from typing import Any, NamedTuple

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.conv.api import CONV_PREFILL
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.layer import reference as xla
from jaxgdn._ops.norm.api import NORM, check_norm
from jaxgdn._ops.recurrent import decode, replay
from jaxgdn._ops.recurrent.prefill import PREFILL, Prompts, advance
from jaxgdn._ops.recurrent.ring_checks import RING_FAULTS
from jaxgdn._ops.recurrent.rowwise import rowwise
from jaxgdn._state.cache import Cache, split
from pallas_kernels.decode import fused
from pallas_kernels.spec import (
    Array,
    Checkpoints,
    ConvAndNorm,
    GatedNorm,
    Ring,
    Rule,
    TokenFlags,
    Tokens,
    TokenSlots,
    Updated,
    WritePos,
)
from pallas_kernels.triton import launch as triton


class Steps(NamedTuple):
    """The rows of a decode step. An engine that keeps the rings' cursors gives `write_pos`."""

    slots: Array
    force_flush: Array = None
    write_pos: Array = None


def _contract(
    tokens: Tokens,
    around: ConvAndNorm,
    pool: Updated[Checkpoints],
    ring: Updated[Ring] | None,
    slots: TokenSlots,
    force_flush: TokenFlags | None,
    write_pos: WritePos | None,
    *,
    rule: Rule,
    norm: GatedNorm | None,
) -> tuple[Result]:
    """An engine that applies the norm elsewhere gives no `norm`."""
    if norm:
        check_norm(norm)
    for name, x in (("z", around.z), ("norm_weight", around.norm_weight)):
        message = f"`{name}` must be {'an array, got None' if norm else 'None without a norm'}"
        contracts.require(bool(x) == bool(norm), message, TypeError)
    if ring:
        operands = tokens, pool, ring, slots, force_flush, write_pos
        return replay.contract(*operands, rule=rule)
    contracts.as_states(pool, compressible=False)
    contracts.require(not (force_flush or write_pos), "`force_flush` needs a ReplayCache")
    return decode.contract(tokens, pool, slots, rule=rule)


FUSED = Operation(
    "fused_decode",
    _contract,
    *backends.mosaic(fused.fused_decode, needs=backends.TENSOR_CORES, obstacle=fused.obstacle),
    decode.on_triton(  # Triton's recurrence, between XLA's conv and norm.
        functools.partial(xla.fused_decode, kernel=triton.decode),
        deterministically=rowwise,
        only_from_jax="the Triton kernels have no conv or norm, and torch callers cannot add XLA's",
    ),
    backends.xla(xla.fused_decode, deterministically=rowwise),
    faults=RING_FAULTS,
)


def fused_decode(
    front: FrontEnd,
    qkv: Array,
    z: Array,
    a: Array,
    b: Array,
    conv_weight: Array,
    A_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    conv_state: Array,
    pool: Array | Cache,
    slots: Array,
    conv_bias: Array | None = None,
    force_flush: Array | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> tuple[Array, Array, Any]:
    """`conv_decode` with SiLU, the recurrence and `gated_rms_norm`, with nothing rounded between.

    Args:
      qkv: [B, C], before the conv.
      z: [B, HV, V], the norm's gate, which `activation` applies to.
      pool: A pool for `decode`, or a `ReplayCache` for `replay_decode`.

    Returns:
      The output [B, 1, HV, V], the new conv state, and the new pool or cache.
    """
    return step(
        front,
        Tokens(qkv, a, b, A_log, dt_bias),
        ConvAndNorm(z, conv_weight, conv_bias, norm_weight, conv_state),
        pool,
        Steps(slots, force_flush),
        rule=Rule(scale, l2norm, lower_bound, beta_scale),
        norm=GatedNorm(eps, activation),
        backend=backend,
        deterministic=deterministic,
    )


def step(
    front: FrontEnd, tokens: Tokens, around: ConvAndNorm, state: Any, steps: Steps, **options: Any
) -> tuple[Array, Array, Any]:
    """`fused_decode`, with the options of `FUSED`. An engine's cache may have no cursors."""
    out, around, *new = front.run(
        FUSED, tokens, around, *split(state, front.Cache), *steps, **options
    )
    return out, around.conv_state, front.join(state, *new)


def prefill(
    front: FrontEnd,
    tokens: Tokens,
    around: ConvAndNorm,
    state: Any,
    prompts: Prompts,
    *,
    norm: GatedNorm | None,
    backend: BackendName,
    conv_activation: str | None = "silu",
    **options: Any,
) -> tuple[Array, Array, Any]:
    """Like `step`, for packed sequences. It takes three launches or more."""
    family = PREFILL.family(backend)
    conv = tokens.qkv, around.conv_weight, around.conv_bias, around.conv_state, *prompts
    qkv, conv_state = front.run(CONV_PREFILL, *conv, activation=conv_activation, backend=family)
    options |= {"chunk_states": False, "backend": backend}
    out, _, state = advance(front, tokens._replace(qkv=qkv), state, prompts, **options)
    if norm:
        out = normed(front, out, around.z, around.norm_weight, norm, family, options.get("out"))
    return out, conv_state, state


def normed(
    front: FrontEnd,
    x: Array,
    z: Array,
    weight: Array,
    norm: GatedNorm,
    backend: BackendName,
    out: Array = None,
) -> Array:
    """The gated norm of a recurrence's output [tokens, HV, V], whose padding stays zero."""
    operands = x, z, weight[None], None
    return front.run(NORM, *operands, norm=norm, keep_zeros=True, backend=backend, out=out)[0]
