"""All that a layer does between its projections, for any batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from jaxgdn._ops.engines.verify import INTO_SLOTS
from jaxgdn._ops.layer import api as composites
from jaxgdn._ops.layer.api import Steps
from jaxgdn.torch import causal_conv1d_update
from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.vllm.batch import Batch, Drafts
from jaxgdn.torch._ops.cache import ReplayCache
from jaxgdn.torch._ops.functions import TORCH
from pallas_kernels.spec import ConvAndNorm, GatedNorm, Ring, Rule, Tokens


class Gate(NamedTuple):
    """The gated norm, where the hook sees it."""

    z: Tensor
    weight: Tensor
    norm: GatedNorm

    def apply(self, x: Tensor) -> Tensor:
        """It overwrites `x`."""
        return composites.normed(TORCH, x, *self, serving.backend(), out=x)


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

    def through(self, composite: Callable[..., Any], state: Any, rows: Any, out: Tensor) -> None:
        z, norm_weight, norm = self.gate or (None, None, None)
        window = (
            self.conv_state[:, :, :-extra] if (extra := self.max_drafts - 1) else self.conv_state
        )
        around = ConvAndNorm(z, self.conv_weight, None, norm_weight, window)
        options = {"rule": self.rule, "norm": norm, "backend": serving.backend(), "out": out}
        composite(TORCH, self.tokens, around, state, rows, **options)

    def with_rows(self, pick: Callable[[Tensor], Tensor]) -> "Call":
        """The call with `pick` applied to each tensor that has a row for each token."""
        gate = self.gate and self.gate._replace(z=pick(self.gate.z))
        return self._replace(tokens=self.tokens.with_rows(pick), gate=gate, out=pick(self.out))


def run(call: Call, batch: Batch) -> None:
    """Fills `call.out`, and advances the pools."""
    places = batch.places or (None, None)
    if batch.prefill:
        with _only(call, places[0]) as part:
            part.through(composites.prefill, part.pool, batch.prefill, part.out)
    if batch.verify:
        with _only(call, places[1]) as part:
            _verify(part, batch.verify)
    if batch.decode:  # This comes last, because prefill has written zeros to its rows.
        _decode(call, batch.decode)


@contextlib.contextmanager
def _only(call: Call, places: Tensor | None) -> Iterator[Call]:
    """The call for a copy of some of its tokens. Their outputs then go to their places."""
    if places is None:
        yield call
        return
    part = call.with_rows(lambda x: x.index_select(0, places))
    yield part
    call.out.index_copy_(0, places, part.out)


def _decode(call: Call, steps: Steps) -> None:
    if (rows := steps.slots.shape[0]) != call.out.shape[0]:
        call = call.with_rows(lambda x: x[:rows])
    state = ReplayCache(call.pool, *call.ring) if call.ring else call.pool
    call.through(composites.step, state, steps, call.out.unsqueeze(1))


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
    operands = call.tokens._replace(qkv=qkv), call.pool, drafts.slots, *drafts[2:]
    TORCH.run(INTO_SLOTS, *operands, out=call.out, rule=call.rule, backend=serving.backend())
    if call.gate:
        call.gate.apply(call.out)
