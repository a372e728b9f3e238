"""Prefill from end to end: its kernels in order, and when they apply."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from pallas_kernels.launch import Buffer, Results
from pallas_kernels.model import Rule
from pallas_kernels.prefill.prepare import prepare
from pallas_kernels.prefill.problem import SIZE, Problem
from pallas_kernels.prefill.scan import scan
from pallas_kernels.prefill.split import chain, summarize, useful_pieces

#: Splitting more than doubles the scan's work, so fewer pieces than this are no gain.
WORTHWHILE_PIECES = 5


def obstacle(x: Mapping[str, Any], **_: Any) -> str | None:
    if (x["a"] if "a" in x else x["g"]).ndim == 3:
        return "the Mosaic prefill kernel serves GDN, not KDA"
    if x["pool"].shape[2:] != (SIZE, SIZE):
        return (
            f"the Mosaic prefill kernel serves K = V = {SIZE}, not [V, K] = {x['pool'].shape[2:]}"
        )
    if (x["qkv"] if "qkv" in x else x["v"]).dtype == jnp.float32:
        return "the Mosaic prefill kernel serves bfloat16 and float16 activations, not float32"
    return None


def prefers_split(x: Mapping[str, Any], *, rule: Rule, **_: Any) -> bool:
    return x["slots"].size > 0 and useful_pieces(Problem.of(x, rule)) >= WORTHWHILE_PIECES


def prefill(*, rule: Rule, chunk_states: bool, split: bool = False, **x: Buffer) -> Results:
    problem = Problem.of(x, rule)
    x |= {k: x[k].reshape(problem.tokens, x[k].shape[1] * SIZE) for k in "qkv" if k in x}
    x |= prepare(problem, x)
    pieces = max(2, useful_pieces(problem)) if split else 1
    if split:
        x |= chain(x, summarize(problem, x, pieces)["maps"])
    results = scan(problem, x, pieces, chunk_states)
    return results | {"out": results["out"].reshape(problem.tokens, problem.heads.HV, SIZE)}
