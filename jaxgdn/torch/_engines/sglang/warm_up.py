"""Compiles a backend's kernels before SGLang captures its graphs, and says what they took over."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from sglang.srt import runtime_context as context

from jaxgdn._ops.layer.api import Steps
from jaxgdn._ops.recurrent.prefill import Prompts
from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.sglang.steps import Drafts, Step
from jaxgdn.torch._runtime.rehearsal import blank, prompt_sizes
from jaxgdn_plugins import SGLANG, say_once
from pallas_kernels.spec import Saves

#: Prefills of up to this many tokens are covered, or SGLang's chunks if those are longer.
TOKENS = 32768


class WarmUp:
    """How a model's projections lie in memory shows only in its first call.

    Decode and verify are compiled for dense ones now. Another layout costs one more compile, in
    the runs that SGLang makes before it captures. Prefill takes too long to compile twice, so it
    waits for the first prompt: that of a prefill graph, or of the server's own warm-up request.
    """

    def __init__(self, owner: Any, caches: dict[Any, Any], dtype: torch.dtype, pool: Any) -> None:
        self.owner, self.name = owner, "KDA" if owner.kda else "GDN"
        self.device = pool.mamba_cache.temporal.device
        self._prefills: dict[Hashable, bool] = {}
        distinct = {}
        for layer, cache in caches.items():
            HV, weights = layer.num_v_heads, (layer.conv_weights, layer.A_log, layer.dt_bias)
            gates = HV * layer.head_k_dim if owner.kda else HV
            widths = layer.q_dim + layer.k_dim + layer.v_dim, gates, HV
            step = Step(layer, cache, owner.kda, *(blank(2, n, dtype=dtype) for n in widths))
            distinct[serving.layout(cache.conv[0], cache.temporal, layer.bias, *weights)] = step
        self._layers = list(distinct.values())

        #: Whether our kernels serve prefill, and decode.
        self.prompts = self._serves_prompts()
        self.steps = self.prompts and self._compile("decode", self._decode)
        if owner.records and not self._compile("verify", self._verify):
            raise RuntimeError("jaxgdn replaced SGLang's snapshots, but cannot compile its verify")
        self._report(pool)

    def prefill(self, step: Step) -> bool:
        """Compiles for every size of prompts whose inputs lie like these, once."""
        inputs = step.tokens(step.qkv)[:3]
        if step.qkv.shape[0] < 2:  # One row has any stride.
            return True
        if (key := serving.layout(*inputs)) not in self._prefills:
            most = max(context.get_schedule().chunked_prefill_size or 0, TOKENS)
            sizes = list(prompt_sizes(self.owner.backend.req_to_token_pool.size, most))
            rehearse = functools.partial(self._prefill, inputs, sizes)
            self._prefills[key] = self._compile("prefill", rehearse)
        return self._prefills[key]

    def _serves_prompts(self) -> bool:
        backend, step = self.owner.backend, self._layers[0]
        step = step._replace(b=step.b.float()) if self.owner.activated_beta else step
        inputs = step.tokens(step.qkv)[:3]
        rehearse = functools.partial(self._prefill, inputs, [(1, 2)])
        reason = serving.obstacle(self.device, lambda: [*map(rehearse, self._layers)])
        if any(getattr(backend, x, None) is not None for x in ("accept_count", "accept_lens_pool")):
            reason = "FlashInfer's verify keeps its states elsewhere"
        if reason:
            serving.decline(SGLANG, self.name, reason)
        return not reason

    def _compile(self, what: str, rehearse: Callable[[Step], None]) -> bool:
        what = f"{self.name} {what}"
        return serving.warm_up(SGLANG, what, self.device, lambda: [*map(rehearse, self._layers)])

    def _prefill(self, inputs: Any, sizes: list[tuple[int, int]], step: Step) -> None:
        for rows, count in sizes:
            qkv, a, b = (serving.like(x, count) for x in inputs)
            for saves in (Saves(None, None), Saves(blank(rows), blank(rows))):
                prompts = Prompts(blank(rows), blank(rows + 1), blank(rows), saves)
                step._replace(qkv=qkv, a=a, b=b).prefill(prompts, self.owner.deterministic)

    def _decode(self, step: Step) -> None:
        cursors = blank(2) if context.get_exec().mamba.enable_linear_replayssm else None
        step.decode(Steps(blank(2), cursors, cursors), self.owner.deterministic)

    def _verify(self, step: Step) -> None:
        records, row = self.owner.records, blank(1)
        tree = (None if records.parents is None else blank(1, records.drafts),) * 3
        qkv, a, b = (serving.like(x, records.drafts) for x in (step.qkv, step.a, step.b))
        drafts = Drafts(row, row, blank(2), row, records.drafts, tree)
        records.rings.claim(row, row)
        for place in self.owner.places.values():
            step._replace(qkv=qkv, a=a, b=b).verify(drafts, records.rings, place)
        for saves in (None, Saves(row, row)):
            records.commit(row, row, saves)
        records.rings.settle(row)

    def _report(self, pool: Any) -> None:
        replays = context.get_exec().mamba.enable_linear_replayssm
        parts = {
            "conv": self.prompts,
            "prefill": self.prompts,
            "replay decode" if replays else "decode": self.steps,
            "verify and commit, with no snapshots": self.owner.records,
            "norm": self.prompts,
        }
        line = ", ".join(name for name, taken in parts.items() if taken)
        if (
            self.prompts
            and hasattr(pool.mamba_cache, "intermediate_ssm")
            and not self.owner.records
        ):
            reason = getattr(pool, "jaxgdn_obstacle", "its pool is of another kind")
            line += f". Speculation keeps SGLang's own buffers and commit, because {reason}"
        if line:
            say_once(f"took over SGLang's {self.name} layers: {line}")
