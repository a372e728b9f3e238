"""Sends real servers a mixture of requests, and has transformers say the same tokens in float32.

An error is that of a token's log-probability. The exit status is 1 if a server fails.
"""

import collections
import concurrent.futures
import functools
import json
import random
import secrets
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from benchmarks.live import models
from benchmarks.live.server import CHAINS, TREES, Server, Setup, parser, report, serving, tokens

#: Requests then queue, are retracted, and take over each other's slots.
CRAMPED = {
    "sglang": "--max-running-requests 24 --max-mamba-cache-size 130 --max-total-tokens 8192 "
    "--schedule-conservativeness 0.05 --chunked-prefill-size 2048 "
    "--cuda-graph-bs-decode 1 2 4 8 16 --cuda-graph-bs-prefill 64 512",
    "vllm": "--max-num-seqs 24 --max-model-len 6144 --max-num-batched-tokens 2048 "
    "--kv-cache-memory-bytes 300M --enable-prefix-caching --cudagraph-capture-sizes 4 8 16 32",
}
REPLAY = "--enable-linear-replayssm --mamba-radix-cache-strategy no_buffer"
#: Each draft has a slot, so the cache needs more room to keep the first turns until the second.
VLLM_MTP = (
    "--speculative-config.method mtp --speculative-config.num_speculative_tokens 3 "
    "--kv-cache-memory-bytes 700M"
)
CASES = {
    "sglang": {
        "off": Setup("small", "off", ""),
        "default": Setup("small", "on", ""),
        "replay": Setup("small", "on", f"{REPLAY} --disable-overlap-schedule"),
        "int8": Setup("small", "int8", ""),
        "mtp": Setup("terse", "on", CHAINS),
        "tree": Setup("terse", "on", TREES),
        "int8-mtp": Setup("terse", "int8", CHAINS),
        "moe": Setup("moe", "on", ""),
        "kda": Setup("kda", "on", ""),
        "kda-off": Setup("kda", "off", ""),
    },
    "vllm": {
        "off": Setup("small", "off", ""),
        "default": Setup("small", "on", ""),
        "no-replay": Setup("small", "on", "--no-use-replayssm"),
        "mtp": Setup("terse", "on", VLLM_MTP),
    },
}
#: The lengths of a first prompt and its answer. They end with few and with many records pending, or
#: just after a state was saved. vLLM saves one only every few hundred tokens.
TURNS = {
    "sglang": [(100, 17), (100, 20), (100, 31), (250, 9), (240, 40), (700, 200), (500, 16)],
    "vllm": [(500, 200), (1100, 31), (1800, 130), (2900, 20), (3400, 100), (3830, 17), (4000, 50)],
}
#: The most that any kind of request may be off on average. SGLang alone is about half as far off,
#: and a state that is three tokens stale is ten times as far.
LIMIT = 0.08


class Answer(NamedTuple):
    kind: str
    prompt: list[int]
    output: list[int]
    logprobs: list[float]
    cached: int
    retracted: bool


class Traffic:
    """Its requests are seeded, so the servers can be compared."""

    def __init__(self, server: Server) -> None:
        self.engine, self.answers = server.engine, list[Answer]()

    def ask(
        self, kind: str, prompt: list[int], count: int, name: str = "", to_the_end: bool = True
    ) -> list[int]:
        """Returns the prompt and its answer."""
        name = name or secrets.token_hex()
        output, logprobs, *history = self.engine.ask(name, prompt, count, to_the_end)
        if logprobs:
            self.answers.append(Answer(kind, prompt, output[: len(logprobs)], logprobs, *history))
        return prompt + output

    def crowd(
        self, kind: str, size: int, lengths: range, counts: range, **more: Any
    ) -> list[Callable[[], object]]:
        chance = random.Random(kind)

        def arrive(i: int, delay: float, length: int, count: int) -> None:
            time.sleep(delay)
            self.ask(kind, tokens((kind, i), length), count, request_name(kind, i), **more)

        draws = [(chance.random() / 2, *map(chance.choice, (lengths, counts))) for _ in range(size)]
        return [functools.partial(arrive, i, *draw) for i, draw in enumerate(draws)]

    def converse(self, length: int, count: int) -> None:
        text = self.ask("first turn", tokens((length, count), length), count)
        self.ask("second turn", text + tokens(count, 1), 24)

    def abort(self, kind: str, size: int) -> None:
        """Stops a `crowd` once all of it has arrived."""
        time.sleep(0.7)
        self.engine.abort([request_name(kind, i) for i in range(size)])

    def run(self, turns: list[tuple[int, int]]) -> list[Answer]:
        for length in (1, 2, 100):
            self.ask("alone", tokens(length, length), 24)
        together(self.crowd("crowd", 48, range(5, 400), range(10, 60)))
        long = functools.partial(self.ask, "long", tokens("long", 5000), 32)
        together([long, *self.crowd("beside a long prompt", 6, range(20, 200), range(80, 120))])
        together(functools.partial(self.converse, *turn) for turn in turns)
        for ending in range(3):
            self.ask("shared prefix", tokens("shared", 400) + tokens(ending, 90), 24)
        doomed = self.crowd("aborted", 8, range(50, 300), whole := range(700, 800))
        abort = functools.partial(self.abort, "aborted", len(doomed))
        together([abort, *doomed, *self.crowd("survivor", 4, range(50, 300), range(99, 150))])
        if sum(x.kind == "aborted" and len(x.output) in whole for x in self.answers) == len(doomed):
            raise RuntimeError("the server aborted no request")
        # SGLang admits no more than it can finish of the requests that ignore an end of text.
        together(self.crowd("pressed", 24, range(230, 270), range(230, 270), to_the_end=False))
        return self.answers


def request_name(kind: str, index: int) -> str:
    """Of one in a crowd."""
    return f"{kind}-{index:02}"


def together(calls: Iterable[Callable[[], object]]) -> None:
    with concurrent.futures.ThreadPoolExecutor(64) as threads:
        for call in [threads.submit(call) for call in calls]:
            call.result()


def verdict(answers: list[Answer], judge: models.Judge) -> dict[str, Any]:
    longest = max(answers, key=lambda x: len(x.prompt))
    control = longest._replace(kind="control", prompt=longest.prompt[-32:], retracted=False)
    answers, errors = [*answers, control], collections.defaultdict(list)
    for x, exact in zip(
        answers, judge.logprobs([x.prompt + x.output for x in answers]), strict=True
    ):
        for kind in (x.kind, *["retracted"] * x.retracted):
            errors[kind].append((exact[-len(x.output) :] - torch.tensor(x.logprobs)).abs())
    means = {kind: round(torch.cat(x).mean().item(), 4) for kind, x in errors.items()}
    lost, errors["retracted"] = means.pop("control"), []
    every = torch.cat([x for kind in means for x in errors[kind]])
    hits = sum(x.cached > len(x.prompt) / 2 for x in answers if x.kind == "second turn")
    return {
        "passed": all(x < LIMIT for x in means.values()) and lost > 4 * LIMIT and hits > 2,
        "tokens": len(every),
        "mean": round(every.mean().item(), 4),
        "max": round(every.max().item(), 3),
        "means": means,
        "mean_without_the_prompt": lost,
        "second_turns_from_the_cache": hits,
    }


def main() -> int:
    arguments = parser(__doc__, CASES)
    arguments.add_argument("cases", nargs="*", help="by default all of the engine's")
    options = arguments.parse_args()
    known, cramped = CASES[options.engine], CRAMPED[options.engine]
    if unknown := set(options.cases) - set(known):
        arguments.error(f"unknown case {min(unknown)!r}: choose from {', '.join(known)}")
    cases = {name: known[name] for name in options.cases or known}
    setups = {name: x._replace(flags=f"{cramped} {x.flags}") for name, x in cases.items()}
    models.write(options.folder, (x.model for x in setups.values()))
    judges = functools.cache(lambda model: models.Judge(options.folder / model))

    def exercise(server: Server) -> list[Answer]:
        try:
            server.wait()
            return Traffic(server).run(TURNS[options.engine])
        finally:
            server.stop()

    rows = []
    with concurrent.futures.ThreadPoolExecutor(16) as threads, serving(setups, options) as servers:
        running = {threads.submit(exercise, server): server for server in servers}
        for done in concurrent.futures.as_completed(running):
            server = running[done]
            row: dict[str, Any] = {"case": server.name, "log": server.lines("jaxgdn ")}
            if error := done.exception():
                rows.append(row | {"passed": False, "error": repr(error)})
            else:
                rows.append(row | verdict(done.result(), judges(server.setup.model)))
            print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    rows.sort(key=lambda row: list(known).index(row["case"]))
    report(rows, options)
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
