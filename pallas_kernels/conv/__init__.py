"""The causal depthwise conv, whose state is each slot's last W - 1 inputs.

    y_t = activation(bias + sum_j weight_j x_(t - W + 1 + j))

A thread owns a run of adjacent channels, and slides their windows through registers.
"""

from pallas_kernels.conv.drafts import commit, verify
from pallas_kernels.conv.prompts import prefill
from pallas_kernels.conv.steps import decode

__all__ = ["commit", "decode", "prefill", "verify"]
