"""Runs the checks of index values: those on the host always, and in debug mode all of them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jaxgdn._core.meshes import replicated
from jaxgdn._core.operands import value_of
from jaxgdn._core.signature import Signature

# Part of jit's cache key, so a function traced with the checks off is traced again.
_enabled = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def debug(enabled: bool = True) -> Iterator[None]:
    """Checks index values on the device too, in the calls that this thread makes inside.

    Lists, NumPy arrays and CPU tensors are always checked, for duplicate live slots, unsound
    `cu_seqlens`, rows longer than `max_draft`, bad parents, commits of what was not verified, and
    saves that are outside their sequence or go to a slot in use. An eager call raises `ValueError`
    before it writes. Under jit the error comes from the running program, as a
    `jax.errors.JaxRuntimeError`.
    """
    with _enabled(enabled):
        yield


def is_enabled() -> bool:
    return _enabled.value


class Check:
    """A function whose parameters name what it needs of a call. It runs if the call has all that.

    Those may be options, and operands in NumPy. A state has only the call's rows, and of a ring
    only the first head. `live` marks the rows that are no padding, and `sizes` has the declared
    axes. With `waits`, an eager call whose indices are on the host also fetches the states.
    """

    def __init__(self, function: Callable[..., None], waits: bool = False) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.function, self.waits, self.names = function, waits, [x.name for x in parameters]
        self.needs = [x.name for x in parameters if x.default is x.empty]


waiting_check = functools.partial(Check, waits=True)


class Library(NamedTuple):
    """How to read a front end's arrays."""

    is_on_host: Callable[[Any], bool]
    #: Whether it has values that could be waited for.
    is_concrete: Callable[[Any], bool]
    whole: Callable[[Any], Any]
    to_host: Callable[[Any], np.ndarray]


JAX = Library(
    is_on_host=lambda x: isinstance(x, np.ndarray),
    is_concrete=lambda x: not isinstance(x, jax.core.Tracer) and x.sharding.is_fully_addressable,
    whole=lambda x: x if isinstance(x, np.ndarray) else replicated(value_of(x)),
    to_host=np.asarray,
)


def report(
    checks: Sequence[Check],
    signature: Signature,
    arrays: Sequence[Any],
    options: Sequence[Any],
    library: Library = JAX,
) -> jax.Array | None:
    """Runs the checks that can run. If that is under a trace, returns an array that awaits them."""
    if not checks or not (is_enabled() or any(map(library.is_on_host, arrays))):
        return None
    given = {f: x for f, x in zip(signature.operands, arrays, strict=True) if x is not None}
    operands = {field.name: x for field, x in given.items()}
    states = {field.name for field in given if field.is_pool}
    sizes = {
        axis: size
        for field, x in given.items()
        for axis, size in zip(field.operand.axes.split(), x.shape, strict=False)
    }
    known = dict(zip((x.name for x in signature.fields[len(arrays) :]), options, strict=True))
    known["sizes"] = sizes | known
    rows = next((field.name for field in given if field.role == "slots"), "")

    def reads(check: Check) -> set[str]:
        by_row = "live" in check.needs or not states.isdisjoint(check.needs)
        return {*check.needs, *[rows] * by_row} - {"live", *known}

    def is_at_hand(name: str, check: Check) -> bool:
        if (x := operands.get(name)) is None:
            return False
        fetches = check.waits and name in states
        return is_enabled() or library.is_on_host(x) or (fetches and library.is_concrete(x))

    chosen = [check for check in checks if all(is_at_hand(x, check) for x in reads(check))]
    values = {name: library.whole(operands[name]) for name in set().union(*map(reads, chosen))}

    def run(values: Mapping[str, Any]) -> np.ndarray:
        found = known | {name: library.to_host(x) for name, x in values.items()}
        if rows in found and "slots" in sizes:
            found["live"] = (found[rows] >= 0) & (found[rows] < sizes["slots"])
        for check in chosen:
            check.function(**{name: found[name] for name in check.names if name in found})
        return np.zeros((), np.int32)

    is_traced = any(isinstance(x, jax.core.Tracer) for x in values.values())
    with contextlib.nullcontext() if is_traced else jax.core.eval_context():
        for name in states.intersection(values):
            values[name] = _rows_of(values[name], values[rows])
        if not is_traced:
            run(values)
            return None
    return io_callback(run, jax.ShapeDtypeStruct((), np.int32), jax.lax.stop_gradient(values))


def _rows_of(state: Any, slots: Any) -> Any:
    state = jnp.asarray(state) if isinstance(slots, jax.Array) else state
    rows = state[slots.clip(0, len(state) - 1)]
    return rows[:, :1] if rows.ndim == 4 else rows
