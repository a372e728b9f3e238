"""A layer's decode step between its projections, in one launch."""

import dataclasses
import functools
from typing import Any

import jax

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.layer import reference as xla
from jaxgdn._ops.norm.api import check_norm
from jaxgdn._ops.recurrent import decode, replay
from jaxgdn._state.cache import RING_FAULTS, ReplayCache, join, split
from pallas_kernels.decode import fused
from pallas_kernels.spec import (
    Checkpoints,
    ConvAndNorm,
    Device,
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
        return replay.contract(*operands, rule=rule, out_dtype=None)
    contracts.as_states(pool, compressible=False)
    contracts.require(not (force_flush or write_pos), "`force_flush` needs a ReplayCache")
    return decode.contract(tokens, pool, slots, rule=rule, out_dtype=None)


def _triton_missing(from_torch: bool) -> str | None:
    if from_torch:
        return "the Triton kernels have no conv or norm, and torch callers cannot add XLA's"
    return backends.TRITON.software_obstacle()


def _triton_obstacle(device: Device, **arguments: Any) -> str | None:
    return backends.TRITON.hardware_obstacle(device) or backends.triton_obstacle(**arguments)


#: Triton's recurrence, between XLA's conv and norm.
_TRITON = backends.Backend(
    "triton",
    dataclasses.replace(backends.TRITON, missing=_triton_missing),
    functools.partial(xla.fused_decode, kernel=triton.decode),
    obstacle=_triton_obstacle,
    rowwise=True,
)
FUSED = Operation(
    "fused_decode",
    _contract,
    *backends.mosaic(fused.fused_decode, needs=backends.TENSOR_CORES, obstacle=fused.obstacle),
    _TRITON,
    backends.xla(xla.fused_decode, rowwise=True),
    faults=RING_FAULTS,
)


def fused_decode(
    qkv: jax.Array,
    z: jax.Array,
    a: jax.Array,
    b: jax.Array,
    conv_weight: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    norm_weight: jax.Array,
    conv_state: jax.Array,
    pool: jax.Array | ReplayCache,
    slots: jax.Array,
    conv_bias: jax.Array | None = None,
    force_flush: jax.Array | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[jax.Array, jax.Array, Any]:
    """`conv_decode` with SiLU, the recurrence and `gated_rms_norm`, with nothing rounded between.

    Args:
      qkv: [B, C], before the conv.
      z: [B, HV, V], the norm's gate, which `activation` applies to.
      pool: A pool for `decode`, or a `ReplayCache` for `replay_decode`.

    Returns:
      The output [B, 1, HV, V], the new conv state, and the new pool or cache.
    """
    around = ConvAndNorm(z, conv_weight, conv_bias, norm_weight, conv_state)
    operands = Tokens(qkv, a, b, A_log, dt_bias), around, *split(pool), slots, force_flush, None
    rule, norm = Rule(scale, l2norm, lower_bound, beta_scale), GatedNorm(eps, activation)
    out, around, *state = FUSED(
        *operands, rule=rule, norm=norm, backend=backend, deterministic=deterministic
    )
    return out, around.conv_state, join(*state)
