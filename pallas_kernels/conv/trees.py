"""The conv of a tree of drafts, in which a window follows a draft's ancestors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.conv.channels import Window
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import Count

#: The drafts whose loads are in flight together.
BATCH = 4


def for_each_window(
    history: Window,
    drafts: Count,
    parents: Ref,
    read: Callable[[jax.Array], jax.Array],
    visit: Callable[[jax.Array, Window, jax.Array], None],
) -> None:
    """Calls `visit(draft, window, exists)`. `read` gives the input of one of the `drafts`."""

    def window(place: jax.Array) -> Window:
        """Places below 0 count back through the history. A parent that is not earlier gives NaN."""
        inputs = [jnp.where((place == 0) | (parents[place] < place), read(place), jnp.nan)]
        for depth in range(1, len(history) + 1):
            parent = parents[jnp.maximum(place, 0)]
            place = jnp.where((parent >= 0) & (parent < place), parent, jnp.minimum(place, 0) - 1)
            value = read(jnp.maximum(place, 0))
            for i in range(-depth, 0):
                value = jnp.where(place == i, history[i], value)
            inputs.append(value)
        return inputs[::-1]

    @pl.loop(0, lax.div(jnp.int32(drafts) + BATCH - 1, BATCH))
    def _batch(i: jax.Array) -> None:
        places = [i * BATCH + j for j in range(BATCH)]
        windows = [window(jnp.minimum(place, drafts - 1)) for place in places]
        for place, inputs in zip(places, windows, strict=True):
            visit(place, inputs, place < drafts)
