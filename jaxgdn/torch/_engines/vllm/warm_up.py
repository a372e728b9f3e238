"""Rehearses every form of batch that a server can send to a layer."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from jaxgdn._ops.layer.api import Steps
from jaxgdn._ops.recurrent.prefill import Prompts
from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.vllm import core
from jaxgdn.torch._engines.vllm.batch import Batch, Drafts
from jaxgdn.torch._runtime import rehearsal
from jaxgdn.torch._runtime.rehearsal import blank
from jaxgdn_plugins import VLLM
from pallas_kernels.spec import Saves


class Limits(NamedTuple):
    """What the server's settings allow in a batch."""

    requests: int
    tokens: int
    saves: bool


_known: dict[Hashable, list[str]] = {}


def served(
    name: str, call: core.Call, limits: Limits, obstacle: Callable[[str], str | None]
) -> list[str]:
    """The kinds of batch that our kernels serve for calls like this one, and that have no
    `obstacle` of their own. They are compiled now.
    """
    gate, states = call.gate or (None, None, None), (call.conv_state, call.pool, *(call.ring or ()))
    layout = serving.layout(*call.tokens, *gate[:2], call.out, call.conv_weight, *states)
    key = name, layout, gate[2], call.rule, len(call.pool), call.pool.device, limits
    if key not in _known:
        kinds = ["prefill", "decode", *["verify"] * (call.max_drafts > 1)]
        _known[key] = [kind for kind in kinds if _warm_up(name, kind, call, limits, obstacle)]
    return _known[key]


def label(kind: str, call: core.Call) -> str:
    return "replay decode" if kind == "decode" and call.ring else kind


def _warm_up(name: str, kind: str, call: core.Call, limits: Limits, obstacle: Any) -> bool:
    def calls() -> None:
        for tokens, batch in _batches(kind, call, limits):
            core.run(call.with_rows(functools.partial(serving.like, rows=tokens)), batch)

    what = f"{name}'s {label(kind, call)}"
    if reason := obstacle(kind):
        serving.decline(VLLM, what, reason)
    return not reason and serving.warm_up(VLLM, what, call.pool.device, calls)


def _batches(kind: str, call: core.Call, limits: Limits) -> Iterator[tuple[int, Batch]]:
    """Each with its number of tokens."""
    D = call.max_drafts

    def drafts(rows: int) -> Drafts:
        return Drafts(blank(rows, D), blank(rows), blank(rows + 1), blank(rows))

    def prompts(rows: int, saved: bool) -> Prompts:
        saves = Saves(blank(rows), blank(rows)) if saved else None
        return Prompts(blank(rows), blank(rows + 1), blank(rows), saves)

    def places(*counts: int) -> tuple[torch.Tensor, torch.Tensor]:
        return blank(counts[0], dtype=torch.int64), blank(counts[1], dtype=torch.int64)

    if kind == "decode":
        for rows in rehearsal.ladder(limits.requests):
            cursors = blank(rows) if call.ring else None
            yield rows, Batch(decode=Steps(blank(rows), cursors, cursors))
    elif kind == "prefill":
        sizes = rehearsal.prompt_sizes(limits.requests, limits.tokens)
        for (rows, tokens), saved in itertools.product(sizes, {False, limits.saves}):
            yield tokens, Batch(prefill=prompts(rows, saved))
            if D > 1:
                yield tokens + D, Batch(None, prompts(rows, saved), drafts(1), places(tokens, D))
    else:
        for rows in rehearsal.ladder(limits.requests):
            yield rows * D, Batch(verify=drafts(rows))
            yield rows * D + 1, Batch(None, prompts(1, False), drafts(rows), places(1, rows * D))
