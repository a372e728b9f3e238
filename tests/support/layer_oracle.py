"""The conv, the norm and a whole layer as float64 loops, which torch differentiates.

Shares no code with the package. Padding is never read, so it may hold NaN.
"""

import itertools

import numpy as np
import torch
from oracle import f64
from torch.nn.functional import pad, silu, softplus


def with_gradients(function, inputs, d_out):
    """The output, and the gradient of each of `inputs` that is not None."""
    tensors = [None if x is None else torch.tensor(f64(x), requires_grad=True) for x in inputs]
    out = function(*tensors)
    found = torch.autograd.grad(
        out, [x for x in tensors if x is not None], torch.tensor(f64(d_out))
    )
    return [f64(x) for x in (out, *found)]


def by_document(function, x, segment_ids):
    """`function` of each document's [tokens, channels], with zeros for padding."""
    out = torch.zeros_like(x)
    for row, ids in enumerate(np.asarray(segment_ids)):
        for name, run in itertools.groupby(range(len(ids)), ids.__getitem__):
            if name:
                tokens = list(run)
                out[row, tokens] = function(x[row, tokens])
    return out


def conv(x, weight, bias=None, activation="silu"):
    width = weight.shape[1]
    padded = pad(x, (0, 0, width - 1, 0))
    y = sum(padded[j : j + len(x)] * weight[:, j] for j in range(width))
    y = y if bias is None else y + bias
    return silu(y) if activation else y


def norm(x, z, weight, bias=None, eps=1e-6, activation="silu", centered=False, gate_first=False):
    gate = 1 if z is None else silu(z) if activation == "silu" else z.sigmoid()
    y = x * gate if gate_first else x
    y = y - y.mean(-1, keepdim=True) if centered else y
    y = y / (y.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y if gate_first else y * gate


def layer(x, given, weights):
    """One document through the `Layer` that is `given`, with `weights` by name in place of its own.

    The factors of a projection of low rank are named as in "z_proj[0]".
    """

    def project(name):
        factors = [y for key, y in weights.items() if key.startswith(name)]
        return torch.linalg.multi_dot([x, *factors])

    T, HV, K, V = len(x), len(weights["A_log"]), given.key_size, len(weights["norm_weight"])
    qk, v = conv(project("qkv_proj"), weights["conv_weight"]).tensor_split([-HV * V], 1)
    qk = qk.reshape(T, 2, -1, K)
    qk = qk / (qk.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    q, k = qk.repeat_interleave(HV // qk.shape[2], 2)[..., None].unbind(1)
    raw = project("a_proj").reshape(T, HV, 1, -1) + weights["dt_bias"].reshape(HV, 1, -1)
    rate, bound = weights["A_log"].exp()[:, None, None], given.lower_bound
    g = -rate * softplus(raw) if bound is None else bound * (rate * raw).sigmoid()
    beta = given.beta_scale * project("b_proj").sigmoid()[..., None, None]
    state, out = x.new_zeros(HV, V, K), []
    for q_t, k_t, v_t, g_t, beta_t in zip(q, k, v.reshape(T, HV, V, 1), g, beta, strict=True):
        state = state * g_t.exp()
        state = state + beta_t * (v_t - state @ k_t) @ k_t.mT
        out.append((state @ q_t)[..., 0] * K**-0.5)
    z, options = project("z_proj").reshape(T, HV, V), (given.eps, given.activation)
    normed = norm(torch.stack(out), z, weights["norm_weight"], None, *options)
    return normed.flatten(1) @ weights["out_proj"]
