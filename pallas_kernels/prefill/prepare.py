"""What a chunk needs that does not depend on the state. A block owns one key head of a chunk."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import copies, gates
from pallas_kernels.compat import Ref, store
from pallas_kernels.intrinsics import await_inputs, gather, scatter, sync
from pallas_kernels.launch import Buffer, Results, launch, unravel
from pallas_kernels.layouts import (
    BF16,
    F32,
    MMA,
    THREADS,
    WARP,
    Tile,
    floats,
    full,
    iota,
    load,
    per_thread,
    swizzled,
)
from pallas_kernels.model import is_live
from pallas_kernels.prefill.inverse import invert
from pallas_kernels.prefill.problem import CHUNK, KEY_SCALE, QUERY_SCALE, SIZE, STATE_SCALE, Problem
from pallas_kernels.sequences import find_chunk, rows_in_use
from pallas_kernels.tensor_cores import matmul
from pallas_kernels.warps import warp_cumsum, warp_sum

SQUARE = CHUNK, CHUNK
LOG2_E = math.log2(math.e)
#: Everything that enters the inverse is at most about 1, so it can have float16's extra bits.
F16 = jnp.float16
TOKENS = Tile.by_rows(lanes=16, vector=8)
LOADED = copies.Barriers(copies=2)


def prepare(problem: Problem, x: Mapping[str, Buffer]) -> Results:
    """Each chunk's `mixers` (R to the state's update, and R to O), `scales` and `staged`."""
    heads, grid = problem.heads, (problem.chunks, problem.heads.H)
    pool = x["pool"]

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        # Last chunk first, which leaves in the L2 cache what the scan starts with.
        number, key_head = unravel(grid[0] * grid[1] - 1 - block, grid)
        LOADED.initialize(r.loaded)
        await_inputs()
        tokens = rows_in_use(r, problem.tokens)
        sequence, start, end, first = find_chunk(r.cu_seqlens, number, tokens, CHUNK)

        @pl.when((first >= start) & (first < end) & is_live(r.slots[sequence], pool))
        def _chunk() -> None:
            count, head = jnp.minimum(end - first, CHUNK), key_head * heads.group
            direct, staged, copy = problem.staging(count, sequence, number)

            @pl.when(direct)
            def _fetch() -> None:
                q, k, _ = problem.sources(r, head)
                for (ref, column), smem in ((q, r.q_smem), (k, r.k_smem)):
                    copies.copy_in(ref, (first, column), smem, r.loaded.at[0])

            _share_gates(problem, r, head, first, count)
            pl.when(staged)(lambda: _stage(problem, r, head, first, count, r.staged.at[copy]))
            pl.when(direct)(lambda: copies.wait(r.loaded.at[0], 0))
            _mix(problem, r, number, head)

    return launch(
        body,
        name="prefill_prepare",
        blocks=grid[0] * grid[1],
        reads={k: v for k, v in x.items() if k not in ("pool", "fresh")},
        outputs={
            "mixers": jax.ShapeDtypeStruct((grid[0], heads.HV, CHUNK, 2 * CHUNK), BF16),
            "scales": jax.ShapeDtypeStruct((grid[0], heads.HV, 4, CHUNK), F32),
            "staged": jax.ShapeDtypeStruct((problem.staged_chunks, CHUNK, heads.width), BF16),
        },
        scratch={
            "q_smem": swizzled((CHUNK, SIZE), BF16),
            "k_smem": swizzled((CHUNK, SIZE), BF16),
            "lower_smem": swizzled(SQUARE, F16),
            "scores_smem": swizzled(SQUARE, F16),
            "inverse_smem": swizzled((2, *SQUARE), F16),
            "gates_smem": floats(heads.group, 2, CHUNK),
            "norms_smem": floats(CHUNK),
            "loaded": LOADED.scratch(),
        },
    )


def _stage(
    problem: Problem,
    r: SimpleNamespace,
    head: jax.Array,
    first: jax.Array,
    count: jax.Array,
    copy: Ref,
) -> None:
    """Copies the group's q, k and v, and leaves q and k in shared memory as well."""

    def move(head: jax.Array, part: int, smem: Ref = None) -> None:
        (ref, column), target = problem.sources(r, head)[part], problem.heads.starts(head)[part]

        @pl.loop(0, CHUNK, step=32)
        def _rows(start: jax.Array) -> None:
            rows, (row, offset) = pl.ds(pl.multiple_of(start, 32), 32), TOKENS.indices((32, SIZE))
            index = [first + start + row, column + offset]
            values = gather(ref, index, start + row < count, TOKENS.layout)
            values = values if values.dtype == BF16 else values.astype(F32).astype(BF16)
            store(copy.at[rows, pl.ds(target, SIZE)], values)
            if smem is not None:
                store(smem.at[rows], values)

    move(head, 0, r.q_smem)
    move(head, 1, r.k_smem)
    pl.loop(0, problem.heads.group)(lambda i: move(head + i, 2))
    plgpu.commit_smem()


def _share_gates(
    problem: Problem, r: SimpleNamespace, head: jax.Array, first: jax.Array, count: jax.Array
) -> None:
    """Fills `gates_smem` with each value head's G and beta. Padding has g = beta = 0.

    A warp takes a head, and each of its lanes two tokens.
    """
    lane, layout, group = iota(THREADS) & 31, per_thread(), problem.heads.group
    refs = (r.a, r.b) if hasattr(r, "a") else (r.g, r.beta)
    for member in (i + (iota(THREADS) >> 5) for i in range(0, group, THREADS // WARP)):
        tokens, exists = (lane, lane + WARP), member < group
        before: jax.Array | float = 0.0
        inputs = [
            [gather(ref, [first + t, head + member], exists & (t < count), layout) for ref in refs]
            for t in tokens
        ]
        if hasattr(r, "a"):
            A_log, dt_bias = (
                gather(ref, [head + member], exists, layout).astype(F32)
                for ref in (r.A_log, r.dt_bias)
            )
        for token, pair in zip(tokens, inputs, strict=True):
            g, beta = (x.astype(F32) for x in pair)
            if hasattr(r, "a"):
                g = gates.log_decay(g, A_log, dt_bias, problem.rule.lower_bound)
                beta = gates.sigmoid(beta)
            g = jnp.where(token < count, jnp.maximum(g, gates.NEGLIGIBLE), 0.0)
            scatter(r.gates_smem, [member, 0, token], before + warp_cumsum(g), exists, layout)
            beta = jnp.where(token < count, beta, 0.0)
            scatter(r.gates_smem, [member, 1, token], beta, exists, layout)
            before = warp_sum(g)


def _mix(problem: Problem, r: SimpleNamespace, number: jax.Array, first_head: jax.Array) -> None:
    rule, (row, column) = problem.rule, MMA.indices(SQUARE)

    def inverse_norms(gram: jax.Array) -> jax.Array:
        return gates.inverse_norm(jnp.sum(jnp.where(row == column, gram, 0.0), axis=1))

    # q is always brought to unit length here, to fit float16; `q_rest` undoes that if need be.
    q_unit = inverse_norms(matmul([(r.q_smem, r.q_smem.T)]))
    q_rest: Any = rule.query_scale(SIZE) * (1.0 if rule.l2norm else 1.0 / q_unit)
    kk = matmul([(r.k_smem, r.k_smem.T)])
    k_scale = inverse_norms(kk) if rule.l2norm else full((CHUNK,), 1, MMA.per_row)
    store(r.norms_smem, k_scale)
    sync()
    by_key = MMA.load_columns(r.norms_smem, SQUARE)
    kk = _narrow(jnp.where(column < row, kk * by_key * MMA.rows(k_scale, SQUARE), 0.0))
    qk = matmul([(r.q_smem, r.k_smem.T)])
    qk = _narrow(jnp.where(column <= row, qk * by_key * MMA.rows(q_unit, SQUARE), 0.0))

    @pl.loop(0, problem.heads.group)
    def _value_head(i: jax.Array) -> None:
        head, G_smem, beta_smem = first_head + i, r.gates_smem.at[i, 0], r.gates_smem.at[i, 1]
        G, last = load(G_smem, MMA.per_row), G_smem[CHUNK - 1]
        scales = r.scales.at[number, head]
        store(scales.at[KEY_SCALE], jnp.exp(G) * k_scale)
        store(scales.at[QUERY_SCALE], jnp.exp(G) * q_unit * q_rest)
        store(scales.at[STATE_SCALE], full((CHUNK,), gates.decay(last)))

        between = MMA.rows(G * LOG2_E, SQUARE) - MMA.load_columns(G_smem, SQUARE) * LOG2_E
        D = jnp.exp2(jnp.minimum(between, 0.0))
        lower = kk * (D * -MMA.load_rows(beta_smem, SQUARE)).astype(F16)
        store(r.scores_smem, qk * D.astype(F16))
        inverse, inverse_smem = invert(lower, r.lower_smem, r.inverse_smem)

        beta = MMA.load_columns(beta_smem, SQUARE)
        to_state = inverse.astype(F32) * beta * MMA.rows(jnp.exp(last - G) * k_scale, SQUARE)
        copies.await_copies_out()  # q's memory is free, once the last head's mixers have left it.
        store(r.q_smem.at[:, :CHUNK], to_state)
        to_output = matmul([(r.scores_smem, inverse_smem)]) * beta
        to_output *= q_rest if rule.l2norm else MMA.rows(q_rest, SQUARE)
        store(r.q_smem.at[:, CHUNK:], to_output)
        plgpu.commit_smem()
        copies.copy_out(r.q_smem, r.mixers, (number, head, 0, 0))

    copies.await_copies_out()


def _narrow(x: jax.Array) -> jax.Array:
    # The barrier keeps the compiler from converting elements one by one, on a slow unit.
    return lax.optimization_barrier(x).astype(F16)
