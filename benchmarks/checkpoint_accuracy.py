"""The output error of each way to keep a state, on inputs that are hard for 8 bits.

Each input is one head of a single sequence. Activations are float32, so that rounding the output
hides nothing. An error is relative to a float64 loop, over the 256 steps before it is taken.
"""

import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgdn

WINDOW = 256
#: The dtype of the pool, and the options of its cache if it has one.
FORMATS: dict[str, tuple[str, Any]] = {
    "float32, ring": ("float32", {}),
    "bfloat16": ("bfloat16", None),
    "bfloat16, ring": ("bfloat16", {}),
    "int8": ("float32", {"checkpoint_dtype": "int8"}),
    "int8, float16 ring": ("float32", {"checkpoint_dtype": "int8", "ring_dtype": "float16"}),
}


class Input(NamedTuple):
    vectors: str = "plain"
    #: The log decay of a step, and the most that beta can be.
    g: float = -1e-4
    beta: float = 1.0
    #: The size of the first state's elements.
    start: float = 0.0
    #: Keys are drawn from this many, unless it is zero.
    keys: int = 0


INPUTS = {
    "Gaussian channels, weak decay": Input("gaussian"),
    "Weak decay": Input(),
    "Decay of 0.01 a step": Input(g=-0.01),
    "Decay of 0.1 a step": Input(g=-0.1),
    "Decay of 1 a step": Input(g=-1.0),
    "Small beta": Input(beta=0.02),
    "Outlier channels, weak decay": Input("outliers"),
    "Outlier channels, decay of 0.01": Input("outliers", g=-0.01),
    "Outlier channels, small beta": Input("outliers", beta=0.02),
    "Correlated channels, weak decay": Input("correlated"),
    "Correlated channels, small beta": Input("correlated", beta=0.02),
    "One repeated key": Input(keys=1),
    "Eight repeated keys": Input(keys=8),
    "A first state of 1e4": Input(start=1e4),
    "A first state of 1e4, small beta": Input(start=1e4, beta=0.02),
    "Almost no writes, weak decay": Input(start=1.0, beta=1e-5),
}


def _vectors(rng: np.random.Generator, kind: str, steps: int, size: int) -> np.ndarray:
    """All but "gaussian" have been through a SiLU, as a layer's have."""
    x = rng.standard_normal((steps, size), np.float32)
    if kind == "correlated":  # The n-th direction has 1 / n of the first one's size.
        x = (x / np.arange(1, size + 1)) @ rng.standard_normal((size, size))
    x = x if kind == "gaussian" else x / (1 + np.exp(-x))
    return x * np.exp((kind == "outliers") * rng.standard_normal(size))


def draw(inputs: list[Input], steps: int, size: int, kda: bool) -> tuple[Any, ...]:
    """q, k, v [steps, heads, size], beta [steps, heads], g [heads, size or 1], and the states."""
    rng, heads = np.random.default_rng(0), []
    for x in inputs:
        q, k, v = (_vectors(rng, x.vectors, steps, size) for _ in range(3))
        k = k[rng.integers(x.keys, size=steps)] if x.keys else k
        g = x.g * np.exp(rng.uniform(-1, 1, size)) if kda else np.full(1, x.g)
        state = x.start * rng.standard_normal((size, size))
        heads.append((q, k, v, x.beta * rng.uniform(0.01, 0.99, steps), g, state))
    axes = 1, 1, 1, 1, 0, 0
    columns = zip(zip(*heads, strict=True), axes, strict=True)
    return tuple(np.stack(x, axis, dtype=np.float32) for x, axis in columns)


def exact(q: Any, k: Any, v: Any, beta: Any, g: Any, state: Any) -> tuple[np.ndarray, ...]:
    """The last states, and all outputs."""
    with jax.enable_x64():
        q, k, v, beta, g, state = (jnp.asarray(x, "float64") for x in (q, k, v, beta, g, state))
        q, k = (x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))

        def step(state: Any, token: Any) -> Any:
            q, k, v, beta = (x[:, None] for x in token)
            state *= jnp.exp(g)[:, None]
            state += (beta * (v[:, 0] - (state * k).sum(-1)))[..., None] * k
            return state, (state * q).sum(-1)

        return tuple(map(np.asarray, jax.lax.scan(step, state, (q, k, v, beta))))


def _served(drawn: tuple[Any, ...], dtype: str, ring: Any, backend: str) -> np.ndarray:
    *vectors, beta, g, state = drawn
    kda, step = g.shape[1] > 1, jaxgdn.decode
    state, g = jnp.asarray(state[None], dtype), g if kda else g[:, 0]
    if ring is not None:
        state = jaxgdn.ReplayCache.create(state, num_key_heads=len(g), kda=kda, **ring)
        step = jaxgdn.replay_decode
    step = functools.partial(step, scale=1.0, backend=backend)
    a, zeros = np.log(np.expm1(-g))[None], np.zeros_like(g)

    def one(state: Any, token: Any) -> Any:
        qkv, b = token
        return step(qkv[None], a, b[None], np.zeros(len(g), "f"), zeros, state, [0])[::-1]

    qkv = np.concatenate(vectors, axis=1).reshape(len(beta), -1)
    return np.asarray(jax.lax.scan(one, state, (qkv, np.log(beta / (1 - beta))))[1])[:, 0, 0]


def errors(
    inputs: list[str], formats: list[str], ends: list[int], size: int, kda: bool, backend: str
) -> dict[str, np.ndarray]:
    """For each format, [ends, inputs]."""
    drawn = draw([INPUTS[name] for name in inputs], max(ends), size, kda)

    def norms(x: np.ndarray) -> np.ndarray:
        return np.array([np.linalg.norm(x[end - WINDOW : end], axis=(0, 2)) for end in ends])

    _, want = exact(*drawn)
    return {x: norms(_served(drawn, *FORMATS[x], backend) - want) / norms(want) for x in formats}


def main() -> None:
    ends, rows = [4096, 32768], []
    for kda in (False, True):
        for name, found in errors([*INPUTS], [*FORMATS], ends, 128, kda, "mosaic").items():
            for end, values in zip(ends, found, strict=True):
                by_input = {x: float(f"{y:.3g}") for x, y in zip(INPUTS, values, strict=True)}
                rows.append({"kda": kda, "format": name, "steps": end, "errors": by_input})
    print(json.dumps({"device": jax.devices()[0].device_kind, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
