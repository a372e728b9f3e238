"""Widens and rounds `Compressed` checkpoints, by the method of the kernels in `ring/`.

Every function takes any leading axes. Products are elementwise, so never TF32.
"""

from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.spec import LEAST_ENERGY, POWER_STEPS, TINY, Compressed, state_shape

F32, BF16 = jnp.float32, jnp.bfloat16


class Pending(NamedTuple):
    """Records that turn a state S into S diag(decay) + deltas^T keys."""

    #: [..., 1, K], or [..., 1, 1] for GDN.
    decay: jax.Array
    deltas: jax.Array
    keys: jax.Array

    def apply(self, states: jax.Array) -> jax.Array:
        added = jnp.einsum("...jv,...jk->...vk", self.deltas, self.keys, precision="highest")
        return states * self.decay + added

    def then(self, decay: jax.Array, delta: jax.Array, key: jax.Array) -> "Pending":
        """With one more token."""
        decay, delta, key = (x[..., None, :] for x in (decay, delta, key))
        pairs = [self.deltas, delta], [self.keys * decay, key]
        return Pending(self.decay * decay, *(jnp.concatenate(x, axis=-2) for x in pairs))


class Parts(NamedTuple):
    """Those of `Compressed`, in float32 and shaped to broadcast against a state."""

    #: [..., V, strips, strip] and [..., V, strips, 1].
    codes: jax.Array
    steps: jax.Array
    left: jax.Array
    right: jax.Array
    scales: jax.Array


def widen(heads: jax.Array) -> jax.Array:
    codes, steps, left, right, scales = _unpack(heads)
    return ((codes * steps).reshape(*codes.shape[:-2], -1) + left * right) * scales


def holds(heads: jax.Array, states: jax.Array) -> jax.Array:
    """For each head, whether it widens to its state. Devices may differ in the last bits."""
    codes, steps, left, right, scales = _unpack(heads)
    terms = (abs(codes * steps).reshape(states.shape) + abs(left * right)) * scales
    return (abs(widen(heads) - states) <= 2**-21 * terms).all(axis=(-2, -1))


@jax.jit(inline=True)
def compress_rows(states: jax.Array) -> jax.Array:
    """One row at a time, so that the temporaries and the bits do not depend on their number."""
    return lax.map(_compress, states)


def _compress(states: jax.Array) -> jax.Array:
    states = states.astype(F32)
    left = jnp.full_like(states[..., :1], states.shape[-2] ** -0.5)
    for _ in range(POWER_STEPS):
        left = _unit(_sum(states * _sum(states * left, -2), -1))
    return _pack(_round(states, left))


def fold(heads: jax.Array, pending: Pending, states: jax.Array) -> jax.Array:
    """`states`, which `pending` has made of `heads`, in their place."""
    old = _unpack(heads)
    old = old._replace(scales=old.scales * pending.decay)
    right, deltas = old.right * old.scales, pending.deltas
    direction = (right + TINY) / (_largest(right, -1) + TINY)
    added = _sum(deltas * _sum(pending.keys * direction, -1), -2).swapaxes(-1, -2)
    new = _round(states, _unit(old.left * _sum(right * direction, -1) + added))
    moved = jnp.sum(abs(deltas) * _largest(pending.keys / (old.scales + TINY), -1), axis=-2)
    quiet = (moved <= old.steps.min(axis=(-1, -2)) / 2).all(axis=-1)
    return jnp.where(quiet[..., None, None], _pack(old), _pack(new))


@jax.custom_jvp
def _without_derivative(states: jax.Array) -> jax.Array:
    return states


@_without_derivative.defjvp
def _refuse(*_: Any) -> NoReturn:
    needs = "rounding would drop the gradient, so leave `checkpoint_dtype` at None"
    raise ValueError(f"cannot differentiate through an 8-bit cache: {needs}")


def _round(states: jax.Array, left: jax.Array) -> Parts:
    form, left = Compressed(*states.shape[-2:]), _bfloat16(left)
    states = _without_derivative(states)
    energy, along = _sum(states * states, -2), _sum(states * left, -2)
    mean = (jnp.maximum(energy - along * along, 0) + LEAST_ENERGY * energy) / form.V
    scales = jnp.sqrt(mean + TINY)
    dither = ((lax.bitcast_convert_type(along, jnp.int32) & 255).astype(F32) - 127.5) / 512
    # XLA may compute a value once for each use, and the dither depends on its last bits.
    right = lax.optimization_barrier(along / scales + dither)
    rest = (states / scales - left * right).reshape(*states.shape[:-1], form.strips, form.strip)
    steps = _bfloat16(_largest(rest, -1) / 127)
    return Parts(jnp.round(rest / (steps + TINY)), steps, left, right, scales)


def _pack(parts: Parts) -> jax.Array:
    *leading, V, strips, strip = parts.codes.shape
    form = Compressed(V, strips * strip)
    arrays = (
        parts.codes.swapaxes(-2, -3).astype(jnp.int8),
        jnp.concatenate([parts.scales, parts.right], axis=-2),
        jnp.concatenate([parts.steps[..., 0], parts.left], axis=-1).astype(BF16),
    )
    raw = jnp.concatenate([x.view(jnp.int8).reshape(*leading, -1) for x in arrays], axis=-1)
    spare = [(0, 0)] * len(leading) + [(0, form.height * form.K - form.ends[-1])]
    return jnp.pad(raw, spare).reshape(*leading, form.height, form.K)


def _unpack(heads: jax.Array) -> Parts:
    *leading, V, K = state_shape(heads)
    form = Compressed(V, K)
    codes, columns, rows, _ = jnp.split(heads.reshape(*leading, -1), form.ends, axis=-1)
    codes = codes.reshape(*leading, form.strips, V, form.strip).swapaxes(-2, -3).astype(F32)
    scales, right = jnp.split(columns.view(F32).reshape(*leading, 2, K), 2, axis=-2)
    rows = rows.view(BF16).reshape(*leading, V, -1).astype(F32)
    return Parts(codes, rows[..., :-1, None], rows[..., -1:], right, scales)


def _bfloat16(x: jax.Array) -> jax.Array:
    """XLA may skip a cast there and back."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _unit(left: jax.Array) -> jax.Array:
    left /= _largest(left, -2) + TINY
    return left * lax.rsqrt(_sum(left * left, -2) + TINY)


def _sum(x: jax.Array, axis: int) -> jax.Array:
    return x.sum(axis, keepdims=True)


def _largest(x: jax.Array, axis: int) -> jax.Array:
    return abs(x).max(axis, keepdims=True)
