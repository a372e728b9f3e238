"""The operands that only SGLang and vLLM give. Like `pallas_kernels.spec`, it imports no Pallas."""

from typing import Annotated, NamedTuple

from pallas_kernels.spec import Array, InPlace, Operand, Parents, PerRow, Ring


class SplitTokens(NamedTuple):
    """`Tokens`, with q, k and v apart."""

    q: Annotated[Array, Operand("tokens H K", memory="vectors")]
    k: Annotated[Array, Operand("tokens H K", memory="vectors")]
    v: Annotated[Array, Operand("tokens HV V", memory="vectors")]
    a: Annotated[Array, Operand("tokens HV K?")]
    b: Annotated[Array, Operand("tokens HV")]
    A_log: Annotated[Array, Operand("HV")]
    dt_bias: Annotated[Array, Operand("HV K?")]


class RequestRing(Ring):
    """A `Ring` for each running request, of which there are far fewer than slots."""

    deltas: Annotated[Array, Operand("requests HV L V", memory="vectors")]
    keys: Annotated[Array, Operand("requests H L K", memory="vectors")]
    log_decays: Annotated[Array, Operand("requests HV L K?", ("float32",), "vectors")]
    cursors: Annotated[Array, Operand("requests HV 3", ("int32",))]


class RingOwners(NamedTuple):
    """Which request follows which slot, or -1. Each layer has several copies, which all agree."""

    slot_of: Annotated[Array, Operand("layers copies R", ("int32",))]
    request_of: Annotated[Array, Operand("layers copies S", ("int32",))]


class Running(NamedTuple):
    """An engine's pool, and what runs ahead of it. Each has one layer's rows after another's."""

    pool: Annotated[Array, Operand("states HV V K", memory="vectors", role="states")]
    #: If given, each request keeps its checkpoint here in 8 bits, and not in its slot.
    compressed: (
        Annotated[Array, Operand("requests HV V K", ("int8",), "vectors", role="states")] | None
    )


class Scratch(NamedTuple):
    """What SGLang keeps of each draft in a row of `scratch_rows`: its state, or its record."""

    snapshots: Annotated[Array, Operand("scratch steps HV V K", memory="vectors"), InPlace] | None
    deltas: Annotated[Array, Operand("scratch steps HV V"), InPlace] | None
    keys: Annotated[Array, Operand("scratch steps HV K"), InPlace] | None
    log_decays: Annotated[Array, Operand("scratch steps HV K?"), InPlace] | None
    scratch_rows: PerRow


class RawRing(NamedTuple):
    """SGLang's other record of each draft, in a row of `ring_rows`: its inputs and its gates."""

    raw_values: Annotated[Array, Operand("rings HV L V"), InPlace]
    raw_keys: Annotated[Array, Operand("rings H L K"), InPlace]
    raw_log_decays: Annotated[Array, Operand("rings HV L K?"), InPlace]
    betas: Annotated[Array, Operand("rings HV L"), InPlace]
    ring_rows: PerRow


class Windows(NamedTuple):
    """Where each row's last W - 1 conv inputs up to each of its drafts go, in one of two forms."""

    windows: Annotated[Array, Operand("scratch steps C W-1", memory="any order"), InPlace] | None
    #: A chain's windows overlap, so that the one of draft t starts at column t.
    trails: Annotated[Array, Operand("scratch C span", memory="any order"), InPlace] | None
    scratch_rows: PerRow


class Links(NamedTuple):
    """Trees of drafts. Each draft names its first child and its next sibling, or else -1."""

    children: Parents
    siblings: Parents
