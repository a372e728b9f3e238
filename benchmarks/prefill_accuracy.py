"""The error of the prefill kernel where keys repeat, which is where rounding is magnified.

python -m benchmarks.prefill_accuracy > prefill_accuracy.json    # needs a GPU
"""

import itertools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgdn

SIZE, LOG_DECAY = 128, -1e-4
#: Each beta, with the `beta_scale` that it is given under.
BETAS = (0.5, 1.0), (0.97, 1.0), (1.9, 2.0), (2.0, 2.0)


def keys_of(rng: np.random.Generator, length: int) -> np.ndarray:
    """Four sequences: random keys, a unit vector, one random key, and that one with noise."""
    noise, repeated = rng.standard_normal((2, length, SIZE)), rng.standard_normal(SIZE)
    kinds = noise[0], np.eye(SIZE)[0], repeated, repeated + 0.02 * noise[1]
    return np.stack([np.broadcast_to(x, (length, SIZE)) for x in kinds])


def exact(k: np.ndarray, v: np.ndarray, decay: np.ndarray, beta: float) -> list[np.ndarray]:
    """The outputs and final states, with the keys as queries."""
    k = k / np.sqrt(np.square(k).sum(-1, keepdims=True) + 1e-6)
    state, out = np.zeros((len(k), SIZE, SIZE)), np.zeros(v.shape)
    for t in range(k.shape[1]):
        state *= decay[:, t, None]
        state += beta * (v[:, t, :, None] - state @ k[:, t, :, None]) * k[:, t, None]
        out[:, t] = (state @ k[:, t, :, None])[..., 0]
    return [out, state]


def errors(kda: bool, length: int, beta: float, beta_scale: float) -> dict[str, Any]:
    rng, gate = np.random.default_rng(0), (1, SIZE) if kda else (1,)
    k = keys_of(rng, length).astype(jnp.bfloat16)
    v, count = rng.standard_normal(k.shape).astype(jnp.bfloat16), len(k)
    g = LOG_DECAY * rng.uniform(0.1, 1.9, (count * length, *gate))
    b = np.full((count * length, 1), np.log(beta / max(beta_scale - beta, 1e-12)), np.float32)
    qkv, a = np.concatenate([k, k, v], -1).reshape(-1, 3 * SIZE), np.log(np.expm1(-g))
    operands = qkv, a.astype(np.float32), b, np.zeros(1, np.float32), np.zeros(gate, np.float32)
    pool, rows = jnp.zeros((count, 1, SIZE, SIZE)), jnp.arange(count + 1)
    options: dict[str, Any] = {"scale": 1.0, "beta_scale": beta_scale, "backend": "mosaic"}
    got = jaxgdn.prefill(*map(jnp.asarray, operands), pool, rows[:-1], rows * length, **options)
    want = exact(k.astype(float), v.astype(float), np.exp(g).reshape(count, length, -1), beta)
    row: dict[str, Any] = {"kda": kda, "tokens": length, "beta": beta}
    for name, x, y in zip(("output", "state"), got, want, strict=True):
        wrong = np.asarray(x, float).reshape(y.shape) - y
        row[name] = (np.linalg.norm(wrong, axis=(1, 2)) / np.linalg.norm(y, axis=(1, 2))).tolist()
    return row


def main() -> None:
    cases = itertools.product((False, True), (256, 8192), BETAS)
    rows = [errors(kda, length, *betas) for kda, length, betas in cases]
    print(json.dumps({"device": jax.devices()[0].device_kind, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
