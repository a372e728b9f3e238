"""The work of one layer between its projections, on SGLang's tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxgdn.torch._compat.conv import causal_conv1d_fn, causal_conv1d_update
from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.sglang.rings import RequestRings
from jaxgdn.torch._ops.layer import FUSED_BRIDGE
from jaxgdn.torch._ops.recurrent import prefill
from pallas_kernels.spec import ConvAndNorm, Ring, Rule, Saves, Tokens


class Rows(NamedTuple):
    """A decode batch. The last two are given under --enable-linear-replayssm."""

    slots: Tensor
    force_flush: Tensor | None
    write_pos: Tensor | None


class Prompts(NamedTuple):
    slots: Tensor
    cu_seqlens: Tensor
    #: Each is the other's negation.
    resumes: Tensor
    fresh: Tensor
    saves: Saves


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

    def decode(self, rows: Rows, deterministic: bool) -> Tensor:
        """Returns [1, rows, HV, V], as do the other methods."""
        layer, cache, rule, ring = self.layer, self.cache, self.rule, None
        if self.activation not in ("silu", "swish"):
            raise ValueError(f"the fused launch needs a SiLU conv, not {self.activation!r}")
        if rows.write_pos is None or rule.lower_bound is not None:  # SGLang's rule for its rings.
            rows = Rows(rows.slots, None, None)
        else:
            ring = Ring(cache.replayssm_d, cache.replayssm_k, cache.replayssm_g, None)
        ends = ConvAndNorm(None, layer.conv_weights, layer.bias, None, self.conv_state)
        [out] = FUSED_BRIDGE(
            *(self.tokens(self.qkv), ends, cache.temporal, ring, *rows),
            rule=rule,
            norm=None,
            backend=serving.backend(),
            deterministic=deterministic,
        )
        return out.transpose(0, 1)

    def prefill(self, prompts: Prompts, deterministic: bool) -> Tensor:
        slots, cu_seqlens, resumes, fresh, saves = prompts
        options: dict[str, Any] = saves._asdict() | {"backend": serving.backend()}
        held = self.layer.conv_weights, self.layer.bias, self.conv_state
        qkv = causal_conv1d_fn(
            self.qkv.T, *held, cu_seqlens, None, slots, resumes, self.activation, **options
        )
        operands = *self.tokens(qkv.T), self.cache.temporal, slots, cu_seqlens, fresh
        options |= {"lower_bound": self.rule.lower_bound, "deterministic": deterministic}
        return prefill(*operands, **options)[0][None]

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
        return rings.verify(place, tokens, *rows, rule=self.rule, max_draft=drafts.each)[None]
