"""The same cases through other libraries' public kernels. None is a dependency."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxgdn._bench.cases import HEADS, Case
from jaxgdn._bench.peers import gradients, prompts, steps
from jaxgdn._bench.peers.libraries import LIBRARIES, Builder, NotInstalled, finder

__all__ = ["LIBRARIES", "SUBJECTS", "NotInstalled", "finder"]


class Subject(NamedTuple):
    """One way to call a library."""

    #: For each suite. One returns None for a case that the library turns out not to serve.
    builders: dict[str, Builder]
    #: The cases of prefill and of training that it is timed on.
    sequences: Callable[[Case], bool] = lambda case: True
    #: A library for JAX has "call".
    timer: str = "kernel"

    def serves(self, case: Case) -> bool:
        ours_alone = case.has("save", "states", "reflecting", "uneven", "long", "empty")
        if case.suite not in self.builders or ours_alone:
            return False
        if case.suite == "training":
            return case.variant in ("", "kda") and self.sequences(case)
        return case.suite != "prefill" or self.sequences(case)


def _gdn(case: Case) -> bool:
    return case.heads == HEADS


def _sharded_gdn(case: Case) -> bool:
    return _gdn(case) or case.has("tp4", "tp8")


def _bounded_kda(case: Case) -> bool:
    return case.lower_bound is not None


def _usual_count(case: Case) -> bool:
    """Each new number of heads costs an autotuned library minutes."""
    return not case.has("tp4", "tp8", "h4", "h96")


def _prefill(builder: Builder, cases: Callable[[Case], bool]) -> Subject:
    return Subject({"prefill": builder}, cases)


_SGLANG: dict[str, Builder] = {
    "decode": steps.sglang_decode,
    "replay": steps.sglang_decode,
    "prefill": prompts.sglang,
}
#: Each name starts with that of a library.
SUBJECTS = {
    "jaxgdn-as-sglang": Subject(_SGLANG),
    "sglang": Subject(
        _SGLANG
        | {
            "verify": steps.sglang_verify,
            "layer": steps.sglang_layer,
            "projected": steps.sglang_projected,
            "conv": prompts.sglang_conv,
            "moe": steps.sglang_sort,
        },
        lambda case: _sharded_gdn(case) or _usual_count(case),
    ),
    **{
        f"sglang-align-{block}": Subject({"moe": partial(steps.sglang_align, block=block)})
        for block in (1, 16, 64)
    },
    "sglang-align-single": Subject({"moe": steps.sglang_align_single_token}),
    "flashinfer": Subject(
        {
            "decode": steps.flashinfer_decode,
            "verify": steps.flashinfer_verify,
            "prefill": prompts.flashinfer,
        },
        _sharded_gdn,
    ),
    "flashinfer-split": _prefill(partial(prompts.flashinfer, split=True), _sharded_gdn),
    "fla": Subject({"prefill": prompts.fla, "training": gradients.fla}, _usual_count),
    "jla": Subject({"training": gradients.jla}, timer="call"),
    "flashqla": Subject({"prefill": prompts.flashqla, "training": gradients.fla}, _gdn),
    "flashqla-split": _prefill(
        partial(prompts.flashqla, split=True), lambda case: _gdn(case) and case.batch == 1
    ),
    "flashqla-prepared": _prefill(partial(prompts.flashqla, prepared=True), _gdn),
    "tileops": _prefill(prompts.tileops, lambda case: _gdn(case) or case.heads.kda),
    "tileops-prepared": _prefill(partial(prompts.tileops, prepared=True), _gdn),
    "cudnn": _prefill(prompts.cudnn, _bounded_kda),
    "cudnn-prepared": _prefill(
        partial(prompts.cudnn, prepared=True), lambda case: _gdn(case) or _bounded_kda(case)
    ),
    "flashkda": _prefill(prompts.flashkda, _bounded_kda),
    "flashkda-batched": _prefill(partial(prompts.flashkda, packed=False), _bounded_kda),
}
