"""The causal conv before a decode step and the gated RMSNorm after it, for one head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.common.head_blocks import Block
from pallas_kernels.common.tokens import Token, as_stored, channels
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import prefetch, prefetch_at
from pallas_kernels.mosaic.layouts import F32, Tile, iota, load, per_thread
from pallas_kernels.spec import ConvAndNorm, GatedNorm, Tokens


def prefetch_conv_state(block: Block, slot: jax.Array, around: ConvAndNorm) -> None:
    """Or its loads would queue behind the states that the next kernel is prefetching."""
    for part in channels(block.heads, block.head):
        size = int(part.size)
        for tap in range(around.conv_weight.shape[1] - 1):
            prefetch_at(around.conv_state, [slot, part.start + iota(size), tap], per_thread(size))


def prefetch_weights(block: Block, tokens: Tokens, around: ConvAndNorm) -> None:
    """A model last used them a whole step ago. The first row's blocks fetch them for all."""

    @pl.when(block.row == 0)
    def _first_row() -> None:
        for part in channels(block.heads, block.head):
            indices = part.start + iota(size := int(part.size))
            prefetch_at(around.conv_weight, [indices, 0], per_thread(size))
            if around.conv_bias is not None:
                prefetch_at(around.conv_bias, [indices], per_thread(size))
        prefetch(tokens.A_log.at[block.head], tokens.dt_bias.at[block.head])
        if around.norm_weight is not None:
            prefetch_at(around.norm_weight, [iota(block.heads.V)], per_thread(block.heads.V))


class Fusion:
    """Constructing it starts the loads that need no slot, and `load_state` the rest.

    The conv's state for q and k belongs to the whole group of value heads, so the kernel must
    call `done_reading` between `convolve` and `advance_conv`.
    """

    def __init__(
        self, block: Block, around: ConvAndNorm, raw: Token, norm: GatedNorm | None
    ) -> None:
        self.block, self.around, self.raw, self.norm = block, around, raw, norm
        self.parts = channels(block.heads, block.head)
        self.weights = [self._taps(around.conv_weight.at[part], 0) for part in self.parts]
        bias = around.conv_bias
        self.biases = [[] if bias is None else [as_stored(bias.at[part])] for part in self.parts]
        if norm:
            self.norm_weight = as_stored(around.norm_weight)
            self.z = as_stored(around.z.at[block.row, block.head])

    def load_state(self, slot: jax.Array) -> None:
        self.states = [self.around.conv_state.at[slot, part] for part in self.parts]
        self.windows = [[*self._taps(y, 1), x] for y, x in zip(self.states, self.raw, strict=True)]

    def convolve(self) -> Token:
        def output(window: Any, weights: Any, bias: Any) -> jax.Array:
            terms = [x.astype(F32) * w.astype(F32) for x, w in zip(window, weights, strict=True)]
            first, *rest = *(x.astype(F32) for x in bias), *terms
            return gates.activate(sum(rest, first), "silu")

        return Token(*map(output, self.windows, self.weights, self.biases))

    def advance_conv(self) -> None:
        def shift(parts: slice) -> None:
            for state, window in zip(self.states[parts], self.windows[parts], strict=True):
                for i, x in enumerate(window[1:]):
                    store(state.at[:, i], x)

        shift(slice(2, 3))
        self.block.await_group(leads := self.block.heads.leads(self.block.head))
        pl.when(leads)(lambda: shift(slice(2)))

    def normalize(self, outputs_smem: Ref) -> jax.Array:
        """Each warp sums all the squares itself, which needs no more shared memory."""
        assert self.norm
        whole = load(outputs_smem, Tile.spanning(outputs_smem.shape[0]).per_column)
        inverse = lax.rsqrt(jnp.sum(whole * whole) * (1 / whole.size) + self.norm.eps)
        gate = gates.activate(self.z.astype(F32), self.norm.activation)
        return load(outputs_smem) * inverse * (self.norm_weight.astype(F32) * gate)

    def _taps(self, ref: Ref, fewer: int) -> list[jax.Array]:
        return [as_stored(ref.at[:, i]) for i in range(self.around.conv_weight.shape[1] - fewer)]
