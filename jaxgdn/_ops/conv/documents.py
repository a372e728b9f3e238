"""The conv that trains. It has no state, and each document starts from zeros."""

from collections.abc import Sequence
from typing import Annotated, Any

from jaxgdn._core import backends
from jaxgdn._core.contracts import Result
from jaxgdn._core.differentiable import Differentiable
from jaxgdn._core.operation import Operation
from jaxgdn._ops.conv import reference as xla
from jaxgdn._ops.conv.api import Inputs, output
from jaxgdn._ops.front import FrontEnd
from pallas_kernels.conv import documents as kernels
from pallas_kernels.spec import CONV_SPAN, INDICES, Array, ConvBias, ConvWeight, Operand

#: 0 for padding, 1 for the first token of a document, and 2 for one that follows another.
Links = Annotated[Array, Operand("tokens", INDICES)]


def _forward(
    x: Inputs, weight: ConvWeight, bias: ConvBias | None, links: Links, *, activation: str | None
) -> tuple[Result]:
    return output(x, weight, activation)


def _backward(
    x: Inputs,
    weight: ConvWeight,
    bias: ConvBias | None,
    links: Links,
    d_out: Inputs,
    *,
    activation: str | None,
) -> tuple[Result, Result, Result | None]:
    """Returns the gradient of `x`, and shares of those of the weight's transpose and the bias."""
    (C, W), spans = weight.shape, -(-x.shape[0] // CONV_SPAN)
    shares = Result((spans, W, C), "float32"), bias and Result((spans, C), "float32")
    return *output(x, weight, activation), *shares


def _gradients(xp: Any, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    x, weight, bias = results
    return [x, xp.sum(weight, 0).T, None if bias is None else xp.sum(bias, 0), None]


CONV = Differentiable(
    Operation("conv", _forward, *backends.mosaic(kernels.forward), backends.xla(xla.documents)),
    Operation(
        "conv_backward",
        _backward,
        *backends.mosaic(kernels.backward),
        backends.xla(xla.documents_backward),
    ),
    1,
    _gradients,
)


def links_of(front: FrontEnd, segment_ids: Array) -> Array:
    """The `Links` of `segment_ids` [B, T]."""
    live, same = segment_ids != 0, segment_ids[:, 1:] == segment_ids[:, :-1]
    follows = front.xp.concatenate([front.xp.zeros_like(live[:, :1]), same], 1)
    return (live * (front.as_int32(follows) + 1)).reshape(-1)
