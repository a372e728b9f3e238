"""What differs between JAX releases."""

from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

OLDEST, FIRST_UNKNOWN = (0, 11, 2), (0, 13)

#: A Pallas reference, possibly indexed or transformed. JAX has no public type for both.
Ref = Any
#: A `plgpu.Layout`, plain or parameterised.
Layout = Any


def version_obstacle() -> str | None:
    """Why this JAX cannot build the Mosaic kernels, or None if it can."""
    if OLDEST <= jax.__version_info__ < FIRST_UNKNOWN:
        return None
    return (
        "the Mosaic kernels need JAX 0.11.2 to 0.12.x, on Python 3.12 or newer, and "
        f"this is JAX {jax.__version__}"
    )


def ref_type(*, writes: bool) -> Any:
    """The type of a reference that is passed to inline code.

    JAX 0.12 refuses code that may write a kernel's input; 0.11 cannot be told that it does not.
    """
    options: dict[str, Any] = {"write": writes} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**options)


def has_tile_descriptors() -> bool:
    return hasattr(mgpu.LaunchContext, "_get_tma_desc")


def tile_descriptor(context: Any, matrix: Any, shape: tuple[int, int]) -> Any:
    """For inline code: what the copy engine needs to move a 16-bit matrix's swizzled tiles.

    Mosaic has no public way to get one, so ask `has_tile_descriptors` first.
    """
    return context._get_tma_desc(matrix, (), None, shape, 2 * shape[1], None)


def store(ref: Ref, value: jax.Array) -> None:
    """Stores `value` in `ref`'s dtype, whatever the access pattern.

    JAX 0.12 refuses a plain store that it cannot prove efficient; 0.11 has no `plgpu.store`.
    """
    value = value.astype(ref.dtype)
    if value.ndim and hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
