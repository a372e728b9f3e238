"""The same cases through other libraries' public kernels. None is a dependency."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxgdn._bench.cases import HEADS, Case
from jaxgdn._bench.peers import gradients, prompts, steps
from jaxgdn._bench.peers.libraries import LIBRARIES, Builder, NotInstalled, finder

__all__ = ["LIBRARIES", "SUBJECTS", "NotInstalled", "finder"]


class Entry(NamedTuple):
    """One way to call a library in one suite."""

    build: Builder
    #: Those that it is timed on.
    cases: Callable[[Case], bool] = lambda case: True
    #: A library for JAX has "call".
    timer: str = "kernel"

    def serves(self, case: Case) -> bool:
        ours_alone = case.has("save", "states", "reflecting", "uneven", "long", "empty")
        ours_alone |= case.suite == "training" and case.variant not in ("", "kda")
        return not ours_alone and self.cases(case)


def _gdn(case: Case) -> bool:
    return case.heads == HEADS


def _sharded_gdn(case: Case) -> bool:
    return _gdn(case) or case.has("tp4", "tp8")


def _bounded_kda(case: Case) -> bool:
    return case.lower_bound is not None


def _usual_count(case: Case) -> bool:
    """Each new number of heads costs an autotuned library minutes."""
    return not case.has("tp4", "tp8", "h4", "h96")


def _sorts(case: Case) -> bool:
    return not case.has("permute", "unpermute")


_SGLANG = {
    "decode": Entry(steps.sglang_decode),
    "replay": Entry(steps.sglang_decode),
    "prefill": Entry(prompts.sglang, lambda c: _sharded_gdn(c) or _usual_count(c)),
}
#: Each name starts with that of a library, and has an entry for each of its suites.
SUBJECTS = {
    "jaxgdn-as-sglang": _SGLANG,
    "sglang": {
        **_SGLANG,
        "verify": Entry(steps.sglang_verify, lambda c: not c.variant),
        "layer": Entry(steps.sglang_layer),
        "projected": Entry(steps.sglang_projected),
        "conv": Entry(prompts.sglang_conv),
        "moe": Entry(steps.sglang_sort, lambda c: _sorts(c) and not c.has("route")),
    },
    **{
        f"sglang-align-{block}": {"moe": Entry(partial(steps.sglang_align, block=block), _sorts)}
        for block in (1, 16, 64)
    },
    "sglang-align-single": {
        "moe": Entry(steps.sglang_align_single_token, lambda c: c.has("route") and c.batch == 1)
    },
    "flashinfer": {
        "decode": Entry(steps.flashinfer_decode, lambda c: not c.variant),
        "verify": Entry(
            steps.flashinfer_verify,
            lambda c: c.variant in ("", "staggered") and c.floats == "bfloat16",
        ),
        "prefill": Entry(prompts.flashinfer, _sharded_gdn),
    },
    "flashinfer-split": {"prefill": Entry(partial(prompts.flashinfer, split=True), _sharded_gdn)},
    "fla": {"prefill": Entry(prompts.fla, _usual_count), "training": Entry(gradients.fla)},
    "jla": {"training": Entry(gradients.jla, timer="call")},
    "flashqla": {"prefill": Entry(prompts.flashqla, _gdn), "training": Entry(gradients.fla, _gdn)},
    "flashqla-split": {
        "prefill": Entry(partial(prompts.flashqla, split=True), lambda c: _gdn(c) and c.batch == 1)
    },
    "flashqla-prepared": {"prefill": Entry(partial(prompts.flashqla, prepared=True), _gdn)},
    "tileops": {"prefill": Entry(prompts.tileops, lambda c: _gdn(c) or c.heads.kda)},
    "tileops-prepared": {"prefill": Entry(partial(prompts.tileops, prepared=True), _gdn)},
    "cudnn": {"prefill": Entry(prompts.cudnn, _bounded_kda)},
    "cudnn-prepared": {
        "prefill": Entry(
            partial(prompts.cudnn, prepared=True), lambda c: _gdn(c) or _bounded_kda(c)
        )
    },
    "flashkda": {"prefill": Entry(prompts.flashkda, _bounded_kda)},
    "flashkda-batched": {"prefill": Entry(partial(prompts.flashkda, packed=False), _bounded_kda)},
}
