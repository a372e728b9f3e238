"""The rules that arguments must meet, for the JAX and torch front ends."""

import dataclasses
import inspect
import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import chex
import jax

from jaxgdn._core.signature import Field
from pallas_kernels.spec import INDICES, Compressed, Heads, Rule, Saves, state_shape


@dataclasses.dataclass(frozen=True)
class Arg:
    """What the rules can see of an array, under the name that the caller knows it by."""

    name: str
    shape: tuple[int, ...]
    dtype_name: str
    #: In elements. None for a JAX array, which is always dense.
    strides: tuple[int, ...] | None = None
    device: Any = None
    #: A tensor's bytes past the boundary that kernels assume.
    offset: int = 0

    @classmethod
    def of(cls, name: str, array: Any) -> "Arg":
        """Describes a JAX or NumPy array."""
        if not hasattr(getattr(array, "dtype", None), "name"):
            needs = f"`{name}` must be a JAX or NumPy array, got {type(array).__name__}"
            raise TypeError(f"{needs}; torch tensors go to jaxgdn.torch")
        return cls(name, tuple(array.shape), array.dtype.name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return jax.numpy.dtype(self.dtype_name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Result(NamedTuple):
    """The type of an operation's output."""

    shape: tuple[int, ...]
    dtype_name: str


def _holds(assertion: Callable[..., None], *args: Any) -> bool:
    try:
        # These rules keep kernels inside their buffers, so `chex.disable_asserts` must not apply.
        inspect.unwrap(assertion)(*args)
    except AssertionError:
        return False
    return True


def _assert(
    assertion: Callable[..., None], *args: Any, message: str, error: type[Exception] = ValueError
) -> None:
    require(_holds(assertion, *args), message, error)


def require(condition: Any, message: str, error: type[Exception] = ValueError) -> None:
    """For a rule that is about no shape, dtype or stride. Those are chex's assertions."""
    if not condition:
        raise error(message)


def rank(x: Arg, ranks: int | set[int], needs: str) -> None:
    if not _holds(chex.assert_rank, x, ranks):  # torch.compile cannot print sizes that vary.
        raise ValueError(f"`{x.name}` must be {needs}, got shape {x.shape}")


def shape(
    x: Arg,
    expected: Sequence[int | None],
    axes: str = "",
    *,
    phrase: str = "must have shape",
    hint: str = "",
) -> None:
    """`axes` names the axes for the message. None in `expected` stands for any size."""
    if not _holds(chex.assert_shape, x, tuple(expected)):
        sizes = f"{axes} = " * bool(axes) + str(tuple(expected)).replace("None", "any")
        raise ValueError(f"`{x.name}` {phrase} {sizes}, got {x.shape}{hint}")


def dtype(x: Arg, allowed: Sequence[str], error: type[Exception] = TypeError) -> None:
    if x.dtype_name in allowed:  # torch.compile cannot follow chex's comparison.
        return
    names = ", ".join(allowed).replace(", ".join(INDICES), "integers")
    needs = f"`{x.name}` must be {' or '.join(names.rsplit(', ', 1))}, got {x.dtype_name}"
    message = f"{needs}; cast it with {cast(x, allowed[-1])}"
    _assert(chex.assert_equal, x.dtype_name, allowed[-1], message=message, error=error)


def cast(x: Arg, to: str) -> str:
    """The call that casts `x`, in its own library."""
    return f".astype(jnp.{to})" if x.strides is None else f".to(torch.{to})"


def _strides(x: Arg, first_axis: int) -> tuple[list[int], list[int]]:
    """Those from `first_axis` on, and those of a dense array. Axes of size 1 may have any."""
    strides, axes = x.strides or (), range(x.ndim)[first_axis:] if x.strides and x.size else ()
    long = [i for i in axes if x.shape[i] != 1]
    return [strides[i] for i in long], [math.prod(x.shape[i + 1 :]) for i in long]


def is_contiguous(x: Arg, first_axis: int = 0) -> bool:
    return operator.eq(*_strides(x, first_axis))


def contiguous(x: Arg, first_axis: int = 0) -> None:
    where = {0: "", -1: " in the last dim", 1: " within each slot"}[first_axis]
    message = f"`{x.name}` must be contiguous{where}, got strides {x.strides} for shape {x.shape}"
    _assert(chex.assert_equal, *_strides(x, first_axis), message=message)


def same_device(args: Iterable[Arg | None]) -> None:
    first, *rest = filter(None, args)
    for other in rest:
        message = (
            f"`{other.name}` is on {other.device} and `{first.name}` on {first.device}. "
            "All tensors must be on the same device"
        )
        _assert(chex.assert_equal, other.device, first.device, message=message)


def count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    require(integral, f"`{name}` must be a Python int, got {value!r}", TypeError)
    require(value >= least, f"`{name}` must be at least {least}, got {value}")
    require(value <= most, f"`{name}` must be at most {most}, got {value}")
    return int(value)


def number(name: str, value: Any) -> float:
    message = f"`{name}` must be a Python number, got {type(value).__name__}"
    require(isinstance(value, numbers.Real), message, TypeError)
    require(math.isfinite(value), f"`{name}` must be finite, got {value}")
    return float(value)


def option(field: Field, value: Any) -> Any:
    """An option is compiled into the kernel, so it cannot be an array or a tracer."""
    if value is None and field.optional:
        return None
    if field.kind is float:
        return number(field.name, value)
    return count(field.name, value) if field.kind is int else field.kind(value)


def declared(fields: Sequence[Field], args: Sequence[Arg | None]) -> None:
    """Operands have the axes and dtypes of their declarations. The pool sets its sizes first."""
    sizes: dict[str, Any] = {}
    for field, given in sorted(zip(fields, args, strict=True), key=lambda x: x[0].role != "states"):
        if given is None:
            continue
        x = as_states(given, "int8" in field.operand.dtypes) if field.role == "states" else given
        axes, by_slot = field.operand.axes.split(), field.first_axis == "slots"
        if axes[-1].endswith("?") and not sizes.setdefault(axes[-1], x.ndim >= len(axes)):
            axes.pop()
        terms = [re.findall(r"(\w+)([+-]1)?", axis)[0] for axis in axes]
        expected = [
            int(name) if name.isdigit() else sizes[name] + int(more or 0) if name in sizes else None
            for name, more in terms
        ]
        names = f"[{', '.join(axes)}]".replace("?", "")
        if not field.operand.hint and all(size is None for size in expected) and len(axes) > 1:
            rank(x, len(axes), f"a {len(axes)}D tensor {names}")
        if field.operand.wider and x.ndim == len(axes) and x.shape[-1] > (expected[-1] or 0):
            expected[-1] = None
        shape(x, expected, names, hint=field.operand.hint)
        for (name, more), size in zip(terms, x.shape, strict=True):
            sizes.setdefault(name, size - int(more or 0))
        if field.operand.dtypes:
            dtype(x, field.operand.dtypes)
        if by_slot:
            state(given, dense=field.operand.memory == "vectors")


def as_states(x: Arg, compressible: bool) -> Arg:
    """A pool with the shape of the states that it holds."""
    if x.dtype_name != "int8":
        return x
    needs = f"`{x.name}` is int8, as an 8-bit cache's checkpoints are, and those are not states"
    require(compressible, f"{needs}: pass the whole ReplayCache, or use read_states", TypeError)
    if x.ndim != 4 or not x.size:
        return x
    *_, V, K = states = state_shape(x)
    message = f"`{x.name}` is int8, but no 8-bit cache has a pool of shape {x.shape}"
    require(V > 0 and Compressed(V, K).height == x.shape[2], message)
    return dataclasses.replace(x, shape=states)


def state(x: Arg, dense: bool = True) -> None:
    require(x.size, f"`{x.name}` must have no empty axis, got shape {x.shape}")
    if dense:
        contiguous(x, -1)
        contiguous(x, 1)


def pool(x: Arg, needs: str = "a 4D tensor") -> None:
    rank(x, 4, f"{needs} [slots, HV, V, K]")
    state(x)


def packed_heads(qkv: Arg, states: Arg) -> Heads:
    """The heads that a pool and the width of a packed token imply."""
    (_, HV, V, K), width = state_shape(states), qkv.shape[-1]
    qk = width - HV * V
    sizes = f"`{states.name}` is [slots, HV, V, K] = {state_shape(states)}"
    needs = f"{width}: it must be 2 H K + HV V, and {sizes}"
    require(qk > 0 and qk % 2 == 0, f"Invalid packed `{qkv.name}` last dim {needs}")
    message = f"Invalid packed Q size {qk // 2}. Invalid packed `{qkv.name}` last dim {needs}"
    _assert(chex.assert_is_divisible, qk // 2, K, message=message)
    H = qk // (2 * K)
    head_groups(H, HV, f"`{qkv.name}` has H = {H} key heads")
    return Heads(H, HV, K, V)


def head_groups(H: int, HV: int, source: str) -> None:
    message = f"Invalid head config: {source}, which must divide the HV = {HV} value heads"
    require(H > 0, message)
    _assert(chex.assert_is_divisible, HV, H, message=message)


def rule(given: Rule) -> None:
    message = f"`lower_bound` bounds a log decay, so it is <= 0; got {given.lower_bound}"
    require((given.lower_bound or 0) <= 0, message)
    needs = "`beta_scale` must be above 0 and at most 2, past which the state diverges"
    require(0 < given.beta_scale <= 2, f"{needs}; got {given.beta_scale}")


def saves(given: Saves | None) -> None:
    if given:
        missing = "save_slots" if given.save_at else "save_at"
        message = f"`save_at` and `save_slots` must be given together, and `{missing}` is None"
        require(all(given), message)
