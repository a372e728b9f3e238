"""What differs between JAX releases."""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

OLDEST, FIRST_UNKNOWN = (0, 11, 2), (0, 13)

#: A Pallas reference, possibly indexed or transformed. JAX has no public type for both.
Ref = Any
#: A `plgpu.Layout`, plain or parameterised.
Layout = Any

_capability = contextvars.ContextVar[Any]("capability", default=None)


def version_obstacle() -> str | None:
    """Why this JAX cannot build the Mosaic kernels, or None if it can."""
    if OLDEST <= jax.__version_info__ < FIRST_UNKNOWN:
        return None
    return (
        "the Mosaic kernels need JAX 0.11.2 to 0.12.x, on Python 3.12 or newer, and "
        f"this is JAX {jax.__version__}"
    )


@contextlib.contextmanager
def lowering_for(capability: tuple[int, int] | None) -> Iterator[None]:
    """Has Mosaic choose its own instructions for this GPU, on this thread.

    It would ask JAX's default device, and take a Hopper where that is no GPU.
    """
    _let_us_name_the_gpu()
    token = _capability.set(capability)
    try:
        yield
    finally:
        _capability.reset(token)


@functools.cache
def _let_us_name_the_gpu() -> None:
    utils: Any = importlib.import_module("jax.experimental.mosaic.gpu.utils")
    infer = utils._infer_arch
    utils._infer_arch = lambda: _capability.get() or infer()


def ref_type(*, writes: bool) -> Any:
    """The type of a reference that is passed to inline code.

    JAX 0.12 refuses code that may write a kernel's input; 0.11 cannot be told that it does not.
    """
    options: dict[str, Any] = {"write": writes} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**options)


def store(ref: Ref, value: jax.Array) -> None:
    """Stores `value` in `ref`'s dtype, whatever the access pattern.

    JAX 0.12 refuses a plain store that it cannot prove efficient; 0.11 has no `plgpu.store`.
    """
    value = value.astype(ref.dtype)
    if value.ndim and hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
