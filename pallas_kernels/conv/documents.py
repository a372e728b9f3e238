"""The conv of documents that start from zeros, and its backward pass.

With u_t the conv's sum before the activation, and j running over the taps:

    g_t = dy_t activation'(u_t);  dx_s = sum_j weight_j g_(s + W - 1 - j)
    dweight_j = sum_t g_t x_(t - W + 1 + j);  dbias = sum_t g_t

A block owns some channels in a span of tokens, whichever documents those belong to. The backward
pass finds u again, so it reads x and dy once and writes dx, with W - 1 more tokens at either end.
Terms that would cross a document's start are selected away, since zero times NaN would not do.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common import gates
from pallas_kernels.conv.channels import Channels, Filter, Window, launch_rows
from pallas_kernels.conv.runs import Runs
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index
from pallas_kernels.mosaic.launch import Count, Output, ceil_div
from pallas_kernels.mosaic.layouts import F32
from pallas_kernels.mosaic.products.tile_products import compute_here
from pallas_kernels.mosaic.target import Live
from pallas_kernels.spec import CONV_SPAN, Array

#: The forward pass's span, and the tokens that it loads at once.
SPAN, BATCH = 32, 16
#: The backward pass has registers for fewer, so it loads these while it works on those before.
AHEAD = 4
#: For each of some tokens, its link and its rows.
Batch = list[tuple[jax.Array, ...]]


class Recent(NamedTuple):
    """The last W inputs, with zeros for all but the `reach` latest, which are of one document."""

    window: Window
    reach: jax.Array

    def then(self, link: jax.Array, x: jax.Array) -> "Recent":
        follows = link > 1
        earlier = [jnp.where(follows, y, 0.0) for y in self.window[1:]]
        latest = jnp.where(link > 0, x.astype(F32), 0.0)
        return Recent([*earlier, latest], jnp.where(follows, self.reach + 1, link))


class Reader(NamedTuple):
    channels: Channels
    links: Ref
    tokens: Count

    def load(self, first: jax.Array, count: int, *refs: Ref) -> Batch:
        """Tokens past either end read the nearest one, so that no load needs a mask."""
        places = [jnp.clip(first + i, 0, self.tokens - 1) for i in range(count)]
        return [(self.links[i], *(self.channels.packed(x, i) for x in refs)) for i in places]

    def before(self, first: jax.Array, x: Ref, width: int) -> Recent:
        recent = Recent([self.channels.zeros] * width, jnp.int32(0))
        for link, value in self.load(first - (width - 1), width - 1, x):
            recent = recent.then(link, value)
        return recent

    def batches(self, first: jax.Array, span: int, batch: int) -> jax.Array:
        return lax.div(jnp.minimum(self.tokens - first, span) + batch - 1, batch)


def forward(
    x: Array, weight: Array, bias: Array | None, links: Array, *, activation: str | None
) -> tuple[Array, ...]:
    (tokens, C), W = x.shape, weight.shape[1]

    def body(span: jax.Array, channels: Channels, *refs: Any) -> None:
        x, weight, bias, links, out, tokens = refs
        convolve, first = Filter(channels, weight, bias, activation), span * SPAN
        reader = Reader(channels, links, tokens)

        def batch(i: jax.Array, recent: Recent) -> Recent:
            for step, (link, value) in enumerate(reader.load(first + i * BATCH, BATCH, x)):
                compute_here(())  # Or the later loads would be put off.
                token, recent = first + i * BATCH + step, recent.then(link, value)
                y = jnp.where(link > 0, convolve(recent.window), 0.0)
                channels.set(out, token, to=y, where=token < tokens)
            return recent

        lax.fori_loop(0, reader.batches(first, SPAN, BATCH), batch, reader.before(first, x, W))

    runs = Runs.of(C, x.dtype, 2 * (W - 1) + BATCH // 2, x, weight, bias)
    buffers, spans = (x, weight, bias, links, Output(x.shape, x.dtype)), ceil_div(tokens, SPAN)
    return launch_rows(
        body,
        *buffers,
        Live(tokens),
        name="conv",
        rows=spans,
        channels=C,
        runs=runs,
        few_registers=True,
    )


def backward(
    x: Array,
    weight: Array,
    bias: Array | None,
    links: Array,
    d_out: Array,
    *,
    activation: str | None,
) -> tuple[Array | None, ...]:
    (tokens, C), W = x.shape, weight.shape[1]

    def body(span: jax.Array, channels: Channels, *refs: Any) -> None:
        x, weight, bias, links, d_out, d_x, d_weight, d_bias, tokens = refs
        convolve, first = Filter(channels, weight, bias, None), span * CONV_SPAN
        reader = Reader(channels, links, tokens)

        def load(i: Index, count: int = AHEAD) -> Batch:
            return reader.load(first + i * AHEAD, count, x, d_out)

        def walk(
            i: jax.Array, batch: Batch, recent: Recent, pending: Window, sums: Window
        ) -> tuple[Recent, Window, Window]:
            """`pending` is what the last W - 1 tokens have of dx. `sums` are dweight and dbias."""
            for step, (link, value, d_y) in enumerate(batch):
                compute_here(())  # Or the loads ahead would be put off, and registers run short.
                token = first + i * AHEAD + step
                recent = recent.then(jnp.where(token < tokens, link, 0), value)
                slope = gates.slope(convolve(recent.window), activation)
                g = jnp.where(recent.reach > 0, d_y.astype(F32) * slope, 0.0)
                sums = list(map(jnp.add, sums, [*(g * y for y in recent.window), g]))
                done, *pending = (
                    jnp.where(recent.reach >= W - j, y + convolve.taps[j] * g, y)
                    for j, y in enumerate([*pending, channels.zeros])
                )
                oldest = token - (W - 1)
                channels.set(d_x, oldest, to=done, where=(oldest >= first) & (oldest < tokens))
            return recent, pending, sums

        def advance(i: jax.Array, carry: Any) -> Any:
            return load(i + 1), *walk(i, *carry)

        count, zeros = reader.batches(first, CONV_SPAN, AHEAD), [channels.zeros]
        carry = load(0), reader.before(first, x, W), zeros * (W - 1), zeros * (W + 1)
        batch, recent, pending, sums = lax.fori_loop(0, count, advance, carry)
        # The next span's first tokens complete dx. Their sums are that span's.
        walk(count, [*batch[: W - 1], *load(count + 1, W - 1 - AHEAD)], recent, pending, sums)
        *of_taps, of_bias = sums
        for j, share in enumerate(of_taps):
            channels.set(d_weight, span, j, to=share)
        if d_bias is not None:
            channels.set(d_bias, span, to=of_bias)

    runs, spans = Runs.of(C, x.dtype, 4 * W, x, weight, bias, d_out), ceil_div(tokens, CONV_SPAN)
    shares = Output((spans, W, C), F32), None if bias is None else Output((spans, C), F32)
    buffers = x, weight, bias, links, d_out, Output(x.shape, x.dtype), *shares, Live(tokens)
    made = launch_rows(
        body, *buffers, name="conv_backward", rows=spans, channels=C, runs=runs, few_registers=True
    )
    return (*made, None) if bias is None else made
