"""The operations as float64 loops over tokens. Shares no code with the package."""

import numpy as np


def f64(x):
    if hasattr(x, "detach"):
        return x.detach().double().cpu().numpy().copy()
    return np.array(x, dtype=np.float64)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def step(
    state, qkv, a, b, A_log, dt_bias, scale=None, l2norm=True, lower_bound=None, beta_scale=1.0
):
    """One token through one sequence's state [HV, V, K]. Returns the output and the next state."""
    HV, V, K = state.shape
    H = (len(qkv) - HV * V) // (2 * K)
    q, k = qkv[: 2 * H * K].reshape(2, H, K)[:, np.arange(HV) // (HV // H)]
    v = qkv[2 * H * K :].reshape(HV, V)
    if l2norm:
        q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
    raw, rate = (a + dt_bias).reshape(HV, -1), np.exp(A_log)[:, None]
    g = -rate * np.logaddexp(0, raw) if lower_bound is None else lower_bound * sigmoid(rate * raw)
    state = state * np.exp(g)[:, None, :]
    delta = beta_scale * sigmoid(b)[:, None] * (v - np.einsum("hvk,hk->hv", state, k))
    state = state + delta[:, :, None] * k[:, None, :]
    return np.einsum("hvk,hk->hv", state, q) * (K**-0.5 if scale is None else scale), state


class Oracle:
    """A pool of true states."""

    def __init__(self, pool, **options):
        self.pool, self.options, self.drafts = f64(pool), options, {}

    def live(self, slot):
        return 0 <= slot < len(self.pool)

    def _step(self, state, tokens, t):
        qkv, a, b, A_log, dt_bias = tokens
        return step(state, qkv[t], a[t], b[t], A_log, dt_bias, **self.options)

    def _save(self, slot, destination):
        if self.live(destination):
            self.pool[destination] = self.pool[slot]
            self.drafts.pop(destination, None)

    def prefill(self, tokens, slots, cu_seqlens, fresh=None, save_at=None, save_slots=None):
        tokens, cu = [f64(x) for x in tokens], np.asarray(cu_seqlens).tolist()
        out = np.zeros((len(tokens[0]), *self.pool.shape[1:3]))
        for n, slot in enumerate(np.asarray(slots).tolist()):
            if self.live(slot):
                self.drafts.pop(slot, None)
                if fresh is not None and fresh[n]:
                    self.pool[slot] = 0
                saved = -1 if save_at is None else int(save_slots[n])
                cut = cu[n] + (0 if save_at is None else int(save_at[n]))
                for t in range(cu[n], cu[n + 1]):
                    if t == cut:
                        self._save(slot, saved)
                    out[t], self.pool[slot] = self._step(self.pool[slot], tokens, t)
                if cut >= cu[n + 1]:
                    self._save(slot, saved)
        return out

    def decode(self, tokens, slots):
        return self.prefill(tokens, slots, range(len(slots) + 1))[:, None]

    def verify(self, tokens, slots, cu_seqlens, parents=None):
        """Keeps a state for each draft."""
        tokens, cu = [f64(x) for x in tokens], np.asarray(cu_seqlens).tolist()
        out = np.zeros((len(tokens[0]), *self.pool.shape[1:3]))
        for n, slot in enumerate(np.asarray(slots).tolist()):
            if self.live(slot):
                states = self.drafts[slot] = []
                for i, t in enumerate(range(cu[n], cu[n + 1])):
                    parent = i - 1 if parents is None else int(parents[n][i])
                    start = self.pool[slot] if parent < 0 else states[parent]
                    out[t], state = self._step(start, tokens, t)
                    states.append(state)
        return out

    def commit(self, slots, accepted):
        for slot, kept in zip(np.asarray(slots).tolist(), np.asarray(accepted), strict=True):
            states = self.drafts.pop(slot, [])
            last = kept.max() if kept.ndim else kept - 1
            if self.live(slot) and last >= 0:
                self.pool[slot] = states[last]


def conv(history, x, weight, bias=None, silu=True):
    """x [T, C] after history [C, W - 1]. Returns the output and the new history."""
    padded, weight = np.concatenate([f64(history).T, f64(x)]), f64(weight)
    width = weight.shape[1]
    y = np.zeros((len(x), len(weight))) + (0 if bias is None else f64(bias))
    for t in range(len(x)):
        y[t] += (padded[t : t + width].T * weight).sum(1)
    return y * sigmoid(y) if silu else y, padded[len(x) :].T


def gated_norm(x, z, weight, eps=1e-6, activation="silu"):
    x, z = f64(x), f64(z)
    gate = sigmoid(z) * (z if activation == "silu" else 1)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * f64(weight) * gate


def sorted_routes(ids, experts, is_ep):
    """`expert_offsets` and `src2dst`."""
    ids = np.ravel(ids)
    order = np.argsort(np.maximum(ids, -1), kind="stable")
    dropped, src2dst = (ids < 0).sum() * is_ep, np.empty(len(ids), int)
    src2dst[order] = np.arange(len(ids)) - dropped
    offsets = np.searchsorted(np.maximum(ids, -1)[order], np.arange(experts + 1)) - dropped
    return offsets, np.where(ids < experts, src2dst, -1)


def grouped_top_k(logits, bias, top_k, groups, top_groups):
    """The chosen experts' sigmoids, and their ids."""
    weights, ids = sigmoid(f64(logits)), []
    for scores in weights + f64(bias):
        sums = np.sort(scores.reshape(groups, -1))[:, -2:].sum(axis=1)
        closed = np.argsort(-sums, kind="stable")[top_groups:]
        scores.reshape(groups, -1)[closed] = -np.inf
        ids.append(np.argsort(-scores, kind="stable")[:top_k])
    return np.take_along_axis(weights, np.array(ids), axis=1), np.array(ids)
