"""Tokens a second of real servers with Qwen3.5-4B's sizes, as an HTTP client sees them.

A rate is that of the 256 steps by which a long answer exceeds a short one, after prompts of 128
tokens, so it leaves the prefill out. The servers of a group take turns. The drafter has
random weights, so SGLang is told to accept three of its four tokens.
"""

import collections
import itertools
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.live import models
from benchmarks.live.server import CHAINS, Server, Setup, parser, report, serving, tokens

PROMPT, SHORT, STEPS = 128, 8, 256
#: Each batch size is timed this often, and the fastest run counts.
REPEATS = {1: 6, 32: 3, 128: 3, 256: 2}


def _room(*batches: int) -> str:
    """With a prefix cache, 256 requests would need more than 60 GB of states."""
    most = max(batches)
    flags = f"--max-running-requests {most} --max-mamba-cache-size {most} --disable-radix-cache"
    flags += f" --max-total-tokens {most * (PROMPT + SHORT + STEPS + 24) + 2048}"
    flags += " --sleep-on-idle"  # Or a server that waits for its turn would keep a core busy.
    return (
        f"{flags} --cuda-graph-bs-prefill 128 --cuda-graph-bs-decode {' '.join(map(str, batches))}"
    )


#: Three servers of vLLM with 256 requests each would not fit on the GPU together.
BATCHES = {"sglang": {"decode": (1, 32, 256), "mtp": (1, 32)}, "vllm": {"decode": (1, 32, 128)}}
VLLM_ROOM = (
    "--max-num-seqs 128 --max-model-len 512 --kv-cache-memory-bytes 12G --no-enable-prefix-caching "
    "--cudagraph-capture-sizes 1 32 128"
)
ACCEPT_THREE = (("SGLANG_SIMULATE_ACC_LEN", "3"),)
SETUPS = {
    "sglang": {
        "decode": Setup("4b", "", _room(*BATCHES["sglang"]["decode"])),
        "mtp": Setup("4b", "", f"{_room(*BATCHES['sglang']['mtp'])} {CHAINS}", ACCEPT_THREE),
    },
    "vllm": {"decode": Setup("4b", "", VLLM_ROOM)},
}
#: With these flags an engine moves fewer bytes by itself.
REPLAY = {
    "sglang": {"decode": "--enable-linear-replayssm", "mtp": "--enable-linear-replayssm-spec"},
    "vllm": {"decode": "--use-replayssm"},
}
BFLOAT16 = "--mamba-ssm-dtype bfloat16"
#: Each server is a case, a side, and any of those flags. A group fits on an 80 GB GPU.
GROUPS = {
    "sglang": [
        ("mtp-off", "mtp-on", "mtp-int8", "mtp-off-replay"),
        ("decode-off", "decode-on"),
        ("decode-off-replay", "decode-int8"),
        ("decode-off-bfloat16", "decode-off-bfloat16-replay", "decode-on-bfloat16"),
    ],
    "vllm": [("decode-off", "decode-off-replay", "decode-on")],
}
_SEEDS = itertools.count()


def setups(names: Iterable[str], engine: str) -> dict[str, Setup]:
    def one(case: str, side: str, *more: str) -> Setup:
        setup, flags = SETUPS[engine][case], {"replay": REPLAY[engine][case], "bfloat16": BFLOAT16}
        return setup._replace(side=side, flags=" ".join([setup.flags, *(flags[x] for x in more)]))

    return {name: one(*name.split("-")) for name in names}


def seconds(server: Server, batch: int, count: int) -> float:
    prompts, start = [tokens(next(_SEEDS), PROMPT) for _ in range(batch)], time.perf_counter()
    server.engine.generate(prompts, count)
    return time.perf_counter() - start


def rates(servers: list[Server], batch: int) -> dict[str, int]:
    """The servers take turns, so that a slow spell of the host falls on all of them."""
    runs = collections.defaultdict(list)
    for count in (SHORT, *(SHORT, SHORT + STEPS) * REPEATS[batch]):
        for server in servers:
            runs[server.name, count].append(seconds(server, batch, count))
    extra = {x.name: min(runs[x.name, SHORT + STEPS]) - min(runs[x.name, SHORT]) for x in servers}
    return {name: round(batch * STEPS / time) for name, time in extra.items()}


def profile(server: Server, batch: int, folder: Path) -> None:
    """Of a whole answer, its prefill included."""
    trace = {"profile_id": f"{server.name}-{batch}", "with_stack": False, "record_shapes": False}
    server.post("/start_profile", output_dir=str(folder), activities=["CPU", "GPU"], **trace)
    seconds(server, batch, 24)
    server.post("/stop_profile")


def measure(names: tuple[str, ...], options: Any) -> list[dict[str, Any]]:
    rows = {name: dict(zip(("case", "side"), name.split("-", 1), strict=True)) for name in names}
    with serving(setups(names, options.engine), options) as servers:
        for server in servers:
            server.wait()
        takers = {
            batch: [x for x in servers if batch in BATCHES[options.engine][rows[x.name]["case"]]]
            for batch in REPEATS
        }
        found = {batch: rates(takers[batch], batch) for batch in REPEATS}
        results = [
            row | {"rates": {batch: x[name] for batch, x in found.items() if name in x}}
            for name, row in rows.items()
        ]
        print(*map(json.dumps, results), sep="\n", file=sys.stderr, flush=True)
        for batch in [*REPEATS] * options.profile:
            for server in takers[batch]:
                profile(server, batch, options.folder)
    return results


def main() -> None:
    arguments = parser(__doc__, GROUPS)
    arguments.add_argument("--profile", action="store_true", help="also store SGLang's traces")
    options = arguments.parse_args()
    if options.profile and options.engine != "sglang":
        arguments.error("--profile needs --engine sglang")
    models.write(options.folder, ["4b"])
    rows = [row for group in GROUPS[options.engine] for row in measure(group, options)]
    report(rows, options)


if __name__ == "__main__":
    main()
