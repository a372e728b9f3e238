"""Takes a band of a state's gradient back through one prepared step: the transpose of `advance`.

dR = (<Q, K> T)^T dO + (T^T exp(G_last - G) K) dS'^T
dS = exp(G_last) dS' + dO^T (exp(G) Q) - (beta dR)^T (exp(G) K)
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic.layouts import MMA
from pallas_kernels.mosaic.products.strip_products import begin_inner, begin_outer
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.strips import Place, Strip
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.prefill.advance import Band, Outlook, Size
from pallas_kernels.prefill.problem import F16, STEP, Problem
from pallas_kernels.prefill.stage import KEY, QUERY, VALUE, Stage


def retreat(
    problem: Problem, band: Band, stage: Stage, place: Place, look: Callable[[], Outlook]
) -> tuple[jax.Array, Band]:
    def weighted(x: jax.Array, weights: jax.Array) -> jax.Array:
        return x * MMA.columns(weights, (TILE, STEP))

    tiles = finish(band.tiles)  # As in `advance`, for the assembler.
    decay = stage.decay(problem)
    d_out = widen(Strip(stage.values).get_band(place, problem.dtype), MMA.layout)
    if problem.rule.l2norm:
        d_out *= band.inverse * problem.rule.query_scale(problem.heads.K)
    else:
        d_out = weighted(d_out, stage.by_token(VALUE) * band.inverse)
    key_weights, factors = stage.by_token(KEY), None if problem.heads.kda else stage.by_token(QUERY)
    rounded = [narrow(x, F16) for x in (d_out, *tiles)]
    first = tiles[0] * decay(0)
    begun = begin_inner((rounded[1:], stage.to_state), (rounded[:1], stage.to_output))
    key_weights = compute_here(key_weights)

    conclude = look()
    read = rounded[0] if factors is None else narrow(weighted(d_out, factors), F16)
    tiles, read = compute_here(([first, *(x * decay(i) for i, x in enumerate(tiles[1:], 1))], read))
    [d_writes] = finish(begun)
    removed = narrow(weighted(d_writes, key_weights), F16)
    tiles = begin_outer([removed, read], stage.probes, tiles)
    d_writes = compute_here(d_writes)
    stage.keep(place, stage.at_true_length(problem, d_writes), band.scale)
    goes_on, size = conclude()
    size = Size(*(jnp.where(goes_on, *pair) for pair in zip(size, band.size, strict=True)))
    return goes_on, band._replace(tiles=finish(tiles), size=size)
