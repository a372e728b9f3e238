"""Stands in for the two `forward` methods of SGLang's GDN and KDA backends.

They see the conv and the recurrence together, whichever kernels SGLang has chosen for those.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt import runtime_context as context
from torch import Tensor

from jaxgdn.torch._engines.sglang import batches, functions, norms, trial
from jaxgdn.torch._engines.sglang.pool import Records
from jaxgdn.torch._engines.sglang.steps import Step
from jaxgdn.torch._engines.sglang.warm_up import WarmUp
from jaxgdn_plugins import SGLANG
from jaxgdn_plugins.sglang import Hook, exists, stand_ins


class Backend:
    def __init__(self, backend: Any, runner: Any, layers: list[Any]) -> None:
        self.backend, self.kda = backend, "KDA" in type(backend).__name__
        table, self.tested = backend.req_to_token_pool, SGLANG.is_tested()
        routed = hasattr(backend, "state_pool")
        self.pool = backend.state_pool if routed else table.mamba_pool
        self.places = backend.state_layer_indices if routed else table.mamba_map
        self.cache_of = backend.state_layer_cache if routed else table.mamba2_layer_cache
        self.layers = [x for x in layers if x.layer_id in self.places]
        self.norms = norms.by_layer(runner.model, self.layers) if self.tested else {}
        self.has_raw_beta = _raw_beta(backend) if self.kda else lambda a: True
        self.deterministic = context.get_exec().deterministic.enable_deterministic_inference
        self.records: Records | None = getattr(self.pool, "jaxgdn_records", None)
        if self.records:  # With FlashInfer's KDA verify, SGLang would commit in another way.
            backend.accept_count = backend.accept_lens_pool = None
            backend.supports_packed_verify = len(self.norms) == len(self.layers)
        self._last_layer, self._final_layer = sys.maxsize, max(self.places)
        self._batch: Any = None

        self.served = WarmUp(self, runner.dtype)
        if not self.tested:
            trial.keep_what_agrees(self, runner.dtype)
        self.served.report()
        if self.served.prompts:
            backend.prewarm_flashinfer_extend = lambda model: None
        if self.served.prompts and self.tested:
            stand_ins.update(functions.stand_ins() | stand_ins)

    def step(self, layer: Any, qkv: Any, a: Tensor, b: Tensor) -> Step:
        cache = self.cache_of(layer.layer_id)
        if isinstance(qkv, tuple):
            return Step.of_projections(layer, cache, qkv[0], qkv[1], self.norms.get(layer))
        return Step(layer, cache, self.kda, qkv, a, b)

    def forward_decode(
        self,
        original: Hook,
        layer: Any,
        forward_batch: Any,
        mixed_qkv: Any,
        a: Any,
        b: Any,
        **more: Any,
    ) -> Any:
        self.served.before_a_step()
        backend, metadata, records = self.backend, self.backend.forward_metadata, self.records
        slots, place = metadata.mamba_cache_indices, self.places[layer.layer_id]
        replays = records is not None and self.served.steps and records.replays(slots.shape[0])
        if records and self._starts_a_batch(layer):
            if replays:
                requests = forward_batch.req_pool_indices[: slots.shape[0]]
                self._batch = records.rings.claim(slots, requests)
            else:
                records.rings.settle(slots)
        # Kimi-K3's layer hands over its norm, for a fused kernel of SGLang's.
        theirs = getattr(layer, "_k3_onorm_gate", None) is not None and not replays
        if theirs or not self.served.steps:
            out = original(backend, layer, forward_batch, mixed_qkv, a, b, **more)
        else:
            step = self.step(layer, mixed_qkv, a, b)
            if records and replays:
                out = step.with_gate(step.replay(slots, self._batch, records.rings, place))
            else:
                out = step.with_gate(step.decode(slots, self.deterministic))
            states = step.cache.conv[0], step.cache.temporal
            backend._track_mamba_state_decode(forward_batch, *states, slots, layer.layer_id)
        tracked = forward_batch.mamba_track_mask
        if records and layer.layer_id == self._final_layer and tracked is not None:
            wanted, targets = (x[: slots.shape[0]] for x in (tracked, metadata.mamba_track_indices))
            records.rings.save(slots, torch.where(wanted, targets, -1))
        return out

    def forward_extend(
        self,
        original: Hook,
        layer: Any,
        forward_batch: Any,
        mixed_qkv: Any,
        a: Any,
        b: Any,
        **more: Any,
    ) -> Any:
        inputs = layer, forward_batch, mixed_qkv, a, b
        verifies = forward_batch.forward_mode.is_target_verify()
        out = self._verify(*inputs) if verifies else self._prefill(*inputs)
        return original(self.backend, *inputs, **more) if out is None else out

    def _starts_a_batch(self, layer: Any) -> bool:
        """SGLang reuses the objects of a batch, but always runs its layers in order."""
        starts, self._last_layer = layer.layer_id <= self._last_layer, layer.layer_id
        return starts

    def _verify(self, layer: Any, batch: Any, qkv: Any, a: Tensor, b: Tensor) -> Any:
        if not self.records:
            return None
        self.served.before_a_step()
        step = self.step(layer, qkv, a, b)
        if self._starts_a_batch(layer):
            self._batch = batches.drafts(self.backend, batch, step.qkv.shape[0], self.records)
        place = self.places[layer.layer_id]
        return step.with_gate(step.verify(self._batch, self.records.rings, place))

    def _prefill(self, layer: Any, batch: Any, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        backend = self.backend
        captured = getattr(backend, "prefill_graph_metadata", None) is not None
        if captured and not self.tested:
            return None
        if (self.served.prompts or self.records) and self._starts_a_batch(layer):
            self._batch = batches.prompts(backend, batch)
            if self.records:
                self.records.before_access(self._batch.slots, self._batch.saves.save_slots)
        if not self.served.prompts or getattr(backend, "mis_metadata", None) is not None:
            return None
        if self.kda and captured:
            _wait_for_the_host_cache(layer.layer_id)
        step = self.step(layer, qkv, a, b if self.has_raw_beta(a) else torch.logit(b.float()))
        if torch.compiler.is_compiling() or self.served.prefill(step):
            return step.prefill(self._batch, self.deterministic)
        return None


def _raw_beta(backend: Any) -> Callable[[Tensor], bool]:
    """From a KDA prefill's `a`, whether the model has left the sigmoid of `b` to the backend.

    Only the source says so: it is never, always, or when `a` has no axis for the heads.
    """
    [own] = [x for x in type(backend).__mro__ if x.__name__ == "KDAAttnBackend"]
    passed = re.findall(r"beta_is_raw=(\w+)", inspect.getsource(sys.modules[own.__module__]))
    if "gate_was_flat" in passed:
        return lambda a: a.ndim == 3
    return lambda a: bool(passed)


def _wait_for_the_host_cache(layer_id: int) -> None:
    name = "sglang.srt.model_executor.runner_backend_utils.hicache_graph_events"
    if exists(name):  # Without it, this release's graphs do not wait.
        importlib.import_module(name).capture_layer_wait(layer_id)
