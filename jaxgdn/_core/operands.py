"""The forms that a JAX caller's operands may take: lists, any integer type, and refs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

INT32_MAX = 2**31 - 1


def as_array(x: Any, *, indices: bool = True) -> Any:
    """A list becomes an array. One of indices becomes int32, whatever their size."""
    if not isinstance(x, list | tuple):
        return x
    if indices and all(type(y) is int or isinstance(y, np.integer) for y in jax.tree.leaves(x)):
        clipped = jax.tree.map(lambda y: min(max(int(y), -INT32_MAX), INT32_MAX), x)
        return np.array(clipped, np.int32)
    return jnp.asarray(x)


def as_int32(x: Any) -> Any:
    """Indices as kernels take them. They are clipped first, or JAX would let a large one wrap."""
    if (x := as_array(x)) is None or x.dtype == jnp.int32:
        return x
    if x.dtype != bool and x.dtype.itemsize >= 4:
        x = x.clip(max(jnp.iinfo(x.dtype).min, -1), x.dtype.type(INT32_MAX))
    return x.astype(jnp.int32)


def value_of(x: Any) -> Any:
    return x[...] if isinstance(x, jax.Ref) else x


def newest(old: Any, new: Any) -> Any:
    """What holds the `new` value of `old`. A ref takes it itself, and None changes nothing."""
    if new is None:
        return old
    if not isinstance(old, jax.Ref):
        return new
    old[...] = new
    return old
