"""Where other libraries keep their functions, and what they cost to compile."""

import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import Case
from jaxgdn._bench.workloads import Workload

Finder = Callable[[str], Any]
Builder = Callable[[Case, Arrays, Finder], Workload]


class Library(NamedTuple):
    #: Its functions are looked for in these, across its releases.
    modules: Sequence[str]
    #: Cases that differ in this share no kernels, even with the same heads.
    kernels: Callable[[Case], Hashable] = lambda case: None

    @property
    def package(self) -> str:
        return self.modules[0].partition(".")[0]


_SGLANG = [
    *(
        f"sglang.kernels.ops.attention.{family}.{module}"
        for family in ("fla", "linear")
        for module in (
            "fused_recurrent",
            "fused_recurrent_linear_replayssm",
            "gdn_replayssm_spec_decode",
            "layernorm_gated",
            "chunk",
            "kda",
        )
    ),
    "sglang.kernels.ops.mamba.causal_conv1d_triton",
    "sglang.kernels.ops.moe.moe_fused_gate",
    "sglang.kernels.ops.moe.moe_align_single_token",
    "sglang.kernels.ops.moe.moe_permute_prepare",
    "sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size",
]
_FLASHINFER = "gdn_decode", "gdn_prefill", "gdn_kernels.gdn_decode_bf16_wy_ucache_flush"
LIBRARIES = {
    "jaxgdn": Library(["jaxgdn.torch"]),
    "fla": Library(["fla.ops.gated_delta_rule", "fla.ops.kda"]),
    "jla": Library(["jla.ops"]),
    "sglang": Library(_SGLANG),
    "flashinfer": Library([f"flashinfer.{module}" for module in _FLASHINFER]),
    "flashqla": Library(["flash_qla"], kernels=lambda case: case.batch == 1),
    "tileops": Library(["tileops.linear_attention"], kernels=lambda c: (c.batch, c.length)),
    "cudnn": Library(["cudnn.linear_attention"]),
    "flashkda": Library(["flash_kda"]),
}


class NotInstalled(Exception):
    """This release of a library, as installed, does not have the function."""


def finder(library: str) -> Finder:
    def find(name: str) -> Any:
        reason = f"it has no `{name}`"
        for path in LIBRARIES[library].modules:
            try:
                return getattr(importlib.import_module(path), name)
            except AttributeError:
                continue
            except ImportError as error:
                if not f"{path}.".startswith(f"{error.name}."):  # The module is there, but broken.
                    reason = f"`{name}` was not found, and importing {path} failed: {error}"
        raise NotInstalled(reason)

    return find
