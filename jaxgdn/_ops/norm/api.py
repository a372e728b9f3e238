"""The operation of the gated norm, and its public function."""

import math
from typing import Annotated

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.norm import reference as xla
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
    centered: bool = False,
    gate_first: bool = False,
    keep_zeros: bool = False,
) -> tuple[Result]:
    """With `keep_zeros`, the zeros of padding stay, whatever their gates hold."""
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
    front: FrontEnd,
    x: Array,
    z: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    backend: BackendName = "auto",
) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight * activation(z), over the last axis and in float32.

    Args:
      x, z: [..., V].
      weight: [V].
      activation: "silu" (Qwen) or "sigmoid" (Kimi).
    """
    contracts.require(
        front.describe("x", x).ndim, "`x` must have a last axis to normalise, got a scalar"
    )
    contracts.shape(front.describe("z", z), x.shape)
    contracts.shape(front.describe("weight", weight), x.shape[-1:])
    shape, norm = (math.prod(x.shape[:-1]), 1, x.shape[-1]), GatedNorm(eps, activation)
    operands = *(front.whole(y).reshape(shape) for y in (x, z)), weight[None], None
    [out] = front.run(NORM, *operands, norm=norm, backend=backend)
    return out.reshape(x.shape)
