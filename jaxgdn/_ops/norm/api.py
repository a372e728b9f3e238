"""The operation of the gated norm, and its public function."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.differentiable import Differentiable
from jaxgdn._core.operands import value_of
from jaxgdn._core.operation import Operation
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.norm import reference as xla
from pallas_kernels import norm as kernel
from pallas_kernels.spec import NORM_SPAN, Array, GatedNorm, Operand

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


def _backward(
    x: Values,
    z: Gates | None,
    weight: Weights | None,
    bias: Weights | None,
    d_out: Values,
    *,
    norm: GatedNorm,
    centered: bool = False,
    gate_first: bool = False,
    keep_zeros: bool = False,
) -> tuple[Result, Result | None, Result | None, Result | None]:
    """Returns the gradients of `x` and `z`, and each group's shares of the weight's and the bias's.

    With `keep_zeros`, a gate or a gradient that is not finite counts as zero where `x` is zero.
    """
    shares = Result((-(-x.shape[0] // NORM_SPAN), *x.shape[1:]), "float32")
    d_z = z and Result(z.shape, z.dtype_name)
    return Result(x.shape, x.dtype_name), d_z, weight and shares, bias and shares


def _gradients(xp: Any, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    def total(y: Array, shares: Array) -> Array:
        return xp.sum(shares, (0, 1))[None] if y.shape[0] == 1 else xp.sum(shares, 0)

    pairs = zip(operands[2:], results[2:], strict=True)
    return [*results[:2], *(None if y is None else total(y, shares) for y, shares in pairs)]


NORM = Operation(
    "gated_rms_norm",
    _contract,
    *backends.mosaic(kernel.gated_norm, obstacle=kernel.obstacle),
    backends.xla(xla.gated_norm),
)
GATED_NORM = Differentiable(
    NORM,
    Operation(
        "gated_rms_norm_backward",
        _backward,
        *backends.mosaic(kernel.gated_norm_backward, obstacle=kernel.obstacle),
        backends.xla(xla.gated_norm_backward),
    ),
    1,
    _gradients,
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

    It is differentiable.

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
    operands = _as_rows(front, x), _as_rows(front, z), weight[None], None
    norm = GatedNorm(eps, activation)
    [out] = front.differentiable(GATED_NORM, *operands, norm=norm, backend=backend)
    return out.reshape(x.shape)


def _as_rows(front: FrontEnd, x: Array) -> Array:
    """As [tokens, groups, V]. From torch, each count of groups would be a kernel to compile."""
    if front.is_torch:
        return x.reshape(math.prod(x.shape[:-1]), 1, x.shape[-1])
    # The heads stay an axis, which can be sharded, if there are tokens to fill a kernel's span.
    rank = 3 if math.prod(x.shape[:-2]) >= NORM_SPAN else 2
    x = value_of(x)[None] if x.ndim == 1 else value_of(x)
    while x.ndim > rank:
        x = front.merge_rows(x)
    return x if rank == 3 else x[:, None]
