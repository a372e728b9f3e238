"""Layouts of ragged verify batches, so that one program for each token tier serves every split.

The names, results and errors are those of SGLang's `speculative.ragged_verify`.
"""

import dataclasses
import enum
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxgdn._core.contracts import require
from jaxgdn._ops.moe.api import Routing
from jaxgdn._state.serialization import Format

MODE_VARIABLE = "SGLANG_RAGGED_VERIFY_MODE"


class RaggedVerifyMode(enum.StrEnum):
    """How per-request verify lengths are used. See `plan_verify`."""

    STATIC = "static"
    CAP_ACCEPT = "cap-accept"
    COMPACT = "compact"


def read_ragged_verify_mode() -> RaggedVerifyMode:
    """The mode that the environment variable SGLANG_RAGGED_VERIFY_MODE names, by default static."""
    name, names = os.environ.get(MODE_VARIABLE, "static"), [mode.value for mode in RaggedVerifyMode]
    require(name in names, f"invalid {MODE_VARIABLE} {name!r}: use one of {names}")
    return RaggedVerifyMode(name)


def round_up_grid(total: int, grid: Sequence[int]) -> int:
    """The smallest tier of `grid` that holds `total` tokens."""
    require(len(grid), "round_up_grid needs a non-empty grid of token tiers")
    require(total <= max(grid), f"total={total} exceeds max grid tier {max(grid)}")
    return min(tier for tier in grid if tier >= total)


def build_capture_verify_lens(
    *, num_tokens: int, num_slots: int, num_draft_tokens: int
) -> list[int]:
    """An even split of a tier over rows, longer rows first, to compile or capture with."""
    require(
        1 <= num_slots <= num_tokens,
        f"capture layout needs 1 <= num_slots <= num_tokens, got {num_slots=} and {num_tokens=}",
    )
    require(
        num_tokens <= num_slots * num_draft_tokens,
        f"capture layout cannot pack {num_tokens=} into {num_slots} rows "
        f"of at most {num_draft_tokens} tokens",
    )
    each, longer = divmod(num_tokens, num_slots)
    return [each + (row < longer) for row in range(num_slots)]


@dataclasses.dataclass(frozen=True)
class RaggedVerifyLayout:
    """Rows' verify lengths, packed into a tier of `graph_num_tokens` tokens. A pytree.

    `qo_indptr_device` [bs + 1] is the `cu_seqlens` of `verify`. The host fields are left behind
    when the layout enters jit, where they would cause a compile for each split.
    """

    verify_lens: Any
    graph_num_tokens: int
    extend_start_loc: Any
    qo_indptr_device: Any
    verify_lens_cpu: Sequence[int] | None = None
    total_verify_tokens: int | None = None
    qo_indptr_host: Any = None
    kv_indptr_host: Any = None
    kv_lens_host: Any = None
    max_q_len: int | None = None
    max_kv_len: int | None = None
    cap: int | None = None

    def __post_init__(self) -> None:
        if (lens := self.verify_lens_cpu) is None:
            return
        total, tier = self.total_verify_tokens, self.graph_num_tokens
        require(len(lens), "a verify layout needs at least one request")
        require(min(lens) >= 1, f"every request must verify the anchor token, got lengths {lens}")
        require(
            self.cap is None or max(lens) <= self.cap,
            f"lengths {lens} have one exceeding cap {self.cap}",
        )
        require(
            total == sum(lens), f"total_verify_tokens {total} != sum(verify_lens_cpu) {sum(lens)}"
        )
        require(sum(lens) <= tier, f"total_verify_tokens {total} exceeds graph_num_tokens {tier}")

    @property
    def bs(self) -> int:
        return self.verify_lens.shape[0]

    @staticmethod
    def _library() -> Any:
        """The array library. The rest of the class uses only what jax.numpy and torch share."""
        return jnp

    @classmethod
    def from_verify_lens(
        cls,
        *,
        verify_lens_cpu: Sequence[int],
        device: Any = None,
        grid: Sequence[int],
        graph_num_tokens_floor: int = 0,
    ) -> Self:
        lens, xp = [int(n) for n in verify_lens_cpu], cls._library()
        tier = round_up_grid(max(sum(lens), graph_num_tokens_floor), grid)
        array = xp.asarray(lens, dtype=xp.int32, device=device)
        layout = cls.from_verify_lens_device(verify_lens=array, graph_num_tokens=tier)
        return dataclasses.replace(layout, verify_lens_cpu=lens, total_verify_tokens=sum(lens))

    @classmethod
    def from_verify_lens_device(cls, *, verify_lens: Any, graph_num_tokens: int) -> Self:
        """From lengths that stay on the device, and so are not checked."""
        xp = cls._library()
        lens = xp.asarray(verify_lens, dtype=xp.int32)
        offsets = cls._offsets(lens)
        return cls(lens, graph_num_tokens, offsets[:-1], offsets)

    def padded_to_bucket(self, *, padded_bs: int, cap: int | None = None) -> Self:
        """Grows the layout to `padded_bs` rows that fill the tier, each of at most `cap` tokens.

        New rows share the spare tokens. With no new row, the last real one takes them.
        """
        added, xp, lens = padded_bs - self.bs, self._library(), self.verify_lens
        require(added >= 0, f"{padded_bs=} cannot hold {self.bs} requests", AssertionError)
        spare = self.graph_num_tokens - lens.sum()
        if added:
            row = xp.cumsum(xp.broadcast_to(lens[:1] * 0 + 1, (added,)), 0) - 1
            lens = xp.concat([lens, spare // added + (row < spare % added)])
        else:
            lens = xp.concat([lens[:-1], lens[-1:] + spare])
        lens = lens if cap is None else lens.clip(max=cap)
        layout = self.from_verify_lens_device(
            verify_lens=lens, graph_num_tokens=self.graph_num_tokens
        )
        total = self.graph_num_tokens if cap is None else None
        return dataclasses.replace(layout, total_verify_tokens=total, cap=cap)

    @classmethod
    def _offsets(cls, lens: Any) -> Any:
        xp = cls._library()
        return xp.cumsum(xp.concat([lens[:1] * 0, lens]), 0, dtype=xp.int32)


jax.tree_util.register_pytree_node(
    RaggedVerifyLayout,
    lambda x: (
        (x.verify_lens, x.extend_start_loc, x.qo_indptr_device),
        (x.graph_num_tokens, x.cap),
    ),
    lambda static, arrays: RaggedVerifyLayout(arrays[0], static[0], *arrays[1:], cap=static[1]),
)
Format(RaggedVerifyLayout, "jaxgdn.RaggedVerifyLayout", ("graph_num_tokens", "cap")).register(
    with_flax=False
)


class RaggedTargetVerifyGeometry(NamedTuple):
    """What the model's attention layers need for the same batch."""

    cache_seqlens_int32: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    max_seq_len_q: int | None


def build_ragged_target_verify_geometry(
    *, seq_lens: Any, layout: RaggedVerifyLayout
) -> RaggedTargetVerifyGeometry:
    xp, host = layout._library(), layout.verify_lens_cpu
    lens = xp.asarray(seq_lens + layout.verify_lens, dtype=xp.int32)
    longest = None if host is None else max(host)
    return RaggedTargetVerifyGeometry(lens, layout.qo_indptr_device, layout._offsets(lens), longest)


def compute_target_verify_graph_key(
    *, bs: int, num_draft_tokens: int, ragged_layout: RaggedVerifyLayout | None
) -> tuple[int, int]:
    """The key of the program that serves a batch, and its number of tokens."""
    block = bs * num_draft_tokens
    if ragged_layout is None:
        return bs, block
    tier, total = ragged_layout.graph_num_tokens, ragged_layout.total_verify_tokens
    require(tier <= block, f"tier {tier} exceeds full block of {block} tokens", AssertionError)
    message = f"{total} verify tokens exceed their round-up bucket {tier}"
    require(total is None or total <= tier, message, AssertionError)
    return tier, tier


class VerifyPlan(NamedTuple):
    """`cu_seqlens` for `verify`, and for each row the most tokens to `commit`."""

    cu_seqlens: Any
    max_accepted: Any


def plan_verify(
    mode: RaggedVerifyMode | str, layout: RaggedVerifyLayout, *, num_draft_tokens: int
) -> VerifyPlan:
    """What a mode runs, and what it may accept. Counts include the anchor token.

    static runs and may accept `num_draft_tokens` in every row. cap-accept runs as many, and
    accepts up to a row's verify length. compact runs only the verify lengths, packed.
    """
    mode, full = RaggedVerifyMode(mode), layout.verify_lens * 0 + num_draft_tokens
    lengths = layout.verify_lens.clip(max=num_draft_tokens)
    cu_seqlens = layout._offsets(full)
    if mode == "compact":  # `padded_to_bucket` may have given the last row all the spare tokens.
        starts = layout.qo_indptr_device[:-1]
        cu_seqlens = layout._library().concat([starts, starts[-1:] + lengths[-1:]])
    return VerifyPlan(cu_seqlens, full if mode == "static" else lengths)


for name, result in {
    "jaxgdn.RaggedTargetVerifyGeometry": RaggedTargetVerifyGeometry,
    "jaxgdn.Routing": Routing,
    "jaxgdn.VerifyPlan": VerifyPlan,
}.items():
    jax.export.register_namedtuple_serialization(result, serialized_name=name)
