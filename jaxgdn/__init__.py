"""Gated DeltaNet and KDA kernels for JAX. Torch callers import `jaxgdn.torch`."""

from jaxgdn import sharding
from jaxgdn._compat.fla import fla_chunk_gated_delta_rule
from jaxgdn._compat.ragged import (
    RaggedVerifyLayout,
    RaggedVerifyMode,
    build_capture_verify_lens,
    build_ragged_target_verify_geometry,
    compute_target_verify_graph_key,
    plan_verify,
    read_ragged_verify_mode,
    round_up_grid,
)
from jaxgdn._core.backends import BackendName, FallbackWarning
from jaxgdn._core.debug import debug
from jaxgdn._generation.api import generate
from jaxgdn._models.layer import Layer
from jaxgdn._models.model import Model
from jaxgdn._models.state import LayerState
from jaxgdn._ops.dispatcher import Dispatcher
from jaxgdn._ops.functions import JAX as _JAX
from jaxgdn._ops.matmul.api import project
from jaxgdn._ops.moe.api import moe_permute, moe_permute_prepare, moe_unpermute
from jaxgdn._ops.recurrent.reading import read_states
from jaxgdn._ops.recurrent.slots import copy_slots, reset
from jaxgdn._state.cache import ReplayCache

__version__ = "0.1.0"

decode, prefill = _JAX.decode, _JAX.prefill
gated_delta_rule = _JAX.gated_delta_rule
replay_decode, flush = _JAX.replay_decode, _JAX.flush
verify, commit = _JAX.verify, _JAX.commit
conv_decode, conv_prefill = _JAX.conv_decode, _JAX.conv_prefill
conv_verify, conv_commit = _JAX.conv_verify, _JAX.conv_commit
gated_rms_norm, fused_decode = _JAX.gated_rms_norm, _JAX.fused_decode
topk_gating, route = _JAX.topk_gating, _JAX.route

__all__ = [
    "BackendName",
    "Dispatcher",
    "FallbackWarning",
    "Layer",
    "LayerState",
    "Model",
    "RaggedVerifyLayout",
    "RaggedVerifyMode",
    "ReplayCache",
    "build_capture_verify_lens",
    "build_ragged_target_verify_geometry",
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
    "gated_delta_rule",
    "gated_rms_norm",
    "generate",
    "moe_permute",
    "moe_permute_prepare",
    "moe_unpermute",
    "plan_verify",
    "prefill",
    "project",
    "read_ragged_verify_mode",
    "read_states",
    "replay_decode",
    "reset",
    "round_up_grid",
    "route",
    "sharding",
    "topk_gating",
    "verify",
]
