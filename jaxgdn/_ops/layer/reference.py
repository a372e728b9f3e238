"""The conv, the recurrence and the gated norm of a decode step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgdn._ops.conv import reference as conv
from jaxgdn._ops.indexing import is_live, where_rows
from jaxgdn._ops.norm.reference import gated_norm
from jaxgdn._ops.recurrent import decode_reference as recurrence
from jaxgdn._ops.recurrent.decode_reference import F32
from jaxgdn._ops.recurrent.ring_reference import replay_decode
from pallas_kernels.spec import ConvAndNorm, GatedNorm, InPlace, Ring, Rule, Tokens


def fused_decode(
    tokens: Tokens,
    around: ConvAndNorm,
    pool: InPlace,
    ring: Ring | None,
    slots: jax.Array,
    force_flush: jax.Array | None,
    write_pos: jax.Array | None,
    conv_slots: jax.Array | None = None,
    *,
    rule: Rule,
    norm: GatedNorm | None,
    kernel: Callable[..., tuple[jax.Array, ...]] | None = None,
) -> tuple[jax.Array]:
    """Nothing is rounded between the three stages. A `kernel` runs the recurrence, if given."""
    live, moving = is_live(slots, pool), slots if conv_slots is None else conv_slots
    if ring and write_pos is not None:
        moving = jnp.where((write_pos >= 0) & (write_pos < ring.length), slots, -1)
    filtered = around.conv_weight, around.conv_bias, around.conv_state, moving
    [qkv] = conv.decode(tokens.qkv.astype(F32), *filtered, activation="silu")
    wide = tokens._replace(qkv=qkv)
    if ring:
        rows = slots, force_flush, write_pos
        [out] = (kernel or replay_decode)(wide, pool, ring, *rows, rule=rule, out_dtype=None)
    else:
        [out] = (kernel or recurrence.decode)(wide, pool, slots, rule=rule, out_dtype=None)
    if norm:
        [out] = gated_norm(
            out, where_rows(live, around.z)[:, None], around.norm_weight, None, norm=norm
        )
    return (where_rows(live, out).astype(tokens.qkv.dtype),)
