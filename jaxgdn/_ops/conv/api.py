"""The operations of the conv, on its state of slots, and their public functions."""

from typing import Annotated

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.conv import reference as xla
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.recurrent import draft_checks as drafts
from jaxgdn._state.cache import Cache, parts
from pallas_kernels import conv as kernels
from pallas_kernels.spec import (
    INDICES,
    Accepted,
    Array,
    ConvBias,
    ConvDrafts,
    ConvState,
    ConvWeight,
    Cursors,
    Offsets,
    Operand,
    Parents,
    Saves,
    Slots,
    TokenSlots,
    Updated,
)

Inputs = Annotated[Array, Operand("tokens C")]
#: The commit sees no weights, and so takes W from the state.
_NARROW = "; of a wider state, pass the first W - 1 columns"
ExactState = Annotated[Array, Operand("slots C W-1", memory="any order", hint=_NARROW)]


def _decode(
    x: Inputs,
    weight: ConvWeight,
    bias: ConvBias | None,
    conv_state: Updated[ConvState],
    slots: TokenSlots,
    *,
    activation: str | None,
) -> tuple[Result]:
    return output(x, weight, activation)


def _prefill(
    x: Inputs,
    weight: ConvWeight,
    bias: ConvBias | None,
    conv_state: Updated[ConvState],
    slots: Slots,
    cu_seqlens: Offsets,
    fresh: Annotated[Array, Operand("rows", ("bool", *INDICES), "flags")] | None,
    saves: Saves | None,
    *,
    activation: str | None,
    inverted: bool = False,
    split: int | None = None,
) -> tuple[Result]:
    """The last two are for SGLang, whose `inverted` flags mark the rows that have a history.

    `split` gives an output of [C / split, tokens, split].
    """
    contracts.saves(saves)
    [result], (tokens, channels) = output(x, weight, activation), x.shape
    return (result._replace(shape=(channels // split, tokens, split)) if split else result,)


def _verify(
    x: Inputs,
    weight: ConvWeight,
    bias: ConvBias | None,
    conv_state: ExactState,
    conv_drafts: Updated[ConvDrafts],
    slots: Slots,
    cu_seqlens: Offsets,
    parents: Parents | None,
    *,
    activation: str | None,
) -> tuple[Result]:
    return output(x, weight, activation)


def _commit(
    conv_state: Updated[ExactState],
    conv_drafts: ConvDrafts,
    cursors: Cursors,
    slots: Slots,
    accepted: Accepted,
) -> tuple[()]:
    return ()


def output(x: Inputs, weight: ConvWeight, activation: str | None) -> tuple[Result]:
    message = f"`{weight.name}` must have W >= 2 taps, got shape {weight.shape}"
    contracts.require(weight.shape[1] >= 2, message)
    message = f"`activation` must be 'silu' or None, got {activation!r}"
    contracts.require(activation in (None, "silu"), message)
    return (Result(x.shape, x.dtype_name),)


CONV_DECODE = Operation(
    "conv_decode",
    _decode,
    *backends.mosaic(kernels.decode),
    backends.xla(xla.decode),
    faults=faults.OF_ROWS,
)
CONV_PREFILL = Operation(
    "conv_prefill",
    _prefill,
    *backends.mosaic(kernels.prefill),
    backends.xla(xla.prefill),
    faults=faults.OF_ROWS,
)
CONV_VERIFY = Operation(
    "conv_verify",
    _verify,
    *backends.mosaic(kernels.verify),
    backends.xla(xla.verify),
    faults=drafts.VERIFY_FAULTS,
    notes=(drafts.note_conv_states, drafts.note_conv_trees),
)
CONV_COMMIT = Operation(
    "conv_commit",
    _commit,
    *backends.mosaic(kernels.commit),
    backends.xla(xla.commit),
    faults=drafts.COMMIT_FAULTS,
)


def conv_decode(
    front: FrontEnd,
    x: Array,
    weight: Array,
    conv_state: Array,
    slots: Array,
    bias: Array | None = None,
    *,
    activation: str | None = "silu",
    backend: BackendName = "auto",
) -> tuple[Array, Array]:
    """One token for each row: y_t = activation(bias + sum_j weight_j x_(t - W + 1 + j)).

    Args:
      x: [B, C].
      weight: [C, W].
      conv_state: [slots, C, W - 1], each slot's last inputs, oldest first. Any further columns
        stay as they are.
      bias: [C].

    Returns:
      The output in the shape and dtype of `x`, zero for padding, and the new state.
    """
    return front.run(
        CONV_DECODE, x, weight, bias, conv_state, slots, activation=activation, backend=backend
    )


def conv_prefill(
    front: FrontEnd,
    x: Array,
    weight: Array,
    conv_state: Array,
    slots: Array,
    cu_seqlens: Array,
    fresh: Array | None = None,
    bias: Array | None = None,
    *,
    save_at: Array | None = None,
    save_slots: Array | None = None,
    activation: str | None = "silu",
    backend: BackendName = "auto",
) -> tuple[Array, Array]:
    """`conv_decode` for sequences packed as for `prefill`, and with windows saved as there."""
    operands = x, weight, bias, conv_state, slots, cu_seqlens, fresh, Saves(save_at, save_slots)
    return front.run(CONV_PREFILL, *operands, activation=activation, backend=backend)


def conv_verify(
    front: FrontEnd,
    x: Array,
    weight: Array,
    conv_state: Array,
    conv_drafts: Array,
    slots: Array,
    cu_seqlens: Array,
    bias: Array | None = None,
    *,
    parents: Array | None = None,
    activation: str | None = "silu",
    backend: BackendName = "auto",
) -> tuple[Array, Array]:
    """The conv of drafts packed as for `verify`. `conv_state` does not change.

    Returns:
      The output, and the new `conv_drafts` [slots, max_draft, C], which holds the drafts' inputs
      for `conv_commit`.
    """
    operands = x, weight, bias, conv_state, conv_drafts, slots, cu_seqlens, parents
    return front.run(CONV_VERIFY, *operands, activation=activation, backend=backend)


def conv_commit(
    front: FrontEnd,
    conv_state: Array,
    conv_drafts: Array,
    cache: Cache,
    slots: Array,
    accepted: Array,
    *,
    backend: BackendName = "auto",
) -> Array:
    """Advances the conv's state by the accepted drafts.

    Call it before `commit`: `cache` tells how many drafts each slot has, so that the conv and
    the recurrence keep the same ones.
    """
    cursors = parts(cache, front.Cache)[1].cursors
    return front.run(
        CONV_COMMIT, conv_state, conv_drafts, cursors, slots, accepted, backend=backend
    )[0]
