"""Debug mode: reports the faults that only values show."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxgdn._core.signature import Signature
from pallas_kernels.spec import is_live

# Part of jit's cache key, so a function traced with the checks off is traced again.
_enabled = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def debug(enabled: bool = True) -> Iterator[None]:
    """Checks index values in the calls made inside, from JAX or torch, on this thread.

    It finds duplicate live slots, cursors out of range, decreasing `cu_seqlens`, rows longer than
    `max_draft`, bad parents and bad accepted counts. An eager call raises `ValueError` before it
    writes. Under jit the error comes from the running program, as a `jax.errors.JaxRuntimeError`.
    Outside this context the checks are not traced and cost nothing.
    """
    with _enabled(enabled):
        yield


def is_enabled() -> bool:
    return _enabled.value


def report(
    faults: Callable[..., None] | None, signature: Signature, arrays: Sequence[Any], options: Any
) -> None:
    """Runs an operation's value checks, if debug mode is on. They read integer arrays only."""
    if faults is None or not is_enabled():
        return

    def check(values: dict[int, jax.Array]) -> None:
        faults(**signature.unflatten([*(values.get(*x) for x in enumerate(arrays)), *options]))

    integers = [i for i, x in enumerate(arrays) if x is not None and x.dtype == jnp.int32]
    error, _ = checkify.checkify(check)({i: jnp.asarray(arrays[i]) for i in integers})
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(error)):
        jax.debug.callback(checkify.Error.throw, error)
    else:
        error.throw()


def forbid(wrong: jax.Array, message: str, values: jax.Array) -> None:
    """Fails if any row is `wrong`. The message may show the first such {row} and its {value}."""
    if wrong.size:
        row = jnp.argmax(wrong)
        checkify.check(~wrong.any(), message, row=row, value=values[row])


def distinct(slots: jax.Array, pool: Any, name: str = "slots") -> None:
    live = is_live(slots, pool)
    uses = jnp.zeros(pool.shape[0], jnp.int32).at[jnp.where(live, slots, 0)].add(live)
    message = f"`{name}` holds a duplicate live slot: {{value}}, first in row {{row}}"
    forbid(live & (uses[slots] > 1), message, slots)


def packed(cu_seqlens: jax.Array, tokens: int) -> None:
    message = "`cu_seqlens` is decreasing: row {row} has length {value}"
    forbid(jnp.diff(cu_seqlens) < 0, message, jnp.diff(cu_seqlens))
    message = f"`cu_seqlens`[{{row}}] = {{value}} is outside the {tokens} tokens"
    forbid((cu_seqlens < 0) | (cu_seqlens > tokens), message, cu_seqlens)
