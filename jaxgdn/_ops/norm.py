"""The gated RMSNorm that comes after the recurrence."""

import math
from typing import Any

import jax

from jaxgdn import _contracts as contracts
from jaxgdn._contracts import Arg, Args
from jaxgdn._operation import Operation
from jaxgdn._xla import layer as xla
from pallas_kernels import norm as kernel
from pallas_kernels.model import GatedNorm


def make_norm(eps: float, activation: str) -> GatedNorm:
    activation = "silu" if activation == "swish" else activation
    message = f"the gate's `activation` must be 'silu', 'swish' or 'sigmoid', got {activation!r}"
    contracts.require(activation in ("silu", "sigmoid"), message)
    return GatedNorm(contracts.number("eps", eps), activation)


def check_shapes(x: Args, error: type[Exception] = ValueError) -> None:
    """On the caller's shapes, before they become [tokens, groups, size]."""
    contracts.require(x["x"].ndim, "`x` must have a last axis to normalise, got a scalar", error)
    for name, expected in (
        ("gate", x["x"].shape),
        ("weight", x["x"].shape[-1:]),
        ("bias", x["x"].shape[-1:]),
    ):
        if name in x:
            contracts.shape(x[name], expected, error=error)


def _check(x: Args, **_: Any) -> None:
    contracts.floats(x, *x)


NORM = Operation(
    "gated_rms_norm",
    _check,
    {"mosaic": kernel.gated_norm, "xla": xla.gated_norm},
    obstacle=lambda x, **_: kernel.obstacle(x["x"].shape[-1]),
)


def gated_rms_norm(
    x: jax.Array,
    z: jax.Array,
    weight: jax.Array,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    backend: str = "auto",
) -> jax.Array:
    """x / sqrt(mean(x^2) + eps) * weight * activation(z), over the last axis and in float32.

    Args:
      x, z: [..., V].
      weight: [V].
      activation: "silu" (Qwen) or "sigmoid" (Kimi).
    """
    given = {"x": ("x", x), "gate": ("z", z), "weight": ("weight", weight)}
    check_shapes({k: Arg.of(name, y) for k, (name, y) in given.items()})
    shape = math.prod(x.shape[:-1]), 1, x.shape[-1]
    arrays = {"x": x.reshape(shape), "gate": z.reshape(shape), "weight": weight[None]}
    norm = make_norm(eps, activation)
    results = NORM(arrays, backend, norm=norm, centered=False, gate_first=False)
    return results["out"].reshape(x.shape)
