"""The replay cache, and the operations on whole slots of it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgdn import _contracts as contracts
from jaxgdn import _debug
from jaxgdn._backends import require_known
from jaxgdn._contracts import Arg, Args
from jaxgdn._operation import Operation
from jaxgdn._xla import ring
from jaxgdn._xla.indexing import clear, put, take
from jaxgdn._xla.rowwise import rowwise
from pallas_kernels.launch import Results
from pallas_kernels.model import LENGTH, is_live
from pallas_kernels.ring import replay
from pallas_kernels.ring.block import ring_obstacle

FIELDS = ("pool", "deltas", "keys", "log_decays", "cursors")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReplayCache:
    """States held as a checkpoint and a ring of the records written since. A pytree.

    The operations advance the cursors. `pool[slot]` is a slot's true state only after `flush`.

    Attributes:
      pool: [slots, HV, V, K], the checkpoints.
      deltas: [slots, HV, L, V].
      keys: [slots, H, L, K].
      log_decays: float32 [slots, HV, L] for GDN, [slots, HV, L, K] for KDA.
      cursors: int32 [slots, HV, 3]: committed records, drafts that await `commit`, and the entry
        of the first draft. Each head has a copy, so that no two blocks of a kernel share one.
    """

    pool: jax.Array
    deltas: jax.Array
    keys: jax.Array
    log_decays: jax.Array
    cursors: jax.Array

    @classmethod
    def create(
        cls,
        pool: jax.Array,
        *,
        num_key_heads: int,
        ring_length: int = 16,
        ring_dtype: DTypeLike | None = None,
        kda: bool = False,
    ) -> "ReplayCache":
        """Gives `pool` empty rings, in its own dtype unless `ring_dtype` is given."""
        name = None if ring_dtype is None else jnp.dtype(ring_dtype).name
        rings = ring_types(Arg.of("pool", pool), num_key_heads, ring_length, name, kda)
        pool = jnp.asarray(pool)
        return cls(pool, *(jnp.zeros_like(pool, dtype, shape) for shape, dtype in rings))

    @property
    def ring_length(self) -> int:
        return self.deltas.shape[2]


def ring_types(
    pool: Arg, H: int, L: int, dtype: str | None, kda: bool
) -> list[tuple[tuple[int, ...], str]]:
    """The shape and dtype of each field of a new cache after `pool`."""
    contracts.pool(pool)
    contracts.dtype(pool, contracts.FLOATS)
    contracts.count("num_key_heads", H)
    contracts.count("ring_length", L)
    (slots, HV, V, K), dtype = pool.shape, dtype or pool.dtype_name
    contracts.head_groups(H, HV, f"`num_key_heads` is {H}")
    message = f"`ring_dtype` must be one of {contracts.FLOATS}, got {dtype}"
    contracts.require(dtype in contracts.FLOATS, message, TypeError)
    return [
        ((slots, HV, L, V), dtype),
        ((slots, H, L, K), dtype),
        ((slots, HV, L, K) if kda else (slots, HV, L), "float32"),
        ((slots, HV, 3), "int32"),
    ]


def fields(cache: Any, kind: type = ReplayCache) -> dict[str, Any]:
    if not isinstance(cache, kind):
        needs = f"`cache` must be a ReplayCache from ReplayCache.create, got {type(cache).__name__}"
        contracts.require(False, needs, TypeError)
    return {name: getattr(cache, name) for name in FIELDS}


def updated(cache: ReplayCache, results: Mapping[str, Any]) -> ReplayCache:
    return dataclasses.replace(cache, **{k: v for k, v in results.items() if k in FIELDS})


def check_rings(x: Args, H: int | None = None, kda: bool | None = None) -> None:
    """The rings fit the pool, and the tokens if their H and kind are given."""
    slots, HV, V, K = x["pool"].shape
    contracts.rank(x["deltas"], 4, "4D: its per-slot shape must be [HV, L, V]")
    L, kda = x["deltas"].shape[2], x["log_decays"].ndim == 4 if kda is None else kda
    contracts.require(L, f"`{x['deltas'].name}` must hold at least one record, got L = 0")
    gate_axes = "[HV, L, K] for KDA (a cache created with kda=True)" if kda else "[HV, L] for GDN"
    for name, axes, expected in (
        ("deltas", "[HV, L, V]", (HV, L, V)),
        ("keys", "[H, L, K]", (H, L, K)),
        ("log_decays", gate_axes, (HV, L, K) if kda else (HV, L)),
    ):
        per_slot = dataclasses.replace(x[name], shape=x[name].shape[1:])
        contracts.shape(per_slot, expected, axes, phrase="per-slot shape must be")
        message = f"`{x[name].name}` must have the pool's {slots} slots, got {x[name].shape[0]}"
        contracts.require(x[name].shape[0] == slots, message)
        contracts.contiguous(x[name], 1)
    contracts.head_groups(x["keys"].shape[1], HV, f"`{x['keys'].name}` is {x['keys'].shape}")
    contracts.dtype(x["log_decays"], ("float32",), ValueError)
    contracts.floats(x, "pool", "deltas", "keys")
    if "cursors" in x:
        contracts.indices(x["cursors"], (slots, HV, 3), "[slots, HV, 3]")


def check_slots(x: Args) -> None:
    contracts.pool(x["pool"])
    if "deltas" in x:
        check_rings(x)
    contracts.indices(x["slots"], (None,), "[rows]")
    if "sources" in x:
        contracts.indices(x["sources"], x["slots"].shape, "[rows]")


def cache_faults(x: Mapping[str, Any], **_: Any) -> None:
    _debug.distinct(x["slots"], x["deltas"])
    L, live = x["deltas"].shape[2], is_live(x["slots"], x["deltas"])
    if "cursors" in x:
        name, count, most = "the cache's cursor", take(x["cursors"], x["slots"])[:, 0, LENGTH], L
    else:
        name, count, most = "`write_pos`", x["write_pos"], L - 1
    message = f"{name} is out of range: {{value}} in row {{row}}, for a ring of {L}"
    _debug.forbid(live & ((count < 0) | (count > most)), message, count)


def _reset(*, slots: jax.Array, **x: jax.Array) -> Results:
    return {k: clear(x[k], slots) for k in ("pool", "cursors", "conv_state") if k in x}


def _copy(*, sources: jax.Array, slots: jax.Array, **x: jax.Array) -> Results:
    return {k: put(v, slots, take(v, sources), is_live(sources, v)) for k, v in x.items()}


FLUSH = Operation(
    "flush",
    check_slots,
    {"mosaic": replay.flush, "xla": ring.flush},
    obstacle=ring_obstacle,
    updates=FIELDS,
    faults=cache_faults,
    invariant_xla=rowwise(ring.flush, FIELDS),
)
# These two also take a plain pool, and a layer's conv state.
RESET = Operation("reset", check_slots, {"xla": _reset}, updates=FIELDS)
COPY = Operation(
    "copy_slots",
    check_slots,
    {"xla": _copy},
    updates=FIELDS,
    faults=lambda x: _debug.distinct(x["slots"], x["pool"], "destinations"),
)


def flush(
    cache: ReplayCache, slots: jax.Array, *, backend: str = "auto", deterministic: bool = False
) -> ReplayCache:
    """Folds the committed records of `slots` into their checkpoints.

    Afterwards `cache.pool[slots]` is their true state. Drafts can still be committed.
    """
    return updated(cache, FLUSH(fields(cache) | {"slots": slots}, backend, deterministic))


def reset(cache: ReplayCache, slots: jax.Array, *, backend: str = "auto") -> ReplayCache:
    """Empties `slots` for new sequences: a zero state and no records."""
    return updated(cache, RESET(fields(cache) | {"slots": slots}, _plain(backend)))


def copy_slots(
    cache: ReplayCache, sources: jax.Array, destinations: jax.Array, *, backend: str = "auto"
) -> ReplayCache:
    """Copies slots with their pending records and drafts, as prefix caching needs.

    All sources are read before any destination is written. A pair with padding on either side
    is skipped.
    """
    x = fields(cache) | {"sources": sources, "slots": destinations}
    return updated(cache, COPY(x, _plain(backend)))


def _plain(backend: str) -> str:
    """Moving whole slots is one XLA scatter under every backend."""
    require_known("this operation", backend, ["triton", *FLUSH.offered])
    return "xla"
