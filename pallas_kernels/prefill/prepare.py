"""What a step needs that does not depend on the state. One warp does all of it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.blocks import BLOCK, ROWS, STRIP, row_peaks
from pallas_kernels.mosaic.layouts import F32, WARP, full
from pallas_kernels.mosaic.products.strip_products import inner
from pallas_kernels.mosaic.products.tensor_cores import narrow, significant_pairs, split
from pallas_kernels.mosaic.products.tile_products import compute_here
from pallas_kernels.mosaic.strips import Strip
from pallas_kernels.mosaic.tiles import TILE, peak
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.mosaic.windows import drain_fetches, publish
from pallas_kernels.prefill import exact, gdn, kda
from pallas_kernels.prefill.inverse import invert
from pallas_kernels.prefill.problem import F16, STEP, Problem, Span
from pallas_kernels.prefill.stage import LENGTH, OUTPUT, STRAIN, VALUE, Stage


def fetch_probes(span: Span, stage: Stage) -> None:
    stage.k.fetch(span.k)
    if span.problem.outputs:
        stage.q.fetch(span.q)


def begin_preparing(span: Span, stage: Stage) -> Callable[[], None]:
    """Starts the loads, but for v. The function that it returns awaits all fetches, and goes on."""
    problem = span.problem
    fetch_probes(span, stage)
    find_pairs = (kda if problem.heads.kda else gdn).begin_pairs(span, stage)

    def prepare() -> None:
        compute_here(())  # Or the gates' loads would start only after the wait.
        drain_fetches()
        sync_warp()
        pairs, (row, column) = find_pairs(), STRIP.indices(BLOCK)
        if problem.may_reflect:
            overlap = peak(jnp.where(column < row, pairs.keys, 0.0), layout=STRIP.layout)
        head, tail = invert(pairs.keys)
        if problem.outputs:
            queries = narrow(jnp.where(column <= row, pairs.queries, 0.0), F16)
            terms = [(x, queries) if problem.retreats else (queries, x) for x in (tail, head)]
            Strip(stage.to_output).put(0, inner(terms))
            if problem.retreats:
                length = full((WARP,), 1) if problem.rule.l2norm else 1.0 / pairs.query_unit
                stage.set_scales(VALUE, length * problem.rule.query_scale(problem.heads.K))
            elif not problem.rule.l2norm:
                stage.set_scales(OUTPUT, 1.0 / pairs.query_unit)
        if problem.keeps and not problem.has_unit_keys:
            stage.set_scales(LENGTH, full((WARP,), 1) * pairs.length)
        if problem.keeps_errors:
            overlaps = split(jnp.where(column < row, pairs.overlaps, 0.0), 2, F16)
            Strip(stage.to_output, STEP).put(0, inner(significant_pairs(overlaps, (head, tail))))
        pairs.to_state(head.astype(F32) + tail.astype(F32))
        if problem.may_reflect:
            strengths = pairs.beta / (1.0 if problem.rule.l2norm else pairs.unit * pairs.unit)
            stage.set_scales(STRAIN, exact.strain(stage, strengths, overlap))

    return prepare


def complete(problem: Problem, stage: Stage, bands: jax.Array) -> None:
    """Makes a `stage` ready for the workers, once its values and their factors are there."""
    sync_warp()
    if problem.outputs:
        for count in range(1, stage.peaks.shape[0] + 1):
            pl.when(bands == count)(functools.partial(_find_peaks, problem, stage, count))
    elif stage.remainders is not None:
        _split_values(stage)
    publish()


def _find_peaks(problem: Problem, stage: Stage, bands: int) -> None:
    factors = STRIP.load_rows(stage.scales.at[VALUE, :ROWS], (ROWS, 8))
    values = [Strip(stage.values).get(band * TILE, TILE, problem.dtype) for band in range(bands)]
    peaks = [peak(row_peaks(x) * factors, layout=STRIP.layout) for x in values]
    for band, largest in enumerate(peaks):
        stage.peaks[band] = largest


def _split_values(stage: Stage) -> None:
    """Makes two bfloat16 terms of float16 values."""
    strips = Strip(stage.values), Strip(stage.remainders)
    for column in range(0, stage.values.shape[1], TILE):
        terms = split(strips[0].get(column, TILE, F16).astype(F32), 2)
        for strip, term in zip(strips, terms, strict=True):
            strip.put(column, term)
