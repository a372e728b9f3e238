"""The rules that arguments must meet, each one chex assertion, for the JAX and torch front ends."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import chex
import jax

from pallas_kernels.model import Heads, Rule

FLOATS = ("bfloat16", "float16", "float32")


@dataclasses.dataclass(frozen=True)
class Arg:
    """What the rules can see of an array, under the name that the caller knows it by."""

    name: str
    shape: tuple[int, ...]
    dtype_name: str
    #: In elements. None for a JAX array, which is always dense.
    strides: tuple[int, ...] | None = None
    device: str | None = None

    @classmethod
    def of(cls, name: str, array: Any) -> "Arg":
        """Describes a JAX or NumPy array."""
        if not hasattr(getattr(array, "dtype", None), "name"):
            needs = f"`{name}` must be a JAX or NumPy array, got {type(array).__name__}"
            require(False, f"{needs}; torch tensors go to jaxgdn.torch", TypeError)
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


Args = Mapping[str, Arg]


def _assert(
    assertion: Callable[..., None], *args: Any, message: str, error: type[Exception] = ValueError
) -> None:
    assertion(*args, custom_message=message, include_default_message=False, exception_type=error)


def require(condition: Any, message: str, error: type[Exception] = ValueError) -> None:
    _assert(chex.assert_equal, bool(condition), True, message=message, error=error)


def rank(x: Arg, ranks: int | set[int], needs: str) -> None:
    _assert(chex.assert_rank, x, ranks, message=f"`{x.name}` must be {needs}, got shape {x.shape}")


def shape(
    x: Arg,
    expected: Sequence[int | None],
    axes: str = "",
    *,
    phrase: str = "must have shape",
    error: type[Exception] = ValueError,
) -> None:
    """`axes` names the axes for the message. None in `expected` stands for any size."""
    sizes = str(tuple(expected)).replace("None", "any")
    message = f"`{x.name}` {phrase} {f'{axes} = ' if axes else ''}{sizes}, got {x.shape}"
    _assert(chex.assert_shape, x, tuple(expected), message=message, error=error)


def dtype(x: Arg, allowed: Sequence[str], error: type[Exception] = TypeError) -> None:
    names = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
    message = f"`{x.name}` must be {names}, got {x.dtype_name}; cast it with {cast(x, allowed[-1])}"
    require(x.dtype_name in allowed, message, error)


def cast(x: Arg, to: str) -> str:
    """The call that casts `x`, in its own library."""
    return f".astype(jnp.{to})" if x.strides is None else f".to(torch.{to})"


def floats(x: Args, *names: str) -> None:
    """Those of `names` that were given are floating point."""
    for name in names:
        if name in x:
            dtype(x[name], FLOATS)


def indices(x: Arg, expected: Sequence[int | None], axes: str) -> None:
    shape(x, expected, axes)
    dtype(x, ("int32",))


def contiguous(x: Arg, first_axis: int = 0) -> None:
    """The axes from `first_axis` on are dense. Axes of size 1 may have any stride."""
    if x.strides is None or not x.size:
        return
    axes = [axis for axis in range(x.ndim)[first_axis:] if x.shape[axis] > 1]
    where = {0: "", -1: " in the last dim", 1: " within each slot"}[first_axis]
    message = f"`{x.name}` must be contiguous{where}, got strides {x.strides} for shape {x.shape}"
    dense = [math.prod(x.shape[axis + 1 :]) for axis in axes]
    _assert(chex.assert_equal, [x.strides[axis] for axis in axes], dense, message=message)


def same_device(x: Args) -> None:
    first, *rest = x.values()
    for other in rest:
        message = (
            f"All tensors must be on the same device: `{first.name}` is on {first.device} "
            f"and `{other.name}` on {other.device}"
        )
        _assert(chex.assert_equal, other.device, first.device, message=message)


def count(name: str, value: Any, least: int = 1) -> None:
    integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    require(integral, f"`{name}` must be a Python int, got {value!r}", TypeError)
    require(value >= least, f"`{name}` must be at least {least}, got {value}")


def number(name: str, value: Any) -> float:
    """An option that is compiled into the kernel, so it cannot be an array or a tracer."""
    message = f"`{name}` must be a Python number, got {type(value).__name__}"
    require(isinstance(value, numbers.Real), message, TypeError)
    require(math.isfinite(value), f"`{name}` must be finite, got {value}")
    return float(value)


def rule(scale: float | None, l2norm: bool, lower_bound: float | None) -> Rule:
    scale = None if scale is None else number("scale", scale)
    if lower_bound is not None:
        lower_bound = number("lower_bound", lower_bound)
        message = f"`lower_bound` bounds a log decay, so it is <= 0; got {lower_bound}"
        require(lower_bound <= 0, message)
    return Rule(scale, bool(l2norm), lower_bound)


def pool(x: Arg, needs: str = "a 4D tensor") -> None:
    rank(x, 4, f"{needs} [slots, HV, V, K]")
    require(x.size, f"`{x.name}` must have no empty axis, got shape {x.shape}")
    contiguous(x, -1)
    contiguous(x, 1)


def packed_heads(qkv: Arg, states: Arg) -> Heads:
    """The heads that a pool and the width of a packed token imply."""
    (_, HV, V, K), width = states.shape, qkv.shape[-1]
    qk = width - HV * V
    sizes = f"`{states.name}` is [slots, HV, V, K] = {states.shape}"
    needs = f"{width}: it must be 2 H K + HV V, and {sizes}"
    require(qk > 0 and qk % 2 == 0, f"Invalid packed `{qkv.name}` last dim {needs}")
    message = f"Invalid packed Q size {qk // 2}. Invalid packed `{qkv.name}` last dim {needs}"
    _assert(chex.assert_is_divisible, qk // 2, K, message=message)
    heads = Heads.of(qkv, states)
    head_groups(heads.H, HV, f"`{qkv.name}` has H = {heads.H} key heads")
    return heads


def head_groups(H: int, HV: int, source: str) -> None:
    message = f"Invalid head config: {source}, which must divide the HV = {HV} value heads"
    _assert(chex.assert_is_divisible, HV, H, message=message)


def tokens(x: Args) -> Heads:
    """The arguments that every recurrent operation starts with."""
    rank(x["qkv"], 2, "a 2D tensor [tokens, 2 H K + HV V]")
    rank(x["a"], {2, 3}, "[tokens, HV] for GDN or [tokens, HV, K] for KDA")
    pool(x["pool"])
    heads, rows = packed_heads(x["qkv"], x["pool"]), x["qkv"].shape[0]
    channel, axis = ((heads.K,), ", K") if x["a"].ndim == 3 else ((), "")
    shape(x["a"], (rows, heads.HV, *channel), f"[tokens, HV{axis}]")
    shape(x["b"], (rows, heads.HV), "[tokens, HV]")
    shape(x["A_log"], (heads.HV,), "[HV]")
    shape(x["dt_bias"], (heads.HV, *channel), f"[HV{axis}]")
    floats(x, "qkv", "a", "b", "A_log", "dt_bias", "pool")
    return heads


def sequences(x: Args) -> int:
    """The `slots` and `cu_seqlens` of packed sequences. Returns how many there are."""
    indices(x["slots"], (None,), "[sequences]")
    (rows,) = x["slots"].shape
    indices(x["cu_seqlens"], (rows + 1,), "[sequences + 1]")
    return rows


def flags(x: Args, name: str, rows: int) -> None:
    """One truth value for each row, if given."""
    if name in x:
        shape(x[name], (rows,), "[rows]")
        dtype(x[name], ("bool", "int32"))
