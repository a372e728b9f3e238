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
IN_VECTORS = {"qkv", "q", "k", "v", "pool", "deltas", "keys", "log_decays"}
IN_VECTORS |= {"inputs", "x", "gate", "weight", "bias"}
#: Arrays whose axes may be stored in any order.
ANY_ORDER = {"conv_state"}


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % BOUNDARY == 0


def describe(name: str, tensor: torch.Tensor, rows: int) -> jax.ShapeDtypeStruct | Strided | None:
    """The type under which a kernel can take the tensor as it lies, or None if there is none.

    The type's first axis has `rows`, which may be more than the tensor's.
    """
    dtype, itemsize = dtype_name(tensor.dtype), tensor.element_size()
    if tensor.dtype in (torch.bool, torch.int64):
        return None
    if is_plain(tensor):
        return jax.ShapeDtypeStruct((rows, *tensor.shape[1:]), dtype)
    order = list(range(tensor.ndim))
    if name in ANY_ORDER:
        order[1:] = sorted(order[1:], key=tensor.stride().__getitem__, reverse=True)
    stored = tensor.permute(order)
    offset, width = tensor.data_ptr() % BOUNDARY // itemsize, math.prod(stored.shape[1:])
    stride = stored.stride(0) if len(stored) > 1 else width
    if not stored[0].is_contiguous() or stride < width:
        return None
    if name in IN_VECTORS:
        vector = math.gcd(stored.shape[-1], VECTOR_BYTES // itemsize)
        if offset % vector or stride % vector:
            return None
    parent = jax.ShapeDtypeStruct((offset + rows * stride,), dtype)
    axes = tuple(order.index(axis) for axis in range(tensor.ndim))
    return Strided(parent, offset, stride, (rows, *stored.shape[1:]), axes)
