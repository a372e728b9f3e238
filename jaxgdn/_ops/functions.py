"""The public functions that both libraries have. Users import a front end's bound methods."""

from jaxgdn._ops.conv import api as conv
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.layer import api as layer
from jaxgdn._ops.moe import api as moe
from jaxgdn._ops.norm import api as norm
from jaxgdn._ops.recurrent import decode, prefill, replay, rule, verify


class Functions(FrontEnd):
    decode, prefill = decode.decode, prefill.prefill
    gated_delta_rule = rule.gated_delta_rule
    replay_decode, flush = replay.replay_decode, replay.flush
    verify, commit = verify.verify, verify.commit
    conv_decode, conv_prefill = conv.conv_decode, conv.conv_prefill
    conv_verify, conv_commit = conv.conv_verify, conv.conv_commit
    gated_rms_norm, fused_decode = norm.gated_rms_norm, layer.fused_decode
    topk_gating, route = moe.topk_gating, moe.route


JAX = Functions()
