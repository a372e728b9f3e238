"""The error of a 16-bit and an 8-bit state after a prompt that is prefilled in pieces.

It has the inputs and the float64 loop of `checkpoint_accuracy`. XLA's prefill is float32
throughout, so all of the error comes from rounding the state after each call. It runs on the CPU.
"""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgdn
from benchmarks.checkpoint_accuracy import FORMATS, INPUTS, draw, exact

TOKENS, PIECES, SIZE = 4096, (64, 1024), 128
NAMES = [
    "Weak decay",
    "Decay of 0.01 a step",
    "Decay of 0.1 a step",
    "Small beta",
    "Outlier channels, weak decay",
    "Correlated channels, weak decay",
    "Eight repeated keys",
]


def _prefilled(drawn: tuple[Any, ...], piece: int, dtype: str, ring: Any) -> np.ndarray:
    *vectors, beta, g, start = drawn
    state: Any = jnp.asarray(start[None], dtype)
    if ring is not None:
        state = jaxgdn.ReplayCache.create(state, num_key_heads=len(g), **ring)
    a, zeros = np.tile(np.log(np.expm1(-g.T)), (piece, 1)), np.zeros(len(g), "f")

    def call(state: Any, tokens: Any) -> Any:
        qkv, b = tokens
        return jaxgdn.prefill(qkv, a, b, zeros, zeros, state, [0], [0, piece])[1], None

    tokens = np.concatenate(vectors, axis=1), np.log(beta / (1 - beta))
    state, _ = jax.lax.scan(call, state, [x.reshape(TOKENS // piece, piece, -1) for x in tokens])
    return np.asarray(jaxgdn.read_states(state, jnp.zeros(1, "int32")))[0]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    drawn = draw([INPUTS[name] for name in NAMES], TOKENS, SIZE, kda=False)
    want, _ = exact(*drawn)

    def errors(piece: int, kind: str) -> dict[str, float]:
        wrong = _prefilled(drawn, piece, *FORMATS[kind]) - want
        found = np.linalg.norm(wrong, axis=(1, 2)) / np.linalg.norm(want, axis=(1, 2))
        return {name: float(f"{x:.3g}") for name, x in zip(NAMES, found, strict=True)}

    rows = [{"tokens": n} | {x: errors(n, x) for x in ("bfloat16", "int8")} for n in PIECES]
    print(json.dumps({"device": "CPU", "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
