"""A bridge for each operation. They are made now, because torch.compile cannot register an op."""

import functools
from typing import Any

from jaxgdn._core.backends import BackendName
from jaxgdn._core.differentiable import Differentiable
from jaxgdn._core.operation import Operation
from jaxgdn._ops.conv.api import CONV_COMMIT, CONV_DECODE, CONV_PREFILL, CONV_VERIFY
from jaxgdn._ops.conv.documents import CONV
from jaxgdn._ops.engines.requests import (
    ACCEPT,
    CLAIM,
    DECODE_REQUESTS,
    SAVE,
    SETTLE,
    VERIFY_REQUESTS,
)
from jaxgdn._ops.engines.verify import INTO_SLOTS
from jaxgdn._ops.layer.api import FUSED
from jaxgdn._ops.moe.api import GATING, PERMUTE, PREPARE, ROUTE, UNPERMUTE
from jaxgdn._ops.norm.api import GATED_NORM, NORM
from jaxgdn._ops.recurrent.decode import DECODE
from jaxgdn._ops.recurrent.prefill import PREFILL
from jaxgdn._ops.recurrent.replay import FLUSH, REPLAY
from jaxgdn._ops.recurrent.rule_operations import RULE
from jaxgdn._ops.recurrent.rule_shortcuts import STEP
from jaxgdn._ops.recurrent.slots import COPY, RESET
from jaxgdn._ops.recurrent.states import READ, WRITE
from jaxgdn._ops.recurrent.verify import COMMIT, VERIFY
from jaxgdn.torch._runtime.autograd import Autograd
from jaxgdn.torch._runtime.bridge import Bridge

_RETURNING = {
    x.name: Bridge(x)
    for family in (
        (DECODE, REPLAY, FLUSH, VERIFY, COMMIT, PREFILL, READ, WRITE, RESET, COPY),
        (CONV_DECODE, CONV_PREFILL, CONV_VERIFY, CONV_COMMIT, NORM, FUSED),
        (GATING, PREPARE, ROUTE, PERMUTE, UNPERMUTE),
        (DECODE_REQUESTS, VERIFY_REQUESTS, CLAIM, SETTLE, SAVE, ACCEPT),
    )
    for x in family
}
_FILLING = {
    x.name: Bridge(x, f"{x.name}_into", into="out")
    for x in (PREFILL, NORM, FUSED, PERMUTE, UNPERMUTE, INTO_SLOTS)
}


@functools.cache
def _for_training(operation: Operation) -> Bridge:
    """Padding would move the ends of equal rows, and enter the sums of a weight's gradient."""
    return _RETURNING.get(operation.name) or Bridge(operation, pads=False)


_DIFFERENTIABLE = {
    x.forward.name: Autograd(x, _for_training(x.forward), _for_training(x.backward))
    for x in (RULE, STEP, CONV, GATED_NORM)
}


def run(
    operation: Operation,
    *operands: Any,
    backend: BackendName,
    deterministic: bool = False,
    out: Any = None,
    **options: Any,
) -> tuple[Any, ...]:
    """As `from_jax.run`. The first output goes to `out`, if that is given."""
    updated = [operands[i] for i in operation.signature.updated]
    if out is None:
        return *_RETURNING[operation.name].run(operands, options, backend, deterministic), *updated
    bridge = _FILLING[operation.name]
    return out, *bridge.run(operands, options, backend, deterministic, out), *updated


def differentiable(
    pair: Differentiable,
    *operands: Any,
    backend: BackendName,
    deterministic: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """As `derivatives.run`, for autograd. Only a mesh needs the option `row_length`."""
    return tuple(_DIFFERENTIABLE[pair.forward.name].run(operands, options, backend, deterministic))


def validate(
    operation: Operation,
    *operands: Any,
    backend: BackendName,
    deterministic: bool = False,
    **options: Any,
) -> None:
    _RETURNING[operation.name].validate(operands, options, backend, deterministic)
