"""jaxgdn on torch tensors: SGLang's functions under their own names, and jaxgdn's, in place."""

from interop.dlpack import to_jax, to_torch, wrap
from jaxgdn.torch._cache import ReplayCache, copy_slots, flush, reset
from jaxgdn.torch._recurrent import commit, decode, replay_decode, verify
from jaxgdn.torch._sglang_decode import (
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_recurrent_gdn_replayssm_decode,
    fused_recurrent_kda_packed_decode,
    fused_recurrent_linear_replayssm_decode,
)
