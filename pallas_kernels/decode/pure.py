"""The step of `plain` without a pool: each row has a state of its own, and gets a new one.

q, k and v come apart, and either gate may be ready-made. A row of padding passes its state on.
"""

import jax
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.common.tokens import DecayGate, as_stored, beta_of
from pallas_kernels.decode.plain import BLOCK_BYTES, Step, part_rows, state_tile
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, sync
from pallas_kernels.mosaic.launch import Output, launch, unravel
from pallas_kernels.mosaic.layouts import F32, floats, full, load
from pallas_kernels.spec import Array, Heads, ReadyTokens, Rule


def decode(
    tokens: ReadyTokens, states: Array, segment_ids: Array | None, *, rule: Rule
) -> tuple[Array, ...]:
    """Returns the output and the new states."""
    heads = Heads.of(tokens, states)
    block_rows = part_rows(heads, BLOCK_BYTES // states.dtype.itemsize)
    grid = states.shape[0], heads.HV, heads.V // block_rows
    tile = state_tile(heads.K, states.dtype)

    def body(block: jax.Array, tokens: ReadyTokens, states: Ref, ids: Ref, *refs: Ref) -> None:
        row, head, part = unravel(block, grid)
        rows, (*results, decay_smem) = pl.ds(part * block_rows, block_rows), refs
        out, new = (x.at[row, head, rows] for x in results)
        await_inputs()
        q, k = (load(x.at[row, heads.key_head(head)], tile.per_column) for x in tokens[:2])
        v = load(tokens.v.at[row, head, rows], tile.per_row)
        state = load(states.at[row, head, rows], tile.layout)
        g = as_stored(tokens.g.at[row, head])
        if tokens.A_log is not None:
            weights = (as_stored(x.at[head]) for x in (tokens.A_log, tokens.dt_bias))
            g = DecayGate(g, *weights).log_decay(rule)
        if tokens.b is None:
            beta = tokens.beta[row, head].astype(F32)
        else:
            beta = beta_of(tokens.b[row, head], rule)
        decay = gates.decay(g.astype(F32))
        if heads.kda:  # As in `plain`.
            store(decay_smem, decay)
            sync()
            decay = tile.load_columns(decay_smem, state.shape)

        def step() -> None:
            stepped, output, _ = Step(tile, q, k, decay, beta, rule)(state, v)
            store(new, stepped)
            store(out, output)

        def pass_on() -> None:
            store(new, state)
            store(out, full(out.shape, 0, tile.per_row))

        if ids is None:
            step()
        else:
            pl.when(ids[row] != 0)(step)
            pl.when(ids[row] == 0)(pass_on)

    results = (Output(x.shape, x.dtype) for x in (tokens.v, states))
    buffers = tokens, states, segment_ids, *results, floats(heads.K) if heads.kda else None
    return launch(body, *buffers, name="decode", blocks=grid[0] * grid[1] * grid[2])
