"""Speculative verify and commit."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn import _contracts as contracts
from jaxgdn import _debug
from jaxgdn._contracts import Args
from jaxgdn._operation import Operation
from jaxgdn._ops.cache import FIELDS, ReplayCache, cache_faults, check_rings, fields, updated
from jaxgdn._xla import ring
from jaxgdn._xla.indexing import take
from jaxgdn._xla.rowwise import rowwise
from pallas_kernels.head_blocks import group_obstacle
from pallas_kernels.model import DRAFTS, Heads, head_size_obstacle, is_live
from pallas_kernels.ring import commit as commit_kernel
from pallas_kernels.ring import verify as verify_kernel
from pallas_kernels.ring.block import ring_obstacle

RECORDS = FIELDS[1:]


def check_drafts(x: Args, max_draft: int) -> None:
    rows = contracts.sequences(x)
    contracts.count("max_draft", max_draft)
    if "parents" in x:
        contracts.indices(x["parents"], (rows, max_draft), "[rows, max_draft]")


def check_accepted(x: Args) -> None:
    contracts.indices(x["slots"], (None,), "[rows]")
    accepted = x["accepted"]
    contracts.rank(accepted, {1, 2}, "counts [rows] or paths [rows, depth]")
    contracts.indices(accepted, (*x["slots"].shape, None)[: accepted.ndim], "[rows, ...]")


def _check_verify(x: Args, max_draft: int, **_: Any) -> None:
    heads = contracts.tokens(x)
    check_rings(x, heads.H, kda=x["a"].ndim == 3)
    check_drafts(x, max_draft)
    L = x["deltas"].shape[2]
    contracts.require(
        max_draft <= L,
        f"the cache's ring of {L} is too short for `max_draft` = {max_draft}: "
        f"create it with ring_length >= {max_draft}",
    )


def draft_faults(x: Mapping[str, Any], tokens: int, max_draft: int) -> None:
    _debug.packed(x["cu_seqlens"], tokens)
    lengths = jnp.diff(x["cu_seqlens"])
    message = (
        f"`cu_seqlens` gives row {{row}} {{value}} tokens, more than `max_draft` = {max_draft}"
    )
    _debug.forbid((x["slots"] >= 0) & (lengths > max_draft), message, lengths)
    if "parents" in x:
        place = jnp.arange(max_draft)
        wrong = (x["parents"] >= place) & (place > 0) & (place < lengths[:, None])
        message = "`parents` must name earlier drafts, but row {row} is {value}"
        _debug.forbid(wrong.any(axis=1), message, x["parents"])


def _verify_faults(x: Mapping[str, Any], max_draft: int, **_: Any) -> None:
    cache_faults(x)
    draft_faults(x, x["qkv"].shape[0], max_draft)


def _commit_faults(x: Mapping[str, Any]) -> None:
    cache_faults(x)
    accepted, drafts = x["accepted"], take(x["cursors"], x["slots"])[:, 0, DRAFTS]
    _, kept = ring.accepted_path(accepted, drafts, x["deltas"].shape[2])
    asked = accepted if accepted.ndim == 1 else (accepted >= 0).sum(axis=1)
    message = "`accepted` is {value} in row {row}, which is not within that row's verified drafts"
    _debug.forbid(is_live(x["slots"], x["deltas"]) & (asked != kept.sum(axis=1)), message, accepted)


def _verify_obstacle(x: Args, max_draft: int, **_: Any) -> str | None:
    return ring_obstacle(x, max_draft) or group_obstacle(Heads.of(x["qkv"], x["pool"]))


def _commit_obstacle(x: Args) -> str | None:
    slots, HV, _, V = x["deltas"].shape
    return head_size_obstacle(jax.ShapeDtypeStruct((slots, HV, V, x["keys"].shape[3]), jnp.float32))


VERIFY = Operation(
    "verify",
    _check_verify,
    {"mosaic": verify_kernel.verify, "xla": ring.verify},
    obstacle=_verify_obstacle,
    updates=FIELDS,
    faults=_verify_faults,
    invariant_xla=rowwise(ring.verify, FIELDS),
)
COMMIT = Operation(
    "commit",
    check_accepted,
    {"mosaic": commit_kernel.commit, "xla": ring.commit},
    obstacle=_commit_obstacle,
    updates=RECORDS,
    faults=_commit_faults,
)


def verify(
    qkv: jax.Array,
    a: jax.Array,
    b: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    cache: ReplayCache,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    *,
    max_draft: int,
    parents: jax.Array | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[jax.Array, ReplayCache]:
    """Computes the outputs of draft tokens, and leaves each sequence's state as it was.

    The drafts wait in the ring for `commit`. Another `verify` or a `replay_decode` drops them.

    Args:
      qkv, a, b: As for `decode`, with the rows' drafts packed along the first axis.
      slots: [rows] int32.
      cu_seqlens: [rows + 1] int32. Row n has the tokens from cu_seqlens[n] to cu_seqlens[n + 1].
      max_draft: The most tokens in a row, at most the ring's length. Any more are not verified.
      parents: [rows, max_draft] int32 for trees: the place in its row of each draft's parent,
        an earlier one, or -1 for a root. Draft 0 is always a root. None means chains.

    Returns:
      The output [tokens, HV, V], zero for tokens that were not verified, and the new cache.
    """
    x = dict(qkv=qkv, a=a, b=b, A_log=A_log, dt_bias=dt_bias, slots=slots, cu_seqlens=cu_seqlens)
    contracts.count("max_draft", max_draft)
    rule = contracts.rule(scale, l2norm, lower_bound)
    arrays = x | fields(cache) | {"parents": parents}
    results = VERIFY(arrays, backend, deterministic, rule=rule, max_draft=max_draft)
    return results["out"], updated(cache, results)


def commit(
    cache: ReplayCache, slots: jax.Array, accepted: jax.Array, *, backend: str = "auto"
) -> ReplayCache:
    """Advances each sequence by the drafts accepted since `verify`, and drops the rest.

    Args:
      slots: [rows] int32.
      accepted: int32. For chains the counts [rows]. For trees the paths [rows, depth]: places in
        the row from a root down, padded with -1. What goes past a row's drafts is ignored.
    """
    records = {name: array for name, array in fields(cache).items() if name in RECORDS}
    return updated(cache, COMMIT(records | {"slots": slots, "accepted": accepted}, backend))
