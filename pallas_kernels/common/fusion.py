"""The causal conv before a decode step and the gated RMSNorm after it, for one head."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.common.head_blocks import Block
from pallas_kernels.common.tokens import Token, channels
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import prefetch_at
from pallas_kernels.mosaic.layouts import F32, Tile, iota, load, per_thread
from pallas_kernels.spec import ConvAndNorm, GatedNorm


def prefetch_conv_state(block: Block, slot: jax.Array, around: ConvAndNorm) -> None:
    """Or its loads would queue behind the states that the next kernel is prefetching."""
    for part in channels(block.heads, block.head):
        size = int(part.size)
        for tap in range(around.conv_weight.shape[1] - 1):
            prefetch_at(around.conv_state, [slot, part.start + iota(size), tap], per_thread(size))


class Fusion:
    """Constructing it loads all that both ends need, and makes `token` the conv's output.

    The conv's state for q and k belongs to the whole group of value heads, so the kernel must
    call `done_reading` between that and `advance_conv`.
    """

    def __init__(
        self, block: Block, slot: jax.Array, around: ConvAndNorm, raw: Token, norm: GatedNorm | None
    ) -> None:
        self.block, self.leads = block, block.heads.leads(block.head)
        self.states, self.windows, outputs = {}, {}, {}
        for name, part in zip("qkv", channels(block.heads, block.head), strict=True):
            state = self.states[name] = around.conv_state.at[slot, part]
            history = (load(state.at[:, i]) for i in range(around.conv_weight.shape[1] - 1))
            window = self.windows[name] = [*history, getattr(raw, name)]
            terms = [x * load(around.conv_weight.at[part, i]) for i, x in enumerate(window)]
            bias = 0.0 if around.conv_bias is None else load(around.conv_bias.at[part])
            outputs[name] = gates.activate(sum(terms[1:], terms[0] + bias), "silu")
        self.token = dataclasses.replace(raw, **outputs, dtype=F32)
        if norm:
            weight, z = load(around.norm_weight), load(around.z.at[block.row, block.head])
            self.gain, self.eps = weight * gates.activate(z, norm.activation), norm.eps

    def advance_conv(self) -> None:
        def shift(names: str) -> None:
            for name in names:
                for i, x in enumerate(self.windows[name][1:]):
                    store(self.states[name].at[:, i], x)

        self.block.await_group()
        pl.when(self.leads)(lambda: shift("qk"))
        shift("v")

    def normalize(self, outputs_smem: Ref) -> jax.Array:
        """Each warp sums all the squares itself, which needs no more shared memory."""
        whole = load(outputs_smem, Tile.spanning(outputs_smem.shape[0]).per_column)
        mean_square = jnp.sum(whole * whole) * (1 / whole.size)
        return load(outputs_smem) * lax.rsqrt(mean_square + self.eps) * self.gain
