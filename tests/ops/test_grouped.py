"""The experts' grouped product and its gradients, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import backends

from jaxgdn._ops.moe.grouped import grouped_product


def check(backend, counts, inputs, outputs, swiglu, gradients=True):
    """Three rows of padding hold NaN."""
    rng, offsets, used = np.random.default_rng(0), np.cumsum([0, *counts]), sum(counts)

    def normal(*shape, scale=1.0):
        return (rng.normal(size=shape) * scale).astype(jnp.bfloat16)

    rows, d_out = normal(used + 3, inputs), normal(used + 3, outputs)
    rows[used:] = d_out[used:] = np.nan
    matrices = normal(2, len(counts), inputs, outputs, scale=inputs**-0.5)
    want = [np.zeros(x.shape) for x in (d_out[:used], rows, *matrices)]
    for expert, own in enumerate(map(slice, offsets, offsets[1:])):
        x, dy, (first, second) = (
            y.astype(float) for y in (rows[own], d_out[own], matrices[:, expert])
        )
        gate, values = x @ first, x @ second
        share = 1 / (1 + np.exp(-gate))
        want[0][own] = gate * share * values if swiglu else gate
        d_gate = dy * values * share * (1 + gate * (1 - share)) if swiglu else dy
        d_values = dy * gate * share * swiglu
        want[1][own] = d_gate @ first.T + d_values @ second.T
        want[2][expert], want[3][expert] = x.T @ d_gate, x.T @ d_values

    def run(rows, first, second):
        values = second if swiglu else None
        return grouped_product(rows, jnp.asarray(offsets), first, values, backend)

    *operands, cotangent = map(jnp.asarray, (rows, *matrices, d_out))
    got = [run(*operands)[:used], *(jax.vjp(run, *operands)[1](cotangent) if gradients else ())]
    for x, y in zip(got, want, strict=False):
        axes = tuple(range(1, y.ndim))
        errors = ((np.asarray(x, float) - y) ** 2).sum(axes)
        assert (errors <= 1e-4 * (y**2).sum(axes)).all()


@backends("xla", "interpret", "mosaic", "mosaic-portable")
def test_an_expert_of_two_tiles_beside_empty_ones(backend):
    check(backend, [0, 66, 0, 1], 128, 64, swiglu=True, gradients=backend != "interpret")


@backends("xla", "mosaic", "mosaic-portable")
@pytest.mark.parametrize(("experts", "swiglu"), [(70, False), (256, True)])
def test_many_experts(experts, swiglu, backend):
    counts = np.random.default_rng(1).choice([0, 0, 1, 2, 5, 130], experts)
    check(backend, counts, *((64, 64) if backend == "xla" else (384, 192)), swiglu)
