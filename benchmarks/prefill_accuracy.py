"""The error of prefill where keys repeat and little decays, which is where rounding builds up."""

import concurrent.futures
import itertools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgdn

TOKENS, SIZE, LOG_DECAY = 8192, 128, -1e-4
BETAS = 0.5, 1.0, 1.5, 1.7, 1.9, 1.99, 2.0
KEYS = "random", "unit vector", "repeated", "noisy"
#: Each is one head.
CASES = list(itertools.product(BETAS, KEYS))


def inputs() -> list[np.ndarray]:
    """q, k and v in bfloat16, [tokens, case, size]. No query is like its key."""
    q, k, v = np.random.default_rng(0).standard_normal((3, TOKENS, len(CASES), SIZE), np.float32)
    for head, (_, kind) in enumerate(CASES):
        own = k[:, head].copy()
        kinds = own, np.eye(SIZE)[0], own[0], own[0] + 0.02 * own
        k[:, head] = kinds[KEYS.index(kind)]
    return [x.astype(jnp.bfloat16) for x in (q, k, v)]


def exact(q: Any, k: Any, v: Any, beta: np.ndarray) -> list[np.ndarray]:
    """The outputs and the final states, from a loop over the tokens in float64."""
    q, k, v = (x.astype(float)[..., None] for x in (q, k, v))
    q, k = (x / np.sqrt(np.sum(x * x, axis=2, keepdims=True) + 1e-6) for x in (q, k))
    state, out = np.zeros((len(CASES), SIZE, SIZE)), np.zeros((len(CASES), TOKENS, SIZE))
    for t in range(TOKENS):
        state *= np.exp(LOG_DECAY)
        state += beta[:, None, None] * (v[t] - state @ k[t]) * k[t].swapaxes(1, 2)
        out[:, t] = (state @ q[t])[..., 0] * SIZE**-0.5
    return [out, state]


def prefill(qkv: list[Any], beta: np.ndarray, kda: bool, raw: bool, backend: str) -> list[Any]:
    gate = (len(CASES), SIZE) if kda else (len(CASES),)
    g, options = LOG_DECAY, dict[str, Any](use_qk_l2norm_in_kernel=True, state_v_first=True)
    if raw:
        g, beta = np.log(np.expm1(-g)), np.log(beta / np.maximum(2 - beta, 1e-12))
        options |= {"use_gate_in_kernel": True, "A_log": jnp.zeros(len(CASES))}
        options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    gates = jnp.full((TOKENS, *gate), g), jnp.broadcast_to(beta, (TOKENS, len(CASES)))
    operands = (jnp.asarray(x)[None] for x in (*qkv, *gates))
    out, state = jaxgdn.fla_chunk_gated_delta_rule(
        *operands, output_final_state=True, backend=backend, **options
    )
    return [np.asarray(x[0], float) for x in (out.swapaxes(1, 2), state)]


def main() -> None:
    qkv, beta, rows = inputs(), np.array([beta for beta, _ in CASES]), []
    runs = list(itertools.product((False, True), (False, True), ("mosaic", "xla")))
    with concurrent.futures.ThreadPoolExecutor(len(runs)) as threads:  # They compile side by side.
        results = threads.map(lambda run: prefill(qkv, beta, *run), runs)
        want = exact(*qkv, beta)
    for (kda, raw, backend), got in zip(runs, results, strict=True):
        errors = [
            np.linalg.norm(x - y, axis=(1, 2)) / np.linalg.norm(y, axis=(1, 2))
            for x, y in zip(got, want, strict=True)
        ]
        worst = np.max(errors, axis=0).reshape(len(BETAS), len(KEYS)).max(axis=1)
        rows.append({"backend": backend, "kda": kda, "raw": raw, "errors": worst.round(5).tolist()})
    report = {"device": jax.devices()[0].device_kind, "betas": BETAS, "rows": rows}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
