"""What the demo and the check compare with: NumPy, float64, and one token at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgdn._models.layer import Layer
from pallas_kernels.spec import Rule

USUAL = Rule()


def wide(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.array(x, np.float64), tree)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def conv(x: np.ndarray, weight: np.ndarray, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The output for one sequence [tokens, C], and its new window [C, W - 1]."""
    raw = np.concatenate([window.T, x])
    y = np.sum([tap * raw[i : i + len(x)] for i, tap in enumerate(weight.T)], axis=0)
    return y * sigmoid(y), raw[len(x) :].T


def recur(tokens: Any, state: np.ndarray, rule: Rule = USUAL) -> tuple[np.ndarray, np.ndarray]:
    """The output for one sequence's qkv, a, b, A_log and dt_bias, and its new state [HV, V, K]."""
    (qkv, a, b, A_log, dt_bias), (HV, V, K) = tokens, state.shape
    *qk, v = np.split(qkv, [(qkv.shape[1] - HV * V) // 2, qkv.shape[1] - HV * V], axis=1)
    q, k = (y.reshape(len(y), -1, K).repeat(HV * K // y.shape[1], axis=1) for y in qk)
    q, k = (y / np.sqrt(np.square(y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
    v, rate, bound = v.reshape(-1, HV, V), np.exp(A_log)[:, None], rule.lower_bound
    a = a.reshape(len(a), HV, -1) + dt_bias.reshape(HV, -1)
    decay = np.exp(-rate * np.logaddexp(0, a) if bound is None else bound * sigmoid(rate * a))
    beta, out = rule.beta_scale * sigmoid(b), np.empty(v.shape)
    for t in range(len(qkv)):
        state = state * decay[t, :, None]
        delta = beta[t, :, None] * (v[t] - np.einsum("hvk,hk->hv", state, k[t]))
        state += delta[..., None] * k[t, :, None]
        out[t] = np.einsum("hvk,hk->hv", state, q[t]) * K**-0.5
    return out, state


def norm(x: Any, z: Any, weight: Any, eps: float = 1e-6, activation: str = "silu") -> np.ndarray:
    gate = sigmoid(z) * (1 if activation == "sigmoid" else z)
    return x * weight / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps) * gate


def run_sequence(layers: Sequence[Layer], x: np.ndarray) -> np.ndarray:
    """What the layers, each with a residual connection, add to a sequence [tokens, hidden]."""
    hidden = x.astype(np.float64)
    for layer in layers:
        hidden = hidden + _run_layer(wide(layer), hidden)
    return hidden - x


def _run_layer(layer: Any, x: np.ndarray) -> np.ndarray:
    heads, taps = layer._heads, layer.conv_weight
    qkv, _ = conv(x @ layer.qkv_proj, taps, np.zeros_like(taps[:, 1:]))
    z, a = (np.linalg.multi_dot([x, *jax.tree.leaves(w)]) for w in (layer.z_proj, layer.a_proj))
    tokens = qkv, a, x @ layer.b_proj, layer.A_log, layer.dt_bias
    out, _ = recur(tokens, np.zeros((heads.HV, heads.V, heads.K)), Rule(**layer._rule))
    out = norm(out, z.reshape(out.shape), layer.norm_weight, layer.eps, layer.activation)
    return out.reshape(len(x), -1) @ layer.out_proj
