"""Sizes the Triton kernels for a call, and runs them from JAX through jax-triton."""

import dataclasses
import importlib
import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels.launch import Results, ceil_div
from pallas_kernels.model import Heads, Rule

TOKENS = ("qkv", "a", "b", "A_log", "dt_bias", "slots")
UPDATED = ("pool", "deltas", "keys", "log_decays", "cursors")
#: The arrays that may have a stride of their own along the first axis.
STRIDED = ("qkv", "a", "b", "pool", "deltas", "keys", "log_decays")
#: Elements of state that a program, which is one warp, holds at once.
TILE = 1024
#: With fewer heads than this in a batch, one program for each would leave the GPU waiting.
MANY_HEADS = 4096


@dataclasses.dataclass(frozen=True)
class Plan:
    kernel: Any
    programs: int
    #: The kernel's arrays before `out`. One that the call lacks is never read.
    operands: tuple[str, ...]
    constants: dict[str, Any]
    out_shape: tuple[int, ...]


def plan(x: Mapping[str, Any], strides: Mapping[str, int], rule: Rule) -> Plan:
    """Replay decode if `x` has rings, else plain decode."""
    kernels = importlib.import_module("pallas_kernels.portable.kernels")  # Needs the extra.
    heads, batch, replays = Heads.of(x["qkv"], x["pool"]), x["qkv"].shape[0], "deltas" in x
    rows = min(_padded(heads.V), max(TILE // _padded(heads.K), 1))
    constants = dataclasses.asdict(heads) | {
        **{f"{name.upper()}_ROW": strides[name] for name in STRIDED if name in x},
        "SLOTS": x["pool"].shape[0],
        "PADDED_K": _padded(heads.K),
        "ROWS": rows,
        "KDA": len(x["a"].shape) == 3,
        "SCALE": rule.query_scale(heads.K),
        "L2NORM": rule.l2norm,
        "BOUNDED": rule.lower_bound is not None,
        "LOWER_BOUND": rule.lower_bound or 0.0,
        "num_warps": 1,
    }
    programs, out_shape = batch * heads.HV, (batch, 1, heads.HV, heads.V)
    if not replays:
        return Plan(
            kernels.decode,
            programs * ceil_div(heads.V, rows),
            (*TOKENS, "pool"),
            constants,
            out_shape,
        )
    L, parts = x["deltas"].shape[2], 2 if programs < MANY_HEADS else 1
    constants |= {
        "PARTS": parts,
        "L": L,
        "PADDED_L": _padded(L),
        "OWNS_CURSORS": "cursors" in x,
        "FORCED": "force_flush" in x,
    }
    operands = *TOKENS, "write_pos", "force_flush", *UPDATED
    return Plan(kernels.replay_decode, programs * parts, operands, constants, out_shape)


def decode(*, rule: Rule, out_dtype: DTypeLike | None = None, **x: jax.Array) -> Results:
    call = plan(x, {name: math.prod(array.shape[1:]) for name, array in x.items()}, rule)
    refs = {name: jax.new_ref(x[name]) for name in UPDATED if name in x}
    out = importlib.import_module("jax_triton").triton_call(
        *((x | refs).get(name, x["slots"]) for name in call.operands),
        kernel=call.kernel,
        out_type=jax.ShapeDtypeStruct(call.out_shape, out_dtype or x["qkv"].dtype),
        grid=(call.programs,),
        **call.constants,
    )
    return {"out": out} | {name: jax.freeze(ref) for name, ref in refs.items()}


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()
