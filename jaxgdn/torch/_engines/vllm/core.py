"""All that a layer does between its projections, for any batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from jaxgdn._ops.conv.api import CONV_PREFILL
from jaxgdn._ops.layer.api import FUSED
from jaxgdn._ops.norm.api import NORM
from jaxgdn._ops.recurrent.prefill import PREFILL
from jaxgdn.torch import causal_conv1d_update
from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.vllm.batch import Batch, Drafts, Prompts, Steps
from jaxgdn.torch._ops.drafts import verify_into_slots
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import ConvAndNorm, GatedNorm, Ring, Rule, Tokens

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
        kind: dict[str, Any] = {"norm": self.norm, "centered": False, "gate_first": False}
        _NORM(*operands, out=x, backend=serving.backend(), **kind)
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
    places = batch.places or (None, None)
    if batch.prefill:
        with _only(call, places[0]) as part:
            _prefill(part, batch.prefill)
    if batch.verify:
        with _only(call, places[1]) as part:
            _verify(part, batch.verify)
    if call.gate and (batch.prefill or batch.verify):
        call.gate.apply(call.out)
    if batch.decode:  # This comes last, because prefill has written zeros to its rows.
        _decode(call, batch.decode)


@contextlib.contextmanager
def _only(call: Call, places: Tensor | None) -> Iterator[Call]:
    """The call for a copy of some of its tokens. Their outputs then go to their places."""
    if places is None:
        yield call
        return
    out = call.out.new_empty(len(places), *call.out.shape[1:])
    yield call._replace(tokens=_picked(call.tokens, lambda x: x.index_select(0, places)), out=out)
    call.out.index_copy_(0, places, out)


def _decode(call: Call, steps: Steps) -> None:
    if (rows := steps.slots.shape[0]) != call.out.shape[0]:
        call = call.with_rows(lambda x: x[:rows])
    z, norm_weight, norm = call.gate or (None, None, None)
    ends = ConvAndNorm(z, call.conv_weight, None, norm_weight, call.window)
    operands = call.tokens, ends, call.pool, call.ring, *steps
    _FUSED(
        *operands, out=call.out.unsqueeze(1), rule=call.rule, norm=norm, backend=serving.backend()
    )


def _prefill(call: Call, prompts: Prompts) -> None:
    conv = call.tokens.qkv, call.conv_weight, None, call.window
    [qkv] = _CONV_PREFILL(*conv, *prompts, activation="silu", backend=serving.backend())
    operands = call.tokens._replace(qkv=qkv), call.pool, *prompts
    _PREFILL(*operands, out=call.out, rule=call.rule, chunk_states=False, backend=serving.backend())


def _verify(call: Call, drafts: Drafts) -> None:
    qkv = causal_conv1d_update(
        call.tokens.qkv,
        call.conv_state,
        call.conv_weight,
        activation="silu",
        conv_state_indices=drafts.conv_slots,
        query_start_loc=drafts.cu_seqlens,
        max_query_len=call.max_drafts,
        num_accepted_tokens=drafts.accepted,
        backend=serving.backend(),
    )
    operands = *call.tokens[1:], call.pool, drafts.slots, drafts.cu_seqlens, drafts.accepted
    verify_into_slots(qkv, *operands, call.out, rule=call.rule, backend=serving.backend())


def _picked(tokens: Tokens, pick: Callable[[Tensor], Tensor]) -> Tokens:
    return tokens._replace(qkv=pick(tokens.qkv), a=pick(tokens.a), b=pick(tokens.b))
