"""The forward and backward pass through other libraries. Each must normalise q and k itself."""

import functools
from typing import Any

from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import Case
from jaxgdn._bench.peers.libraries import Finder
from jaxgdn._bench.workloads import Workload, with_gradients


def fla(case: Case, arrays: Arrays, find: Finder) -> Workload:
    """FlashQLA has the same signature."""
    options: dict[str, Any] = {"scale": case.heads.K**-0.5, "use_qk_l2norm_in_kernel": True}
    options |= {"output_final_state": True, "state_v_first": True}
    if case.heads.kda:
        options |= {"safe_gate": True, "lower_bound": case.lower_bound}
    function = find("chunk_kda" if case.heads.kda else "chunk_gated_delta_rule")
    return with_gradients(case, arrays, functools.partial(function, **options))


def jla(case: Case, arrays: Arrays, find: Finder) -> Workload:
    """It wants a key head for each value head, so a model has to repeat them."""
    function, kind = find("linear_attention"), "kda" if case.heads.kda else "gated_deltanet"

    def rule(q: Any, k: Any, v: Any, **gates: Any) -> Any:
        q, k = (x.repeat(case.heads.group, axis=2) for x in (q, k))
        return function(kind, q, k, v, **gates, use_qk_l2norm=True)

    return with_gradients(case, arrays, rule)
