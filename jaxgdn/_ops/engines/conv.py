"""The conv in the forms that SGLang and vLLM call, which only `jaxgdn.torch` offers."""

from typing import Annotated

from numpy import ndarray

from jaxgdn._core import backends, contracts
from jaxgdn._core.contracts import Result
from jaxgdn._core.debug import Check
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.conv.api import Inputs, output
from jaxgdn._ops.engines import conv_reference as xla
from jaxgdn._ops.recurrent.draft_checks import VERIFY_FAULTS
from pallas_kernels.engines import conv as kernels
from pallas_kernels.engines.spec import Links, Windows
from pallas_kernels.spec import (
    Array,
    ConvBias,
    ConvState,
    ConvWeight,
    Offsets,
    Operand,
    PerRow,
    Slots,
    Updated,
)

Drafts = Annotated[Array, Operand("rows C max_draft", memory="any order")]


def _roll(
    x: Inputs,
    weight: ConvWeight,
    bias: ConvBias | None,
    conv_state: Updated[ConvState],
    slots: Slots,
    cu_seqlens: Offsets,
    accepted: PerRow,
    *,
    max_draft: int,
    activation: str | None,
) -> tuple[Result]:
    """Packed chains, on a state that holds the last call's drafts.

    A row's history starts at column `accepted - 1`. The state becomes the last W - 2 inputs of
    that, and then the row's drafts.
    """
    _has_room(conv_state, 2, weight.shape[1] - 2 + max_draft, max_draft)
    return output(x, weight, activation)


def _speculate(
    x: Drafts,
    weight: ConvWeight,
    bias: ConvBias | None,
    conv_state: Updated[ConvState],
    slots: Slots,
    accepted: PerRow | None,
    kept: Windows | None,
    links: Links | None,
    *,
    activation: str | None,
) -> tuple[Result | None, Result]:
    """Equally many drafts a row. Returns a tree's parents, and the output [rows, drafts, C].

    The state advances by all the drafts in their order, or with `accepted` as in `_roll`.
    """
    rows, channels, drafts = x.shape
    columns = weight.shape[1] - 2 + drafts
    if accepted:
        _has_room(conv_state, 2, columns, drafts)
    if kept and kept.trails:
        message = f"the windows of `{kept.trails.name}` overlap, which those of a tree cannot"
        contracts.require(not links, message)
        _has_room(kept.trails, 2, columns, drafts)
    elif kept and kept.windows:
        _has_room(kept.windows, 1, drafts, drafts)
    out = output(x, weight, activation)[0]._replace(shape=(rows, drafts, channels))
    return links and Result((rows, drafts), "int32"), out


def _has_room(x: Array, axis: int, size: int, drafts: int) -> None:
    needs = f"`{x.name}` must have {size} or more along axis {axis} to hold {drafts} drafts"
    contracts.require(x.shape[axis] >= size, f"{needs}, got shape {x.shape}")


@Check
def _accepted(accepted: ndarray, conv_state: ndarray, live: ndarray, sizes: faults.Sizes) -> None:
    most = conv_state.shape[2] - sizes["W"] + 2
    message = f"`num_accepted_tokens` is {{value}} in row {{row}}, which is not from 1 to {most}"
    faults.forbid(live & ((accepted < 1) | (accepted > most)), message, accepted)


CONV_ROLL = Operation(
    "conv_roll",
    _roll,
    *backends.mosaic(kernels.roll),
    backends.xla(xla.roll),
    faults=(*VERIFY_FAULTS, _accepted),
)
CONV_SPECULATE = Operation(
    "conv_speculate",
    _speculate,
    *backends.mosaic(kernels.speculate),
    backends.xla(xla.speculate),
    faults=(*faults.OF_ROWS, _accepted),
)
