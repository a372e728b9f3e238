"""All that a layer does between its projections, for any batch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from jaxgdn._ops.conv import CONV_PREFILL
from jaxgdn._ops.fused import FUSED
from jaxgdn._ops.norm import NORM
from jaxgdn._ops.prefill import PREFILL
from jaxgdn.torch import causal_conv1d_update
from jaxgdn.torch._ops.drafts import verify_into_slots
from jaxgdn.torch._plugins import serving
from jaxgdn.torch._plugins.vllm.batch import Batch, Drafts, Prompts, Steps
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import Ends, GatedNorm, Ring, Rule, Tokens

_FUSED, _PREFILL, _NORM = (
    Bridge(operation, f"vllm_{operation.name}", into="out") for operation in (FUSED, PREFILL, NORM)
)
_CONV_PREFILL = Bridge(CONV_PREFILL, "vllm_conv_prefill")


class Gate(NamedTuple):
    """The gated norm, where the hook sees it."""

    z: Tensor
    weight: Tensor
    norm: GatedNorm

    def apply(self, x: Tensor) -> Tensor:
        """It overwrites `x`."""
        operands = x, self.z, self.weight.unsqueeze(0), None
        kind = {"norm": self.norm, "centered": False, "gate_first": False}
        _NORM(*operands, out=x, backend=serving.BACKEND, **kind)
        return x


class Call(NamedTuple):
    """One layer's tensors in a forward pass. `tokens.qkv` has not been through the conv."""

    tokens: Tokens
    gate: Gate | None
    out: Tensor
    conv_weight: Tensor
    rule: Rule
    #: [slots, C, W + D - 2]. Only verify uses more than the first W - 1 columns.
    conv_state: Tensor
    pool: Tensor
    ring: Ring | None

    @property
    def max_drafts(self) -> int:
        return self.conv_state.shape[2] - self.conv_weight.shape[1] + 2

    @property
    def window(self) -> Tensor:
        extra = self.max_drafts - 1
        return self.conv_state[:, :, :-extra] if extra else self.conv_state

    def with_rows(self, pick: Callable[[Tensor], Tensor]) -> "Call":
        """The call with `pick` applied to each tensor that has a row for each token."""
        gate = self.gate and self.gate._replace(z=pick(self.gate.z))
        return self._replace(tokens=_picked(self.tokens, pick), gate=gate, out=pick(self.out))


def run(call: Call, batch: Batch) -> None:
    """Fills `call.out`, and advances the pools."""
    if batch.prefill or batch.verify:
        _advance(call, batch, call.out)
        if call.gate:
            call.gate.apply(call.out)
    if batch.decode:  # This comes last, because prefill has written zeros to its rows.
        _decode(call, batch.decode)


def _advance(call: Call, batch: Batch, out: Tensor) -> None:
    if not batch.places:
        kind, rows = (_prefill, batch.prefill) if batch.prefill else (_verify, batch.verify)
        return kind(call, call.tokens, rows, out)
    parts = zip((_prefill, _verify), (batch.prefill, batch.verify), batch.places, strict=True)
    for kind, rows, places in parts:
        part = out.new_empty(len(places), *out.shape[1:])
        kind(call, _picked(call.tokens, lambda x, at=places: x.index_select(0, at)), rows, part)
        out.index_copy_(0, places, part)


def _decode(call: Call, steps: Steps) -> None:
    if (rows := steps.slots.shape[0]) != call.out.shape[0]:
        call = call.with_rows(lambda x: x[:rows])
    z, norm_weight, norm = call.gate or (None, None, None)
    ends = Ends(z, call.conv_weight, None, norm_weight, call.window)
    operands = call.tokens, ends, call.pool, call.ring, *steps
    _FUSED(*operands, out=call.out.unsqueeze(1), rule=call.rule, norm=norm, backend=serving.BACKEND)


def _prefill(call: Call, tokens: Tokens, prompts: Prompts, out: Tensor) -> None:
    operands = tokens.qkv, call.conv_weight, None, call.window, *prompts
    [qkv] = _CONV_PREFILL(*operands, activation="silu", backend=serving.BACKEND)
    operands = Tokens(qkv, *tokens[1:]), call.pool, *prompts
    _PREFILL(*operands, out=out, rule=call.rule, chunk_states=False, backend=serving.BACKEND)


def _verify(call: Call, tokens: Tokens, drafts: Drafts, out: Tensor) -> None:
    qkv = causal_conv1d_update(
        tokens.qkv,
        call.conv_state,
        call.conv_weight,
        activation="silu",
        conv_state_indices=drafts.conv_slots,
        query_start_loc=drafts.cu_seqlens,
        max_query_len=call.max_drafts,
        num_accepted_tokens=drafts.accepted,
        backend=serving.BACKEND,
    )
    rows = drafts.slots, drafts.cu_seqlens, drafts.accepted
    verify_into_slots(
        qkv, *tokens[1:], call.pool, *rows, out, rule=call.rule, backend=serving.BACKEND
    )


def _picked(tokens: Tokens, pick: Callable[[Tensor], Tensor]) -> Tokens:
    return Tokens(*map(pick, tokens[:3]), *tokens[3:])
