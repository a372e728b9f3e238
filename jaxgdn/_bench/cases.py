"""What is measured, and the bytes that each case must move."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from pallas_kernels.spec import CHUNK, Compressed, Heads

#: Qwen3-Next, and Qwen3.5 from 4B to 35B.
HEADS = Heads(H=16, HV=32, K=128, V=128)
#: Kimi-Linear, and OLMo-Hybrid.
KDA_HEADS, WIDE_HEADS = Heads(32, 32, 128, 128, kda=True), Heads(H=30, HV=30, K=96, V=192)
RING, DRAFTS, ACCEPTED, CONV = 16, 4, 3, 4
#: A ring's lengths before each round of a cycle of verify. The last round folds.
HISTORIES = range(ACCEPTED, RING, ACCEPTED)
HIDDEN = 2048
#: The tokens of the one prompt that `long-first` and `long-last` have among short ones.
LONG_PROMPT = 15_000
#: The mean tokens of a document, where training packs its rows.
DOCUMENT = 300
#: The suite "model" runs this many layers of Qwen3.5-4B's hidden size in one program.
MODEL_LAYERS, MODEL_HIDDEN = 12, 2560
#: Calls rotate over this much state, five times an H100's L2 cache.
WORKING_SET = 256e6


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    #: Rows, or for prefill sequences, or for MoE tokens.
    batch: int
    state: str = "float32"
    #: Words joined by hyphens, which docs/performance.md explains.
    variant: str = ""
    #: Tokens in each prefill sequence.
    length: int = 1

    def has(self, *words: str) -> bool:
        """Whether the variant has any of `words`."""
        return any(word in self.variant.split("-") for word in words)

    @property
    def heads(self) -> Heads:
        heads = KDA_HEADS if self.has("kda") else WIDE_HEADS if self.has("wide") else HEADS
        counts = {"tp4": 8, "tp8": 4, "h4": 4, "h96": 96}
        HV = next((count for word, count in counts.items() if self.has(word)), heads.HV)
        return dataclasses.replace(heads, H=HV // heads.group, HV=HV)

    @property
    def lengths(self) -> list[int]:
        """Of a prefill's sequences. In `uneven` and `empty` only their mean is `length`."""
        even, total = [self.length] * self.batch, self.batch * self.length
        if self.has("uneven"):
            cuts = np.random.default_rng(0).choice(total, self.batch - 1, replace=False)
            return np.diff([0, *sorted(cuts), total]).tolist()
        if self.has("empty"):
            return [total, *[0] * (self.batch - 1)]
        if self.has("long"):
            return [LONG_PROMPT, *even[1:]] if self.has("first") else [*even[1:], LONG_PROMPT]
        return even

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.lengths])

    @property
    def staggered(self) -> bool:
        """Whether the rows fold on different steps, as in a server. A layer's always do."""
        return self.has("staggered", "replay")

    @property
    def lower_bound(self) -> float | None:
        """Of the log decay. KDA's sequences have the bounded gate, unless the variant says not."""
        bounded = self.suite in ("prefill", "training") and self.has("kda")
        return -5.0 if bounded and not self.has("softplus") else None

    @property
    def experts(self) -> tuple[int, int]:
        """How many there are, and how many a token takes."""
        return (256, 8) if self.variant == "8-of-256" else (512, 10)

    @property
    def floats(self) -> str:
        """The dtype of the rings, and of a peer's states. No peer has 8-bit ones."""
        return "bfloat16" if self.state == "int8" else self.state

    @property
    def itemsize(self) -> int:
        return 4 if self.state == "float32" else 2

    @property
    def state_bytes(self) -> int:
        if self.state == "int8":
            return self.batch * self.heads.HV * Compressed(self.heads.V, self.heads.K).ends[-1]
        return self.batch * self.heads.HV * self.heads.V * self.heads.K * self.itemsize

    @property
    def layers(self) -> int:
        """Separate sets of slots to rotate over."""
        if self.suite == "model":
            return MODEL_LAYERS
        if self.suite == "projected":
            return 8  # Their weights alone are twice the working set.
        if self.suite in ("prefill", "conv", "moe"):
            return 2
        return max(2, math.ceil(WORKING_SET / self.state_bytes))

    @property
    def weights(self) -> int:
        """The elements of a layer's projections, in the suites that run them."""
        heads, hidden = self.heads, {"projected": HIDDEN, "model": MODEL_HIDDEN}.get(self.suite, 0)
        return hidden * (heads.width + 2 * heads.HV * (heads.V + 1))

    @property
    def bytes(self) -> float:
        """The least that one call reads and writes, leaving out activations and conv states."""
        return 2 * self.weights + self._bytes_between_projections

    @property
    def _bytes_between_projections(self) -> float:
        heads = self.heads
        if self.suite == "prefill":
            token = 2 * (heads.width + heads.HV * (heads.V + heads.K * heads.kda))
            chunks = math.ceil(self.length / CHUNK) * self.has("states")
            states = 2 + self.has("save") + chunks * 2 / self.itemsize
            busy = sum(map(bool, self.lengths)) / self.batch
            return sum(self.lengths) * token + states * busy * self.state_bytes
        if self.suite == "training":  # Inputs are read twice, and their gradients written.
            gates = heads.HV * (1 + (heads.K if heads.kda else 1)) * (2 if self.has("raw") else 4)
            return (
                self.batch * self.length * (3 * (2 * heads.width + gates) + 4 * heads.HV * heads.V)
            )
        if self.suite == "conv":
            return self.batch * self.length * 4 * heads.width
        if self.suite == "moe":
            experts, top = self.experts
            rows = 2 * HIDDEN * (1 + top)
            sizes = {"route": 4 * experts + 12 * top, "permute": rows, "unpermute": rows}
            return self.batch * sizes.get(self.variant, 8 * top)
        record = (heads.HV * heads.V + heads.H * heads.K) * self.itemsize
        record = self.batch * (record + 4 * heads.HV * (heads.K if heads.kda else 1))
        if self.suite == "verify":  # Histories of 3 to 15 records, and a fold every fifth round.
            return self.state_bytes * 1.2 + record * (9 + DRAFTS)
        if self.suite == "replay" or self.variant == "replay":
            return self.state_bytes * (1 + 1 / RING) + record * (RING + 1) / 2
        return 2 * self.state_bytes


def _grid(
    suite: str, batches: Any, variants: Any = ("",), states: Any = ("float32", "bfloat16")
) -> list[Case]:
    return [Case(suite, b, s, v) for v, s, b in itertools.product(variants, states, batches)]


def _prompts(suite: str, sizes: Any, *variants: str) -> list[Case]:
    state = "bfloat16" if suite == "conv" else "float32"
    return [Case(suite, batch, state, v, length) for v in variants for batch, length in sizes]


_LONG, _LONGEST, _SEVERAL, _MANY = (1, 8192), (1, 32768), (8, 1024), (64, 130)
_ROWS = 4, 2048
_TRAINING = _prompts("training", [_LONG, _ROWS], "", "kda")
_TRAINING_VARIANTS = [
    *_prompts("training", [_LONG], "raw", "weak", "strong", "kda-raw", "kda-weak", "kda-strong"),
    *_prompts("training", [_LONG], "weak-repeated"),
    *_prompts("training", [_ROWS], "packed", "kda-packed"),
]
_BATCHES = 1, 4, 8, 64, 256
SUITES = {
    "decode": _grid("decode", _BATCHES)
    + _grid("decode", [1, 64], ["kda"])
    + [Case("decode", 64, variant="wide")],
    "replay": _grid("replay", _BATCHES)
    + _grid("replay", [8, 256], ["staggered", "kda"])
    + [Case("replay", 64, variant="wide")]
    + _grid("replay", [8, 64, 256], ["", "staggered", "kda"], ["int8"]),
    "verify": _grid("verify", [8, 64, 256])
    + _grid("verify", [8, 256], ["commit-each-layer", "ragged", "padded"], ["bfloat16"])
    + [Case("verify", 64, variant="wide")]
    + _grid("verify", [8, 64, 256], states=["int8"])
    + _grid("verify", [64, 256], ["staggered"], ["bfloat16", "int8"]),
    "layer": _grid("layer", [1, 8, 64, 256], ["", "replay"])
    + _grid("layer", [8, 64, 256], ["replay"], ["int8"]),
    "projected": _grid("projected", [1, 8, 64], states=["float32"]),
    "model": [
        Case("model", 1),
        *_grid("model", [8, 64, 256], ["replay"], ["float32", "int8"]),
        *_prompts("model", [_LONG], "prefill"),
    ],
    "conv": _prompts("conv", [_LONG, _SEVERAL, _MANY], "", "save"),
    "prefill": [
        *_prompts("prefill", [_LONG, _SEVERAL, _LONGEST, _MANY], "", "kda"),
        *_prompts("prefill", [_LONG, _LONGEST], "weak"),
        *_prompts("prefill", [_LONGEST], "tp4"),
        *_prompts("prefill", [_LONG], "tp8", "wide", "reflecting", "kda-h4", "kda-h96"),
        *_prompts("prefill", [_LONG], "kda-softplus", "kda-weak", "kda-strong"),
        *_prompts("prefill", [_LONG, _SEVERAL, _MANY], "save", "kda-save"),
        *_prompts("prefill", [(8000, 2)], "tp8-states"),
        *_prompts("prefill", [(24, 341)], "uneven"),
        *_prompts("prefill", [(101, 500)], "long-first", "long-last"),
        *_prompts("prefill", [(512, 16)], "empty"),
    ],
    "training": _TRAINING + _TRAINING_VARIANTS,
    "moe": _grid("moe", [1, 64, 1024, 8192, 32768, 327680], states=["int32"])
    + _grid("moe", [64, 8192], ["8-of-256", "one-expert"], ["int32"])
    + _grid("moe", [1, 8, 64, 1024, 8192], ["route"], ["int32"])
    + _grid("moe", [8192], ["permute", "unpermute"], ["int32"]),
}
#: On a GPU, the kernels alone are also timed from JAX on these.
LARGE_FROM_JAX = [
    *_prompts("prefill", [_SEVERAL, _LONGEST, _MANY], "", "kda"),
    *_prompts("prefill", [_LONGEST], "tp4"),
    *_TRAINING_VARIANTS,
]
#: The cases that are timed from JAX. A CPU times only these, and not the whole layers.
FROM_JAX = [
    *_grid("decode", [1, 8, 256], states=["float32"]),
    *(Case(suite, batch) for suite in ("replay", "verify", "layer") for batch in (8, 64)),
    *SUITES["model"],
    *_prompts("prefill", [_LONG], "", "kda", "wide"),
    *_TRAINING,
    *_grid("moe", [1, 64, 1024, 8192, 32768], states=["int32"]),
]
