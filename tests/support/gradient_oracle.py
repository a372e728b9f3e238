"""The delta rule and its gradients as float64 loops over tokens. Shares no code with the package.

    inputs = random_inputs(2, 100, kda=True, raw=True)
    cotangents = random_cotangents(inputs)
    got = through(jaxgdn.gated_delta_rule, inputs, *cotangents, backend="xla")
    assert_close_by_head(got, expected(inputs, *cotangents))

All results are dicts: "out", "final_state", and the gradient of each input under its name.
"""

import jax
import jax.numpy as jnp
import numpy as np
from oracle import f64, sigmoid

#: The axis of the heads. It is 2 for the others.
HEAD_AXES = {"final_state": 1, "initial_state": 1, "A_log": 0, "dt_bias": 0}
#: The loop keeps a state for each token of one such stretch at a time.
STRETCH = 128


def expected(
    inputs,
    d_out,
    d_final=None,
    *,
    segment_ids=None,
    scale=None,
    l2norm=True,
    lower_bound=None,
    beta_scale=1.0,
):
    """For `inputs` under the names of `gated_delta_rule`, and the gradients of its two outputs."""
    x = {name: f64(value) for name, value in inputs.items()}
    (B, T, H, K), (HV, V) = x["q"].shape, x["v"].shape[2:]
    ids = np.ones((B, T), int) if segment_ids is None else np.asarray(segment_ids)
    for name in ("q", "k", "v", "g", "beta"):
        x[name][ids == 0] = 0
    scale = K**-0.5 if scale is None else scale
    norms = {n: np.sqrt((x[n] ** 2).sum(-1, keepdims=True) + 1e-6) if l2norm else 1.0 for n in "qk"}
    unit = {name: x[name] / norms[name] for name in "qk"}
    q, k = (np.repeat(unit[name], HV // H, axis=2) for name in "qk")
    g, beta = x["g"].reshape(B, T, HV, -1), x["beta"]
    if "A_log" in x:
        raw = g + x.get("dt_bias", np.zeros(HV)).reshape(HV, -1)
        rate, beta = np.exp(x["A_log"])[:, None], beta_scale * sigmoid(x["beta"])
        if lower_bound is None:
            g = -rate * np.logaddexp(0, raw)
            by_raw, by_A_log = -rate * sigmoid(raw), g
        else:
            g = lower_bound * sigmoid(rate * raw)
            by_raw = g * sigmoid(-rate * raw) * rate
            by_A_log = by_raw * raw

    first = x.get("initial_state", np.zeros((B, HV, V, K)))
    d_final = np.zeros_like(first) if d_final is None else f64(d_final)
    arrays = ids, q * scale, k, x["v"], np.exp(g), beta[..., None], first, f64(d_out), d_final
    out, final, dq, dk, dv, dg, dbeta, dfirst = map(np.stack, zip(*map(_row, *arrays), strict=True))

    found = {"v": dv, "beta": dbeta[..., 0], "initial_state": dfirst}
    for name, d in (("q", dq * scale), ("k", dk)):
        d = d.reshape(B, T, H, HV // H, K).sum(3)
        along = (d * unit[name]).sum(-1, keepdims=True) * unit[name]
        found[name] = (d - along) / norms[name] if l2norm else d
    if "A_log" in x:
        found["A_log"] = (dg * by_A_log).sum((0, 1, 3))
        dg = dg * by_raw
        found["dt_bias"] = dg.sum((0, 1)).reshape(x["g"].shape[2:])
        found["beta"] = found["beta"] * beta * sigmoid(-x["beta"])
    found["g"] = dg.reshape(x["g"].shape)
    return {"out": out, "final_state": final} | {name: found[name] for name in inputs}


def _row(ids, q, k, v, decay, beta, state, d_out, d_state):
    tokens = np.flatnonzero(ids)
    starts = {t for t in tokens[1:] if ids[t] != ids[t - 1]}
    out, dq, dk, dv, dg, dbeta = map(np.zeros_like, (v, q, k, v, decay, beta))

    def step(state, t):
        decayed = np.zeros_like(state) if t in starts else state * decay[t][:, None]
        error = v[t] - _times(decayed, k[t])
        return decayed, error, decayed + _outer(beta[t] * error, k[t])

    stretches = []
    for i in range(0, len(tokens), STRETCH):
        stretches.append((tokens[i : i + STRETCH], state))
        for t in stretches[-1][0]:
            *_, state = step(state, t)
            out[t] = _times(state, q[t])
    final = state

    for stretch, state in reversed(stretches):
        steps = []
        for t in stretch:
            steps.append(step(state, t))
            state = steps[-1][-1]
        for t, (decayed, error, after) in zip(stretch[::-1], steps[::-1], strict=True):
            dq[t] = _times(after.mT, d_out[t])
            d_state = d_state + _outer(d_out[t], q[t])
            d_delta = _times(d_state, k[t])
            dv[t], dbeta[t] = beta[t] * d_delta, (d_delta * error).sum(1, keepdims=True)
            dk[t] = _times(d_state.mT, beta[t] * error) - _times(decayed.mT, dv[t])
            d_state = d_state - _outer(dv[t], k[t])
            dg[t] = (d_state * decayed).sum(1).reshape(*dg[t].shape, -1).sum(2)
            d_state = np.zeros_like(d_state) if t in starts else d_state * decay[t][:, None]
    return out, final, dq, dk, dv, dg, dbeta, d_state


def _times(matrices, vectors):
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _outer(columns, rows):
    return columns[:, :, None] * rows[:, None]


def random_inputs(
    B, T, *, H=1, HV=2, K=32, V=16, kda=False, raw=False, decay=0.1, dtype="float32", seed=0
):
    """NumPy inputs whose log decay is about -`decay` a token. That may be a list, by head.

    Only q, k and v have the `dtype`. Ready-made write strengths lie between 0 and 1.
    """
    rng, gate = np.random.default_rng(seed), (HV, K) if kda else (HV,)
    shapes = {"q": (H, K), "k": (H, K), "v": (HV, V), "g": gate, "beta": (HV,)}
    x = {name: rng.standard_normal((B, T, *shape)) for name, shape in shapes.items()}
    x["initial_state"] = rng.standard_normal((B, HV, V, K))
    rate = np.broadcast_to(decay, HV)
    if raw:
        x |= {"A_log": np.log(rate), "dt_bias": 0.5 + 0.3 * rng.standard_normal(gate)}
    else:
        x["g"] = -(rate[:, None] if kda else rate) * rng.uniform(0.8, 1.2, x["g"].shape)
        x["beta"] = sigmoid(x["beta"])
    return {n: y.astype(jnp.dtype(dtype if n in "qkv" else "float32")) for n, y in x.items()}


def random_cotangents(inputs, seed=1):
    """Gradients of the output and of the final state."""
    rng, v = np.random.default_rng(seed), inputs["v"]
    state = len(v), *v.shape[2:], inputs["k"].shape[-1]
    return rng.standard_normal(v.shape).astype(v.dtype), rng.standard_normal(state, np.float32)


def through(function, inputs, d_out, d_final=None, **options):
    """What `expected` gives, from a JAX `function` like `gated_delta_rule`, under jit."""

    @jax.jit
    def run(inputs, d_out, d_final):
        (out, final), pull_back = jax.vjp(lambda x: function(**x, **options), inputs)
        [gradients] = pull_back((d_out, jnp.zeros_like(final) if d_final is None else d_final))
        return {"out": out, "final_state": final} | gradients

    return run(inputs, d_out, d_final)


def errors_by_head(got, want):
    """For each result, the norm of each head's error over the norm of that head's values."""
    assert got.keys() == want.keys()
    errors = {}
    for name, y in want.items():
        x = f64(got[name])
        assert x.shape == y.shape, name
        axis = HEAD_AXES.get(name, 2)
        error, size = (
            np.linalg.norm(np.moveaxis(z, axis, 0).reshape(y.shape[axis], -1), axis=1)
            for z in (x - y, y)
        )
        errors[name] = error / np.maximum(size, 1e-30)
    return errors


def assert_close_by_head(got, want, tolerance=1e-2):
    errors = errors_by_head(got, want)
    wrong = {name: x for name, x in errors.items() if not (x <= tolerance).all()}
    assert not wrong, f"relative errors by head: {wrong}"
