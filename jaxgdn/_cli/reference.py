"""The demo's reference: a stack of layers in NumPy and float64, one token at a time."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxgdn._models.layer import Layer


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _silu(x: np.ndarray) -> np.ndarray:
    return x * _sigmoid(x)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6)


def run_sequence(layers: Sequence[Layer], x: np.ndarray) -> np.ndarray:
    """What the layers, each with a residual connection, add to a sequence [tokens, hidden]."""
    hidden = x.astype(np.float64)
    for layer in layers:
        wide = jax.tree.map(lambda w: np.asarray(w, np.float64), layer)
        hidden = hidden + _run_layer(wide, hidden)
    return hidden - x


def _run_layer(layer: Layer, x: np.ndarray) -> np.ndarray:
    heads, tokens, taps = layer._heads, len(x), np.asarray(layer.conv_weight).T
    raw = np.pad(x @ layer.qkv_proj, ((len(taps) - 1, 0), (0, 0)))
    qkv = _silu(np.sum([tap * raw[i : i + tokens] for i, tap in enumerate(taps)], axis=0))
    q, k, v = np.split(qkv, [heads.H * heads.K, 2 * heads.H * heads.K], axis=1)
    q, k = (_unit(y.reshape(tokens, heads.H, 1, -1)).repeat(heads.group, 1) for y in (q, k))
    v = v.reshape(tokens, heads.HV, -1, 1)
    z, a = (np.linalg.multi_dot([x, *jax.tree.leaves(w)]) for w in (layer.z_proj, layer.a_proj))
    a, rate = (
        (a + layer.dt_bias.ravel()).reshape(tokens, heads.HV, -1),
        np.exp(layer.A_log)[:, None],
    )
    bound = layer.lower_bound
    decay = np.exp(-rate * np.logaddexp(0, a) if bound is None else bound * _sigmoid(rate * a))
    beta = layer.beta_scale * _sigmoid(x @ np.asarray(layer.b_proj))
    state, out = np.zeros((heads.HV, heads.V, heads.K)), np.empty(v.shape[:3])
    for t in range(tokens):
        state *= decay[t, :, None]
        state += beta[t, :, None, None] * (v[t] - state @ k[t].swapaxes(1, 2)) * k[t]
        out[t] = (state @ q[t].swapaxes(1, 2))[..., 0] * heads.K**-0.5
    out *= layer.norm_weight / np.sqrt(np.square(out).mean(-1, keepdims=True) + layer.eps)
    gate = _sigmoid(z) if layer.activation == "sigmoid" else _silu(z)
    return (out.reshape(tokens, -1) * gate) @ layer.out_proj
