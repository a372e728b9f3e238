"""How far the logits of examples/serve.py move when its states are kept in fewer bits.

The model is the first four layers of Qwen3.5-4B, with a smaller vocabulary and random weights.
Everything but the states is float32. Eight sequences are fed the same random tokens in each format,
and their last 256 steps are compared with those on float32 states.
"""

import argparse
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import transformers

from benchmarks.serve_speed import QWEN_4B, TINY, RandomWeights, loading

import qwen  # isort: skip

BATCH, WINDOW = 8, 256
FORMATS = {
    "bfloat16": {"dtype": jnp.bfloat16},
    "bfloat16, ring": {"dtype": jnp.bfloat16, "ring_length": 16},
    "int8": {"checkpoint_dtype": "int8", "ring_length": 16},
}


def logits(model: Any, tokens: np.ndarray, backend: str, **recurrent: Any) -> np.ndarray:
    options = model.options(backend, "xla", 0.0)

    @jax.shard_map(mesh=model.mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def run(weights: Any) -> jax.Array:
        def step(states: Any, position: jax.Array) -> Any:
            inputs = jnp.asarray(tokens)[position], jnp.full(BATCH, position)
            return qwen.forward(options, weights, states, *inputs, None)[::-1]

        states = qwen.empty_states(weights, BATCH, len(tokens), **recurrent)
        return jax.lax.scan(step, states, jnp.arange(len(tokens)))[1][-WINDOW:]

    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(run)(jax.tree.map(jnp.float32, model.weights)), np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a dry run on a small model")
    tiny = parser.parse_args().tiny
    sizes = TINY if tiny else QWEN_4B | {"num_hidden_layers": 4, "vocab_size": 4096}
    config, backend = transformers.Qwen3_5TextConfig(**sizes), "xla" if tiny else "mosaic"
    model = loading.build(config, RandomWeights(config), jax.devices()[:1])
    tokens = np.random.default_rng(0).integers(
        config.vocab_size, size=(40 if tiny else 2048, BATCH)
    )
    want, rows = logits(model, tokens, backend), {}
    for name, options in FORMATS.items():
        got = logits(model, tokens, backend, **options)
        rows[name] = {
            "error": float(f"{np.linalg.norm(got - want) / np.linalg.norm(want):.3g}"),
            "same_token": round(float(np.mean(got.argmax(-1) == want.argmax(-1))), 4),
        }
    machine = {"device": jax.devices()[0].device_kind, "steps": len(tokens)}
    print(json.dumps(machine | {"formats": rows}, indent=1))


if __name__ == "__main__":
    main()
