"""Describes a tensor's memory to a Mosaic kernel, so that a view needs no copy."""

import dataclasses
import math
from typing import Any

import jax

from jaxgdn._core.contracts import Arg
from jaxgdn._core.signature import Field
from jaxgdn.torch._runtime.plan import BOUNDARY
from pallas_kernels.mosaic.views import View
from pallas_kernels.spec import FLOATS, POOL_AXES

VECTOR_BYTES = 16
#: Kernels are compiled for this many tokens or rows, and each launch says how many there are.
CAPACITY = 2**28
#: Likewise for pools. Each kind has a size of its own, by which a kernel tells them apart.
POOL_CAPACITIES = {axis: 2**24 + i for i, axis in enumerate(POOL_AXES)}


def capacity(field: Field) -> int | None:
    """The size that an operand's first axis is compiled for, unless that is its own."""
    return CAPACITY if field.varies else POOL_CAPACITIES.get(field.first_axis)


def as_it_lies(field: Field, arg: Arg) -> View | None:
    """How a kernel can take a tensor without a copy, or None if it cannot."""
    memory, strides, itemsize = field.operand.needs(arg.ndim), arg.strides or (), arg.dtype.itemsize
    flags = memory == "flags" and arg.dtype_name == "bool"
    order = list(range(arg.ndim))
    if memory == "any order":
        order[1:] = sorted(order[1:], key=lambda i: -strides[i] * (arg.shape[i] > 1))
    sizes = [arg.shape[axis] for axis in order]
    extents = _enclosing(sizes, [strides[axis] for axis in order])
    as_it_is = flags or arg.dtype_name in (*FLOATS, "int32") or field.role == "states"
    if not extents or not as_it_is:
        return None
    gaps = tuple(whole - size for whole, size in zip(extents, sizes, strict=True))
    if any(gaps) and memory not in ("any order", "spaced vectors"):
        return None
    stride, offset, width = strides[0], arg.offset // itemsize, math.prod(extents[1:])
    vectors = memory.endswith("vectors")
    vector = math.gcd(sizes[-1], VECTOR_BYTES // itemsize) if vectors else 1
    indices = field.varies and arg.dtype_name == "int32"
    if stride < width or stride % vector or (indices and stride != width):
        stride = width if extents[0] == 1 else 0
    # Slices have dozens of offsets, which must not each cost a compile. Passing the offset costs a
    # small batch 4%, so dense floats on the boundary have a kernel of their own. Indices are few,
    # and are copied.
    if not stride or offset % vector or extents[-1] % vector or (indices and offset):
        return None
    floats = flags or (field.varies and not vectors and (offset > 0 or stride != width))
    like = jax.ShapeDtypeStruct((), "int8" if flags else arg.dtype)
    axes = tuple(map(order.index, range(arg.ndim)))
    return View(like, offset, stride, extents, axes, floats, gaps if any(gaps) else ())


def _enclosing(sizes: list[int], strides: list[int]) -> tuple[int, ...] | None:
    """The shape whose dense rows begin with these along every axis, or None if there is none."""
    extents = sizes.copy()
    for i in reversed(range(1, len(sizes))):
        inner, step = math.prod(extents[i + 1 :]), math.prod(extents[i + 2 :])
        if sizes[i] > 1 and strides[i] != inner:
            if i == len(sizes) - 1 or strides[i] < inner or strides[i] % step:
                return None
            extents[i + 1] = strides[i] // step
    return tuple(extents)


def as_a_copy(field: Field, arg: Arg) -> View | None:
    """`as_it_lies`, for the tensor's `dense_copy`."""
    strides = tuple(math.prod(arg.shape[axis + 1 :]) for axis in range(arg.ndim))
    dtype = arg.dtype_name if arg.dtype_name in FLOATS else "int32"
    return as_it_lies(field, Arg(arg.name, arg.shape, dtype, strides))


def for_any_size(field: Field, view: Any) -> View | jax.ShapeDtypeStruct:
    """The type that a kernel is compiled for: all of `view` that a launch does not pass."""
    extents = capacity(field) or view.extents[0], *view.extents[1:]
    if view.is_dense and not view.offset and not view.floats:
        return jax.ShapeDtypeStruct(extents, view.dtype)
    offset = BOUNDARY if view.floats else view.offset
    parent = jax.ShapeDtypeStruct((offset + extents[0] * view.stride,), view.dtype)
    return dataclasses.replace(view, parent=parent, offset=offset, extents=extents)
