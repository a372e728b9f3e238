"""Debug mode: brings a call's indices to the host, and reports the faults that only values show."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jaxgdn._core.signature import Signature
from pallas_kernels.spec import Saves

# Part of jit's cache key, so a function traced with the checks off is traced again.
_enabled = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def debug(enabled: bool = True) -> Iterator[None]:
    """Checks index values in the calls made inside, from JAX or torch, on this thread.

    It finds duplicate live slots, cursors out of range, decreasing `cu_seqlens`, rows longer than
    `max_draft`, bad parents, commits of what was not verified, and saves that are outside their
    sequence or go to a slot in use. An eager call raises `ValueError` before it writes. Under jit
    the error comes from the running program, as a `jax.errors.JaxRuntimeError`. Outside this
    context the checks are not traced and cost nothing.
    """
    with _enabled(enabled):
        yield


def is_enabled() -> bool:
    return _enabled.value


def report(
    check: Callable[..., None] | None,
    signature: Signature,
    arrays: Sequence[Any],
    options: Sequence[Any],
    to_host: Callable[[Any], np.ndarray] = np.asarray,
) -> jax.Array | None:
    """In debug mode, runs the checks that all operations share, and then `check`.

    That gets `live` [rows], and the arguments by name in NumPy. A state has only the call's rows,
    and of a ring or a pool only the first head. Other floats are None. Under a trace the result
    is an array that is ready once the checks have run.
    """
    if check is None or not is_enabled():
        return None
    given = list(zip(signature.operands, arrays, strict=True))
    name, slots = next((f.name, x) for f, x in given if f.name in ("slots", "destinations"))
    size = next(x.shape[0] for field, x in given if field.first_axis in ("slots", "copies"))
    tokens = next((x.shape[0] for field, x in given if field.first_axis == "tokens"), 0)

    def wanted(field: Any, x: Any) -> Any:
        if x is None or field.first_axis != "slots":
            return x if "int32" in field.operand.dtypes else None
        rows = (jnp.asarray(x) if isinstance(slots, jax.Array) else x)[slots.clip(0, size - 1)]
        return rows[:, :1] if x.ndim == 4 else rows

    def run(values: list[Any]) -> np.ndarray:
        arguments = signature.unflatten([*jax.tree.map(to_host, values), *options])
        live = (arguments[name] >= 0) & (arguments[name] < size)
        if arguments.get("inplace_update", True):  # Rows that only read a slot may share it.
            _distinct(name, arguments[name], live)
        if "cu_seqlens" in arguments:
            _packed(arguments["cu_seqlens"], tokens)
        if arguments.get("saves"):
            _saved(arguments["saves"], arguments["slots"], arguments["cu_seqlens"], live, size)
        check(live=live, **arguments)
        return np.zeros((), np.int32)

    values = [wanted(field, x) for field, x in given]
    if any(isinstance(x, jax.core.Tracer) for x in values):
        done = jax.ShapeDtypeStruct((), np.int32)
        return io_callback(run, done, jax.lax.stop_gradient(values))
    run(values)
    return None


def forbid(wrong: np.ndarray, message: str, values: np.ndarray) -> None:
    """Fails if any row is `wrong`. The message may show the first such {row} and its {value}."""
    for row in np.flatnonzero(wrong)[:1]:
        raise ValueError(message.format(row=row, value=values[row].tolist()))


def no_more_checks(**_: Any) -> None:
    """For an operation that needs only the shared ones."""


def _distinct(name: str, slots: np.ndarray, live: np.ndarray) -> None:
    _, inverse, uses = np.unique(slots, return_inverse=True, return_counts=True)
    message = f"`{name}` holds a duplicate live slot: {{value}}, first in row {{row}}"
    forbid(live & (uses[inverse] > 1), message, slots)


def _packed(cu_seqlens: np.ndarray, tokens: int) -> None:
    message = "`cu_seqlens` is decreasing: row {row} has length {value}"
    forbid(np.diff(cu_seqlens) < 0, message, np.diff(cu_seqlens))
    message = f"`cu_seqlens`[{{row}}] = {{value}} is outside the {tokens} tokens"
    forbid((cu_seqlens < 0) | (cu_seqlens > tokens), message, cu_seqlens)


def _saved(
    saves: Saves, slots: np.ndarray, cu_seqlens: np.ndarray, live: np.ndarray, size: int
) -> None:
    (at, destinations), lengths = saves, np.diff(cu_seqlens)
    saving = live & (destinations >= 0) & (destinations < size)
    message = "`save_at` is outside its sequence: in row {row}, [position, length] = {value}"
    forbid(saving & ((at < 0) | (at > lengths)), message, np.stack([at, lengths], axis=1))
    message = "`save_slots` holds {value} in row {row}, which is also a live slot in `slots`"
    forbid(saving & np.isin(destinations, slots), message, destinations)
    _distinct("save_slots", np.where(saving, destinations, -1), saving)
