"""The two operations of the delta rule that trains, on tokens that lie one after another."""

from collections.abc import Sequence
from typing import Any

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.differentiable import Differentiable
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.recurrent import rule_reference as xla
from pallas_kernels.backward import passes
from pallas_kernels.spec import (
    Kept,
    Offsets,
    Outputs,
    ReadyTokens,
    Rule,
    Segments,
    States,
    kept_types,
)


def _forward(
    tokens: ReadyTokens,
    initial_state: States,
    cu_seqlens: Offsets | None,
    segment_ids: Segments | None,
    *,
    rule: Rule,
    keeps: bool,
) -> tuple[Result, Result, Result | None, Result | None, Result | None, Result | None]:
    """Returns the output, the final states and the parts of `Kept`.

    The rows are of one length unless `cu_seqlens` says otherwise, and only then can `segment_ids`
    divide them into documents. A row's first document starts from the row's state, and the others
    from zero. Its final state is that of its last document, or its first state if it has none.
    """
    contracts.rule(rule)
    contracts.head_groups(H := tokens.q.shape[1], tokens.v.shape[1], f"`q` has H = {H} heads")
    message = "`cu_seqlens` and `segment_ids` cannot be given together"
    contracts.require(not (cu_seqlens and segment_ids), message)
    kept = [
        Result(*x) if keeps else None for x in kept_types(tokens.q.shape[0], *initial_state.shape)
    ]
    return _like(tokens.v), _like(initial_state), kept[0], kept[1], kept[2], kept[3]


def _backward(
    tokens: ReadyTokens,
    initial_state: States,
    cu_seqlens: Offsets | None,
    segment_ids: Segments | None,
    kept: Kept,
    d_out: Outputs,
    d_final: States,
    *,
    rule: Rule,
) -> tuple[Result, Result, Result, Result, Result, Result | None, Result]:
    """Returns the gradients of q, k, v, g, beta or b, `A_log` and the first states.

    That of `A_log` is each token's share of it. Padding has zeros. GDN's of g is float32, because
    its sum is that of `dt_bias`, which may be far smaller than its terms.
    """
    contracts.dtype(d_out, (tokens.v.dtype_name,))
    q, k, v, g, strength = map(_like, (*tokens[:4], tokens.beta or tokens.b))
    g = g if tokens.g.ndim == 3 else g._replace(dtype_name="float32")
    shares = Result(strength.shape, "float32") if tokens.A_log else None
    return q, k, v, g, strength, shares, _like(initial_state)


def _like(x: Any) -> Result:
    return Result(x.shape, x.dtype_name)


def _gradients(xp: Any, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    *vectors, g, strength, shares, state = results
    is_raw = ReadyTokens(*operands[: len(ReadyTokens._fields)]).b is not None
    sums = [None if shares is None else xp.sum(x, 0, dtype=xp.float32) for x in (shares, g)]
    strengths = (None, strength) if is_raw else (strength, None)
    return [*vectors, g, *strengths, *sums, state, None, None]


def _operation(name: str, contract: Any, kernel: Any, reference: Any, **more: Any) -> Operation:
    kernels = backends.mosaic(kernel, needs=backends.TENSOR_CORES, obstacle=passes.obstacle)
    plain = backends.xla(reference, deterministically=xla.row_by_row)
    return Operation(name, contract, *kernels, plain, **more)


RULE = Differentiable(
    _operation("gated_delta_rule", _forward, passes.forward, xla.forward, faults=[faults.offsets]),
    _operation("gated_delta_rule_backward", _backward, passes.backward, xla.backward),
    2,
    _gradients,
)
