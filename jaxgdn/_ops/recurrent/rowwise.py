"""Runs an operation one row at a time, for deterministic mode.

XLA picks the order of a sum from the shapes around it. A loop whose body always sees one row
gives that row the same arithmetic in every batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._core.signature import Signature
from jaxgdn._ops.indexing import Drafts, is_live, take_tokens
from pallas_kernels.spec import InPlace


def rowwise(
    signature: Signature, function: Callable[..., Any], cells: list[Any], options: Sequence[Any]
) -> tuple[Any, ...]:
    """For operations whose rows have one token each, or up to `max_draft`."""
    arguments = signature.unflatten([*cells, *options])
    count, offsets = len(arguments["slots"]), arguments.get("cu_seqlens")
    if not count:
        return signature.call(function, [*cells, *options])
    if offsets is not None:
        live, tokens = is_live(arguments["slots"], arguments["pool"]), len(arguments["tokens"].qkv)
        drafts = Drafts.of(offsets, live, tokens, arguments["max_draft"])

    rows = {}
    for i, (field, x) in enumerate(zip(signature.operands, cells, strict=True)):
        if x is None or not field.varies:
            continue
        if field.name == "cu_seqlens":
            x = jnp.pad(drafts.counts[:, None], ((0, 0), (1, 0)))
        elif offsets is not None and field.first_axis == "tokens":
            x = take_tokens(x, drafts.places)
        else:
            x = x[:, None]
        # A last row of padding keeps XLA from treating a batch of one as a special case.
        rows[i] = jnp.concatenate([x, jnp.full_like(x[:1], -1)])

    def one(held: dict[int, jax.Array], row: dict[int, jax.Array]) -> tuple[Any, Any]:
        given: dict[int, Any] = row | {i: InPlace(x) for i, x in held.items()}
        outputs = signature.call(function, [*(given.get(*x) for x in enumerate(cells)), *options])
        return {i: given[i].value for i in held}, outputs

    held = {i: x.value for i, x in enumerate(cells) if isinstance(x, InPlace)}
    held, outputs = lax.scan(one, held, rows)
    for i, x in held.items():
        cells[i].value = x
    if offsets is None:
        return tuple(x[:count, 0] for x in outputs)
    return tuple(drafts.pack(x[:count]) for x in outputs)
