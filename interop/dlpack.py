"""Tensors as JAX arrays and back, without a copy where the memory allows it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from interop import gradients

#: What XLA's CPU kernels, and Mosaic's, assume of a buffer's address.
ALIGNMENT = {"cpu": 64, "cuda": 256}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_jax(tensor: torch.Tensor, *, copy: bool | None = None) -> jax.Array:
    """A JAX array with the values of `tensor`, ordered after torch's current stream.

    It shares memory with a dense, aligned tensor, which must then not change while JAX uses it.
    Any other tensor is copied. With `copy=False` that is an error, and `copy=True` always copies.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"`tensor` must be a torch tensor, got {type(tensor).__name__}")
    name = dtype_name(tensor.dtype)
    if jax.dtypes.canonicalize_dtype(name) != jnp.dtype(name):
        narrow = jax.dtypes.canonicalize_dtype(name)
        raise TypeError(
            f"`tensor` is {name}, which JAX would silently narrow: "
            f"cast it with .to(torch.{narrow}) or enable jax_enable_x64"
        )
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a call that goes through DLPack cannot be captured in a CUDA graph")
    tensor = tensor.detach()
    alignment = ALIGNMENT.get(tensor.device.type, 1)
    shareable = tensor.is_contiguous() and tensor.data_ptr() % alignment == 0
    if copy is False and not shareable:
        raise ValueError(
            f"`tensor` must be contiguous and {alignment}-byte aligned to be shared, "
            f"got strides {tensor.stride()} at offset {tensor.data_ptr() % alignment}"
        )
    if copy or not shareable:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # Going through a flat view gives axes of size 1 the strides that JAX insists on.
    return jax.dlpack.from_dlpack(tensor.view(-1).view(tensor.shape))


def to_torch(array: jax.Array) -> torch.Tensor:
    """A tensor that shares memory with `array`, ready on torch's current stream."""
    if not isinstance(array, jax.Array):
        raise TypeError(f"`array` must be a JAX array, got {type(array).__name__}")
    return torch.from_dlpack(array)


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a JAX function, jitted or not, take and return tensors anywhere in its pytrees.

    A tensor passed to a donated argument may be overwritten: go on with the one returned. A
    backward pass through the results raises.
    """

    @functools.wraps(function)
    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        sources = gradients.tracked(jax.tree.leaves((args, kwargs)))
        args, kwargs = _convert((args, kwargs), torch.Tensor, to_jax)
        # JAX reads on a stream of its own, so wait before the caller may change the inputs.
        results = _convert(jax.block_until_ready(function(*args, **kwargs)), jax.Array, to_torch)
        gradients.mark(jax.tree.leaves(results), sources)
        return results

    return on_tensors


def _convert(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    return jax.tree.map(lambda x: convert(x) if isinstance(x, kind) else x, tree)
