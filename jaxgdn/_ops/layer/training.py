"""The conv, the recurrence and the norm of whole documents, which both libraries differentiate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxgdn._core import contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._ops.conv.documents import CONV, links_of
from jaxgdn._ops.functions import Functions
from jaxgdn._ops.norm.api import GATED_NORM
from jaxgdn._ops.recurrent.rule_operations import RULE
from pallas_kernels.spec import INDICES, Array, GatedNorm, Rule

#: With less, the norm's derivative at the zeros of padding would overflow.
LEAST_EPS = 1e-20


class ConvInput(NamedTuple):
    """One of q, k and v. They are convolved apart, so that each can be sharded by heads."""

    #: [B, T, heads, size]. Without `segment_ids`, it may start with earlier tokens for the conv.
    x: Array
    #: [heads size, W] and [heads size].
    weight: Array
    bias: Array = None


class Gates(NamedTuple):
    """Raw, as in `Tokens` but on [B, T]. Without the last two, they are the log decay and beta."""

    a: Array
    b: Array
    A_log: Array = None
    dt_bias: Array = None


def documents(
    front: Functions,
    qkv: Sequence[ConvInput],
    gates: Gates,
    z: Array,
    norm_weight: Array,
    segment_ids: Array | None,
    *,
    rule: Rule,
    norm: GatedNorm | None,
    backend: BackendName,
    deterministic: bool = False,
    initial_state: Array = None,
) -> tuple[Array, Array]:
    """Returns [B, T, HV, V], the shape of `z`, and the recurrence's final states.

    Padding gives zeros, whatever it holds. Without a `norm`, `z` and `norm_weight` are not used.
    """
    (B, T, _), family = gates.b.shape, RULE.forward.family(backend)
    if segment_ids is None:
        shape = qkv[0].x.shape[:2]
        links = links_of(front, gates.b.new_ones(shape) if front.is_torch else front.xp.ones(shape))
    else:
        check_segments(front, segment_ids, (B, T))
        links = links_of(front, segment_ids)

    def convolve(x: Array, *weights: Array) -> Array:
        """A reshape keeps an explicit sharding only if it merges or splits one run of axes."""
        rows = front.merge_rows(x)
        operands = rows.reshape(links.shape[0], x.shape[2] * x.shape[3]), *weights, links
        [out] = front.differentiable(
            CONV, *operands, activation="silu", backend=family, row_length=x.shape[1]
        )
        out = out.reshape(rows.shape).reshape(x.shape)
        return out if x.shape[1] == T else out[:, -T:]

    q, k, v = (convolve(*part) for part in qkv)
    options: dict[str, Any] = {"backend": backend, "deterministic": deterministic, **rule._asdict()}
    options |= {"segment_ids": segment_ids, "A_log": gates.A_log, "dt_bias": gates.dt_bias}
    out, states = front.gated_delta_rule(
        q, k, v, gates.a, gates.b, initial_state=initial_state, **options
    )
    if norm is None:
        return out, states
    operands = front.merge_rows(out), front.merge_rows(z), norm_weight[None], None
    norm = norm._replace(eps=max(norm.eps, LEAST_EPS))
    [out] = front.differentiable(GATED_NORM, *operands, norm=norm, keep_zeros=True, backend=family)
    return out.reshape(v.shape), states


def check_segments(front: Functions, segment_ids: Array, shape: Sequence[int]) -> None:
    described = front.describe("segment_ids", segment_ids)
    contracts.shape(described, shape, "[B, T]")
    contracts.dtype(described, ("bool", *INDICES))
