"""What fewer bits in the states cost a trained model, and how many of its drafts are accepted.

The model is that of examples/train.py. Rows of its held-out text go through decode, a token at a
time. The drafts continue the starts of the same rows.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgdn
from examples import train
from jaxgdn._generation.batch import Batch, run_block
from jaxgdn._generation.job import Job, Options
from jaxgdn._generation.runner import COMPILER_OPTIONS
from jaxgdn._generation.settings import Sampling
from jaxgdn._models.blocks import Run
from pallas_kernels.spec import PAGE

ROWS, DRAFTS, PROMPT, NEW = 32, 3, 256, 256
FORMATS: dict[str, Any] = {
    "float32": {"ring_length": 16},
    "bfloat16": {"dtype": jnp.bfloat16},
    "bfloat16, ring": {"dtype": jnp.bfloat16, "ring_length": 16},
    "int8": {"checkpoint_dtype": "int8", "ring_length": 16},
}


def decoded(model: jaxgdn.Model, tokens: np.ndarray, recurrent: Any) -> tuple[np.ndarray, ...]:
    """The loss of each of the `tokens` [length, rows] after the first, and the likeliest one."""
    sizes, width = model._architecture, -(-len(tokens) // PAGE)
    run, table = Run(sizes, None, "auto"), np.arange(ROWS * width).reshape(ROWS, width)

    @jax.jit(compiler_options=COMPILER_OPTIONS)
    def scan(model: jaxgdn.Model, tokens: jax.Array) -> Any:
        def step(states: list[Any], position: jax.Array) -> Any:
            batch = Batch.of(jnp.full((ROWS, 1), position), jnp.asarray(table))
            x = model.embed_tokens[tokens[position]]
            for i, block in enumerate(model.layers):
                x, states[i] = run_block(run, "auto", block, x, states[i], batch)
            logs = jax.nn.log_softmax(model._logits(run.normed(x, model.norm)))
            return states, (-logs[jnp.arange(ROWS), tokens[position + 1]], logs.argmax(axis=1))

        pool = jnp.zeros((table.size, sizes.key_heads, PAGE, sizes.head_size), model.norm.dtype)
        linear = [x.linear_attn for x in model.layers]
        states = [x.init_state(ROWS, **recurrent) if x else (pool, pool) for x in linear]
        return jax.lax.scan(step, states, jnp.arange(len(tokens) - 1))[1]

    return jax.device_get(scan(model, tokens))


def tokens_a_step(model: jaxgdn.Model, prompts: np.ndarray, temperature: float) -> float:
    options = Options(NEW, DRAFTS, False, ROWS, 512, 0, None, "auto", "auto")
    job = Job(model, prompts, Sampling(temperature, *[None] * 4), 0, options)
    list(job.steps(lambda *_: False))
    return round(ROWS * (NEW - 1) / (job.turns - ROWS), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", help="a folder that examples/train.py wrote (default: train one)"
    )
    parser.add_argument("--length", type=int, default=8192)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.model:
            stdout, sys.stdout = sys.stdout, sys.stderr
            train.main([folder])
            sys.stdout = stdout
        model = jaxgdn.Model.load(args.model or folder)
    _, text = train.read_texts(Path(sysconfig.get_path("stdlib")), "*.py")
    rows = next(train.batches(text, ROWS, args.length - 1))
    drafters = {"MTP": model, "lookup": dataclasses.replace(model, mtp=None)}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(lambda x: decoded(model, rows.T, x), FORMATS.values())
        rates = {
            name: [pool.submit(tokens_a_step, own, rows[:, :PROMPT], x) for x in (0.0, 0.7)]
            for name, own in drafters.items()
        }
    formats, likeliest = {}, None
    for name, (loss, best) in zip(FORMATS, results, strict=True):
        likeliest = best if likeliest is None else likeliest
        figures = loss.mean(dtype=float), loss[-1024:].mean(dtype=float), np.mean(best == likeliest)
        formats[name] = dict(
            zip(("loss", "last_loss", "same_token"), np.round(figures, 5), strict=True)
        )
    drafts = {name: [x.result() for x in pair] for name, pair in rates.items()}
    header = {"device": jax.devices()[0].device_kind, "length": args.length}
    print(json.dumps(header | {"formats": formats, "drafts": drafts}, indent=1))


if __name__ == "__main__":
    main()
