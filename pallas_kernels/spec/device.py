"""The GPU that a kernel is built for, and the sizes that kernels serve."""

from typing import NamedTuple

HEAD_SIZES = range(64, 257, 32)
#: What kernels can need of a GPU, and the first compute capability that has it.
FEATURES = {
    "cp.async": (8, 0),
    "clusters": (9, 0),
    "dependent launch": (9, 0),
    "TMA": (9, 0),
    "wgmma": (9, 0),
}
HOPPER = 9, 0


class Device(NamedTuple):
    """Where an operation runs. A host without a GPU builds kernels for an H100 SXM's sizes."""

    name: str
    #: The compute capability of an NVIDIA GPU, and None for any other device.
    capability: tuple[int, int] | None = None
    #: Streaming multiprocessors. Only heuristics use this.
    sms: int = 132
    #: The most shared memory that a block can have.
    smem_bytes: int = 227 * 1024
    #: The features that a kernel is to do without.
    unused: tuple[str, ...] = ()

    def has(self, feature: str) -> bool:
        capability = self.capability or (0, 0)
        dropped = feature == "wgmma" and capability != HOPPER  # Later GPUs have other instructions.
        return capability >= FEATURES[feature] and not dropped and feature not in self.unused


def head_size_obstacle(K: int, V: int) -> str | None:
    if K in HEAD_SIZES and V in HEAD_SIZES:
        return None
    return f"the Mosaic kernels serve K and V from 64 to 256 in steps of 32, not K = {K}, V = {V}"
