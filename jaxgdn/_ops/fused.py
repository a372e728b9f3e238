"""A layer's decode step between its projections, in one launch."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxgdn import _contracts as contracts
from jaxgdn import _debug
from jaxgdn._contracts import Args
from jaxgdn._operation import Operation
from jaxgdn._ops import decode, replay
from jaxgdn._ops.cache import ReplayCache, cache_faults, fields, updated
from jaxgdn._ops.conv import check_state
from jaxgdn._ops.norm import make_norm
from jaxgdn._xla import layer as xla
from jaxgdn._xla.rowwise import rowwise
from pallas_kernels.fused_decode import fused_decode as kernel
from pallas_kernels.head_blocks import UPDATED, group_obstacle
from pallas_kernels.model import Heads, head_size_obstacle
from pallas_kernels.ring.block import ring_obstacle


def _check(x: Args, **_: Any) -> None:
    heads = decode.check(x)
    if "cursors" in x:
        replay.check(x)
    contracts.require("cursors" in x or "force_flush" not in x, "`force_flush` needs a ReplayCache")
    check_state(x["conv_state"], x["conv_weight"], x.get("conv_bias"), heads.width)
    contracts.shape(
        x["conv_state"], (x["pool"].shape[0], None, None), "[the pool's slots, C, W - 1]"
    )
    contracts.shape(x["z"], (x["qkv"].shape[0], heads.HV, heads.V), "[B, HV, V]")
    contracts.shape(x["norm_weight"], (heads.V,), "[V]")
    contracts.floats(x, "z", "norm_weight")


def _obstacle(x: Args, **_: Any) -> str | None:
    sizes = ring_obstacle(x) if "cursors" in x else head_size_obstacle(x["pool"])
    return sizes or group_obstacle(Heads.of(x["qkv"], x["pool"]))


def _faults(x: Mapping[str, Any], **_: Any) -> None:
    cache_faults(x) if "cursors" in x else _debug.distinct(x["slots"], x["pool"])


FUSED = Operation(
    "fused_decode",
    _check,
    {"mosaic": kernel, "xla": xla.fused_decode},
    obstacle=_obstacle,
    updates=UPDATED,
    faults=_faults,
    invariant_xla=rowwise(xla.fused_decode, UPDATED),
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
    x: dict[str, Any] = dict(qkv=qkv, z=z, a=a, b=b, A_log=A_log, dt_bias=dt_bias, slots=slots)
    x |= dict(conv_weight=conv_weight, conv_bias=conv_bias, conv_state=conv_state)
    x |= dict(norm_weight=norm_weight, force_flush=force_flush)
    x |= fields(pool) if isinstance(pool, ReplayCache) else {"pool": pool}
    rule, norm = contracts.rule(scale, l2norm, lower_bound), make_norm(eps, activation)
    results = FUSED(x, backend, deterministic, rule=rule, norm=norm)
    new = updated(pool, results) if isinstance(pool, ReplayCache) else results["pool"]
    return results["out"], results["conv_state"], new
