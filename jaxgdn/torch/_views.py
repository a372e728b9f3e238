"""Describes a tensor's memory to a Mosaic kernel, so that a view needs no copy."""

import math

import jax
import torch

from interop.dlpack import ALIGNMENT, dtype_name
from pallas_kernels.launch import Strided

#: Mosaic compiles for buffers that start on this boundary, and computes wrong addresses for any
#: other. So a kernel is given the boundary below a tensor, and the offset from there.
BOUNDARY = ALIGNMENT["cuda"]
#: Arrays that kernels access 16 bytes at a time. Others are read one element at a time.
VECTOR_BYTES = 16
IN_VECTORS = {"qkv", "q", "k", "v", "pool", "deltas", "keys", "log_decays", "inputs", "x", "gate"}
#: Arrays whose axes may be stored in any order.
ANY_ORDER = {"conv_state"}


def describe(name: str, tensor: torch.Tensor) -> jax.ShapeDtypeStruct | Strided | None:
    """The type under which a kernel can take the tensor as it lies, or None if there is none."""
    dtype, itemsize = dtype_name(tensor.dtype), tensor.element_size()
    offset = tensor.data_ptr() % BOUNDARY // itemsize
    if tensor.dtype == torch.bool:
        return None
    if tensor.is_contiguous() and not offset:
        return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)
    order = list(range(tensor.ndim))
    if name in ANY_ORDER:
        order[1:] = sorted(order[1:], key=lambda axis: -tensor.stride(axis))
    stored = tensor.permute(order)
    rows, width = stored.shape[0], math.prod(stored.shape[1:])
    stride = stored.stride(0) if rows > 1 else width
    if not stored[0].is_contiguous() or stride < width:
        return None
    if name in IN_VECTORS:
        vector = math.gcd(stored.shape[-1], VECTOR_BYTES // itemsize)
        if offset % vector or stride % vector:
            return None
    parent = jax.ShapeDtypeStruct((offset + rows * stride,), dtype)
    axes = tuple(order.index(axis) for axis in range(tensor.ndim))
    return Strided(parent, offset, stride, tuple(stored.shape), axes)
