"""What differs between the engines: how a server is started, and how it is asked."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

#: Sends keywords to a path of the server as JSON, and returns the reply's body.
Post = Callable[..., bytes]


class Reply(NamedTuple):
    output: list[int]
    logprobs: list[float]
    #: The prompt's tokens that came from the prefix cache.
    cached: int
    retracted: bool


@dataclasses.dataclass
class SGLang:
    post: Post
    #: What its log says once it serves.
    READY = "ready to roll"

    @staticmethod
    def command(model: Path, key: str, port: int, spare_port: int) -> list[str]:
        # Each server's flags size its pools, and several share the GPU.
        flags = f"--port {port} --nccl-port {spare_port} --mem-fraction-static 0.97"
        flags += f" --admin-api-key {key} --random-seed 0"
        return ["sglang.launch_server", "--model-path", str(model), *flags.split()]

    def generate(self, prompts: Any, count: int, to_the_end: bool = True, **more: Any) -> Any:
        """Greedily, for one prompt or a list of them."""
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": to_the_end}
        return self.post("/generate", input_ids=prompts, sampling_params=sampling, **more)

    def ask(self, name: str, prompt: list[int], count: int, to_the_end: bool) -> Reply:
        reply = json.loads(self.generate(prompt, count, to_the_end, return_logprob=True, rid=name))
        facts, output = reply["meta_info"], reply["output_ids"]
        logprobs = [x[0] for x in facts.get("output_token_logprobs", ())][: len(output)]
        history = facts.get("cached_tokens", 0), bool(facts.get("num_retractions"))
        return Reply(output, logprobs, *history)

    def abort(self, names: Sequence[str]) -> None:
        for name in names:
            self.post("/abort_request", rid=name)


@dataclasses.dataclass
class Vllm:
    post: Post
    READY = "Application startup complete"

    @staticmethod
    def command(model: Path, key: str, port: int, spare_port: int) -> list[str]:
        flags = f"--port {port} --api-key {key} --gpu-memory-utilization 0.02 --language-model-only"
        flags += " --enable-prompt-tokens-details --enable-scale-out"  # The second can abort.
        return ["vllm.entrypoints.cli.main", "serve", str(model), *flags.split()]

    def generate(self, prompts: Any, count: int, to_the_end: bool = True, **more: Any) -> Any:
        sampling = {"temperature": 0, "max_tokens": count, "ignore_eos": to_the_end}
        return self.post("/v1/completions", prompt=prompts, **sampling, **more)

    def ask(self, name: str, prompt: list[int], count: int, to_the_end: bool) -> Reply:
        """vLLM does not say which requests it has preempted."""
        wanted = {"logprobs": 0, "return_token_ids": True, "request_id": name}
        reply = json.loads(self.generate(prompt, count, to_the_end, **wanted))
        [choice], details = reply["choices"], reply["usage"]["prompt_tokens_details"] or {}
        logprobs = (choice["logprobs"] or {}).get("token_logprobs", [])
        return Reply(choice["token_ids"] or [], logprobs, details.get("cached_tokens", 0), False)

    def abort(self, names: Sequence[str]) -> None:
        self.post("/inference/v1/abort_requests", request_ids=[f"cmpl-{x}-0" for x in names])


ENGINES: dict[str, type[SGLang | Vllm]] = {"sglang": SGLang, "vllm": Vllm}
