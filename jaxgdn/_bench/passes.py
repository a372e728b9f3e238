"""The delta rule's forward and backward pass, for jaxgdn and for any peer's function alike."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import DOCUMENT, Case


def inputs(case: Case, arrays: Arrays) -> dict[str, Any]:
    """By the names of `gated_delta_rule`. Unless they are "raw", the gates are made in float32."""
    heads, batch = case.heads, (case.batch, case.length)
    _, a, b, A_log, dt_bias = arrays.tokens(case, case.batch * case.length)
    a, b = (x.reshape(*batch, *x.shape[1:]) for x in (a, b))
    shapes = {"q": (heads.H, heads.K), "k": (heads.H, heads.K), "v": (heads.HV, heads.V)}
    vectors = {name: arrays.normal(*batch, *shape) for name, shape in shapes.items()}
    if case.has("repeated"):
        vectors["k"] = 0 * vectors["k"] + vectors["k"][:, :1]
    if case.has("raw"):
        return vectors | {"g": a, "beta": b, "A_log": A_log, "dt_bias": dt_bias}
    xp: Any = arrays.torch or jax.numpy
    nn = arrays.torch.nn.functional if arrays.torch else jax.nn
    x, rate = a + dt_bias, xp.exp(A_log[:, None] if heads.kda else A_log)
    g = case.lower_bound * nn.sigmoid(rate * x) if case.lower_bound else -rate * nn.softplus(x)
    return vectors | {"g": g, "beta": nn.sigmoid(b.float() if arrays.torch else b.astype(g.dtype))}


def options(case: Case, arrays: Arrays) -> dict[str, Any]:
    """What jaxgdn takes besides. A "packed" row has documents of uneven lengths."""
    if case.has("packed"):
        starts = arrays.rng.random((case.batch, case.length)) < 1 / DOCUMENT
        return {"segment_ids": arrays.of(1 + np.cumsum(starts, axis=1))}
    return {"lower_bound": case.lower_bound} if case.has("raw") else {}


def both(torch: Any, function: Callable[..., Any]) -> Callable[[Any, Any, Any], Any]:
    """A workload's step: the first result of `function`, and the gradients of all its inputs."""

    def from_jax(given: dict[str, Any], d_out: Any) -> Any:
        out, pull_back = jax.vjp(lambda x: function(**x)[0], given)
        return out, pull_back(d_out)

    def from_torch(given: dict[str, Any], d_out: Any) -> Any:
        leaves = {name: x.detach().requires_grad_() for name, x in given.items()}
        # Autograd's own thread would be outside the capture of a CUDA graph.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            out = function(**leaves)[0]
            return out.detach(), torch.autograd.grad(out, [*leaves.values()], d_out)

    run = from_torch if torch else from_jax
    return lambda state, inputs, _: (run(*inputs), state)
