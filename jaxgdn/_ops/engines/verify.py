"""Verify into the buffers that SGLang and vLLM keep, which only `jaxgdn.torch` offers."""

from typing import Annotated

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.engines import verify_reference as xla
from pallas_kernels.decode.plain import obstacle
from pallas_kernels.engines import verify as kernels
from pallas_kernels.engines.spec import RawRing, Scratch, SplitTokens
from pallas_kernels.spec import (
    INDICES,
    Array,
    Offsets,
    Operand,
    Parents,
    PerRow,
    Pool,
    Rule,
    Slots,
    Tokens,
    Updated,
)


def _record(
    tokens: SplitTokens,
    pool: Updated[Pool],
    slots: Slots,
    cu_seqlens: Offsets,
    parents: Parents | None,
    scratch: Scratch | None,
    raw: RawRing | None,
    *,
    rule: Rule,
    update: bool,
    round_beta: bool,
) -> tuple[Result]:
    """Rows of any length. The pool gets their last states only with `update`.

    In a tree, a draft that does not follow its parent directly starts from its snapshot.
    """
    q, v = tokens.q, tokens.v
    contracts.head_groups(q.shape[1], v.shape[1], f"`{q.name}` is {q.shape}")
    contracts.rule(rule)
    if scratch:
        message = "the buffers of deltas, keys and log decays must be given together"
        contracts.require(all(scratch[1:4]) or not any(scratch[1:4]), message)
    if parents:
        message = f"`{parents.name}` needs a buffer of snapshots, where a tree keeps its states"
        contracts.require(scratch and scratch.snapshots, message)
    return (Result(v.shape, q.dtype_name),)


def _into_slots(
    tokens: Tokens,
    pool: Updated[Annotated[Array, Operand("states HV V K", memory="vectors", role="states")]],
    slots: Annotated[Array, Operand("rows max_draft", INDICES, role="slots")],
    cu_seqlens: Offsets,
    accepted: PerRow,
    *,
    rule: Rule,
) -> tuple[Result]:
    """A chain starts from `slots[row, accepted - 1]`, and draft t's state goes to column t."""
    heads = contracts.packed_heads(tokens.qkv, pool)
    contracts.rule(rule)
    return (Result((tokens.qkv.shape[0], heads.HV, heads.V), tokens.qkv.dtype_name),)


RECORD = Operation(
    "record_drafts",
    _record,
    *backends.mosaic(kernels.record, obstacle=obstacle),
    backends.xla(xla.record),
    faults=faults.OF_ROWS,
)
INTO_SLOTS = Operation(
    "verify_into_slots",
    _into_slots,
    *backends.mosaic(kernels.into_slots, obstacle=obstacle),
    backends.xla(xla.into_slots),
    faults=(faults.offsets,),
)
