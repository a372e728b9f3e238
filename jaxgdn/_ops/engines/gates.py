"""GDN's gates on their own, for callers whose prefill takes them ready-made."""

from typing import Annotated

import jax
import jax.numpy as jnp

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from pallas_kernels.engines import gdn_gating as kernel
from pallas_kernels.spec import Array, Operand

Raw = Annotated[Array, Operand("tokens HV")]
PerHead = Annotated[Array, Operand("HV")]


def _gating(
    a: Raw, b: Raw, A_log: PerHead, dt_bias: PerHead, *, beta: float, threshold: float
) -> tuple[Result, Result]:
    contracts.require(beta > 0, f"`beta`, the sharpness of softplus, must be above 0; got {beta}")
    return Result(a.shape, "float32"), Result(a.shape, "float32")


def _reference(
    a: jax.Array,
    b: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    *,
    beta: float,
    threshold: float,
) -> tuple[jax.Array, jax.Array]:
    x = a.astype(jnp.float32) + dt_bias.astype(jnp.float32)
    softplus = jnp.where(beta * x <= threshold, jax.nn.softplus(beta * x) / beta, x)
    return -jnp.exp(A_log.astype(jnp.float32)) * softplus, jax.nn.sigmoid(b.astype(jnp.float32))


GDN_GATING = Operation(
    "gdn_gating", _gating, *backends.mosaic(kernel.gdn_gating), backends.xla(_reference)
)
