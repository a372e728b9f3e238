"""What a public function needs of an array library, so that it is written once for both."""

from typing import Any

import jax.numpy as jnp

from jaxgdn._core import backends, derivatives, from_jax, meshes, operands
from jaxgdn._core.contracts import Arg
from jaxgdn._state import cache
from pallas_kernels.spec import Array, Device, Ring


class FrontEnd:
    """This one is JAX's, which returns new states. Torch's subclass updates them in place."""

    is_torch = False
    #: The library's NumPy-like functions, and its `ReplayCache`.
    xp: Any = jnp
    Cache: type = cache.ReplayCache
    run, validate = staticmethod(from_jax.run), staticmethod(from_jax.validate)
    differentiable = staticmethod(derivatives.run)
    describe, as_int32 = staticmethod(Arg.of), staticmethod(operands.as_int32)

    def join(self, state: Any, pool: Array, ring: Ring | None) -> Any:
        """The pool or cache `state`, once `run` has returned these parts of it."""
        return cache.join(pool, ring)

    def device_of(self, array: Array = None) -> Device:
        """Where `array` is, or where a new one would be."""
        return backends.device_of(array)

    def merge_rows(self, array: Array) -> Array:
        """[B, T, ...] as [B T, ...]. A sharded batch stays so, and `reshape` is the way back."""
        B, T, *rest = array.shape
        return (array if self.is_torch else meshes.replicated(array, 1)).reshape(B * T, *rest)

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        """In float32, on the device of `like`."""
        return self.xp.zeros(
            shape, dtype=self.xp.float32, device=like.device if self.is_torch else None
        )

    def inherit(self, array: Array, source: Array) -> None:
        """Tells autograd that `array` now depends on `source`, where it cannot see that."""
