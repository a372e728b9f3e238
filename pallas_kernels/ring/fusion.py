"""The causal conv before a decode step and the gated RMSNorm after it, for one head."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import gates
from pallas_kernels.compat import Ref, store
from pallas_kernels.layouts import load
from pallas_kernels.model import GatedNorm, Heads
from pallas_kernels.ring.tokens import channels


@dataclasses.dataclass(frozen=True)
class Conv:
    """The conv of a head's q, k and v, whose state is not advanced yet."""

    outputs: list[jax.Array]
    states: list[Ref]
    windows: list[list[jax.Array]]
    leads: jax.Array

    @classmethod
    def load(
        cls,
        r: SimpleNamespace,
        heads: Heads,
        slot: jax.Array,
        head: jax.Array,
        inputs: Sequence[jax.Array],
    ) -> "Conv":
        outputs, states, windows = [], [], []
        for part, x in zip(channels(heads, head), inputs, strict=True):
            state = r.conv_state.at[slot, part]
            window = [*(load(state.at[:, i]) for i in range(state.shape[1])), x]
            terms = [tap * load(r.conv_weight.at[part, i]) for i, tap in enumerate(window)]
            bias = 0.0 if r.conv_bias is None else load(r.conv_bias.at[part])
            outputs.append(gates.activate(sum(terms[1:], terms[0] + bias), "silu"))
            states.append(state)
            windows.append(window)
        return cls(outputs, states, windows, heads.leads(head))

    def advance(self) -> None:
        """Shifts the inputs in. The whole group must have read the state of q and k by now."""

        def shift(*parts: int) -> None:
            for part in parts:
                for i, tap in enumerate(self.windows[part][1:]):
                    store(self.states[part].at[:, i], tap)

        pl.when(self.leads)(lambda: shift(0, 1))
        shift(2)


def norm_gain(r: SimpleNamespace, row: jax.Array, head: jax.Array, norm: GatedNorm) -> jax.Array:
    return load(r.norm_weight) * gates.activate(load(r.z.at[row, head]), norm.activation)


def normalize(x: jax.Array, norm: GatedNorm) -> jax.Array:
    return x * lax.rsqrt(jnp.sum(x * x) * (1 / x.size) + norm.eps)
