"""`x @ weight` for several weights, with a norm before it and SwiGLU or a residual after it.

XLA gives each product a launch or two, and others to what surrounds them. For the few rows of a
decode step, a kernel does it all at once.
"""

import typing
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax

from jaxgdn._core import backends, contracts, from_jax
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg, Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.matmul import reference as xla
from pallas_kernels import projection as kernel
from pallas_kernels.spec import Array, InputNorm, Operand

#: The weight of an RMS norm, its epsilon, and optionally an offset that is added to the weight.
Norm = tuple[jax.Array, float] | tuple[jax.Array, float, float]
_LAYOUT = ": a weight is [inputs, outputs], the transpose of torch's"


class Weights(NamedTuple):
    first: Annotated[Array, Operand("inputs outputs", dtypes=(), hint=_LAYOUT)]
    second: Annotated[Array, Operand("inputs outputs2", dtypes=(), hint=_LAYOUT)] | None = None
    third: Annotated[Array, Operand("inputs outputs3", dtypes=(), hint=_LAYOUT)] | None = None
    fourth: Annotated[Array, Operand("inputs outputs4", dtypes=(), hint=_LAYOUT)] | None = None

    @property
    def given(self) -> list[Array]:
        return [x for x in self if x is not None]


def _contract(
    x: Annotated[Array, Operand("tokens inputs", dtypes=())],
    weights: Weights,
    norm_weight: Annotated[Array, Operand("inputs", dtypes=())] | None,
    residual: Annotated[Array, Operand("tokens outputs", dtypes=())] | None,
    *,
    norm: InputNorm,
    swiglu: bool,
) -> tuple[Result, ...]:
    given = weights.given
    for weight in given:
        message = f"`{weight.name}` must be floating-point, got {weight.dtype_name}"
        contracts.require("float" in weight.dtype_name, message, TypeError)
    contracts.require(norm.eps >= 0, f"the norm's `eps` must not be negative, got {norm.eps}")
    if swiglu:
        needs = "`swiglu` needs two weights, the gate's and then the values'"
        contracts.require(len(given) == 2, f"{needs}; got {len(given)}")
        gate, up = given
        contracts.shape(up, gate.shape, phrase="must have the gate's shape")
        contracts.dtype(up, [gate.dtype_name])
        given = [gate]
    needs = f"`residual` is added to one output, and there are {len(given)}"
    contracts.require(residual is None or len(given) == 1, needs)
    return tuple(Result((x.shape[0], w.shape[1]), w.dtype_name) for w in given)


PROJECT = Operation(
    "project",
    _contract,
    # It has no portable form, since only on Hopper is it known to beat XLA's products.
    *backends.mosaic(
        lambda x, weights, *rest, **options: kernel.project(x, weights.given, *rest, **options),
        {"mosaic": backends.MOSAIC},
        backends.TENSOR_CORES,
    ),
    backends.xla(
        lambda x, weights, *rest, **options: xla.project(x, weights.given, *rest, **options)
    ),
)


def project(
    x: jax.Array,
    *weights: jax.Array,
    norm: Norm | None = None,
    swiglu: bool = False,
    residual: jax.Array | None = None,
    backend: BackendName = "auto",
) -> tuple[jax.Array, ...]:
    """`x @ weight` for each of one to four weights, on Hopper in one launch.

    Each has its weight's dtype, which if float32 is not cut to TF32. XLA is as fast for the shapes
    that the kernel does not serve, so it takes those without a warning, whatever the `backend`.

    Args:
      x: [tokens, inputs].
      weights: Each [inputs, outputs].
      norm: `(weight, eps)` or `(weight, eps, offset)`, which first turns x into
        x / sqrt(mean(x^2) + eps) * (offset + weight). The offset is 1 for Qwen, and by default 0.
      swiglu: For two weights, gives the one output silu(x @ gate) * (x @ up).
      residual: [tokens, outputs], which is added to the only output.
    """
    norm_weight, settings = _unpack(norm)
    _check(backend, x, weights, norm_weight, residual, norm=settings, swiglu=swiglu)
    dtype = weights[0].dtype
    served = {i: w for i, w in enumerate(weights) if w.dtype == dtype and kernel.serves(x, w)}
    if not served or not _has_kernel(backend, [x, *weights, norm_weight, residual]):
        return xla.project(x, weights, norm_weight, residual, norm=settings, swiglu=swiglu)

    # XLA does whichever parts the kernel cannot.
    if norm_weight is not None and not (
        len(served) == len(weights) and kernel.serves_norm(x, norm_weight, dtype, settings)
    ):
        x, norm_weight = xla.normalize(x, norm_weight, settings), None
    afterwards = None
    if residual is not None and residual.dtype != dtype:
        residual, afterwards = None, residual
    operands = x.astype(dtype), Weights(*served.values()), norm_weight, residual
    made = iter(from_jax.run(PROJECT, *operands, norm=settings, swiglu=swiglu, backend=backend))
    outputs = [
        next(made) if i in served else xla.product(x, weight)
        for i, weight in enumerate(weights[:1] if swiglu else weights)
    ]
    return tuple(outputs) if afterwards is None else (xla.add(afterwards, *outputs),)


def _unpack(norm: Any) -> tuple[jax.Array | None, InputNorm]:
    if norm is None:
        return None, InputNorm(0.0)
    is_tuple = isinstance(norm, tuple | list)
    got = f"{len(norm)} items" if is_tuple else type(norm).__name__
    needs = f"`norm` must be (weight, eps) or (weight, eps, offset), got {got}"
    contracts.require(is_tuple and len(norm) in (2, 3), needs, TypeError)
    Arg.of("norm[0]", norm[0])
    return norm[0], InputNorm(*map(contracts.number, InputNorm._fields, norm[1:]))


def _check(
    backend: str, x: Any, weights: Sequence[Any], norm_weight: Any, residual: Any, **options: Any
) -> None:
    """The contract, for the whole call and under the caller's names."""
    if backend not in typing.get_args(BackendName):
        PROJECT.backend(backend)
    most = len(Weights._fields)
    contracts.require(0 < len(weights) <= most, f"give 1 to {most} `weights`, not {len(weights)}")
    described = Weights(*(Arg.of(f"weights[{i}]", w) for i, w in enumerate(weights)))
    optional = {"norm[0]": norm_weight, "residual": residual}
    rest = [None if y is None else Arg.of(name, y) for name, y in optional.items()]
    flat = PROJECT.signature.flatten([Arg.of("x", x), described, *rest], options)
    count = len(PROJECT.signature.operands)
    PROJECT.check(flat[:count], PROJECT.options(flat[count:]))


def _has_kernel(backend: BackendName, arrays: Sequence[jax.Array | None]) -> bool:
    """XLA can divide its own product among the devices of a mesh, but not a kernel."""
    if backend == "auto":
        backend = PROJECT.choose(backend, backends.device_of(arrays[1]), False).backend
    meshes = [jax.typeof(x).sharding.mesh for x in arrays if x is not None]
    divided = any(
        n > 1 and axis not in x.manual_axes for x in meshes for axis, n in x.shape.items()
    )
    return backend == "mosaic" and not divided
