"""The experts' products, on the rows that `moe_permute` has sorted."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxgdn._core import backends, contracts, from_jax
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.matmul.reference import gated
from jaxgdn._ops.moe import grouped_reference as xla
from pallas_kernels.moe import grouped as kernel
from pallas_kernels.spec import INDICES, Array, Operand

Weights = Annotated[Array, Operand("experts height width")]


def _contract(
    rows: Annotated[Array, Operand("routes inputs")],
    offsets: Annotated[Array, Operand("experts+1", INDICES)],
    weights: Weights,
    values: Weights | None,
    *,
    transposed: bool,
) -> tuple[Result]:
    inputs, outputs = weights.shape[1:][:: -1 if transposed else 1]
    contracts.shape(rows, (None, inputs), "[routes, inputs]")
    for x in filter(None, (weights, values)):
        contracts.dtype(x, [rows.dtype_name])
    return (Result((rows.shape[0], outputs), rows.dtype_name),)


GROUPED = Operation(
    "grouped_product",
    _contract,
    *backends.mosaic(kernel.product, needs=backends.TENSOR_CORES, obstacle=kernel.obstacle),
    backends.xla(xla.product),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def grouped_product(
    rows: jax.Array,
    offsets: jax.Array,
    weights: jax.Array,
    values: jax.Array | None,
    backend: BackendName,
) -> jax.Array:
    """Each expert's rows times its `weights` [experts, inputs, outputs].

    With `values` it is SwiGLU, and the `weights` are the gate's. The rows past the last of the
    `offsets` are not read, and those of the result may hold anything, unless a gradient is taken.
    """
    operands = rows, offsets, weights, values
    return from_jax.run(GROUPED, *operands, transposed=False, backend=backend)[0]


def _forward(
    rows: jax.Array, offsets: jax.Array, weights: jax.Array, values: Any, backend: BackendName
) -> tuple[jax.Array, Any]:
    matrices = [x for x in (weights, values) if x is not None]
    products = [_zero_padded(rows, offsets, x, False, backend) for x in matrices]
    out, back = jax.vjp((lambda x: x) if values is None else gated, *products)
    return out, (rows, offsets, matrices, back)


def _backward(backend: BackendName, kept: Any, d_out: jax.Array) -> tuple[Any, ...]:
    rows, offsets, matrices, back = kept
    pairs = zip(d_products := back(d_out), matrices, strict=True)
    d_rows = sum(_zero_padded(x, offsets, y, True, backend) for x, y in pairs)
    d_weights, d_values, *_ = *(xla.outer(rows, x, offsets) for x in d_products), None
    return d_rows, None, d_weights, d_values


def _zero_padded(
    rows: jax.Array, offsets: jax.Array, weights: jax.Array, transposed: bool, backend: BackendName
) -> jax.Array:
    operands = rows, offsets, weights, None
    [out] = from_jax.run(GROUPED, *operands, transposed=transposed, backend=backend)
    return jnp.where(jnp.arange(len(rows))[:, None] < offsets[-1], out, 0)


grouped_product.defvjp(_forward, _backward)
