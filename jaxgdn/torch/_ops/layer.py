"""The conv of drafts and the fused decode step, on tensors. States change in place."""

from typing import Any

from torch import Tensor

from jaxgdn._ops.conv.api import CONV_COMMIT, CONV_VERIFY
from jaxgdn._ops.layer.api import FUSED
from jaxgdn.torch._ops.cache import ReplayCache, parts, split
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import ConvAndNorm, GatedNorm, Rule, Tokens

_CONV_VERIFY, _CONV_COMMIT, FUSED_BRIDGE = map(Bridge, (CONV_VERIFY, CONV_COMMIT, FUSED))


def conv_verify(
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    conv_drafts: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    bias: Tensor | None = None,
    *,
    parents: Tensor | None = None,
    activation: str | None = "silu",
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.conv_verify`."""
    operands = x, weight, bias, conv_state, conv_drafts, slots, cu_seqlens, parents
    return _CONV_VERIFY(*operands, activation=activation, backend=backend)[0], conv_drafts


def conv_commit(
    conv_state: Tensor,
    conv_drafts: Tensor,
    cache: ReplayCache,
    slots: Tensor,
    accepted: Tensor,
    *,
    backend: str = "auto",
) -> Tensor:
    """`jaxgdn.conv_commit`."""
    _CONV_COMMIT(conv_state, conv_drafts, parts(cache)[1].cursors, slots, accepted, backend=backend)
    return conv_state


def fused_decode(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    pool: Tensor | ReplayCache,
    slots: Tensor,
    conv_bias: Tensor | None = None,
    force_flush: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Any]:
    """`jaxgdn.fused_decode`."""
    ends = ConvAndNorm(z, conv_weight, conv_bias, norm_weight, conv_state)
    operands = Tokens(qkv, a, b, A_log, dt_bias), ends, *split(pool), slots, force_flush, None
    rule, norm = Rule(scale, l2norm, lower_bound, beta_scale), GatedNorm(eps, activation)
    [out] = FUSED_BRIDGE(
        *operands, rule=rule, norm=norm, backend=backend, deterministic=deterministic
    )
    return out, conv_state, pool
