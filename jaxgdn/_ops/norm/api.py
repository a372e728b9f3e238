"""The gated RMSNorm that comes after the recurrence."""

import math
from typing import Annotated

import jax

from jaxgdn._core import backends, contracts, meshes
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.layer import reference as xla
from pallas_kernels import norm as kernel
from pallas_kernels.spec import Array, GatedNorm, Operand

Values = Annotated[Array, Operand("tokens groups size", memory="vectors")]
Gates = Annotated[Array, Operand("tokens groups size", memory="spaced vectors")]
#: One row for each group, or one for all.
Weights = Annotated[Array, Operand("kinds size", memory="vectors")]


def check_norm(norm: GatedNorm) -> None:
    needs = "the gate's `activation` must be 'silu', 'swish' or 'sigmoid'"
    known = norm.activation in ("silu", "swish", "sigmoid")
    contracts.require(known, f"{needs}, got {norm.activation!r}")
    eps = contracts.number("eps", norm.eps)
    contracts.require(eps >= 0, f"`eps` must not be negative, got {eps}")


def _contract(
    x: Values,
    z: Gates | None,
    weight: Weights | None,
    bias: Weights | None,
    *,
    norm: GatedNorm,
    centered: bool,
    gate_first: bool,
) -> tuple[Result]:
    check_norm(norm)
    for given in filter(None, (weight, bias)):
        message = f"`{given.name}` must have one row, or one for each group; got {given.shape}"
        contracts.require(given.shape[0] in (1, x.shape[1]), message)
    return (Result(x.shape, x.dtype_name),)


NORM = Operation(
    "gated_rms_norm",
    _contract,
    *backends.mosaic(kernel.gated_norm, obstacle=kernel.obstacle),
    backends.xla(xla.gated_norm),
)


def gated_rms_norm(
    x: jax.Array,
    z: jax.Array,
    weight: jax.Array,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    backend: str = "auto",
) -> jax.Array:
    """x / sqrt(mean(x^2) + eps) * weight * activation(z), over the last axis and in float32.

    Args:
      x, z: [..., V].
      weight: [V].
      activation: "silu" (Qwen) or "sigmoid" (Kimi).
    """
    contracts.require(Arg.of("x", x).ndim, "`x` must have a last axis to normalise, got a scalar")
    contracts.shape(Arg.of("z", z), x.shape)
    contracts.shape(Arg.of("weight", weight), x.shape[-1:])
    shape, norm = (math.prod(x.shape[:-1]), 1, x.shape[-1]), GatedNorm(eps, activation)
    operands = *(meshes.replicated(y).reshape(shape) for y in (x, z)), weight[None], None
    [out] = NORM(*operands, norm=norm, centered=False, gate_first=False, backend=backend)
    return out.reshape(x.shape)
