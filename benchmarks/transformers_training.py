"""Trains transformers models that have Qwen3.5's layers and random weights, patched and not.

The part `loss` teaches a narrow model Python's standard library, byte by byte. The part `speed`
times whole steps, optimizer included, on 4 of Qwen3.5-4B's 32 layers with a small vocabulary. It
also runs FLA if that is importable. On Hopper, FLA's backward needs Triton 3.7.1 or else TileLang.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import json
import multiprocessing
import os
import pathlib
import statistics
import sys
import sysconfig
import time
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks.transformers_speed import clock, modeling, running_on
from jaxgdn._bench import autotune

DEVICE = "cuda"
STEPS, BATCH, LENGTH = 200, 8, 256
TOKENS, REPEATS = 8192, 10
HEADS = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_key_value_heads": 4}
NARROW = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 1024, "head_dim": 32}
WIDE = {"vocab_size": 8192, "hidden_size": 2560, "intermediate_size": 9216, "head_dim": 256}
#: transformers takes only the recurrence from FLA. This also has FLA's conv and gated norm.
ALL_OF_FLA = "fla-whole"
#: What the other processes have not compiled of FLA by then is left to its autotuner.
COMPILE_SECONDS = 70


def build(sizes: dict[str, int], layers: int = 4) -> Any:
    sizes = sizes | HEADS | {"num_hidden_layers": layers, "num_attention_heads": 16}
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**sizes)).train()


@contextlib.contextmanager
def training_on(library: str, model: Any) -> Iterator[None]:
    def conv(x: Any, weight: Any, bias: Any, activation: str, **_: Any) -> Any:
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT

    def norm(module: Any, x: Any, z: Any) -> Any:
        return rms_norm_gated(x, z, module.weight, None, eps=module.variance_epsilon)

    with contextlib.ExitStack() as stack:
        stack.enter_context(running_on(library.partition("-")[0], model))
        if library == ALL_OF_FLA:
            from fla.modules.causal_conv1d import causal_conv1d
            from fla.modules.norm.fused_norm_gate import rms_norm_gated

            stack.enter_context(mock.patch.object(modeling, "causal_conv1d_fn", conv))
            stack.enter_context(mock.patch.object(modeling.Qwen3_5RMSNormGated, "forward", norm))
        yield


def step(model: Any, optimizer: Any, ids: torch.Tensor, autocast: bool = False) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def curve(library: str, batches: torch.Tensor, autocast: bool) -> list[float]:
    model, losses = build(NARROW), []
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    with training_on(library, model):
        for ids in batches:
            losses.append(step(model, optimizer, ids, autocast))
            schedule.step()
    return [round(x, 4) for x in torch.stack(losses).tolist()]


def loss() -> dict[str, Any]:
    """The unpatched model also runs in float32, which shows how far rounding alone moves a loss."""
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(x.read_bytes() for x in files)), dtype=torch.uint8)
    seeded = torch.Generator().manual_seed(0)
    starts = torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1), generator=seeded)
    batches = text[starts + torch.arange(LENGTH)].to(DEVICE, torch.int64)
    curves = {
        "patched": curve("jaxgdn", batches, autocast=True),
        "unpatched": curve("torch", batches, autocast=True),
        "float32": curve("torch", batches, autocast=False),
    }
    gaps = {
        name: round((torch.tensor(x) - torch.tensor(curves["unpatched"])).abs().max().item(), 4)
        for name, x in curves.items()
        if name != "unpatched"
    }
    return {"largest_gaps_to_unpatched": gaps, "losses": curves}


def wide_step(layers: int = 4) -> tuple[Any, Any]:
    """A model whose matrices are bfloat16, and a function that takes a step with it."""
    model = build(WIDE, layers)
    for matrix in (x for x in model.parameters() if x.ndim > 1):
        matrix.data = matrix.data.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)  # Every loss is the first.
    ids = torch.randint(WIDE["vocab_size"], (1, TOKENS), device=DEVICE)
    return model, functools.partial(step, model, optimizer, ids)


def speed(libraries: list[str]) -> Iterator[dict[str, Any]]:
    model, run = wide_step()
    for library in libraries:
        try:
            with training_on(library, model):
                losses = [run().item() for _ in range(3)]
                torch.cuda.reset_peak_memory_stats()
                times = [(run(), clock())[1] for _ in range(REPEATS + 1)]
        except Exception as error:
            traceback.print_exc()
            model.zero_grad()
            yield {"library": library, "error": f"{type(error).__name__}: {error}"[:300]}
            continue
        each = [round(1e3 * (end - start), 2) for start, end in itertools.pairwise(times)]
        row = {"library": library, "ms": round(statistics.median(each), 2)}
        row |= {"fastest": min(each), "slowest": max(each), "loss": round(losses[-1], 4)}
        yield row | {"peak_mib": torch.cuda.max_memory_allocated() >> 20}


def compile_a_share(index: int, count: int) -> None:
    """Fills Triton's disk cache with some of the candidates that FLA's autotuning will try."""
    from triton.runtime.autotuner import Autotuner

    turns = itertools.cycle(range(count))

    def only_compile(tuner: Any, *args: Any, **kwargs: Any) -> None:
        for config in tuner.configs:
            if next(turns) == index:
                with contextlib.suppress(Exception):  # The autotuner skips such a candidate too.
                    tuner.fn.run(*args, **kwargs | config.all_kwargs() | {"warmup": True})

    Autotuner.run = only_compile
    model, run = wide_step(layers=1)
    with training_on(ALL_OF_FLA, model):
        run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["loss", "speed"], help="both, if left out")
    part, start = parser.parse_args().part, time.monotonic()
    has_fla = part != "loss" and bool(importlib.util.find_spec("fla"))
    count = has_fla * min(12, os.cpu_count() or 1)
    spawn = multiprocessing.get_context("spawn").Process
    compilers = [spawn(target=compile_a_share, args=(i, count), daemon=True) for i in range(count)]
    results = {"device": torch.cuda.get_device_name(), "transformers": transformers.__version__}
    # TileLang prints as it compiles, and the results must be alone on stdout.
    with os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(2, 1)
        for process in compilers:
            process.start()
        if part != "speed":
            results |= loss()
            print(
                f"{time.monotonic() - start:.0f} s: {results['largest_gaps_to_unpatched']}",
                file=sys.stderr,
            )
        for process in compilers:
            process.join(max(0, start + COMPILE_SECONDS - time.monotonic()))
            process.kill()
        if part != "loss":
            autotune.tune_in_turns(contextlib.nullcontext)
            results["rows"] = []
            for row in speed(["jaxgdn", "torch", *["fla", ALL_OF_FLA] * has_fla]):
                results["rows"].append(row)
                print(f"{time.monotonic() - start:.0f} s: {row}", file=sys.stderr)
        print(json.dumps(results, indent=1), file=stdout)


if __name__ == "__main__":
    main()
