"""The vocabulary that operations, references and kernels share. It imports nothing of Pallas."""

import dataclasses
import math
from typing import Annotated, Any, NamedTuple, TypeVar

import jax
from jax import lax

#: A JAX array, a tensor, a kernel's reference, or a description of one. All have a `shape`.
Array = Any

FLOATS = "bfloat16", "float16", "float32"
#: Kernels get these as int32, in which a value that does not fit stays out of range.
INDICES = "int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64", "int32"

HEAD_SIZES = range(64, 257, 32)
L2_EPSILON = 1e-6
#: A log decay whose exp is zero. Raising smaller ones to it keeps differences of sums accurate.
NEGLIGIBLE = -104.0
#: A router's NaN score ranks as this.
NAN_SCORE = -1e30
#: A router's sigmoid of a logit x below this would soon round to zero, and tie with all others.
#: So it ranks as FAINT_SCORE / sqrt(-x), which joins the sigmoid there and keeps its order.
FAINT_LOGIT = -69.0
FAINT_SCORE = math.exp(FAINT_LOGIT) * math.sqrt(-FAINT_LOGIT)
#: In a `Compressed` head's scale, the share of a column's energy that counts whatever `left` and
#: `right` leave of it. That difference is too inexact to count alone.
LEAST_ENERGY = 2.0**-12
#: The steps of power iteration that find `left` for a state that has none yet.
POWER_STEPS = 2
#: Added to what is divided by, so that zeros stay zeros.
TINY = 1e-36
#: Tokens in a chunk of prefill.
CHUNK = 64
#: The fields of `cursors[slot, value head]` in a ring: the committed records, the drafts that
#: await a commit, and the ring entry of the first draft.
LENGTH, DRAFTS, DRAFT_START = range(3)
#: From this bit on, DRAFT_START also counts a tree's drafts from the first one that does not follow
#: its neighbour. A commit by count must stop before those.
BRANCH_BIT = 16
#: The first axes that an index selects from. Their sizes are not compiled in for torch callers.
POOL_AXES = "slots", "scratch", "rings"


@dataclasses.dataclass(frozen=True)
class Operand:
    """Declares an array that operations take, as the annotation of a parameter or a field."""

    #: Axes of one name have one size in a call. "n+1" and "n-1" are relative to n, and a last
    #: axis "n?" is in all of a call's operands that declare it, or in none.
    #: A first axis of "tokens", "rows" or "routes" varies in size from call to call.
    axes: str
    #: Empty where the operation has a rule of its own.
    dtypes: tuple[str, ...] = FLOATS
    #: What kernels need of a tensor's memory. All take any stride between "rows". "vectors" are
    #: read 16 aligned bytes at once, and "spaced vectors" may also have gaps within a row.
    #: "any order" lets a row's axes be transposed and sliced, and "flags" may stay bool.
    memory: str = "rows"
    #: Ends the message about a wrong shape.
    hint: str = ""
    #: Whether the last axis may be longer than declared.
    wider: bool = False

    def needs(self, ndim: int) -> str:
        """`memory`, for an array of this rank. KDA's gates are as wide as keys, and read alike."""
        per_channel = self.axes.endswith("K?") and ndim == len(self.axes.split())
        return "vectors" if per_channel else self.memory


@dataclasses.dataclass(eq=False)
class InPlace:
    """An operand that a backend updates: it reads `value`, and sets it to the new one."""

    value: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> Any:
        return self.value.dtype


T = TypeVar("T")
#: Marks an operand, or a bundle of them, that backends get as `InPlace`. Others are only read.
Updated = Annotated[T, InPlace]
#: Like `| None`, for a field that nearly all of its readers can count on.
OPTIONAL = "optional"

Pool = Annotated[Array, Operand("slots HV V K", memory="vectors")]
#: The pool of a cache, which may also be `Compressed`.
Checkpoints = Annotated[Array, Operand("slots HV V K", ("int8", *FLOATS), "vectors")]
Cursors = Annotated[Array, Operand("slots HV 3", ("int32",))]
ConvState = Annotated[Array, Operand("slots C W-1", memory="any order", wider=True)]
ConvDrafts = Annotated[Array, Operand("slots max_draft C")]
ConvWeight = Annotated[Array, Operand("C W")]
ConvBias = Annotated[Array, Operand("C")]

# A row is a sequence. In decode each has one token, and elsewhere `Offsets` say which.
Slots = Annotated[Array, Operand("rows", INDICES)]
Flags = Annotated[Array, Operand("rows", ("bool", *INDICES))]
TokenSlots = Annotated[Array, Operand("tokens", INDICES)]
TokenFlags = Annotated[Array, Operand("tokens", ("bool", *INDICES))]
WritePos = Annotated[Array, Operand("tokens", ("int32",))]
Offsets = Annotated[Array, Operand("rows+1", INDICES)]
Parents = Annotated[Array, Operand("rows max_draft", INDICES)]
Accepted = Annotated[Array, Operand("rows depth?", INDICES)]


class Tokens(NamedTuple):
    """Packed tokens, and the raw inputs of their gates. KDA has a gate for each of K channels."""

    qkv: Annotated[Array, Operand("tokens C", memory="vectors")]
    a: Annotated[Array, Operand("tokens HV K?")]
    b: Annotated[Array, Operand("tokens HV")]
    A_log: Annotated[Array, Operand("HV")]
    dt_bias: Annotated[Array, Operand("HV K?")]


class ReadyTokens(NamedTuple):
    """Tokens as FLA takes them, with the log decay and the write strength ready-made.

    Either may be raw instead. With `A_log` and `dt_bias`, `g` is the `a` of `Tokens`; and `b` may
    take the place of `beta`.
    """

    q: Annotated[Array, Operand("tokens H K", memory="vectors")]
    k: Annotated[Array, Operand("tokens H K", memory="vectors")]
    v: Annotated[Array, Operand("tokens HV V", memory="vectors")]
    g: Annotated[Array, Operand("tokens HV K?")]
    beta: Annotated[Array, Operand("tokens HV"), OPTIONAL]
    b: Annotated[Array, Operand("tokens HV"), OPTIONAL] = None
    A_log: Annotated[Array, Operand("HV"), OPTIONAL] = None
    dt_bias: Annotated[Array, Operand("HV K?"), OPTIONAL] = None


class SplitTokens(NamedTuple):
    """`Tokens`, with q, k and v apart."""

    q: Annotated[Array, Operand("tokens H K", memory="vectors")]
    k: Annotated[Array, Operand("tokens H K", memory="vectors")]
    v: Annotated[Array, Operand("tokens HV V", memory="vectors")]
    a: Annotated[Array, Operand("tokens HV K?")]
    b: Annotated[Array, Operand("tokens HV")]
    A_log: Annotated[Array, Operand("HV")]
    dt_bias: Annotated[Array, Operand("HV K?")]


class Ring(NamedTuple):
    """The records written since each slot's checkpoint. SGLang's callers keep their own cursors."""

    deltas: Annotated[Array, Operand("slots HV L V", memory="vectors")]
    keys: Annotated[Array, Operand("slots H L K", memory="vectors")]
    log_decays: Annotated[
        Array, Operand("slots HV L K?", (), "vectors", "; KDA needs a cache created with kda=True")
    ]
    cursors: Annotated[Cursors, OPTIONAL]

    @property
    def length(self) -> int:
        return self.deltas.shape[2]


class RequestRing(NamedTuple):
    """A `Ring` for each running request, of which there are far fewer than slots."""

    deltas: Annotated[Array, Operand("requests HV L V", memory="vectors")]
    keys: Annotated[Array, Operand("requests H L K", memory="vectors")]
    log_decays: Annotated[Array, Operand("requests HV L K?", ("float32",), "vectors")]
    cursors: Annotated[Array, Operand("requests HV 3", ("int32",))]


class Owners(NamedTuple):
    """A request's records follow a slot's checkpoint only while each of the two names the other."""

    slot_of: Annotated[Array, Operand("R", ("int32",))]
    request_of: Annotated[Array, Operand("S", ("int32",))]


class Scratch(NamedTuple):
    """What SGLang keeps of each draft in a row of `scratch_rows`: its state, or its record."""

    snapshots: Annotated[Array, Operand("scratch steps HV V K", memory="vectors"), InPlace] | None
    deltas: Annotated[Array, Operand("scratch steps HV V"), InPlace] | None
    keys: Annotated[Array, Operand("scratch steps HV K"), InPlace] | None
    log_decays: Annotated[Array, Operand("scratch steps HV K?"), InPlace] | None
    scratch_rows: Slots


class RawRing(NamedTuple):
    """SGLang's other record of each draft, in a row of `ring_rows`: its inputs and its gates."""

    raw_values: Annotated[Array, Operand("rings HV L V"), InPlace]
    raw_keys: Annotated[Array, Operand("rings H L K"), InPlace]
    raw_log_decays: Annotated[Array, Operand("rings HV L K?"), InPlace]
    betas: Annotated[Array, Operand("rings HV L"), InPlace]
    ring_rows: Slots


class Ends(NamedTuple):
    """What the conv before a decode step, and the gated norm after it if any, work with."""

    z: Annotated[Array, Operand("tokens HV V"), OPTIONAL]
    conv_weight: ConvWeight
    conv_bias: ConvBias | None
    norm_weight: Annotated[Array, Operand("V"), OPTIONAL]
    conv_state: Updated[ConvState]


class Gate(NamedTuple):
    """What the gated norm after a prefill works with."""

    z: Annotated[Array, Operand("tokens HV V", memory="vectors")]
    norm_weight: Annotated[Array, Operand("1 V", memory="vectors")]


class Windows(NamedTuple):
    """Where each row's last W - 1 conv inputs up to each of its drafts go, in one of two forms."""

    windows: Annotated[Array, Operand("scratch steps C W-1", memory="any order"), InPlace] | None
    #: A chain's windows overlap, so that the one of draft t starts at column t.
    trails: Annotated[Array, Operand("scratch C span", memory="any order"), InPlace] | None
    scratch_rows: Slots


class Links(NamedTuple):
    """Trees of drafts. Each draft names its first child and its next sibling, or else -1."""

    children: Parents
    siblings: Parents


class Saves(NamedTuple):
    """Each row's state after its first `save_at` tokens also goes to its entry of `save_slots`.

    A position is clipped to its sequence, and a slot outside the pool saves nothing.
    """

    save_at: Slots
    save_slots: Slots


class Tracks(NamedTuple):
    """Each row's state before one of its chunks. A chunk that it does not have tracks nothing."""

    track_state: Updated[Annotated[Array, Operand("rows HV V K", ("float32",), "vectors")]]
    track_chunk_idx: Slots


class Rule(NamedTuple):
    """The options of the delta rule."""

    scale: float | None = None
    l2norm: bool = True
    lower_bound: float | None = None
    #: beta = beta_scale sigmoid(b). A ready-made beta is taken as it is.
    beta_scale: float = 1.0

    def query_scale(self, K: int) -> float:
        return K**-0.5 if self.scale is None else self.scale


class GatedNorm(NamedTuple):
    eps: float
    activation: str


class Gating(NamedTuple):
    top_k: int
    scoring: str
    renormalize: bool
    scale: float
    #: The experts form this many groups of neighbours, and only the best `top_groups` are open.
    groups: int | None = None
    top_groups: int | None = None


class Sorting(NamedTuple):
    num_experts: int
    #: Whether negative ids are dropped.
    is_ep: bool = False
    #: Whether each offset is followed by a zero, which makes it a little-endian int64.
    wide: bool = False

    @property
    def offsets_shape(self) -> tuple[int, ...]:
        return (self.num_experts + 1, 2) if self.wide else (self.num_experts + 1,)


@dataclasses.dataclass(frozen=True)
class Heads:
    """H key heads of size K, and HV value heads of size V. KDA has a gate for each of K."""

    H: int
    HV: int
    K: int
    V: int
    kda: bool = False

    @classmethod
    def of(cls, given: Tokens | SplitTokens | ReadyTokens | Ring, pool: Array) -> "Heads":
        _, HV, V, K = state_shape(pool)
        if isinstance(given, Ring):
            return cls(given.keys.shape[1], HV, K, V, len(given.log_decays.shape) == 4)
        if isinstance(given, SplitTokens):
            return cls(given.q.shape[1], HV, K, V, given.a.ndim == 3)
        if isinstance(given, ReadyTokens):
            return cls(given.q.shape[1], HV, K, V, given.g.ndim == 3)
        return cls((given.qkv.shape[1] - HV * V) // (2 * K), HV, K, V, given.a.ndim == 3)

    @property
    def group(self) -> int:
        """Value heads for each key head."""
        return self.HV // self.H

    @property
    def width(self) -> int:
        """Channels of one packed token."""
        return 2 * self.H * self.K + self.HV * self.V

    def key_head(self, head: jax.Array) -> jax.Array:
        return lax.div(head, self.group)

    def leads(self, head: jax.Array) -> jax.Array:
        """Whether this value head is the one that writes what its group shares."""
        return lax.rem(head, self.group) == 0

    def starts(self, head: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Where a value head's q, k and v begin in a packed token."""
        q = self.key_head(head) * self.K
        return q, q + self.H * self.K, 2 * self.H * self.K + head * self.V


class Compressed(NamedTuple):
    """A head's 8-bit checkpoint. With strips of 32 columns, its state is

        S[v, k] = (codes[v, k] steps[v, strip of k] + left[v] right[k]) scales[k]

    The product of `left` and `right` is about the state's largest component, which would otherwise
    set the size of every step. Decay changes only the float32 `scales`, so it cannot stall.

    This is a stored format. A pool is int8 [slots, HV, height, K], and a head's bytes are these,
    little-endian and followed by zeros. All zeros is a state of zero.

        codes     int8 [strips, V, strip]
        columns   float32 [2, K]: `scales`, and then `right`
        rows      bfloat16 [V, strips + 1]: a row's `steps`, and then its `left`
    """

    V: int
    K: int

    @property
    def strip(self) -> int:
        return math.gcd(self.K, 32)

    @property
    def strips(self) -> int:
        return self.K // self.strip

    @property
    def ends(self) -> tuple[int, int, int]:
        """The bytes at which the codes, the columns and the rows end."""
        codes = self.V * self.K
        return codes, codes + 8 * self.K, codes + 8 * self.K + 2 * self.V * (self.strips + 1)

    @property
    def height(self) -> int:
        return -(-self.ends[-1] // self.K)


def is_compressed(pool: Array) -> bool:
    return pool.dtype == "int8"


def state_shape(pool: Array) -> tuple[int, ...]:
    """[slots, HV, V, K], whatever the pool's format."""
    if not is_compressed(pool):
        return pool.shape
    *leading, height, K = pool.shape
    return *leading, (height - 8) * K // (K + 2 * Compressed(0, K).strips + 2), K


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


def is_sound(start: Any, end: Any, tokens: Any) -> Any:
    """Whether two neighbours in `cu_seqlens` make a row. Those that end at 0 or below are empty."""
    return (end <= 0) | ((start >= 0) & (start <= end) & (end <= tokens))


def state_rows(tokens: int, sequences: int) -> int:
    """The most chunks that `sequences` can have between them."""
    return (tokens + (CHUNK - 1) * sequences) // CHUNK
