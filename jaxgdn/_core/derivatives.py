"""Runs a `Differentiable` on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn._core import from_jax
from jaxgdn._core.backends import XLA, BackendName
from jaxgdn._core.differentiable import Differentiable


def run(
    pair: Differentiable,
    *operands: Any,
    backend: BackendName,
    deterministic: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """Returns the outputs."""
    count, signature = pair.output_count, pair.forward.signature
    choice: dict[str, Any] = {"backend": backend, "deterministic": deterministic}
    program, arrays, _ = from_jax.prepare(
        pair.forward, operands, options | {"keeps": False}, backend, deterministic
    )

    def forward(arrays: list[Any], keeps: bool = False) -> tuple[Any, ...]:
        given, _ = signature.arguments([*arrays, *program.options])
        return from_jax.run(pair.forward, *given, keeps=keeps, **choice, **options)

    def keeping(arrays: list[Any]) -> tuple[Any, Any]:
        results = forward(arrays, keeps=True)
        return results[:count], (arrays, results[count:])

    def backward(residuals: Any, cotangents: Any) -> tuple[Any]:
        arrays, kept = residuals
        flat = [*arrays, *kept, *cotangents]
        more = [None] * (len(pair.backward.signature.fields) - len(flat))
        given, _ = pair.backward.signature.arguments([*flat, *more])
        results = from_jax.run(pair.backward, *given, **choice, **options)
        pairs = zip(pair.gradients(jnp, arrays, results), arrays, strict=True)
        return ([d if d is None else d.astype(x.dtype) for d, x in pairs],)

    if program.backend.family is XLA:
        return forward(arrays)[:count]
    outputs = jax.custom_vjp(lambda arrays: forward(arrays)[:count])
    outputs.defvjp(keeping, backward)
    return outputs(arrays)
