"""A model's output head: its logits, or only the likeliest word."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._core import backends, from_jax
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from pallas_kernels import projection as kernel
from pallas_kernels.spec import Array, Operand


def logits(x: jax.Array, head: jax.Array) -> jax.Array:
    """In float32, for a `head` of [words, inputs]."""
    precision = "highest" if head.dtype == jnp.float32 else None
    # For a single row, XLA would first copy the whole head to float32.
    rows = lax.optimization_barrier(jnp.pad(x, [(0, -len(x) % 8), (0, 0)]))
    return jnp.dot(rows, head.T, precision=precision, preferred_element_type=jnp.float32)[: len(x)]


def _contract(
    x: Annotated[Array, Operand("tokens inputs")], head: Annotated[Array, Operand("words inputs")]
) -> tuple[Result]:
    return (Result((x.shape[0],), "int32"),)


def _reference(x: jax.Array, head: jax.Array) -> tuple[jax.Array]:
    return (logits(x, head).argmax(axis=1).astype(jnp.int32),)


LIKELIEST = Operation(
    "likeliest",
    _contract,
    *backends.mosaic(kernel.likeliest, {"mosaic": backends.MOSAIC}, backends.TENSOR_CORES),
    backends.xla(_reference),
)


def likeliest(x: jax.Array, head: jax.Array, backend: BackendName) -> jax.Array:
    """The first word with the largest logit in each row. XLA takes what the kernel does not."""
    if backend == "auto":
        backend = LIKELIEST.choose(backend, backends.device_of(), False).backend
    if backend != "mosaic" or not kernel.serves_head(x, head):
        return _reference(x, head)[0]
    return from_jax.run(LIKELIEST, x, head, backend=backend)[0]
