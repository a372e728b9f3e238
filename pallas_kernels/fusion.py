"""The causal conv before a decode step and the gated RMSNorm after it, for one head."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import gates
from pallas_kernels.compat import Ref, store
from pallas_kernels.head_blocks import await_group
from pallas_kernels.intrinsics import prefetch_at
from pallas_kernels.layouts import Tile, iota, load, per_thread
from pallas_kernels.model import GatedNorm, Heads
from pallas_kernels.tokens import Token, channels


def prefetch_conv_state(r: SimpleNamespace, heads: Heads, slot: jax.Array, head: jax.Array) -> None:
    """Or its loads would queue behind the states that the next kernel is prefetching."""
    for part in channels(heads, head):
        size = int(part.size)
        for tap in range(r.conv_state.shape[2]):
            prefetch_at(r.conv_state, [slot, part.start + iota(size), tap], per_thread(size))


class Fusion:
    """Constructing it loads all that both ends need, and makes `token` the conv's output.

    The conv's state for q and k belongs to the whole group of value heads, so the kernel must
    call `done_reading` between that and `advance_conv`.
    """

    def __init__(
        self,
        r: SimpleNamespace,
        heads: Heads,
        row: jax.Array,
        slot: jax.Array,
        head: jax.Array,
        raw: Token,
        norm: GatedNorm,
    ) -> None:
        self.refs, self.eps, self.leads = r, norm.eps, heads.leads(head)
        self.states, self.windows, outputs = {}, {}, {}
        for name, part in zip("qkv", channels(heads, head), strict=True):
            state = self.states[name] = r.conv_state.at[slot, part]
            history = (load(state.at[:, i]) for i in range(state.shape[1]))
            window = self.windows[name] = [*history, getattr(raw, name)]
            terms = [x * load(r.conv_weight.at[part, i]) for i, x in enumerate(window)]
            bias = load(r.conv_bias.at[part]) if hasattr(r, "conv_bias") else 0.0
            outputs[name] = gates.activate(sum(terms[1:], terms[0] + bias), "silu")
        self.token = dataclasses.replace(raw, **outputs)
        self.gain = load(r.norm_weight) * gates.activate(load(r.z.at[row, head]), norm.activation)

    def advance_conv(self) -> None:
        def shift(names: str) -> None:
            for name in names:
                for i, x in enumerate(self.windows[name][1:]):
                    store(self.states[name].at[:, i], x)

        await_group(self.refs)
        pl.when(self.leads)(lambda: shift("qk"))
        shift("v")

    def normalize(self, outputs_smem: Ref) -> jax.Array:
        """Each warp sums all the squares itself, which needs no more shared memory."""
        whole = load(outputs_smem, Tile.by_rows(lanes=16, vector=4).per_column)
        mean_square = jnp.sum(whole * whole) * (1 / whole.size)
        return load(outputs_smem) * lax.rsqrt(mean_square + self.eps) * self.gain
