"""The work of one layer between its projections, on SGLang's tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxgdn._ops.layer import api as composites
from jaxgdn._ops.layer.api import Steps
from jaxgdn._ops.recurrent.prefill import Prompts
from jaxgdn.torch._compat.conv import activation_of, causal_conv1d_update
from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.sglang.norms import Norm
from jaxgdn.torch._engines.sglang.rings import RequestRings
from jaxgdn.torch._ops.functions import TORCH
from pallas_kernels.spec import ConvAndNorm, Rule, Tokens


class Drafts(NamedTuple):
    slots: Tensor
    requests: Tensor
    cu_seqlens: Tensor
    scratch_rows: Tensor
    each: int
    #: For trees: the first children, the next siblings, and the parents that the conv fills in.
    tree: tuple[Any, Any, Any]


class Step(NamedTuple):
    """SGLang's `RadixLinearAttention`, its share of the pool, and its inputs for one call."""

    layer: Any
    cache: Any
    kda: bool
    qkv: Tensor
    a: Tensor
    b: Tensor
    #: The gate [tokens, HV, V] if SGLang gave it, and the norm if that is ours to apply.
    z: Any = None
    norm: Norm | None = None

    @classmethod
    def of_projections(cls, layer: Any, cache: Any, qkvz: Tensor, ba: Tensor, norm: Any) -> "Step":
        """From Qwen3.5's two projections, which are not yet cut up."""
        qkv, z = qkvz.split_with_sizes([qkvz.shape[1] - layer.v_dim, layer.v_dim], 1)
        b, a = ba.chunk(2, 1)
        return cls(layer, cache, False, qkv, a, b, z.unflatten(1, (-1, layer.head_v_dim)), norm)

    def with_gate(self, out: Tensor) -> Any:
        """What SGLang expects back. It has the gate if that came with the projections."""
        if self.z is None:
            return out
        return out, self.norm.spent(self.z) if self.norm else self.z

    @property
    def conv_state(self) -> Tensor:
        return self.cache.conv[0].mT if self.kda else self.cache.conv[0]

    @property
    def rule(self) -> Rule:
        return Rule(lower_bound=self.layer.lower_bound if self.kda else None)

    @property
    def activation(self) -> Any:
        return "silu" if self.kda else self.layer.activation

    def tokens(self, qkv: Tensor) -> Tokens:
        layer = self.layer
        if not self.kda:
            return Tokens(qkv, self.a, self.b, layer.A_log, layer.dt_bias)
        HV, K = layer.num_v_heads, layer.head_k_dim
        gates = self.a.reshape(-1, HV, K), self.b.reshape(-1, HV)
        return Tokens(qkv, *gates, layer.A_log.view(HV), layer.dt_bias.view(HV, K))

    @property
    def around(self) -> ConvAndNorm:
        z, weight = (self.z, self.norm.module.weight) if self.norm else (None, None)
        return ConvAndNorm(z, self.layer.conv_weights, self.layer.bias, weight, self.conv_state)

    def decode(self, slots: Tensor, deterministic: bool) -> Tensor:
        """Returns [1, rows, HV, V], as do the other methods."""
        operands = self._decode_operands(), self.around, self.cache.temporal, Steps(slots)
        return composites.step(TORCH, *operands, **self._options(deterministic))[0].transpose(0, 1)

    def replay(self, slots: Tensor, requests: Tensor, rings: RequestRings, place: int) -> Tensor:
        operands = self._decode_operands(), self.around, slots, requests
        norm = self.norm and self.norm.kind
        return rings.decode(place, *operands, rule=self.rule, norm=norm).transpose(0, 1)

    def prefill(self, prompts: Prompts, deterministic: bool) -> Tensor:
        operands = self.tokens(self.qkv), self.around, self.cache.temporal, prompts
        options = self._options(deterministic)
        options["conv_activation"] = activation_of(self.activation)
        return composites.prefill(TORCH, *operands, **options)[0][None]

    def _decode_operands(self) -> Tokens:
        if self.activation not in ("silu", "swish"):
            raise ValueError(f"the fused launch needs a SiLU conv, not {self.activation!r}")
        return self.tokens(self.qkv)

    def _options(self, deterministic: bool) -> dict[str, Any]:
        norm, backend = self.norm and self.norm.kind, serving.backend()
        return {"rule": self.rule, "norm": norm, "backend": backend, "deterministic": deterministic}

    def verify(self, drafts: Drafts, rings: RequestRings, place: int) -> Tensor:
        """The conv's windows stay SGLang's, and its commit copies them."""
        windows, (children, siblings, parents) = self.cache.intermediate_conv_window[0], drafts.tree
        covered = drafts.slots.shape[0] * drafts.each
        spare = self.qkv.shape[0] - covered  # Data-parallel attention pads a batch.
        qkv = causal_conv1d_update(
            self.qkv[:covered].unflatten(0, (-1, drafts.each)).mT,
            self.conv_state,
            self.layer.conv_weights,
            self.layer.bias,
            self.activation,
            conv_state_indices=drafts.slots,
            intermediate_conv_window=windows.mT if self.kda else windows,
            intermediate_state_indices=drafts.scratch_rows,
            retrieve_next_token=children,
            retrieve_next_sibling=siblings,
            retrieve_parent_token=parents,
            backend=serving.backend(),
        ).mT.flatten(0, 1)
        tokens = self.tokens(torch.nn.functional.pad(qkv, (0, 0, 0, spare)) if spare else qkv)
        rows = drafts.slots, drafts.requests, drafts.cu_seqlens, parents
        out = rings.verify(place, tokens, *rows, rule=self.rule, max_draft=drafts.each)
        if norm := self.norm:
            out = composites.normed(
                TORCH, out, self.z, norm.module.weight, norm.kind, serving.backend()
            )
        return out[None]
