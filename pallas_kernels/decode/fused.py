"""Conv, plain decode and gated norm in one launch.

The norm needs all of a head's outputs, so a block owns a whole head. It does the conv while the
first rows of the state arrive, and then streams the rest through registers, from the L2 cache.
"""

from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.common.fusion import Fusion, prefetch_conv_state, prefetch_weights
from pallas_kernels.common.head_blocks import Block, group_obstacle, launch_heads
from pallas_kernels.common.tokens import DecayGate, beta_of, load_tokens
from pallas_kernels.decode import plain
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import prefetch, sync
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import floats, full, load
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.ring.limits import ring_obstacle
from pallas_kernels.ring.replay import replay_decode
from pallas_kernels.spec import Array, ConvAndNorm, GatedNorm, Heads, InPlace, Ring, Rule, Tokens

#: The most elements of state in each of the two tiles that are in registers at a time.
TILE = 8192


def obstacle(tokens: Tokens, pool: Array, ring: Ring | None, **more: Any) -> str | None:
    sizes = ring_obstacle(pool, ring, **more) if ring else plain.obstacle(pool)
    return sizes or group_obstacle(Heads.of(tokens, pool))


def fused_decode(
    tokens: Tokens,
    around: ConvAndNorm,
    pool: InPlace,
    ring: Ring | None,
    slots: Array,
    force_flush: Array | None,
    write_pos: Array | None,
    *,
    rule: Rule,
    norm: GatedNorm | None,
) -> tuple[Array, ...]:
    if ring:
        rows = slots, force_flush, write_pos
        return replay_decode(tokens, pool, ring, *rows, rule=rule, around=around, norm=norm)
    heads, dtype = Heads.of(tokens, pool), pool.dtype
    tile, shape = plain.state_tile(heads.K, dtype), (plain.part_rows(heads, TILE), heads.K)

    def head_start(block: Block, around: ConvAndNorm, tokens: Tokens, *_: Any) -> None:
        prefetch_weights(block, tokens, around)
        prefetch_conv_state(block, block.slot, around)
        prefetch(block.pool.at[block.slot, block.head])

    def body(block: Block, around: ConvAndNorm, tokens: Tokens, out: Ref, smem: list[Ref]) -> None:
        slot, out = block.slot, out.at[block.row, 0, block.head]
        live = is_live(slot, pool)
        pl.when(live)(lambda: store(out, advance(block, slot, around, tokens, smem)))
        pl.when(~live)(lambda: store(out, full(out.shape, 0)))

    def advance(
        block: Block, slot: jax.Array, around: ConvAndNorm, tokens: Tokens, smem: list[Ref]
    ) -> jax.Array:
        (keys_smem, values_smem, outputs_smem), head = smem, block.head
        parts = [pl.ds(start, shape[0]) for start in range(0, heads.V, shape[0])]
        upcoming = load(block.pool.at[slot, head, parts[0]], tile.layout, dtype)
        if len(parts) > 1:
            prefetch(block.pool.at[slot, head, shape[0] :])
        [raw] = load_tokens(tokens.qkv, heads, head, block.row)
        fusion = Fusion(block, around, raw, norm)
        fusion.load_state(slot)
        decay = gates.decay(DecayGate.load(tokens, block.row, head).log_decay(rule))
        token, beta = fusion.convolve(), beta_of(tokens.b[block.row, head], rule)
        for i, vector in enumerate([token.q, token.k, decay][: 2 + heads.kda]):
            store(keys_smem.at[i], vector)
        store(values_smem, token.v)
        sync()
        block.done_reading()
        q, k = (load(keys_smem.at[i], tile.per_column) for i in range(2))
        decay = tile.load_columns(keys_smem.at[2], shape) if heads.kda else decay
        step = plain.Step(tile, q, k, decay, beta, rule)
        fusion.advance_conv()
        for i, rows in enumerate(parts):
            state = upcoming
            if i + 1 < len(parts):
                upcoming = load(block.pool.at[slot, head, parts[i + 1]], tile.layout, dtype)
            state, output, _ = step(state, load(values_smem.at[rows], tile.per_row))
            store(block.pool.at[slot, head, rows], state)
            store(outputs_smem.at[rows], output)
        sync()
        return fusion.normalize(outputs_smem) if norm else load(outputs_smem)

    out = Output((slots.shape[0], 1, heads.HV, heads.V), tokens.qkv.dtype)
    buffers = pool, slots, around, tokens, out, [floats(3, heads.K), *[floats(heads.V)] * 2]
    options: dict[str, Any] = {"head_start": head_start, "meet": True, "few_registers": True}
    return launch_heads(body, *buffers, name="fused_decode", heads=heads, **options)
