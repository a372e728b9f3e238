"""What our subclasses of vLLM's layers override.

All of it runs inside vLLM's own custom ops, or outside its compiler. So torch.compile traces the
same graph with the plug-in as without, and either may use the other's compile cache.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode
from vllm.platforms import current_platform

from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.vllm import batch, core, trial, warm_up
from jaxgdn_plugins import VLLM, say_once
from pallas_kernels.spec import GatedNorm, Ring, Rule, Tokens

if TYPE_CHECKING:
    from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention as Base
else:
    Base = object


class Hooked(Base):
    """Comes before one of vLLM's layers in the bases of its replacement."""

    #: Whether the norm is ours though it is applied after the hook.
    _norms_apart = False

    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        self._limits = warm_up.Limits(
            scheduler.max_num_seqs, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        )
        #: The kinds of batch that our kernels serve on these pools, with the norm and without.
        self._served: dict[bool, frozenset[str]] = {}
        self._reserved: tuple[Tensor, ...] = ()
        self._vllm_config = vllm_config

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        """vLLM captures its graphs on all the slots that it has reserved, and then binds those that
        fit in memory. Verify is compiled for a number of slots, so we keep the first views.
        """
        before = self._pools()
        super().bind_kv_cache(kv_cache)
        old, new = (before or self.kv_cache)[1], self.kv_cache[1]
        same = (old.data_ptr(), old.stride()) == (new.data_ptr(), new.stride())
        self._reserved = before if same and len(old) > len(new) else ()
        if not self._reserved:
            self._served = {}

    def _pools(self) -> tuple[Tensor, ...]:
        bound = getattr(self, "kv_cache", ())
        return (self._reserved or bound) if len(bound) else ()

    def _serve(
        self, tokens: Tokens, gate: core.Gate | None, out: Tensor, rule: Rule, entry: trial.Entry
    ) -> bool:
        """Runs the batch, unless vLLM has to. The first call on new pools compiles our kernels."""
        if not (pools := self._pools()):  # The profiling run.
            return False
        conv_state, pool, *ring = pools[:5]  # A sixth holds vLLM's own cursors.
        conv = self.conv1d.weight.squeeze(1), rule
        states = conv_state if is_conv_state_dim_first() else conv_state.mT, pool
        call = core.Call(
            tokens, gate, out, *conv, *states, Ring._make([*ring, None]) if ring else None
        )
        if (served := self._served.get(bool(gate))) is None:
            served = self._served[bool(gate)] = self._warm_up(call, entry)
        every = get_forward_context().attn_metadata
        metadata = every.get(self.prefix) if isinstance(every, dict) else None
        if metadata is None or not batch.kinds(metadata) <= served:
            return False
        if ring and self._plans_replayssm_decode and call.max_drafts == 1:
            self._move_cursors(metadata)
        core.run(call, batch.shared(metadata, self.prefix))
        return True

    def _warm_up(self, call: core.Call, entry: trial.Entry) -> frozenset[str]:
        name, obstacle = type(self).__name__, functools.partial(self._obstacle, call, entry)
        if kinds := warm_up.served(name, call, self._limits, obstacle):
            parts = ["conv", *(warm_up.label(kind, call) for kind in kinds)]
            parts += ["norm"] * bool(call.gate or self._norms_apart)
            say_once(f"took over vLLM's {name}: {', '.join(parts)}")
        return frozenset(kinds)

    def _obstacle(self, call: core.Call, entry: trial.Entry, kind: str) -> str | None:
        """Why this kind of batch must stay with vLLM, even if our kernels serve it."""
        if call.ring and call.max_drafts > 1 and kind != "prefill":
            return "it speculates on rings of its own"
        if VLLM.is_tested() or call.ring or kind == "verify":
            return VLLM.obstacle()
        run = functools.partial(trial.run, self, bool(call.gate), entry, kind)
        return serving.disagreement(run)

    def _move_cursors(self, m: Any) -> None:
        """The first layer of a cache group does this for all, with vLLM's own bookkeeping."""
        if m.num_decodes:
            plan_replayssm_decode(
                self._replayssm_ring_start,
                m.non_spec_state_indices_tensor[: batch.step_count(m)],
                m.write_pos_d,
                m.is_flush_d,
                buffer_len=self.replayssm_buffer_len,
                seq_lens=m.replayssm_seq_lens_d,
                align_block_size=m.replayssm_align_block_size,
            )
        if m.num_prefills:
            self._replayssm_ring_start.index_fill_(0, m.prefill_state_indices.long(), 0)


class Qwen(Hooked):
    """Qwen3-Next to Qwen4, and Olmo's subclass."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._has_run = False
        if self.activation not in ("silu", "swish"):
            reason = f"its conv's activation is {self.activation!r}"
            serving.decline(VLLM, type(self).__name__, reason)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self._has_run:
            self._reach_the_norm(core_attn_out)
        entry = trial.Entry(self._forward_core, (mixed_qkv, b, a, core_attn_out), (0, 0, 0, 0))
        if not self._serve_qwen(mixed_qkv, b, a, None, core_attn_out, entry):
            super()._forward_core(mixed_qkv, b, a, core_attn_out)

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        self._has_run, norm, (_, HV, V) = True, self.norm, core_attn_out.shape
        qkv, z = mixed_qkvz.split_with_sizes([mixed_qkvz.shape[1] - HV * V, HV * V], 1)
        gate = core.Gate(z.view(-1, HV, V), norm.weight, GatedNorm(norm.eps, norm.activation))
        b, a = self.split_ba(ba)
        arguments = mixed_qkvz, ba, core_attn_out
        entry = trial.Entry(self._forward_core_fused_norm_packed, arguments, (0, 0, 0))
        if not self._serve_qwen(qkv, b, a, gate, core_attn_out, entry):
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)

    def _serve_qwen(
        self, qkv: Tensor, b: Tensor, a: Tensor, gate: core.Gate | None, out: Tensor, entry: Any
    ) -> bool:
        tokens, rule = Tokens(qkv, a, b, self.A_log, self.dt_bias), Rule(beta_scale=self.beta_scale)
        return self.activation in ("silu", "swish") and self._serve(tokens, gate, out, rule, entry)

    def _reach_the_norm(self, out: Tensor) -> None:
        """Reroutes the later calls of a model that is not compiled. One that is has been traced by
        now, and keeps the norm that Inductor made. So does a norm that also quantises.
        """
        self._has_run = True
        if not VLLM.is_tested() or get_input_quant_key(self.out_proj) is not None:
            return
        if not self.gqa_interleaved_layout:
            # This is vLLM's route for drafts, whose op takes the projections whole.
            self.enable_fused_gdn_spec_decode = True
        elif self.norm._forward_method == self.norm.forward_cuda and self._serves_norm(out):
            self.norm._forward_method, self._norms_apart = self._norm, True

    def _serves_norm(self, out: Tensor) -> bool:
        what, x = f"{type(self).__name__}'s norm", serving.like(out, 1)
        return serving.warm_up(VLLM, what, out.device, lambda: self._norm(x, x))

    def _norm(self, x: Tensor, z: Tensor) -> Tensor:
        norm = self.norm
        if torch.compiler.is_compiling():
            return norm.forward_cuda(x, z)
        return core.Gate(z, norm.weight, GatedNorm(norm.eps, norm.activation)).apply(x)


class Kimi(Hooked):
    """Kimi-Linear."""

    @eager_break_during_capture
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        norm, dt_bias = self.o_norm, self.dt_bias.view(-1, self.head_dim)
        tokens = Tokens(mixed_qkv, g1[0], beta[0], self.A_log, dt_bias)
        gate = core.Gate(g2, norm.weight, GatedNorm(norm.eps, norm.activation))
        entry = trial.Entry(
            self._forward, (mixed_qkv, g1, g2, beta, core_attn_out), (0, 1, 0, 1, 1)
        )
        rule = Rule(lower_bound=self.gate_lower_bound)
        if not self._serve(tokens, gate, core_attn_out[0], rule, entry):
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)


HOOKS = {
    "QwenGatedDeltaNetAttention": Qwen,
    "OlmoHybridGatedDeltaNetAttention": Qwen,
    "KimiGatedDeltaNetAttention": Kimi,
}


def take_over(cls: type) -> str | None:
    """Registers our subclass of a linear-attention layer, or says why not."""
    name = cls.__name__
    if issubclass(cls, Hooked):
        return None
    if name not in HOOKS:
        return f"the plug-in does not know the layer {name}"
    if envs.VLLM_BATCH_INVARIANT:
        return "of VLLM_BATCH_INVARIANT: our prefill's last bits depend on where a prompt is cut"
    if name in op_registry_oot:
        return f"another plug-in has replaced {name}"
    if not (current_platform.is_cuda() and current_platform.has_device_capability(80)):
        return "our kernels need an NVIDIA GPU from Ampere on"
    PluggableLayer.register_oot(type(name, (HOOKS[name], cls), {"__module__": __name__}), name)
    return None
