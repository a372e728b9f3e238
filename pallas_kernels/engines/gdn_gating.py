"""GDN's gates on their own. A thread owns one head of one token."""

import jax
import jax.numpy as jnp

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, gather, scatter
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch, unravel
from pallas_kernels.mosaic.layouts import F32, THREADS, iota, per_thread
from pallas_kernels.mosaic.target import Live
from pallas_kernels.spec import Array


def gdn_gating(
    a: Array, b: Array, A_log: Array, dt_bias: Array, *, beta: float, threshold: float
) -> tuple[Array, ...]:
    (tokens, HV), layout = a.shape, per_thread()
    width = min(1 << (HV - 1).bit_length(), THREADS)
    rows, parts = THREADS // width, ceil_div(HV, width)

    def body(block: jax.Array, inputs: list[Ref], g: Ref, strength: Ref, tokens: Count) -> None:
        group, part = unravel(block, (0, parts))
        row, column = unravel(iota(THREADS), (0, width))
        token, head = group * rows + row, part * width + column
        exists = (token < tokens) & (head < HV)
        await_inputs()
        a, b, A_log, dt_bias = (
            gather(ref, [token, head][-len(ref.shape) :], exists, layout).astype(F32)
            for ref in inputs
        )
        x = a + dt_bias
        softplus = jnp.where(beta * x <= threshold, gates.softplus(beta * x) * (1 / beta), x)
        scatter(g, [token, head], -jnp.exp(A_log) * softplus, exists, layout)
        scatter(strength, [token, head], gates.sigmoid(b), exists, layout)

    buffers = [a, b, A_log, dt_bias], Output(a.shape, F32), Output(a.shape, F32), Live(tokens)
    return launch(body, *buffers, name="gdn_gating", blocks=ceil_div(tokens, rows) * parts)
