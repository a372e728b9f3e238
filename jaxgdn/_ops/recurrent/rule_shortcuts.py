"""Forms of `RULE` that run a kernel of inference, as long as no gradient is taken."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from jaxgdn._core.backends import XLA, Backend
from jaxgdn._core.differentiable import Differentiable
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.recurrent.prefill import CHUNK_RULE
from jaxgdn._ops.recurrent.rule_operations import RULE
from pallas_kernels.decode import plain, pure
from pallas_kernels.spec import Array, InPlace, Kept, ReadyTokens, Rule

NOTHING_KEPT = [None] * len(Kept._fields)


def _pair(name: str, shortcuts: Iterable[Backend], **more: Any) -> Differentiable:
    """The `shortcuts` take the arguments of the forward operation, and never keep anything."""
    training = RULE.forward.backends

    def either(short: Callable[..., Any], full: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *x, keeps, **y: full(*x, keeps=True, **y) if keeps else short(*x, **y)

    offered = [
        dataclasses.replace(
            x,
            implementation=either(x.implementation, training[x.family.name].implementation),
            obstacle=either(x.obstacle, training[x.family.name].obstacle),
        )
        for x in shortcuts
    ]
    forward = Operation(name, RULE.forward.contract, *offered, training["xla"], **more)
    return dataclasses.replace(RULE, forward=forward)


def _kernels(operation: Operation) -> list[Backend]:
    return [x for x in operation.backends.values() if x.family is not XLA]


def _as_decode(backend: Backend) -> Backend:
    def run(tokens: ReadyTokens, states: Array, _: None, ids: Array, *, rule: Rule) -> Any:
        return *pure.decode(tokens, states, ids, rule=rule), *NOTHING_KEPT

    def obstacle(initial_state: Array, **_: Any) -> str | None:
        return plain.obstacle(initial_state)

    return dataclasses.replace(backend, implementation=run, obstacle=obstacle)


def _as_prefill(backend: Backend) -> Backend:
    def run(tokens: ReadyTokens, states: Array, cu_seqlens: Array, _: None, *, rule: Rule) -> Any:
        rows, pool = len(states), InPlace(states)
        if cu_seqlens is None:
            cu_seqlens = jnp.arange(rows + 1, dtype=jnp.int32) * (len(tokens.q) // rows)
        operands = tokens, pool, jnp.arange(rows, dtype=jnp.int32), cu_seqlens, None, None
        out, _ = backend.implementation(*operands, rule=rule, chunk_states=False)
        return out, pool.value, *NOTHING_KEPT

    def asked(question: Any) -> Any:
        return question and (
            lambda initial_state, **more: question(
                pool=initial_state, slots=initial_state, chunk_states=False, **more
            )
        )

    questions = {"obstacle": asked(backend.obstacle), "suits": asked(backend.suits)}
    return dataclasses.replace(backend, implementation=run, **questions)


#: For rows of one token each.
STEP = _pair("gated_delta_rule_step", map(_as_decode, _kernels(RULE.forward)))
#: Has all of prefill's forms. It takes no `segment_ids`, and only JAX can make its slots.
PROMPTS = _pair(
    "fla_chunk_gated_delta_rule", map(_as_prefill, _kernels(CHUNK_RULE)), faults=[faults.offsets]
)
