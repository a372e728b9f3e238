"""The causal conv that comes before the recurrence, with its slot-indexed state."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxgdn import _contracts as contracts
from jaxgdn import _debug
from jaxgdn._contracts import Arg, Args
from jaxgdn._operation import Operation
from jaxgdn._ops.cache import ReplayCache, fields
from jaxgdn._ops.verify import check_accepted, check_drafts, draft_faults
from jaxgdn._xla import layer as xla
from pallas_kernels import conv as kernels


def check_state(state: Arg, weight: Arg, bias: Arg | None, channels: int) -> None:
    contracts.shape(weight, (channels, None), "[C, W]")
    width = weight.shape[1]
    contracts.require(
        width >= 2, f"`{weight.name}` must have W >= 2 taps, got shape {weight.shape}"
    )
    contracts.shape(state, (None, channels, width - 1), "[slots, C, W - 1]")
    contracts.require(
        state.size, f"`{state.name}` must have no empty axis, got shape {state.shape}"
    )
    if bias:
        contracts.shape(bias, (channels,), "[C]")
    for arg in filter(None, (state, weight, bias)):
        contracts.dtype(arg, contracts.FLOATS)


def _check_inputs(x: Args, activation: str | None) -> None:
    contracts.require(
        activation in (None, "silu"), f"`activation` must be 'silu' or None, got {activation!r}"
    )
    contracts.rank(x["x"], 2, "[tokens, C]")
    contracts.floats(x, "x")
    check_state(x["conv_state"], x["weight"], x.get("bias"), x["x"].shape[1])


def _check_draft_buffer(x: Args) -> None:
    contracts.rank(x["conv_state"], 3, "[slots, C, W - 1]")
    slots, channels, _ = x["conv_state"].shape
    contracts.shape(x["conv_drafts"], (slots, None, channels), "[slots, max_draft, C]")
    contracts.floats(x, "conv_state", "conv_drafts")


def _check_decode(x: Args, activation: str | None) -> None:
    _check_inputs(x, activation)
    contracts.indices(x["slots"], x["x"].shape[:1], "[B]")


def _check_prefill(x: Args, activation: str | None) -> None:
    _check_inputs(x, activation)
    contracts.flags(x, "fresh", contracts.sequences(x))


def _check_verify(x: Args, activation: str | None) -> None:
    _check_inputs(x, activation)
    _check_draft_buffer(x)
    check_drafts(x, x["conv_drafts"].shape[1])


def _check_commit(x: Args) -> None:
    _check_draft_buffer(x)
    check_accepted(x)
    contracts.indices(x["cursors"], (x["conv_state"].shape[0], None, 3), "[slots, HV, 3]")


def _faults(x: Mapping[str, Any], **_: Any) -> None:
    _debug.distinct(x["slots"], x["conv_state"])
    if "cu_seqlens" in x and "conv_drafts" in x:
        draft_faults(x, x["x"].shape[0], x["conv_drafts"].shape[1])
    elif "cu_seqlens" in x:
        _debug.packed(x["cu_seqlens"], x["x"].shape[0])


def _operation(mode: str, check: Any) -> Operation:
    backends = {"mosaic": getattr(kernels, mode), "xla": getattr(xla, f"conv_{mode}")}
    return Operation(f"conv_{mode}", check, backends, updates=kernels.UPDATED, faults=_faults)


CONV_DECODE = _operation("decode", _check_decode)
CONV_PREFILL = _operation("prefill", _check_prefill)
CONV_VERIFY = _operation("verify", _check_verify)
CONV_COMMIT = _operation("commit", _check_commit)


def conv_decode(
    x: jax.Array,
    weight: jax.Array,
    conv_state: jax.Array,
    slots: jax.Array,
    bias: jax.Array | None = None,
    *,
    activation: str | None = "silu",
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """One token for each row: y_t = activation(bias + sum_j weight_j x_(t - W + 1 + j)).

    Args:
      x: [B, C].
      weight: [C, W].
      conv_state: [slots, C, W - 1], each slot's last inputs, oldest first.
      bias: [C].

    Returns:
      The output in the shape and dtype of `x`, zero for padding, and the new state.
    """
    arrays = dict(x=x, weight=weight, conv_state=conv_state, slots=slots, bias=bias)
    results = CONV_DECODE(arrays, backend, activation=activation)
    return results["out"], results["conv_state"]


def conv_prefill(
    x: jax.Array,
    weight: jax.Array,
    conv_state: jax.Array,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    fresh: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    activation: str | None = "silu",
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """`conv_decode` for sequences packed as for `prefill`."""
    arrays = dict(x=x, weight=weight, conv_state=conv_state, slots=slots, bias=bias)
    arrays |= {"cu_seqlens": cu_seqlens, "fresh": fresh}
    results = CONV_PREFILL(arrays, backend, activation=activation)
    return results["out"], results["conv_state"]


def conv_verify(
    x: jax.Array,
    weight: jax.Array,
    conv_state: jax.Array,
    conv_drafts: jax.Array,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    bias: jax.Array | None = None,
    *,
    parents: jax.Array | None = None,
    activation: str | None = "silu",
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """The conv of drafts packed as for `verify`. `conv_state` does not change.

    Returns:
      The output, and the new `conv_drafts` [slots, max_draft, C], which holds the drafts' inputs
      for `conv_commit`.
    """
    arrays = dict(x=x, weight=weight, conv_state=conv_state, slots=slots, bias=bias)
    arrays |= {"conv_drafts": conv_drafts, "cu_seqlens": cu_seqlens, "parents": parents}
    results = CONV_VERIFY(arrays, backend, activation=activation)
    return results["out"], results["conv_drafts"]


def conv_commit(
    conv_state: jax.Array,
    conv_drafts: jax.Array,
    cache: ReplayCache,
    slots: jax.Array,
    accepted: jax.Array,
    *,
    backend: str = "auto",
) -> jax.Array:
    """Advances the conv's state by the accepted drafts.

    Call it before `commit`: `cache` tells how many drafts each slot has, so that the conv and
    the recurrence keep the same ones.
    """
    arrays = dict(conv_state=conv_state, conv_drafts=conv_drafts, slots=slots, accepted=accepted)
    return CONV_COMMIT(arrays | {"cursors": fields(cache)["cursors"]}, backend)["conv_state"]
