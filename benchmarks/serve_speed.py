"""Tokens a second of examples/serve.py, on our kernels and on `backend="xla"`.

The model has the sizes of Qwen3.5-4B and random bfloat16 weights, and its states are float32
unless a case has a `checkpoint_dtype`. A case gives as many prompts as its batch holds. `overall`
is all new tokens over the whole time, prefill included, and `decode` counts only the steps that
have a full batch and no prefill. Times are the host's, after compiling. The cases compile side by
side, and run one at a time.
"""

import argparse
import concurrent.futures
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import transformers

import jaxgdn
from benchmarks.sizes import QWEN_4B

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import loading
from scheduler import Server

#: For a dry run.
TINY = QWEN_4B | {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}


class RandomWeights:
    """Stands in for a `loading.SavedWeights`, with weights that are made on the device."""

    def __init__(self, config: Any) -> None:
        self.seeds, H, HV = (
            itertools.count(),
            config.linear_num_key_heads,
            config.linear_num_value_heads,
        )
        self.make_layer = jax.jit(
            lambda seed: jaxgdn.Layer.random(
                jax.random.key(seed), config.hidden_size, num_key_heads=H, num_value_heads=HV
            )
        )

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> jax.Array:
        return _uniform(next(self.seeds), shape)

    def layer(self, index: int) -> jaxgdn.Layer:
        return self.make_layer(next(self.seeds))


@jax.jit(static_argnums=1)
def _uniform(seed: int, shape: tuple[int, ...]) -> jax.Array:
    bound = shape[-1] ** -0.5
    return jax.random.uniform(jax.random.key(seed), shape, jnp.bfloat16, -bound, bound)


def measure(server: Server, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    shape = server.batch, prompt_tokens
    prompts = np.random.default_rng(0).integers(server.model.config.vocab_size, size=shape).tolist()
    list(server.stream(prompts[:1], 4))
    start = time.perf_counter()
    steps = [(len(new), time.perf_counter()) for new in server.stream(prompts, new_tokens)]
    full = [when for count, when in steps if count == server.batch]
    held, server.states = sum(x.nbytes for x in jax.tree.leaves(server.states)), None
    return {
        "overall": round(sum(count for count, _ in steps) / (steps[-1][1] - start), 1),
        "decode": round(server.batch * (len(full) - 1) / (full[-1] - full[0]), 1),
        "decode_steps": len(full) - 1,
        "median_step_ms": round(1e3 * float(np.median(np.diff(full))), 3),
        "state_mib": held >> 20,
        "temporary_mib": server.decode.memory_analysis().temp_size_in_bytes >> 20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--backends", nargs="+", default=["mosaic", "xla"])
    parser.add_argument("--attention", choices=["cudnn", "xla"], default="cudnn")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--tiny", action="store_true", help="a dry run on a small model")
    args, start = parser.parse_args(), time.perf_counter()

    def log(what: object) -> None:
        print(f"{time.perf_counter() - start:5.0f} s  {what}", file=sys.stderr, flush=True)

    sizes = TINY if args.tiny else QWEN_4B
    config = transformers.Qwen3_5TextConfig(**sizes)
    model = loading.build(config, RandomWeights(config), jax.devices()[:1])
    log("made the weights")
    pairs = list(itertools.product(args.backends, args.batches))
    cases = [{"backend": backend, "batch": n, "replay": n >= 4} for backend, n in pairs]
    # Replay need not pay in XLA, which therefore also runs without it.
    cases += [x | {"replay": False} for x in cases if x["backend"] == "xla" and x["replay"]]

    eight_bits = {"checkpoint_dtype": "int8"}
    cases += [x | eight_bits for x in cases if x["backend"] == "mosaic" and x["replay"]]

    def compile_case(case: Any) -> Server:
        length = args.prompt_tokens + args.new_tokens
        server = Server(model, length=length, attention=args.attention, **case)
        log(f"compiled {case}")
        return server

    with concurrent.futures.ThreadPoolExecutor(len(cases)) as threads:
        servers = list(threads.map(compile_case, cases))
    for case, server in zip(cases, servers, strict=True):
        case |= measure(server, args.prompt_tokens, args.new_tokens)
        log(json.dumps(case))
    setting = {x: vars(args)[x] for x in ("attention", "prompt_tokens", "new_tokens")}
    machine = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    print(json.dumps(machine | setting | {"model": sizes, "cases": cases}, indent=1))


if __name__ == "__main__":
    main()
