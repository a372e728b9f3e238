"""jaxgdn on torch tensors: SGLang's functions under their own names, and jaxgdn's, in place."""

import os

from interop.dlpack import to_jax, to_torch, wrap
from jaxgdn._compat.ragged import (
    RaggedVerifyMode,
    build_capture_verify_lens,
    build_ragged_target_verify_geometry,
    compute_target_verify_graph_key,
    plan_verify,
    read_ragged_verify_mode,
    round_up_grid,
)
from jaxgdn._core.debug import debug
from jaxgdn.torch._compat.conv import causal_conv1d_fn, causal_conv1d_update
from jaxgdn.torch._compat.decode import (
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_recurrent_gdn_replayssm_decode,
    fused_recurrent_kda_packed_decode,
    fused_recurrent_linear_replayssm_decode,
)
from jaxgdn.torch._compat.norm import FusedRMSNormGated, rms_norm_gated
from jaxgdn.torch._compat.prefill import (
    chunk_gated_delta_rule,
    chunk_kda,
    fla_chunk_gated_delta_rule,
    fused_gdn_gating,
)
from jaxgdn.torch._compat.topk import biased_grouped_topk, fused_topk
from jaxgdn.torch._compat.transformers import patch_transformers
from jaxgdn.torch._compat.verify import fused_sigmoid_gating_delta_rule_update
from jaxgdn.torch._ops.cache import ReplayCache, copy_slots, read_states, reset
from jaxgdn.torch._ops.functions import TORCH as _TORCH
from jaxgdn.torch._ops.functions import Dispatcher, RaggedVerifyLayout
from jaxgdn.torch._ops.moe import moe_permute, moe_permute_prepare, moe_unpermute
from jaxgdn.torch._warm_up import warm_up

# By default JAX takes three quarters of a GPU when it first touches it, which starves torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

decode, prefill = _TORCH.decode, _TORCH.prefill
gated_delta_rule = _TORCH.gated_delta_rule
replay_decode, flush = _TORCH.replay_decode, _TORCH.flush
verify, commit = _TORCH.verify, _TORCH.commit
conv_decode, conv_prefill = _TORCH.conv_decode, _TORCH.conv_prefill
conv_verify, conv_commit = _TORCH.conv_verify, _TORCH.conv_commit
gated_rms_norm, fused_decode = _TORCH.gated_rms_norm, _TORCH.fused_decode
topk_gating, route = _TORCH.topk_gating, _TORCH.route

__all__ = [
    "Dispatcher",
    "FusedRMSNormGated",
    "RaggedVerifyLayout",
    "RaggedVerifyMode",
    "ReplayCache",
    "biased_grouped_topk",
    "build_capture_verify_lens",
    "build_ragged_target_verify_geometry",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "commit",
    "compute_target_verify_graph_key",
    "conv_commit",
    "conv_decode",
    "conv_prefill",
    "conv_verify",
    "copy_slots",
    "debug",
    "decode",
    "fla_chunk_gated_delta_rule",
    "flush",
    "fused_decode",
    "fused_gdn_gating",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_gdn_replayssm_decode",
    "fused_recurrent_kda_packed_decode",
    "fused_recurrent_linear_replayssm_decode",
    "fused_sigmoid_gating_delta_rule_update",
    "fused_topk",
    "gated_delta_rule",
    "gated_rms_norm",
    "moe_permute",
    "moe_permute_prepare",
    "moe_unpermute",
    "patch_transformers",
    "plan_verify",
    "prefill",
    "read_ragged_verify_mode",
    "read_states",
    "replay_decode",
    "reset",
    "rms_norm_gated",
    "round_up_grid",
    "route",
    "to_jax",
    "to_torch",
    "topk_gating",
    "verify",
    "warm_up",
    "wrap",
]
