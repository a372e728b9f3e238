"""vLLM's verify, on tensors."""

from torch import Tensor

from jaxgdn._ops.engines.verify import INTO_SLOTS
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import Rule, Tokens

_INTO_SLOTS = Bridge(INTO_SLOTS, into="out")


def verify_into_slots(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    accepted: Tensor,
    out: Tensor,
    *,
    rule: Rule,
    backend: str,
) -> None:
    """Fills `out` [T, HV, V] for packed chains, with zeros for padding.

    Row n starts from slot `slots[n, accepted[n] - 1]`, and its state after draft t goes to slot
    `slots[n, t]`.
    """
    operands = Tokens(qkv, a, b, A_log, dt_bias), pool, slots, cu_seqlens, accepted
    _INTO_SLOTS(*operands, out=out, rule=rule, backend=backend)
