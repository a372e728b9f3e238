"""The gated norm, and the decode step that ends with it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._xla import conv, recurrence
from jaxgdn._xla.indexing import is_live, where_rows
from jaxgdn._xla.recurrence import F32
from jaxgdn._xla.ring import replay_decode
from pallas_kernels.spec import Ends, GatedNorm, InPlace, Ring, Rule, Tokens


def gated_norm(
    x: jax.Array,
    z: jax.Array | None,
    weight: jax.Array | None,
    bias: jax.Array | None,
    *,
    norm: GatedNorm,
    centered: bool = False,
    gate_first: bool = False,
) -> tuple[jax.Array]:
    activate = jax.nn.sigmoid if norm.activation == "sigmoid" else jax.nn.silu
    gate = 1.0 if z is None else activate(z.astype(F32))
    y = x.astype(F32) * (gate if gate_first else 1.0)
    y = y - y.mean(axis=-1, keepdims=True) if centered else y
    y = y * lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + norm.eps)
    y = y if weight is None else y * weight
    return (((y + (0 if bias is None else bias)) * (1.0 if gate_first else gate)).astype(x.dtype),)


def fused_decode(
    tokens: Tokens,
    ends: Ends,
    pool: InPlace,
    ring: Ring | None,
    slots: jax.Array,
    force_flush: jax.Array | None,
    write_pos: jax.Array | None,
    *,
    rule: Rule,
    norm: GatedNorm | None,
    kernel: Callable[..., tuple[jax.Array, ...]] | None = None,
) -> tuple[jax.Array]:
    """Nothing is rounded between the three stages. A `kernel` runs the recurrence, if given."""
    live, moving = is_live(slots, pool), slots
    if ring and write_pos is not None:
        moving = jnp.where((write_pos >= 0) & (write_pos < ring.length), slots, -1)
    filtered = ends.conv_weight, ends.conv_bias, ends.conv_state, moving
    [qkv] = conv.decode(tokens.qkv.astype(F32), *filtered, activation="silu")
    wide = tokens._replace(qkv=qkv)
    if ring:
        rows = slots, force_flush, write_pos
        [out] = (kernel or replay_decode)(wide, pool, ring, *rows, rule=rule, out_dtype=None)
    else:
        [out] = (kernel or recurrence.decode)(wide, pool, slots, rule=rule, out_dtype=None)
    if norm:
        [out] = gated_norm(
            out, where_rows(live, ends.z)[:, None], ends.norm_weight, None, norm=norm
        )
    return (where_rows(live, out).astype(tokens.qkv.dtype),)
