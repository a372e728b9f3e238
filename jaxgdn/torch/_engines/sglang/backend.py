"""Stands in for the two `forward` methods of SGLang's GDN and KDA backends.

They see the conv and the recurrence together, whichever kernels SGLang has chosen for those.
"""

import sys
from typing import Any

import torch
from sglang.srt import runtime_context as context
from torch import Tensor

from jaxgdn._ops.layer.api import Steps
from jaxgdn.torch._engines.sglang import batches, functions
from jaxgdn.torch._engines.sglang.pool import Records
from jaxgdn.torch._engines.sglang.steps import Step
from jaxgdn.torch._engines.sglang.warm_up import WarmUp
from jaxgdn_plugins.sglang import Hook, is_old, stand_ins


class Backend:
    def __init__(self, backend: Any, runner: Any, layers: list[Any]) -> None:
        self.backend, self.kda, old = backend, "KDA" in type(backend).__name__, is_old()
        table = backend.req_to_token_pool
        pool = table.mamba_pool if old else backend.state_pool
        self.places = table.mamba_map if old else backend.state_layer_indices
        self.cache_of = table.mamba2_layer_cache if old else backend.state_layer_cache
        #: Whether the model has applied the sigmoid to `b` before a prefill.
        self.activated_beta = self.kda and old
        self.deterministic = context.get_exec().deterministic.enable_deterministic_inference
        self.records: Records | None = getattr(pool, "jaxgdn_records", None)
        if self.records:  # With FlashInfer's KDA verify, SGLang would commit in another way.
            backend.accept_count = backend.accept_lens_pool = None
        self.last_layer = sys.maxsize
        self.batch: Any = None

        caches = {x: self.cache_of(x.layer_id) for x in layers if x.layer_id in self.places}
        self.served = WarmUp(self, caches, runner.dtype, pool)
        if self.served.prompts:
            stand_ins.update(functions.stand_ins() | stand_ins)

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
        backend, metadata, z = self.backend, self.backend.forward_metadata, None
        slots = metadata.mamba_cache_indices
        if self.records and self._starts_a_batch(layer):
            self.records.settle(slots, metadata.mamba_track_indices)
        # Kimi-K3's layer hands over its norm, for a fused kernel of SGLang's.
        if not self.served.steps or getattr(layer, "_k3_onorm_gate", None) is not None:
            return original(backend, layer, forward_batch, mixed_qkv, a, b, **more)
        if isinstance(mixed_qkv, tuple):  # Qwen3.5's two projections, which are not yet cut up.
            qkvz, (b, a) = mixed_qkv[0], mixed_qkv[1].chunk(2, 1)
            mixed_qkv, z = qkvz.split_with_sizes([qkvz.shape[1] - layer.v_dim, layer.v_dim], 1)
        cache = self.cache_of(layer.layer_id)
        if metadata.replayssm_write_pos is not None and metadata.replayssm_force_flush is None:
            # As in a graph, so that a batch that is too large for one needs no other kernel.
            metadata.replayssm_force_flush = torch.zeros_like(slots, dtype=torch.int32)
        rows = Steps(slots, metadata.replayssm_force_flush, metadata.replayssm_write_pos)
        out = Step(layer, cache, self.kda, mixed_qkv, a, b).decode(rows, self.deterministic)
        backend._track_mamba_state_decode(
            forward_batch, cache.conv[0], cache.temporal, slots, layer.layer_id
        )
        return out if z is None else (out, z.unflatten(1, (-1, layer.head_v_dim)))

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
        starts, self.last_layer = layer.layer_id <= self.last_layer, layer.layer_id
        return starts

    def _verify(self, layer: Any, batch: Any, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        if not self.records:
            return None
        if self._starts_a_batch(layer):
            self.batch = batches.drafts(self.backend, batch, qkv.shape[0], self.records)
            self.records.rings.claim(self.batch.slots, self.batch.requests)
        step = Step(layer, self.cache_of(layer.layer_id), self.kda, qkv, a, b)
        return step.verify(self.batch, self.records.rings, self.places[layer.layer_id])

    def _prefill(self, layer: Any, batch: Any, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        backend = self.backend
        if (self.served.prompts or self.records) and self._starts_a_batch(layer):
            self.batch = batches.prompts(backend, batch)
            if self.records:
                self.records.settle(self.batch.slots, self.batch.saves.save_slots)
        if not self.served.prompts or getattr(backend, "mis_metadata", None) is not None:
            return None
        if self.kda and getattr(backend, "prefill_graph_metadata", None) is not None:
            from sglang.srt.model_executor.runner_backend_utils import hicache_graph_events

            hicache_graph_events.capture_layer_wait(layer.layer_id)
        b = torch.logit(b.float()) if self.activated_beta else b
        step = Step(layer, self.cache_of(layer.layer_id), self.kda, qkv, a, b)
        if torch.compiler.is_compiling() or self.served.prefill(step):
            return step.prefill(self.batch, self.deterministic)
        return None
