"""A layer's matrix products.

XLA gives each a launch or two, and copies small weights side by side on every call. For the few
rows of a decode step, a kernel does them all at once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn._core import backends, transforms
from jaxgdn._core.shards import per_shard
from pallas_kernels import projection
from pallas_kernels.mosaic.target import Target, building
from pallas_kernels.spec import Device

_KERNEL, *_ = backends.mosaic(projection.project, needs=backends.TENSOR_CORES)


def project(x: jax.Array, *weights: jax.Array, backend: str) -> tuple[jax.Array, ...]:
    """`x @ weight` for each, in the weights' dtype, which if float32 is not cut to TF32."""
    device, results = backends.device_of(weights[0]), {}
    if _has_kernel(backend, device) and all(map(_is_on_one_device, (x, *weights))):
        served = {i: w for i, w in enumerate(weights) if _serves(x, w, weights[0])}
        if served:
            products = _launch(device, x.astype(weights[0].dtype), [*served.values()])
            results = dict(zip(served, products, strict=True))
    return tuple(results[i] if i in results else _product(x, w) for i, w in enumerate(weights))


def _has_kernel(backend: str, device: Device) -> bool:
    """It has no portable form, since only on Hopper is it known to beat XLA's products."""
    is_chosen = backend == "mosaic" or (backend == "auto" and not _KERNEL.hardware_obstacle(device))
    return is_chosen and not backends.MOSAIC.software_obstacle()


def _is_on_one_device(x: jax.Array) -> bool:
    """XLA can divide its own product among the devices of a mesh, but not a kernel."""
    mesh = jax.typeof(x).sharding.mesh
    return all(size == 1 or axis in mesh.manual_axes for axis, size in mesh.shape.items())


def _serves(x: jax.Array, weight: jax.Array, first: jax.Array) -> bool:
    fits = weight.ndim == 2 and (len(weight), weight.dtype) == (x.shape[1], first.dtype)
    return fits and projection.serves(x, weight)


@jax.custom_jvp
def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    if weight.shape[-1] > projection.NARROW:  # Or XLA would copy it beside another on every call.
        x, weight = jax.lax.optimization_barrier((x, weight))
    return _dot(x, weight)


@_product.defjvp
def _product_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    """A padding row may hold NaN, which its cotangent of zero would not keep from the weight."""
    (x, weight), (dx, dweight) = primals, tangents
    return _product(x, weight), _dot(dx, weight) + _dot(jnp.where(jnp.isfinite(x), x, 0), dweight)


def _dot(x: jax.Array, weight: jax.Array) -> jax.Array:
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.dot(x.astype(weight.dtype), weight, precision=precision)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _launch(device: Device, x: jax.Array, weights: list[jax.Array]) -> tuple[jax.Array, ...]:
    def kernel(arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        with building(Target(_KERNEL.built_for(device))):
            return projection.project(arrays[0], arrays[1:])

    def reference(arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(_product(arrays[0], weight) for weight in arrays[1:])

    staged = functools.partial(transforms.kernel, "project", kernel, reference)
    return per_shard(staged, [x, *weights])
