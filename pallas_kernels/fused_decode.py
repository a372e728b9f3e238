"""Conv, plain decode and gated norm in one launch.

The norm needs all of a head's outputs, so a block owns a whole head. It does the conv while the
first rows of the state arrive, and then streams the state through registers.
"""

from types import SimpleNamespace

import jax
from jax.experimental import pallas as pl

from pallas_kernels import gates
from pallas_kernels.compat import store
from pallas_kernels.decode import Step, state_tile
from pallas_kernels.fusion import Fusion, prefetch_conv_state
from pallas_kernels.head_blocks import done_reading, launch_heads
from pallas_kernels.intrinsics import prefetch, sync
from pallas_kernels.launch import Buffer, Results
from pallas_kernels.layouts import floats, full, load
from pallas_kernels.model import GatedNorm, Heads, Rule, is_live
from pallas_kernels.ring.replay import replay_decode
from pallas_kernels.tokens import load_token

#: Elements of state in each of the two tiles that are in registers at a time.
TILE = 8192


def fused_decode(*, rule: Rule, norm: GatedNorm, **x: Buffer) -> Results:
    if "cursors" in x:
        return replay_decode(rule=rule, norm=norm, **x)
    heads, dtype = Heads.of(x["qkv"], x["pool"]), x["pool"].dtype
    tile, shape = state_tile(heads.K, dtype), (min(TILE // heads.K, heads.V), heads.K)

    def head_start(r: SimpleNamespace, slot: jax.Array, head: jax.Array) -> None:
        prefetch_conv_state(r, heads, slot, head)
        prefetch(r.pool.at[slot, head])

    def body(r: SimpleNamespace, row: jax.Array, head: jax.Array) -> None:
        slot, out = r.slots[row], r.out.at[row, 0, head]
        pl.when(is_live(slot, r.pool))(lambda: store(out, advance(r, row, slot, head)))
        pl.when(~is_live(slot, r.pool))(lambda: store(out, full(out.shape, 0)))

    def advance(r: SimpleNamespace, row: jax.Array, slot: jax.Array, head: jax.Array) -> jax.Array:
        parts = [pl.ds(start, shape[0]) for start in range(0, heads.V, shape[0])]
        upcoming = load(r.pool.at[slot, head, parts[0]], tile.layout, dtype)
        fusion = Fusion(r, heads, row, slot, head, load_token(r, row, head, heads, rule), norm)
        token, decay = fusion.token, gates.decay(fusion.token.log_decay)
        for i, vector in enumerate([token.q, token.k, decay][: 2 + decay.ndim]):
            store(r.keys_smem.at[i], vector)
        store(r.values_smem, token.v)
        sync()
        done_reading(r)
        q, k = (load(r.keys_smem.at[i], tile.per_column) for i in range(2))
        decay = tile.load_columns(r.keys_smem.at[2], shape) if decay.ndim else decay
        step = Step(tile, q, k, decay, token.beta, rule)
        fusion.advance_conv()
        for i, rows in enumerate(parts):
            state = upcoming
            if i + 1 < len(parts):
                upcoming = load(r.pool.at[slot, head, parts[i + 1]], tile.layout, dtype)
            state, output = step(state, load(r.values_smem.at[rows], tile.per_row))
            store(r.pool.at[slot, head, rows], state)
            store(r.outputs_smem.at[rows], output)
        sync()
        return fusion.normalize(r.outputs_smem)

    out = jax.ShapeDtypeStruct((x["qkv"].shape[0], 1, heads.HV, heads.V), x["qkv"].dtype)
    return launch_heads(
        body,
        x,
        name="fused_decode",
        heads=heads,
        head_start=head_start,
        scratch={
            "keys_smem": floats(3, heads.K),
            "values_smem": floats(heads.V),
            "outputs_smem": floats(heads.V),
        },
        outputs={"out": out},
        meet=True,
    )
