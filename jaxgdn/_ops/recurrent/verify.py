"""Speculative verify and commit."""

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.recurrent import draft_checks as drafts
from jaxgdn._ops.recurrent import ring_reference as xla
from jaxgdn._ops.recurrent.ring_checks import check_ring
from jaxgdn._ops.recurrent.rowwise import rowwise
from jaxgdn._state.cache import AnyCache, parts
from pallas_kernels.ring import commit as commit_kernel
from pallas_kernels.ring import verify as verify_kernel
from pallas_kernels.spec import (
    Accepted,
    Array,
    Checkpoints,
    Offsets,
    Parents,
    Ring,
    Rule,
    Slots,
    Tokens,
    Updated,
)


def _verify(
    tokens: Tokens,
    pool: Updated[Checkpoints],
    ring: Updated[Ring],
    slots: Slots,
    cu_seqlens: Offsets,
    parents: Parents | None,
    *,
    rule: Rule,
    max_draft: int,
) -> tuple[Result]:
    heads = contracts.packed_heads(tokens.qkv, pool)
    contracts.rule(rule)
    check_ring(ring, heads.H)
    if parents:
        contracts.shape(parents, (None, max_draft), "[rows, max_draft]")
    contracts.require(
        max_draft <= ring.length,
        f"the cache's ring of {ring.length} is too short for `max_draft` = {max_draft}: "
        f"create it with ring_length >= {max_draft}",
    )
    return (Result((tokens.qkv.shape[0], heads.HV, heads.V), tokens.qkv.dtype_name),)


def _commit(ring: Updated[Ring], slots: Slots, accepted: Accepted) -> tuple[()]:
    check_ring(ring)
    return ()


VERIFY = Operation(
    "verify",
    _verify,
    *backends.mosaic(
        verify_kernel.verify, needs=backends.TENSOR_CORES, obstacle=verify_kernel.obstacle
    ),
    backends.xla(xla.verify, deterministically=rowwise),
    faults=drafts.VERIFY_FAULTS,
    notes=(drafts.note_trees,),
)
COMMIT = Operation(
    "commit",
    _commit,
    *backends.mosaic(commit_kernel.commit, obstacle=commit_kernel.obstacle),
    backends.xla(xla.commit),
    faults=drafts.COMMIT_FAULTS,
)


def verify(
    front: FrontEnd,
    qkv: Array,
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    cache: AnyCache,
    slots: Array,
    cu_seqlens: Array,
    *,
    max_draft: int,
    parents: Array | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> tuple[Array, AnyCache]:
    """Computes the outputs of draft tokens, and leaves each sequence's state as it was.

    The drafts wait in the ring for `commit`. Another `verify` or a `replay_decode` drops them.

    Args:
      qkv, a, b: As for `decode`, with the rows' drafts packed along the first axis.
      slots: [rows] int32.
      cu_seqlens: [rows + 1] int32. Row n has the tokens from cu_seqlens[n] to cu_seqlens[n + 1].
      max_draft: The most tokens in a row, at most the ring's length.
      parents: [rows, max_draft] int32 for trees: the place in its row of each draft's parent,
        an earlier one, or -1 for a root. Draft 0 is always a root. None means chains.

    Returns:
      The output [tokens, HV, V], zero for padding, and the new cache.
    """
    operands = (
        Tokens(qkv, a, b, A_log, dt_bias),
        *parts(cache, front.Cache),
        slots,
        cu_seqlens,
        parents,
    )
    rule = Rule(scale, l2norm, lower_bound, beta_scale)
    out, pool, ring = front.run(
        VERIFY,
        *operands,
        rule=rule,
        max_draft=max_draft,
        backend=backend,
        deterministic=deterministic,
    )
    return out, front.join(cache, pool, ring)


def commit(
    front: FrontEnd,
    cache: AnyCache,
    slots: Array,
    accepted: Array,
    *,
    backend: BackendName = "auto",
) -> AnyCache:
    """Advances each sequence by the drafts accepted since `verify`, and drops the rest.

    Args:
      slots: [rows] int32.
      accepted: int32. For chains the counts [rows]. For trees the paths [rows, depth]: places in
        the row from a root down, padded with -1.
    """
    pool, ring = parts(cache, front.Cache)
    return front.join(cache, pool, *front.run(COMMIT, ring, slots, accepted, backend=backend))
