"""What a chunk needs that does not depend on the state. A block owns one key head of a chunk."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gates
from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, gather, scatter, sync
from pallas_kernels.mosaic.launch import Count, Output, launch, unravel
from pallas_kernels.mosaic.layouts import (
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
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tensor_cores import matmul
from pallas_kernels.mosaic.warps import warp_cumsum, warp_sum
from pallas_kernels.prefill.inverse import invert
from pallas_kernels.prefill.problem import (
    KEY_SCALE,
    QUERY_SCALE,
    SIZE,
    STATE_SCALE,
    Batch,
    Prepared,
    Problem,
)
from pallas_kernels.spec import CHUNK, NEGLIGIBLE, Array, ReadyTokens, Tokens, is_live

SQUARE = CHUNK, CHUNK
LOG2_E = math.log2(math.e)
#: Everything that enters the inverse is at most about 1, so it can have float16's extra bits.
F16 = jnp.float16
TOKENS = Tile.by_rows(lanes=16, vector=8)
LOADED = copies.Barriers(copies=2)


class Memory(NamedTuple):
    """A block's shared memory."""

    q: Ref
    k: Ref
    lower: Ref
    scores: Ref
    inverse: Ref
    gates: Ref
    norms: Ref
    loaded: Ref


def prepare(problem: Problem, batch: Batch, pool: Array) -> Prepared:
    heads, grid = problem.heads, (problem.chunks, problem.heads.H)

    def body(block: jax.Array, batch: Batch, out: Prepared, smem: Memory, last: Count) -> None:
        # Last chunk first, which leaves in the L2 cache what the scan starts with.
        number, key_head = unravel(last - block, grid)
        LOADED.initialize(smem.loaded)
        await_inputs()
        sequence, start, end, first = batch.packing.find_chunk(number, CHUNK)

        @pl.when((first >= start) & (first < end) & is_live(batch.slots[sequence], pool))
        def _chunk() -> None:
            count, head = jnp.minimum(end - first, CHUNK), key_head * heads.group
            direct, staged, copy = problem.staging(count, sequence, number)

            @pl.when(direct)
            def _fetch() -> None:
                q, k, _ = problem.sources(batch.tokens, head)
                for (ref, column), target in ((q, smem.q), (k, smem.k)):
                    copies.copy_in(ref, (first, column), target, smem.loaded.at[0])

            chunk = problem, batch.tokens, smem, head, first, count
            _share_gates(*chunk)
            pl.when(staged)(lambda: _stage(*chunk, out.staged.at[copy]))
            pl.when(direct)(lambda: copies.wait(smem.loaded.at[0], 0))
            _mix(problem, smem, out, number, head)

    out = Prepared(
        mixers=Output((grid[0], heads.HV, CHUNK, 2 * CHUNK), BF16),
        scales=Output((grid[0], heads.HV, 4, CHUNK), F32),
        staged=Output((problem.staged_chunks, CHUNK, heads.width), BF16),
    )
    smem = Memory(
        q=swizzled((CHUNK, SIZE), BF16),
        k=swizzled((CHUNK, SIZE), BF16),
        lower=swizzled(SQUARE, F16),
        scores=swizzled(SQUARE, F16),
        inverse=swizzled((2, *SQUARE), F16),
        gates=floats(heads.group, 2, CHUNK),
        norms=floats(CHUNK),
        loaded=LOADED.scratch(),
    )
    blocks = grid[0] * grid[1]
    buffers = batch, out, smem, Live(blocks - 1)
    return Prepared(*launch(body, *buffers, name="prefill_prepare", blocks=blocks))


def _stage(
    problem: Problem,
    tokens: Tokens | ReadyTokens,
    smem: Memory,
    head: jax.Array,
    first: jax.Array,
    count: jax.Array,
    copy: Ref,
) -> None:
    """Copies the group's q, k and v, and leaves q and k in shared memory as well."""

    def move(head: jax.Array, part: int, shared: Ref = None) -> None:
        ref, column = problem.sources(tokens, head)[part]
        target = problem.heads.starts(head)[part]

        @pl.loop(0, CHUNK, step=32)
        def _rows(start: jax.Array) -> None:
            rows, (row, offset) = pl.ds(pl.multiple_of(start, 32), 32), TOKENS.indices((32, SIZE))
            index = [first + start + row, column + offset]
            values = gather(ref, index, start + row < count, TOKENS.layout)
            values = values if values.dtype == BF16 else values.astype(F32).astype(BF16)
            store(copy.at[rows, pl.ds(target, SIZE)], values)
            if shared is not None:
                store(shared.at[rows], values)

    move(head, 0, smem.q)
    move(head, 1, smem.k)
    pl.loop(0, problem.heads.group)(lambda i: move(head + i, 2))
    plgpu.commit_smem()


def _share_gates(
    problem: Problem,
    tokens: Tokens | ReadyTokens,
    smem: Memory,
    head: jax.Array,
    first: jax.Array,
    count: jax.Array,
) -> None:
    """Fills `smem.gates` with each value head's G and beta. Padding has g = beta = 0.

    A warp takes a head, and each of its lanes two tokens.
    """
    lane, layout, group = iota(THREADS) & 31, per_thread(), problem.heads.group
    refs = (tokens.a, tokens.b) if isinstance(tokens, Tokens) else (tokens.g, tokens.beta)
    for member in (i + (iota(THREADS) >> 5) for i in range(0, group, THREADS // WARP)):
        places, exists = (lane, lane + WARP), member < group
        before: jax.Array | float = 0.0
        inputs = [
            [gather(ref, [first + t, head + member], exists & (t < count), layout) for ref in refs]
            for t in places
        ]
        if isinstance(tokens, Tokens):
            A_log, dt_bias = (
                gather(ref, [head + member], exists, layout).astype(F32)
                for ref in (tokens.A_log, tokens.dt_bias)
            )
        for token, pair in zip(places, inputs, strict=True):
            g, beta = (x.astype(F32) for x in pair)
            if isinstance(tokens, Tokens):
                g = gates.log_decay(g, A_log, dt_bias, problem.rule.lower_bound)
                beta = gates.sigmoid(beta)
            g = jnp.where(token < count, jnp.maximum(g, NEGLIGIBLE), 0.0)
            scatter(smem.gates, [member, 0, token], before + warp_cumsum(g), exists, layout)
            beta = jnp.where(token < count, beta, 0.0)
            scatter(smem.gates, [member, 1, token], beta, exists, layout)
            before = warp_sum(g)


def _mix(
    problem: Problem, smem: Memory, out: Prepared, number: jax.Array, first_head: jax.Array
) -> None:
    rule, (row, column) = problem.rule, MMA.indices(SQUARE)

    def inverse_norms(gram: jax.Array) -> jax.Array:
        return gates.inverse_norm(jnp.sum(jnp.where(row == column, gram, 0.0), axis=1))

    # q is always brought to unit length here, to fit float16; `q_rest` undoes that if need be.
    q_unit = inverse_norms(matmul([(smem.q, smem.q.T)]))
    q_rest: Any = rule.query_scale(SIZE) * (1.0 if rule.l2norm else 1.0 / q_unit)
    kk = matmul([(smem.k, smem.k.T)])
    k_scale = inverse_norms(kk) if rule.l2norm else full((CHUNK,), 1, MMA.per_row)
    store(smem.norms, k_scale)
    sync()
    by_key = MMA.load_columns(smem.norms, SQUARE)
    kk = _narrow(jnp.where(column < row, kk * by_key * MMA.rows(k_scale, SQUARE), 0.0))
    qk = matmul([(smem.q, smem.k.T)])
    qk = _narrow(jnp.where(column <= row, qk * by_key * MMA.rows(q_unit, SQUARE), 0.0))

    @pl.loop(0, problem.heads.group)
    def _value_head(i: jax.Array) -> None:
        head, G_smem, beta_smem = first_head + i, smem.gates.at[i, 0], smem.gates.at[i, 1]
        G, last = load(G_smem, MMA.per_row), G_smem[CHUNK - 1]
        scales = out.scales.at[number, head]
        store(scales.at[KEY_SCALE], jnp.exp(G) * k_scale)
        store(scales.at[QUERY_SCALE], jnp.exp(G) * q_unit * q_rest)
        store(scales.at[STATE_SCALE], full((CHUNK,), gates.decay(last)))

        between = MMA.rows(G * LOG2_E, SQUARE) - MMA.load_columns(G_smem, SQUARE) * LOG2_E
        D = jnp.exp2(jnp.minimum(between, 0.0))
        lower = kk * (D * -MMA.load_rows(beta_smem, SQUARE)).astype(F16)
        store(smem.scores, qk * D.astype(F16))
        inverse, inverse_smem = invert(lower, smem.lower, smem.inverse)

        beta = MMA.load_columns(beta_smem, SQUARE)
        to_state = inverse.astype(F32) * beta * MMA.rows(jnp.exp(last - G) * k_scale, SQUARE)
        copies.await_copies_out()  # q's memory is free, once the last head's mixers have left it.
        store(smem.q.at[:, :CHUNK], to_state)
        to_output = matmul([(smem.scores, inverse_smem)]) * beta
        to_output *= q_rest if rule.l2norm else MMA.rows(q_rest, SQUARE)
        store(smem.q.at[:, CHUNK:], to_output)
        plgpu.commit_smem()
        copies.copy_out(smem.q, out.mixers, (number, head, 0, 0))

    copies.await_copies_out()


def _narrow(x: jax.Array) -> jax.Array:
    # The barrier keeps the compiler from converting elements one by one, on a slow unit.
    return lax.optimization_barrier(x).astype(F16)
