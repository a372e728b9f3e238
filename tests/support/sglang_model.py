"""SGLang's linear-attention layer and gated norm, called as Qwen3.5 and Kimi Linear call them.

Random numbers stand for the projections. They are cut up as those models do it, so that every
argument has the shape, dtype and strides that it has in a server.
"""

import torch
from sglang_engine import DEVICE, RELEASE, srt
from torch import nn


def parameter(x, dtype=torch.float32):
    return nn.Parameter(x.to(DEVICE, dtype))


class Layer(nn.Module):
    def __init__(self, layer_id, launch, norm, conv_dtype, decays):
        super().__init__()
        self.C, self.size = (2 * self.H + self.HV) * launch.size, launch.size
        self.conv_weight = parameter(torch.randn(self.C, 1, 4) / 2, conv_dtype)
        self.attn = srt("layers.radix_linear_attention.RadixLinearAttention")(
            layer_id,
            *(self.H, self.H, self.HV),
            *(self.size,) * 3,
            conv_weights=self.conv_weight.squeeze(1),
            activation="silu",
            lower_bound=launch.lower_bound,
            **decays,
        )
        self.norm = norm
        self.norm.weight = parameter(1 + torch.randn(self.size) / 4, torch.bfloat16)

    def project(self, tokens, device="cpu"):
        return [
            torch.randn(tokens, n, device=device).to(DEVICE, torch.bfloat16) for n in self.widths
        ]

    def forward(self, batch, projections, packed=False):
        """Returns the recurrence's output and the norm's, each [T, HV, V].

        A backend that gets the projections whole may apply the norm, so then both are the norm's.
        """
        inputs, gate = self.split(batch.forward_mode, *projections, packed=packed)
        out = self.attn(batch, **inputs)
        out, gate = out if gate is None else (out, gate)
        assert out.shape == (1, len(projections[0]), self.HV, self.size), out.shape
        plain = out[0].clone()
        normed = self.normalize(batch.forward_mode, out, gate).view(out.shape[1:])
        return normed if packed or batch.forward_mode.is_target_verify() else plain, normed


class Gdn(Layer):
    def __init__(self, layer_id, launch):
        from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm

        self.H, self.HV = (heads // launch.shards for heads in launch.heads)
        # The decays are weak, so that a wrong state still shows many tokens later.
        decays = {
            "A_log": parameter(torch.rand(self.HV) * 2 - 4),
            "dt_bias": parameter(torch.randn(self.HV) / 2, torch.bfloat16),
        }
        norm = RMSNorm(launch.size, eps=1e-6, device=DEVICE, activation=launch.gate)
        super().__init__(layer_id, launch, norm, torch.bfloat16, decays)
        self.widths = self.C + self.HV * self.size, 2 * self.HV

    def split(self, mode, qkvz, ba, *, packed):
        """The arguments of the attention, and the norm's gate unless the attention returns it."""
        if mode.is_target_verify() and RELEASE >= (0, 5, 22):
            backend = srt("model_executor.forward_context.get_attn_backend")().linear_attn_backend
            packed = getattr(backend, "supports_packed_verify", False)
        if packed:
            return {"mixed_qkv": (qkvz, ba), "a": ba, "b": ba}, None
        parts = [*qkvz.split([self.C, self.HV * self.size], 1), *ba.chunk(2, 1)]
        qkv, z, b, a = parts if self.passes_views(mode) else [x.contiguous() for x in parts]
        return {"mixed_qkv": qkv, "a": a, "b": b}, z.unflatten(1, (self.HV, self.size))

    def normalize(self, mode, out, z):
        z = z if self.passes_views(mode) else z.reshape(-1, self.size)
        return self.norm(out.reshape(-1, self.size), z)

    @staticmethod
    def passes_views(mode):
        return not (RELEASE < (0, 5, 20) or mode.is_decode() or mode.is_target_verify())


class Kda(Layer):
    def __init__(self, layer_id, launch):
        from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated

        self.H = self.HV = launch.heads[1] // launch.shards
        bounded = launch.lower_bound is not None
        decays = {
            "A_log": parameter(torch.rand(1, 1, self.H, 1) * 0.3 - (0 if bounded else 3)),
            "dt_bias": parameter(torch.randn(self.H * launch.size) / 2 - (5 if bounded else 0)),
        }
        norm = FusedRMSNormGated(launch.size, activation="sigmoid")
        super().__init__(layer_id, launch, norm, torch.float32, decays)
        self.widths = self.C + self.H + 2 * self.size, self.H * self.size, self.H * self.size

    def split(self, mode, fused, a, gate, *, packed):
        qkv, b, _ = fused.split([self.C, self.H, 2 * self.size], 1)
        prompt = not (mode.is_decode() or mode.is_target_verify())
        if prompt or (RELEASE < (0, 5, 20) and mode.is_target_verify()):
            a = a.unflatten(1, (self.H, self.size))[None]
        if prompt and RELEASE < (0, 5, 22):
            b = b.float().sigmoid()
        return {"mixed_qkv": qkv, "a": a, "b": b[None]}, gate.unflatten(1, (self.H, self.size))

    def normalize(self, mode, out, gate):
        return self.norm(out, gate)


def build(launch):
    torch.manual_seed(0)
    return nn.ModuleList((Kda if launch.kda else Gdn)(2 * n, launch) for n in range(launch.layers))
