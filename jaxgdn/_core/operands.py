"""The forms that a JAX caller's operands may take: lists, any integer type, and refs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgdn._core.signature import Field

INT32_MAX = 2**31 - 1


def as_array(field: Field, x: Any) -> Any:
    """A list becomes an array. One of indices becomes int32, whatever their size."""
    if not isinstance(x, list | tuple):
        return x
    indices = "float32" not in field.operand.dtypes
    if indices and all(type(y) is int or isinstance(y, np.integer) for y in jax.tree.leaves(x)):
        clipped = jax.tree.map(lambda y: min(max(int(y), -INT32_MAX), INT32_MAX), x)
        return np.array(clipped, np.int32)
    return jnp.asarray(x)


def as_kernels_take_it(field: Field, x: Any) -> Any:
    """Integers become int32. They are clipped first, because JAX would let a large one wrap."""
    if x is None or "int32" not in field.operand.dtypes or x.dtype == jnp.int32:
        return x
    if x.dtype != bool and x.dtype.itemsize >= 4:
        x = x.clip(max(jnp.iinfo(x.dtype).min, -1), x.dtype.type(INT32_MAX))
    return x.astype(jnp.int32)


def value_of(x: Any) -> Any:
    return x[...] if isinstance(x, jax.Ref) else x


def through_refs(function: Callable[[Any], Any], arrays: list[Any]) -> tuple[Any, list[Any]]:
    """Calls `function` on values. An operand that is a ref takes its new value, and gives None."""
    outputs, new = function(list(map(value_of, arrays)))
    for i, x in enumerate(arrays):
        if isinstance(x, jax.Ref) and new[i] is not None:
            x[...], new[i] = new[i], None
    return outputs, new
