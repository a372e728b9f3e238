"""GDN's gates on their own, for callers whose prefill takes them ready-made."""

from typing import Annotated

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._xla import gates as xla
from pallas_kernels.prefill import gates as kernel
from pallas_kernels.spec import Array, Operand

Raw = Annotated[Array, Operand("tokens HV")]
PerHead = Annotated[Array, Operand("HV")]


def _gating(
    a: Raw, b: Raw, A_log: PerHead, dt_bias: PerHead, *, beta: float, threshold: float
) -> tuple[Result, Result]:
    contracts.require(beta > 0, f"`beta`, the sharpness of softplus, must be above 0; got {beta}")
    return Result(a.shape, "float32"), Result(a.shape, "float32")


GDN_GATING = Operation(
    "gdn_gating", _gating, *backends.mosaic(kernel.gdn_gating), backends.xla(xla.gdn_gating)
)
