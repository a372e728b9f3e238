"""The part of each chunk that does not depend on the state. A block owns one key head of a chunk."""

from collections.abc import Mapping
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import copies, gates
from pallas_kernels.compat import Ref, store
from pallas_kernels.intrinsics import await_inputs, gather, select_vectors, sync
from pallas_kernels.launch import Buffer, Results, launch, unravel
from pallas_kernels.layouts import BF16, F32, MMA, Tile, floats, full, iota, load, swizzled
from pallas_kernels.model import is_live
from pallas_kernels.prefill.problem import CHUNK, KEY_SCALE, QUERY_SCALE, SIZE, STATE_SCALE, Problem
from pallas_kernels.sequences import find_chunk, rows_in_use
from pallas_kernels.tensor_cores import matmul

SQUARE = CHUNK, CHUNK
#: Everything that enters the inverse is at most about 1, so it can have float16's extra bits.
F16 = jnp.float16
TOKENS = Tile.by_rows(lanes=16, vector=8)
LOADED = copies.Barriers(copies=2)


def prepare(problem: Problem, x: Mapping[str, Buffer]) -> Results:
    """Returns each chunk's `mixers` (R to the state's update, and R to O), `scales` and `staged`."""
    heads, grid = problem.heads, (problem.chunks, problem.heads.H)
    pool = x["pool"]

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        number, key_head = unravel(block, grid)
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
                for (ref, column), smem in zip(
                    problem.sources(r, head), (r.q_smem, r.k_smem), strict=False
                ):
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
            "gates_smem": floats(heads.group, 3, CHUNK),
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
            values = gather(
                ref, [first + start + row, column + offset], start + row < count, TOKENS.layout
            )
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
    """Fills `gates_smem` with each value head's g, G and beta. Padding has g = beta = 0."""
    token, group = iota(CHUNK, MMA.per_row), range(problem.heads.group)
    refs = (r.a, r.b) if hasattr(r, "a") else (r.g, r.beta)
    inputs = [
        [gather(ref, [first + token, head + i], token < count, MMA.per_row) for ref in refs]
        for i in group
    ]
    for i, pair in enumerate(inputs):
        g, beta = (x.astype(F32) for x in pair)
        if hasattr(r, "a"):
            parameters = load(r.A_log.at[head + i]), load(r.dt_bias.at[head + i])
            g, beta = gates.log_decay(g, *parameters, problem.rule.lower_bound), gates.sigmoid(beta)
        g = jnp.maximum(g, gates.NEGLIGIBLE)
        store(r.gates_smem.at[i, 0], jnp.where(token < count, g, 0.0))
        store(r.gates_smem.at[i, 2], jnp.where(token < count, beta, 0.0))
    sync()
    row, column = MMA.indices(SQUARE)
    for i in group:
        earlier = jnp.where(column <= row, MMA.load_columns(r.gates_smem.at[i, 0], SQUARE), 0.0)
        store(r.gates_smem.at[i, 1], jnp.sum(earlier, axis=1))


def _mix(problem: Problem, r: SimpleNamespace, number: jax.Array, first_head: jax.Array) -> None:
    rule, (row, column) = problem.rule, MMA.indices(SQUARE)

    def inverse_norms(gram: jax.Array) -> jax.Array:
        return gates.inverse_norm(jnp.sum(jnp.where(row == column, gram, 0.0), axis=1))

    # q is always brought to unit length here, to fit float16; `q_rest` undoes that if need be.
    q_unit = inverse_norms(matmul([(r.q_smem, r.q_smem.T)]))
    q_rest = rule.query_scale(SIZE) * (1.0 if rule.l2norm else 1.0 / q_unit)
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
        head, G_smem, beta_smem = first_head + i, r.gates_smem.at[i, 1], r.gates_smem.at[i, 2]
        G, last = load(G_smem, MMA.per_row), G_smem[CHUNK - 1]
        scales = r.scales.at[number, head]
        store(scales.at[KEY_SCALE], jnp.exp(G) * k_scale)
        store(scales.at[QUERY_SCALE], jnp.exp(G) * q_unit * q_rest)
        store(scales.at[STATE_SCALE], full((CHUNK,), gates.decay(last)))

        D = jnp.exp(jnp.minimum(MMA.rows(G, SQUARE) - MMA.load_columns(G_smem, SQUARE), 0.0))
        lower = kk * (D * -MMA.load_rows(beta_smem, SQUARE)).astype(F16)
        store(r.scores_smem, qk * D.astype(F16))
        inverse, inverse_smem = _invert(lower, r.lower_smem, r.inverse_smem)

        beta = MMA.load_columns(beta_smem, SQUARE)
        to_state = inverse.astype(F32) * beta * MMA.rows(jnp.exp(last - G) * k_scale, SQUARE)
        copies.await_copies_out()  # q's memory is free, once the last head's mixers have left it.
        store(r.q_smem.at[:, :CHUNK], to_state)
        to_output = matmul([(r.scores_smem, inverse_smem)]) * beta
        store(
            r.q_smem.at[:, CHUNK:],
            to_output * (q_rest if rule.l2norm else MMA.rows(q_rest, SQUARE)),
        )
        plgpu.commit_smem()
        copies.copy_out(r.q_smem, r.mixers, (number, head, 0, 0))

    copies.await_copies_out()


def _invert(lower: jax.Array, lower_smem: Ref, inverse_smem: Ref) -> tuple[jax.Array, Ref]:
    """(I - lower)^-1 for a strictly lower triangular matrix, in registers and in shared memory.

    Block substitution: if X inverts the diagonal blocks of some size, the block that joins two of
    them is that block of X lower X. No intermediate outgrows the inverse, as powers would.
    """
    # The barrier keeps the masks from being held in registers across the loop over heads.
    row = MMA.rows(lax.optimization_barrier(iota(CHUNK, MMA.per_row)), SQUARE)
    distance = (
        row ^ MMA.indices(SQUARE)[1]
    )  # Below 2 n exactly within the diagonal blocks of size 2 n.
    identity = _narrow(jnp.where(distance == 0, 1.0, 0.0))
    store(lower_smem, lower)

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        # Two buffers, since a slower warp may still be multiplying by the last inverse.
        smem, size = inverse_smem.at[level & 1], 2 << level
        store(smem, inverse)
        plgpu.commit_smem()
        half = matmul([(inverse, lower_smem)]).astype(F16)
        joins = matmul([(half, smem)]).astype(F16)
        return select_vectors((distance & -size) == size, joins, inverse, MMA.layout)

    pairs = select_vectors(distance < 2, lower + identity, identity, MMA.layout)
    inverse = lax.fori_loop(0, 5, double, pairs)
    store(inverse_smem.at[1], inverse)
    plgpu.commit_smem()
    return inverse, inverse_smem.at[1]


def _narrow(x: jax.Array) -> jax.Array:
    # The barrier keeps the compiler from converting elements one by one, on a slow unit.
    return lax.optimization_barrier(x).astype(F16)
