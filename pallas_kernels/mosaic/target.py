"""What the kernel that is being traced is for: which device, and one size of call or all.

A JAX program has one size. A torch caller gets kernels that serve every size, so their entry
point runs twice: for each new size it is only sketched, which takes no tracing, and once it is
traced with sizes that no call reaches. It must therefore pass all that depends on a call's size
to its kernels as `Live`, or else through `fixed`. The sizes of its pools go to every kernel, which
uses them through `is_live`.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax

from pallas_kernels.spec import Array, Device

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Live:
    """A size, which a kernel sees as a Python int or else as an int32 that each launch passes."""

    value: int


class Launch(NamedTuple):
    #: The number of blocks, each live value, and then the lengths of the pools.
    words: list[int]
    outputs: list[jax.ShapeDtypeStruct]


@dataclasses.dataclass
class Sketch:
    """The `fixed` values and the launches of one call, in order."""

    choices: list[Any] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)


class Target(NamedTuple):
    device: Device
    #: Pallas's interpreter cannot run inline PTX.
    interpret: bool = False
    #: For kernels that serve every size: the sketch to fill in, or the choices of one to follow.
    sizes: Sketch | Iterator[Any] | None = None
    #: For those kernels, the length of each kind of pool. In a trace no two are the same.
    pools: tuple[int, ...] = ()
    #: Within such a kernel, the true length for each of those.
    lengths: Mapping[int, jax.Array] = {}


_current: contextvars.ContextVar[Target] = contextvars.ContextVar("target")
current = _current.get


@contextlib.contextmanager
def building(target: Target) -> Iterator[None]:
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)


def interpreting() -> bool:
    return current().interpret


def has(feature: str) -> bool:
    """Whether the kernel may use one of `spec.FEATURES`."""
    return current().device.has(feature)


def is_live(slot: jax.Array, pool: Array) -> jax.Array:
    return (slot >= 0) & (slot < current().lengths.get(pool.shape[0], pool.shape[0]))


def fixed(value: T) -> T:
    """A choice that depends on a call's size, and is compiled in. Each value costs a compile."""
    sizes = current().sizes
    if isinstance(sizes, Sketch):
        sizes.choices.append(value)
    return next(sizes) if isinstance(sizes, Iterator) else value


def rounded(count: int, multiple: int) -> int:
    """`fixed`, for a count that may be rounded up to a `multiple` to save compiles."""
    return count if current().sizes is None else fixed(-(-count // multiple) * multiple)
