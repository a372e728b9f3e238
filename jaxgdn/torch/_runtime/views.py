"""Describes a tensor's memory to a Mosaic kernel, so that a view needs no copy."""

import dataclasses
import math
from typing import Any

import jax

from jaxgdn._core.contracts import Arg
from jaxgdn._core.signature import Field
from jaxgdn.torch._runtime.plan import BOUNDARY
from pallas_kernels.mosaic.views import View
from pallas_kernels.spec import FLOATS

VECTOR_BYTES = 16
#: Kernels are compiled for this many tokens or rows, and each launch says how many there are.
CAPACITY = 2**28


def as_it_lies(field: Field, arg: Arg) -> View | None:
    """How a kernel can take a tensor without a copy, or None if it cannot."""
    memory, strides, itemsize = field.operand.memory, arg.strides or (), arg.dtype.itemsize
    if field.operand.axes.endswith("K?") and arg.ndim == len(field.operand.axes.split()):
        memory = "vectors"  # KDA's gates, which are as wide as its keys.
    order = list(range(arg.ndim))
    if memory == "any order" and min(arg.shape[1:]) > 1:
        order[1:] = sorted(order[1:], key=strides.__getitem__, reverse=True)
    stored = tuple(arg.shape[axis] for axis in order)
    stride, offset, width = strides[0], arg.offset // itemsize, math.prod(stored[1:])
    vector = math.gcd(stored[-1], VECTOR_BYTES // itemsize) if memory == "vectors" else 1
    indices = field.varies and arg.dtype_name == "int32"
    if stride < width or stride % vector or (indices and stride != width):
        stride = width if stored[0] == 1 else 0
    inner = [i for i in range(1, arg.ndim) if stored[i] > 1]
    dense = all(strides[order[i]] == math.prod(stored[i + 1 :]) for i in inner)
    if not (stride and dense and arg.dtype_name in (*FLOATS, "int32")) or offset % vector:
        return None
    axes = tuple(map(order.index, range(arg.ndim)))
    # Slices have dozens of offsets, which must not each cost a compile. Passing the offset costs a
    # small batch 4%, so dense floats on the boundary have a kernel of their own. Indices are few,
    # and are copied.
    if indices and offset:
        return None
    floats = field.varies and memory != "vectors" and (offset > 0 or stride != width)
    return View(jax.ShapeDtypeStruct((), arg.dtype), offset, stride, stored, axes, floats)


def as_a_copy(field: Field, arg: Arg) -> View | None:
    """`as_it_lies`, for the tensor's `dense_copy`."""
    strides = tuple(math.prod(arg.shape[axis + 1 :]) for axis in range(arg.ndim))
    dtype = arg.dtype_name if arg.dtype_name in FLOATS else "int32"
    return as_it_lies(field, Arg(arg.name, arg.shape, dtype, strides))


def for_any_size(field: Field, view: Any) -> View | jax.ShapeDtypeStruct:
    """The type that a kernel is compiled for: all of `view` that a launch does not pass."""
    stored = CAPACITY if field.varies else view.stored[0], *view.stored[1:]
    if view.is_dense and not view.offset and not view.floats:
        return jax.ShapeDtypeStruct(stored, view.dtype)
    offset = BOUNDARY if view.floats else view.offset
    parent = jax.ShapeDtypeStruct((offset + stored[0] * view.stride,), view.dtype)
    return dataclasses.replace(view, parent=parent, offset=offset, stored=stored)
