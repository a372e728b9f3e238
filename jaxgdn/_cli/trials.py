"""The cases of `jaxgdn check`. Each runs some operations, and yields pairs of got and wanted."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxgdn
from jaxgdn._cli import gradients, reference
from jaxgdn._cli.reference import wide
from jaxgdn._ops.attention.api import paged_attention, prepare_heads
from jaxgdn._ops.conv.documents import CONV, links_of
from jaxgdn._ops.functions import JAX
from jaxgdn._ops.matmul.head import likeliest
from jaxgdn._ops.moe.few_tokens import mix_experts
from jaxgdn._ops.moe.grouped import grouped_product
from pallas_kernels.spec import (
    PAGE,
    Array,
    Experts,
    Gating,
    InputNorm,
    Pages,
    RawHeads,
    SharedExpert,
    Tokens,
)

H, HV, SIZE, RING, EXPERTS, TOP_K = 2, 4, 128, 16, 64, 6
C = (2 * H + HV) * SIZE
Pairs = Iterator[tuple[Any, Any]]


class Trial(NamedTuple):
    #: The first one's backend runs them all.
    operations: str
    case: str
    #: From random inputs, and the keyword that names the backend.
    run: Callable[..., Pairs]
    #: The most relative error. Rounding an output to bfloat16 gives 2e-3.
    bound: float = 5e-3


class Inputs:
    """Random sequences in shuffled slots, and their true states."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: Any = jnp.bfloat16) -> Array:
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def start(self, rows: int, kda: bool, dtype: Any = np.float32) -> Array:
        """Returns the pool, which has one slot to spare."""
        self.gate = (HV, SIZE) if kda else (HV,)
        self.slots: Array = self.rng.permutation(rows + 1)[1:]
        self.rates = self.normal(HV, dtype="f") - 3, self.normal(*self.gate, dtype="f")
        pool = self.normal(rows + 1, HV, SIZE, SIZE, dtype=dtype)
        self.states = wide(pool)
        return pool

    def tokens(self, count: int) -> Tokens:
        qkv, a, b = (self.normal(count, *shape) for shape in ((C,), self.gate, (HV,)))
        return Tokens(qkv, a, b, *self.rates)

    def advance(self, tokens: Any, lengths: Sequence[int], kept: Any = None) -> Array:
        """The true outputs. Each state advances by its first `kept` tokens, or by all."""
        outputs, tokens = [], wide(tokens)
        for row, (first, end) in enumerate(itertools.pairwise(offsets(lengths))):
            state, own = self.states[self.slots[row]], [x[first:end] for x in tokens[:3]]
            out, new = reference.recur((*own, *tokens[3:]), state)
            if kept:
                _, new = reference.recur((*(x[: kept[row]] for x in own), *tokens[3:]), state)
            self.states[self.slots[row]] = new
            outputs.append(out)
        return np.concatenate(outputs)

    def filter(self, x: Any, taps: Any, windows: Array, lengths: Sequence[int]) -> Array:
        """The conv's true outputs. `windows` advance."""
        outputs = []
        for slot, own in zip(self.slots, np.split(wide(x), offsets(lengths)[1:-1]), strict=True):
            out, windows[slot] = reference.conv(own, wide(taps), windows[slot])
            outputs.append(out)
        return np.concatenate(outputs)


def offsets(lengths: Sequence[int]) -> Array:
    return np.cumsum([0, *lengths], dtype=np.int32)


def _cache(pool: Array, kda: bool, **options: Any) -> jaxgdn.ReplayCache:
    return jaxgdn.ReplayCache.create(pool, num_key_heads=H, ring_length=RING, kda=kda, **options)


def _decode(x: Inputs, kda: bool, **use: Any) -> Pairs:
    pool, tokens = x.start(3, kda), x.tokens(3)
    out, pool = jaxgdn.decode(*tokens, pool, x.slots, **use)
    yield out[:, 0], x.advance(tokens, [1] * 3)
    yield pool, x.states


def _replay(x: Inputs, kda: bool, dtype: str = "float32", **use: Any) -> Pairs:
    cache = _cache(x.start(3, kda, jnp.dtype(dtype)), kda)
    for tokens in (x.tokens(3) for _ in range(RING + 3)):
        out, cache = jaxgdn.replay_decode(*tokens, cache, x.slots, **use)
        yield out[:, 0], x.advance(tokens, [1] * 3)
    yield jaxgdn.read_states(cache, x.slots, backend="xla"), x.states[x.slots]


def _flush(x: Inputs, **use: Any) -> Pairs:
    cache, tokens = _cache(x.start(3, False), False), x.tokens(3)
    _, cache = jaxgdn.replay_decode(*tokens, cache, x.slots, backend="xla")
    x.advance(tokens, [1] * 3)
    yield jaxgdn.flush(cache, x.slots, **use).pool, x.states


def _fused(x: Inputs, ring: bool, **use: Any) -> Pairs:
    """Enough rows that heads which share a conv's window run at different times."""
    rows, taps, gain = 160, x.normal(C, 4), x.normal(SIZE)
    pool, window = x.start(rows, False), x.normal(rows + 1, C, 3)
    (qkv, a, b, A_log, dt_bias), z, windows = x.tokens(rows), x.normal(rows, HV, SIZE), wide(window)
    held = window, _cache(pool, False) if ring else pool
    inputs = qkv, z, a, b, taps, A_log, dt_bias, gain
    out, window, _ = jaxgdn.fused_decode(*inputs, *held, x.slots, **use)
    filtered = x.filter(qkv, taps, windows, [1] * rows)
    unnormed = x.advance((filtered, a, b, A_log, dt_bias), [1] * rows)
    yield out[:, 0], reference.norm(unnormed, wide(z), wide(gain))
    yield window, windows


def _verify(x: Inputs, kda: bool, **use: Any) -> Pairs:
    cache, lengths, kept = _cache(x.start(3, kda), kda), [4, 2, 4], [4, 1, 3]
    for tokens in (x.tokens(10) for _ in range(6)):
        out, cache = jaxgdn.verify(*tokens, cache, x.slots, offsets(lengths), max_draft=4, **use)
        cache = jaxgdn.commit(cache, x.slots, jnp.array(kept), **use)
        yield out, x.advance(tokens, lengths, kept)
    yield jaxgdn.read_states(cache, x.slots, backend="xla"), x.states[x.slots]


def _prefill(x: Inputs, kda: bool, **use: Any) -> Pairs:
    """One long sequence among many short ones takes both forms of the kernel."""
    lengths = [600, *range(1, 32)]
    pool, tokens = x.start(len(lengths), kda), x.tokens(sum(lengths))
    out, pool = jaxgdn.prefill(*tokens, pool, x.slots, offsets(lengths), **use)
    yield out, x.advance(tokens, lengths)
    yield pool, x.states


def _chunk_rule(x: Inputs, **use: Any) -> Pairs:
    pool, tokens = x.start(1, False), x.tokens(200)
    (qkv, a, b, A_log, dt_bias), first = tokens, pool[x.slots]
    qkv = np.split(qkv.reshape(1, 200, -1, SIZE), [H, 2 * H], axis=2)
    gates = -np.exp(A_log) * np.logaddexp(0, wide(a) + dt_bias), reference.sigmoid(wide(b))
    inputs: Any = *qkv, *(y[None].astype(np.float32) for y in gates), None, first, True, True
    want = x.advance(tokens, [200])
    for states in (False, True):
        options = {"state_v_first": True, "return_intermediate_states": states, **use}
        out, last, *_ = jaxgdn.fla_chunk_gated_delta_rule(*inputs, **options)
        yield from ((out[0], want), (last, x.states[x.slots]))


def _training(x: Inputs, kda: bool, length: int = 150, **use: Any) -> Pairs:
    """A row of three documents, and one that ends in padding."""
    first, place = x.start(1, kda), np.arange(length)
    ids = np.stack([1 + (place >= 70) + (place >= 75), place < 130]).astype(np.int32)
    shapes = (H, SIZE), (H, SIZE), (HV, SIZE), x.gate, (HV,)
    inputs = *(x.normal(2, length, *shape) for shape in shapes), *x.rates, first
    names = "q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state"
    truth = functools.partial(gradients.rule, ids)

    def run(*arrays: Array) -> tuple[Array, Array]:
        named = dict(zip(names, arrays, strict=True))
        return jaxgdn.gated_delta_rule(**named, segment_ids=ids, **use)

    if length > 1:
        yield from gradients.compared(run, truth, inputs, x.normal)
    else:
        yield from zip(run(*inputs), gradients.exactly(truth, *inputs), strict=True)


def _conv_gradients(x: Inputs, **use: Any) -> Pairs:
    links = links_of(JAX, 1 + (np.arange(150)[None] >= 70))

    def run(inputs: Array, taps: Array) -> Array:
        return JAX.differentiable(CONV, inputs, taps, None, links, activation="silu", **use)[0]

    def truth(inputs: Array, taps: Array) -> Array:
        return jnp.concatenate([gradients.conv(own, taps) for own in jnp.split(inputs, [70])])

    return gradients.compared(run, truth, (x.normal(150, C), x.normal(C, 4)), x.normal)


def _eight_bits(x: Inputs, **use: Any) -> Pairs:
    cache, tokens = _cache(x.start(3, False), False, checkpoint_dtype="int8"), x.tokens(9)
    out, cache = jaxgdn.prefill(*tokens, cache, x.slots, offsets([3] * 3), **use)
    yield out, x.advance(tokens, [3] * 3)
    for tokens in (x.tokens(3) for _ in range(RING + 3)):
        out, cache = jaxgdn.replay_decode(*tokens, cache, x.slots, **use)
        yield out[:, 0], x.advance(tokens, [1] * 3)
    yield jaxgdn.read_states(cache, x.slots, **use), x.states[x.slots]


def _conv(x: Inputs, **use: Any) -> Pairs:
    cache, taps, window = _cache(x.start(3, False), False), x.normal(C, 4), x.normal(4, C, 3)
    prompts, steps, drafts, windows = x.normal(90, C), x.normal(3, C), x.tokens(6), wide(window)
    out, state = jaxgdn.conv_prefill(prompts, taps, window, x.slots, offsets([80, 2, 8]), **use)
    yield out, x.filter(prompts, taps, windows, [80, 2, 8])
    out, state = jaxgdn.conv_decode(steps, taps, state, x.slots, **use)
    yield out, x.filter(steps, taps, windows, [1] * 3)
    rows = x.slots, offsets([2] * 3)
    out, held = jaxgdn.conv_verify(drafts[0], taps, state, x.normal(4, 2, C), *rows, **use)
    yield out, x.filter(drafts[0], taps, windows, [2] * 3)
    _, cache = jaxgdn.verify(*drafts, cache, *rows, max_draft=2, backend="xla")
    yield jaxgdn.conv_commit(state, held, cache, x.slots, jnp.full(3, 2), **use), windows


def _norm(x: Inputs, **use: Any) -> Pairs:
    inputs = x.normal(9, HV, SIZE), x.normal(9, HV, SIZE), x.normal(SIZE)
    run = functools.partial(jaxgdn.gated_rms_norm, **use)
    return gradients.compared(run, gradients.norm, inputs, x.normal)


def _project(x: Inputs, **use: Any) -> Pairs:
    hidden, weights = x.normal(5, 512), (x.normal(512, 1024), x.normal(512, 32))
    want = (wide(hidden) @ wide(weight) for weight in weights)
    yield from zip(jaxgdn.project(hidden, *weights, **use), want, strict=True)


def _likeliest(x: Inputs, **use: Any) -> Pairs:
    hidden, head = x.normal(5, 128), x.normal(300, 128)
    yield likeliest(hidden, head, **use), (wide(hidden) @ wide(head).T).argmax(axis=1)


def _attention(x: Inputs, **use: Any) -> Pairs:
    """One token's four queries see the first 100 keys of two pages."""
    queries, pools = x.normal(1, 1, 1, 4, SIZE), x.normal(2, 2, 1, PAGE, SIZE)
    keys, values = wide(pools).reshape(2, -1, SIZE)[:, :100]
    weights = np.exp(wide(queries) @ keys.T * SIZE**-0.5)
    pages = Pages(pools[0], pools[1], np.array([[0, 1]]))
    out = paged_attention(queries, pages, jnp.array([99]), jnp.array([1]), **use)
    yield out, weights @ values / weights.sum(axis=-1, keepdims=True)


def _heads(x: Inputs, **use: Any) -> Pairs:
    """A quarter turn, of a token that belongs in the second row of a page."""
    q, (k, v), pool = (
        x.normal(1, 1, 4, 2, SIZE),
        x.normal(2, 1, 1, SIZE),
        x.normal(1, 1, PAGE, SIZE),
    )
    turns = jnp.zeros((1, SIZE // 2), "float32"), jnp.ones((1, SIZE // 2), "float32")
    heads = RawHeads(q, k, v, x.normal(SIZE), x.normal(SIZE), *turns)
    inputs = heads, Pages(pool, pool, None), jnp.array([1]), InputNorm(0.0)
    queries, pages = prepare_heads(*inputs, **use)
    for got, raw, gains in (
        (queries, q[..., 0, :], heads.q_norm),
        (pages.keys[:, :, 1], k, heads.k_norm),
    ):
        first, second = np.split(_normed(raw, gains), 2, axis=-1)
        yield got, np.concatenate([-second, first], axis=-1)
    yield pages.values[:, :, 1], wide(v)


def _normed(x: Any, gains: Any) -> np.ndarray:
    return wide(x) * wide(gains) / np.sqrt(np.mean(wide(x) ** 2, axis=-1, keepdims=True))


def _experts(x: Inputs, **use: Any) -> Pairs:
    """A token takes the second of two experts. The first also serves as the shared one."""
    token, (gains, share), weights = (
        x.normal(1, 256),
        x.normal(2, 256) / 8,
        x.normal(3, 2, 256, 256),
    )
    shared = SharedExpert._make([*weights[:, 0], share])
    operands = token, gains, jnp.array([[0.0, 1.0]], "float32"), Experts(*weights), shared
    out = mix_experts(*operands, norm=InputNorm(0.0), gating=Gating(1, "softmax", True, 1.0), **use)
    gate, values = (own := _normed(token, gains)) @ wide(weights[:2])
    each = (gate * values / (1 + np.exp(-gate))) @ wide(weights[2])
    yield out, each[0] / (1 + np.exp(-own @ wide(share))) + each[1]


def _grouped(x: Inputs, **use: Any) -> Pairs:
    rows, weights = x.normal(70, 128), x.normal(3, 128, 192)
    out = grouped_product(rows, jnp.array([0, 3, 3, 70]), weights, None, use["backend"])
    yield (
        out,
        np.concatenate([wide(rows[:3]) @ wide(weights[0]), wide(rows[3:]) @ wide(weights[2])]),
    )


def _routing(x: Inputs, **use: Any) -> Pairs:
    for count in (3, 50, 700):
        logits = x.normal(count, EXPERTS, dtype="f")
        ids: Array = np.argsort(-logits, kind="stable")[:, :TOP_K].astype(np.int32)
        weights = np.exp(wide(np.take_along_axis(logits, ids, axis=1)))
        order = np.argsort(ids, axis=None, kind="stable")
        gating = weights / weights.sum(axis=1, keepdims=True), ids
        sorting = np.searchsorted(ids.ravel()[order], np.arange(EXPERTS + 1)), np.argsort(order)
        yield from zip(jaxgdn.route(logits, TOP_K, **use), (*gating, *sorting), strict=True)
        yield from zip(jaxgdn.topk_gating(logits, TOP_K, **use), gating, strict=True)
        yield from zip(jaxgdn.moe_permute_prepare(ids, EXPERTS, **use), sorting, strict=True)


def _permute(x: Inputs, **use: Any) -> Pairs:
    hidden = x.normal(50, 256)
    ids: Array = x.rng.integers(EXPERTS, size=(50, TOP_K), dtype=np.int32)
    rows, src2dst, _ = jaxgdn.moe_permute(hidden, ids, EXPERTS, **use)
    yield rows, hidden[np.argsort(ids, axis=None, kind="stable") // TOP_K]
    weights = x.normal(50, TOP_K, dtype="f")
    want = wide(hidden) * wide(weights).sum(axis=1, keepdims=True)
    yield jaxgdn.moe_unpermute(rows, src2dst, ids, weights, **use), want


def _both(operations: str, run: Callable[..., Pairs], *bound: float) -> list[Trial]:
    gates = {"GDN": False, "KDA": True}
    return [Trial(operations, k, functools.partial(run, kda=x), *bound) for k, x in gates.items()]


TRIALS = [
    *_both("decode", _decode),
    *_both("replay_decode", _replay),
    Trial(
        "replay_decode", "bfloat16", functools.partial(_replay, kda=False, dtype="bfloat16"), 1e-2
    ),
    Trial("flush", "GDN", _flush, 1e-5),
    Trial("fused_decode", "pool", functools.partial(_fused, ring=False)),
    Trial("fused_decode", "ring", functools.partial(_fused, ring=True)),
    *_both("verify commit", _verify),
    *_both("prefill", _prefill, 1e-2),
    Trial("fla_chunk_gated_delta_rule chunk_gated_delta_rule", "GDN", _chunk_rule, 1e-2),
    *_both("gated_delta_rule gated_delta_rule_backward", _training, 1e-2),
    *_both("gated_delta_rule_step", functools.partial(_training, length=1)),
    Trial("conv conv_backward", "", _conv_gradients),
    Trial("read_states write_states", "8-bit cache", _eight_bits, 2e-2),
    Trial("conv_prefill conv_decode conv_verify conv_commit", "", _conv),
    Trial("gated_rms_norm gated_rms_norm_backward", "", _norm),
    Trial("project", "", _project),
    Trial("likeliest", "", _likeliest, 1e-5),
    Trial("prepare_heads", "", _heads),
    Trial("paged_attention", "", _attention),
    Trial("grouped_product", "", _grouped),
    Trial("mix_experts", "", _experts, 1e-2),
    Trial("route topk_gating moe_permute_prepare", "", _routing, 1e-5),
    Trial("moe_permute moe_unpermute", "", _permute),
]
