"""Sizes the Triton kernels for a call, and runs them from JAX through jax-triton."""

import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels.spec import Array, Heads, InPlace, Ring, Rule, Tokens

#: Elements of state that a program, which is one warp, holds at once.
TILE = 1024
#: With fewer heads than this in a batch, one program for each would leave the GPU waiting.
MANY_HEADS = 4096


class Call(NamedTuple):
    kernel: Any
    programs: int
    #: The kernel's arguments before `out`. `slots` stands in for those that it will not read.
    operands: list[Any]
    constants: dict[str, Any]


def call(
    row_stride: Callable[[Array], int],
    tokens: Tokens,
    pool: Array,
    *rest: Any,
    rule: Rule,
) -> Call:
    """For the operands of decode or of replay decode. All but their first axes are dense."""
    kernels = importlib.import_module("pallas_kernels.triton.kernels")  # Needs the extra.
    heads = Heads.of(tokens, pool)
    rows = min(_padded(heads.V), max(TILE // _padded(heads.K), 1))
    constants = {
        "QKV_ROW": row_stride(tokens.qkv),
        "A_ROW": row_stride(tokens.a),
        "B_ROW": row_stride(tokens.b),
        "POOL_ROW": row_stride(pool),
        **{name.upper(): value for name, value in vars(heads).items()},
        "PADDED_K": _padded(heads.K),
        "ROWS": rows,
        "SCALE": rule.query_scale(heads.K),
        "L2NORM": rule.l2norm,
        "BOUNDED": rule.lower_bound is not None,
        "LOWER_BOUND": rule.lower_bound or 0.0,
        "BETA_SCALE": rule.beta_scale,
        "num_warps": 1,
    }
    programs = tokens.qkv.shape[0] * heads.HV
    if not isinstance(rest[0], Ring):
        given = [*tokens, *rest, pool, pool.shape[0]]
        return Call(kernels.decode, programs * -(-heads.V // rows), given, constants)
    ring, slots, force_flush, write_pos = rest
    parts = 2 if programs < MANY_HEADS else 1
    constants |= {
        "DELTAS_ROW": row_stride(ring.deltas),
        "KEYS_ROW": row_stride(ring.keys),
        "LOG_DECAYS_ROW": row_stride(ring.log_decays),
        "PARTS": parts,
        "L": ring.length,
        "PADDED_L": _padded(ring.length),
        "OWNS_CURSORS": ring.cursors is not None,
        "FORCED": force_flush is not None,
    }
    operands = *tokens, slots, write_pos, force_flush, pool, *ring, pool.shape[0]
    given = [slots if x is None else x for x in operands]
    return Call(kernels.replay_decode, programs * parts, given, constants)


def decode(
    tokens: Tokens, pool: InPlace, *rest: Any, rule: Rule, out_dtype: str | None
) -> tuple[Array, ...]:
    """Decode or replay decode."""
    plan = call(lambda x: math.prod(x.shape[1:]), tokens, pool, *rest, rule=rule)
    operands = [jax.new_ref(x.value) if isinstance(x, InPlace) else x for x in plan.operands]
    shape = tokens.qkv.shape[0], 1, *pool.shape[1:3]
    out = importlib.import_module("jax_triton").triton_call(
        *operands,
        kernel=plan.kernel,
        out_type=jax.ShapeDtypeStruct(shape, out_dtype or tokens.qkv.dtype),
        grid=(plan.programs,),
        **plan.constants,
    )
    for given, ref in zip(plan.operands, operands, strict=True):
        if isinstance(given, InPlace):
            given.value = jax.freeze(ref)
    return (out,)


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()
