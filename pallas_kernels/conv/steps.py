"""The conv of one token a row, which advances the state. A block owns some channels of a row."""

import jax
import jax.numpy as jnp

from pallas_kernels.conv.channels import Channels, Filter, launch_rows
from pallas_kernels.conv.runs import Runs
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.spec import Array, InPlace


def decode(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_state: InPlace,
    slots: Array,
    *,
    activation: str | None,
) -> tuple[Array, ...]:
    C, W = weight.shape

    def body(row: jax.Array, channels: Channels, *refs: Ref) -> None:
        x, weight, bias, state, slots, out = refs
        slot, convolve = slots[row], Filter(channels, weight, bias, activation)
        live, value = is_live(slot, state), channels.get(x, row)
        window = [*channels.columns(state, jnp.where(live, slot, 0), count=W - 1), value]
        channels.set(out, row, to=jnp.where(live, convolve(window), 0.0))
        channels.set_columns(state, slot, to=window[1:], where=live)

    floats = x, weight, bias, conv_state
    buffers, runs = (*floats, slots, Output(x.shape, x.dtype)), Runs.of(C, x.dtype, 2 * W, *floats)
    return launch_rows(body, *buffers, name="conv_decode", rows=x.shape[0], channels=C, runs=runs)
