"""`x @ weight` for several weights.

XLA gives each a launch or two, and copies small weights side by side on every call. For the few
rows of a decode step, a kernel does them all at once.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax

from jaxgdn._core import backends, from_jax
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.matmul.reference import product
from pallas_kernels import projection
from pallas_kernels.spec import Array, Operand


class Weights(NamedTuple):
    first: Annotated[Array, Operand("inputs N1")]
    second: Annotated[Array, Operand("inputs N2")] | None = None
    third: Annotated[Array, Operand("inputs N3")] | None = None
    fourth: Annotated[Array, Operand("inputs N4")] | None = None

    @property
    def given(self) -> list[Array]:
        return [x for x in self if x is not None]


def _contract(
    x: Annotated[Array, Operand("tokens inputs")], weights: Weights
) -> tuple[Result, ...]:
    return tuple(Result((x.shape[0], w.shape[1]), w.dtype_name) for w in weights.given)


PROJECT = Operation(
    "project",
    _contract,
    # It has no portable form, since only on Hopper is it known to beat XLA's products.
    *backends.mosaic(
        lambda x, weights: projection.project(x, weights.given),
        {"mosaic": backends.MOSAIC},
        backends.TENSOR_CORES,
    ),
    backends.xla(lambda x, weights: tuple(product(x, w) for w in weights.given)),
)


def project(x: jax.Array, *weights: jax.Array, backend: BackendName) -> tuple[jax.Array, ...]:
    """`x @ weight` for each, in the weights' dtype, which if float32 is not cut to TF32.

    XLA's own product is as fast for most shapes, so it takes those without a warning.
    """
    served = {i: w for i, w in enumerate(weights) if _serves(x, w, weights[0])}
    results: dict[int, Any] = {}
    if served and _has_kernel(backend, [x, *weights]):
        operands = x.astype(weights[0].dtype), Weights(*served.values())
        results = dict(zip(served, from_jax.run(PROJECT, *operands, backend=backend), strict=True))
    return tuple(results[i] if i in results else product(x, w) for i, w in enumerate(weights))


def _has_kernel(backend: BackendName, arrays: Sequence[jax.Array]) -> bool:
    """XLA can divide its own product among the devices of a mesh, but not a kernel."""
    if backend == "auto":
        backend = PROJECT.choose(backend, backends.device_of(arrays[1]), False).backend
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    divided = any(
        n > 1 and axis not in x.manual_axes for x in meshes for axis, n in x.shape.items()
    )
    return backend == "mosaic" and not divided


def _serves(x: jax.Array, weight: jax.Array, first: jax.Array) -> bool:
    fits = weight.ndim == 2 and (len(weight), weight.dtype) == (x.shape[1], first.dtype)
    return fits and projection.serves(x, weight)
