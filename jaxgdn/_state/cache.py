"""The replay cache: the one place that knows how it is made up."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._state.compressed import compress_rows
from jaxgdn._state.serialization import Format
from pallas_kernels.spec import FLOATS, Array, Compressed, Ring


@dataclasses.dataclass(frozen=True)
class Cache:
    """States held as a checkpoint and a ring of the records written since.

    The operations advance the cursors. `pool[slot]` is a slot's true state only after `flush`, and
    in an 8-bit cache never. `read_states` always gives it.

    Attributes:
      pool: [slots, HV, V, K], the checkpoints. An 8-bit cache has their bytes, in a few more rows.
      deltas: [slots, HV, L, V].
      keys: [slots, H, L, K].
      log_decays: float32 [slots, HV, L] for GDN, [slots, HV, L, K] for KDA.
      cursors: int32 [slots, HV, 3]: committed records, drafts that await `commit`, and where
        those lie and branch. Each head has a copy, so that no two blocks of a kernel share one.
    """

    pool: Array
    deltas: Array
    keys: Array
    log_decays: Array
    cursors: Array

    @property
    def ring_length(self) -> int:
        return self.deltas.shape[2]


AnyCache = TypeVar("AnyCache", bound=Cache)


@jax.tree_util.register_dataclass
class ReplayCache(Cache):
    __doc__ = f"A pytree. {Cache.__doc__}"

    @classmethod
    def create(
        cls,
        pool: jax.Array,
        *,
        num_key_heads: int,
        ring_length: int = 16,
        ring_dtype: DTypeLike | None = None,
        kda: bool = False,
        checkpoint_dtype: DTypeLike | None = None,
    ) -> "ReplayCache":
        """Gives `pool` empty rings, in its own dtype unless `ring_dtype` is given.

        With `checkpoint_dtype="int8"` the cache holds an 8-bit copy of `pool` and not `pool`
        itself, and its rings are 16-bit by default.
        """
        name = None if ring_dtype is None else jnp.dtype(ring_dtype).name
        compressed = wants_int8(checkpoint_dtype)
        rings = ring_types(Arg.of("pool", pool), num_key_heads, ring_length, name, kda, compressed)
        pool = compress_rows(pool) if compressed else jnp.asarray(pool)
        return cls(pool, *(jnp.zeros_like(pool, dtype, shape) for shape, dtype in rings))


Format(ReplayCache, "jaxgdn.ReplayCache").register()


def wants_int8(checkpoint_dtype: Any) -> bool:
    """Takes JAX's, NumPy's and torch's ways to name it."""
    name = getattr(checkpoint_dtype, "__name__", str(checkpoint_dtype)).removeprefix("torch.")
    message = f'`checkpoint_dtype` must be "int8", or None for plain states; got {name}'
    contracts.require(checkpoint_dtype is None or name == "int8", message)
    return checkpoint_dtype is not None


def compressed_type(states: Arg) -> Result:
    """That of the pool of an 8-bit cache."""
    slots, HV, V, K = states.shape
    return Result((slots, HV, Compressed(V, K).height, K), "int8")


def ring_types(
    pool: Arg, H: int, L: int, dtype: str | None, kda: bool, compressed: bool = False
) -> Ring:
    """The types of a new ring for the states in `pool`.

    Behind 8 bits a delta needs the range of bfloat16. A key does not, and float16 is more exact.
    """
    contracts.as_states(pool, compressible=False)
    contracts.pool(pool)
    contracts.dtype(pool, FLOATS)
    contracts.count("num_key_heads", H)
    contracts.count("ring_length", L)
    slots, HV, V, K = pool.shape
    defaults = ("bfloat16", "float16") if compressed else (pool.dtype_name,) * 2
    dtype, key_dtype = (dtype or default for default in defaults)
    contracts.head_groups(H, HV, f"`num_key_heads` is {H}")
    message = f"`ring_dtype` must be one of {FLOATS}, got {dtype}"
    contracts.require(dtype in FLOATS, message, TypeError)
    return Ring(
        deltas=Result((slots, HV, L, V), dtype),
        keys=Result((slots, H, L, K), key_dtype),
        log_decays=Result((slots, HV, L, K) if kda else (slots, HV, L), "float32"),
        cursors=Result((slots, HV, 3), "int32"),
    )


def parts(cache: Any, kind: Any = ReplayCache) -> tuple[Array, Ring]:
    """A cache's checkpoints and its ring. `kind` is the front end's class."""
    if not isinstance(cache, kind):
        given = type(cache).__name__
        raise TypeError(f"`cache` must be a ReplayCache from ReplayCache.create, got {given}")
    return cache.pool, Ring(cache.deltas, cache.keys, cache.log_decays, cache.cursors)


def split(state: Any, kind: Any = ReplayCache) -> tuple[Array, Ring | None]:
    """`parts`, for what may also be a plain pool."""
    return parts(state, kind) if isinstance(state, kind) else (state, None)


def join(pool: Array, ring: Ring | None) -> Any:
    """The reverse of `split`."""
    return ReplayCache(pool, *ring) if ring else pool
