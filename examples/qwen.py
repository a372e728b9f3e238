"""One step of Qwen3.5, dense or MoE, as one device of a tensor-parallel mesh computes it.

A step has one token for each decode row, and then any chunks of prompts. Row n uses slot n.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxgdn

#: The mesh axis that divides the heads, and the inner width of each MLP.
AXIS = "tp"
#: A slot that is outside every pool. Unlike -1, it does not wrap around in a scatter.
PADDING = 2**30


@dataclasses.dataclass(frozen=True)
class Options:
    """What is compiled in besides shapes."""

    eps: float
    rope_theta: float
    rotary_size: int
    top_k: int
    backend: jaxgdn.BackendName
    attention: Any
    temperature: float


class Chunks(NamedTuple):
    """Parts of prompts, packed. All but `tokens` and `cu_seqlens` have an entry for each chunk."""

    tokens: Any
    #: It counts the step's tokens, so it starts after the decode rows.
    cu_seqlens: Any
    slots: Any
    #: How many tokens the slot has seen.
    starts: Any
    save_at: Any
    save_slots: Any


class Batch(NamedTuple):
    """Each token's slot and its position in its sequence."""

    slots: jax.Array
    positions: jax.Array
    chunks: Chunks | None

    @property
    def rows(self) -> int:
        return len(self.slots) - (len(self.chunks.tokens) if self.chunks else 0)


def empty_states(weights: Any, slots: int, length: int, **recurrent: Any) -> list[Any]:
    def empty(mixer: Any) -> Any:
        if isinstance(mixer, jaxgdn.Layer):
            return mixer.init_state(slots, **recurrent)
        shape = slots, mixer["qkv"].shape[1], length, len(mixer["k_norm"])
        return (jnp.zeros(shape, mixer["qkv"].dtype),) * 2

    return [empty(block["mixer"]) for block in weights["blocks"]]


def step(
    options: Options, weights: Any, states: Any, tokens: Any, key: Any, positions: Any, chunks: Any
) -> Any:
    """The new states, each slot's next token, and the next random key."""
    with jax.default_matmul_precision("highest" if weights["norm"].dtype == "float32" else None):
        logits, states = forward(options, weights, states, tokens, positions, chunks)
    if options.temperature:
        key, used = jax.random.split(key)
        noise = jax.random.gumbel(used, logits.shape)
        logits = logits + options.temperature * noise
    tokens, firsts = jnp.split(logits.argmax(axis=1).astype(jnp.int32), [len(tokens)])
    if chunks:
        tokens = tokens.at[chunks.slots].set(firsts, mode="drop")
    return states, tokens, key


def copy(states: Any, source: Any, destination: Any, recurrent: Any) -> Any:
    """Copies a slot's keys and values, and if `recurrent` is true its other states too."""
    pair = jnp.where(recurrent, source, PADDING)[None], destination[None]
    return [
        state.copy_slots(*pair)
        if isinstance(state, jaxgdn.LayerState)
        else tuple(x.at[destination].set(x[source]) for x in state)
        for state in states
    ]


def forward(
    options: Options, weights: Any, states: Any, tokens: Any, positions: Any, chunks: Chunks | None
) -> tuple[jax.Array, list[Any]]:
    """The logits of each decode row and then of each chunk's last token, and the new states.

    A decode row whose position is negative is idle.
    """
    wanted = jnp.arange(len(tokens))
    slots = jnp.where(positions < 0, PADDING, wanted)
    if chunks:
        place, ends = len(tokens) + jnp.arange(len(chunks.tokens)), chunks.cu_seqlens[1:]
        owner = (place[:, None] >= ends).sum(axis=1)
        own = place - chunks.cu_seqlens[owner] + jnp.append(chunks.starts, 0)[owner]
        slots = jnp.append(slots, jnp.append(chunks.slots, PADDING)[owner])
        tokens, positions = jnp.append(tokens, chunks.tokens), jnp.append(positions, own)
        wanted = jnp.append(wanted, ends - 1)
    x, batch, new = weights["embedding"][tokens], Batch(slots, positions, chunks), []
    for own, state in zip(weights["blocks"], states, strict=True):
        x, state = block(options, own, x, state, batch)
        new.append(state)
    x = norm(x[wanted], weights["norm"], options)
    return x @ weights.get("head", weights["embedding"]).T, new


@jax.jit(static_argnums=0)  # Blocks of one kind are then traced once.
def block(options: Options, weights: Any, x: jax.Array, state: Any, batch: Batch) -> Any:
    """The projections do the norms and add the residuals, so a dense block is five launches."""
    mixer = delta_net if isinstance(state, jaxgdn.LayerState) else attention
    y, state = mixer(options, weights, x, state, batch)
    x = jax.lax.psum(y, AXIS)
    if "experts" not in weights:
        y = mlp(options, weights["mlp"], x, (weights["between"], options.eps, 1), share(x))
        return jax.lax.psum(y, AXIS), state
    h = norm(x, weights["between"], options)
    y = mlp(options, weights["mlp"], h) * jax.nn.sigmoid(h @ weights["shared_gate"].T)
    return x + jax.lax.psum(y + moe(options, weights, h, batch), AXIS), state


def share(x: jax.Array) -> jax.Array:
    """This device's share of a residual, which the sum over the devices must count only once."""
    return x if jax.lax.axis_size(AXIS) == 1 else jnp.where(jax.lax.axis_index(AXIS) == 0, x, 0)


def delta_net(options: Options, weights: Any, x: jax.Array, state: Any, batch: Batch) -> Any:
    layer, decoding, chunks = weights["mixer"], batch.slots[: batch.rows], batch.chunks
    common = {
        "norm": (weights["before"], options.eps, 1),
        "residual": share(x),
        "dispatcher": jaxgdn.Dispatcher(decode=options.backend, prefill=options.backend),
    }
    if not chunks:
        return layer.decode(x, state, decoding, **common)
    rows = chunks.slots, chunks.cu_seqlens, chunks.starts == 0
    saves = {"save_at": chunks.save_at, "save_slots": chunks.save_slots}
    return layer.step(x, state, decoding, *rows, **saves, **common)


def attention(options: Options, weights: Any, x: jax.Array, cache: Any, batch: Batch) -> Any:
    """`cache` is the keys and the values, each [slots, key heads, length, head size]."""
    slots, heads, length, size = cache[0].shape
    before, weights, backend = (
        (weights["before"], options.eps, 1),
        weights["mixer"],
        options.backend,
    )
    [y] = jaxgdn.project(x, weights["qkv"].reshape(x.shape[1], -1), norm=before, backend=backend)
    # Each key head has its queries, each followed by its gate, and then its key and its value.
    y = y.reshape(len(x), heads, -1, size)
    q = rotate(norm(y[:, :, :-2:2], weights["q_norm"], options), batch.positions, options)
    k = rotate(norm(y[:, :, -2:-1], weights["k_norm"], options), batch.positions, options)
    places = batch.slots[:, None], jnp.arange(heads), batch.positions[:, None]
    keys = cache[0].at[places].set(k[:, :, 0], mode="drop")
    values = cache[1].at[places].set(y[:, :, -1], mode="drop")

    # Every slot's key heads form the batch, and a head's queries take the place of tokens. So the
    # cache is read once, where it lies.
    spare = slots - batch.rows
    seen = jnp.pad(batch.positions[: batch.rows].clip(0), (0, spare)) + 1
    queries = jnp.pad(q[: batch.rows], [(0, spare), (0, 0), (0, 0), (0, 0)])
    out = jax.nn.dot_product_attention(
        *(z.reshape(slots * heads, -1, 1, size) for z in (queries, keys, values)),
        key_value_seq_lengths=seen.repeat(heads),
        implementation=options.attention,
    ).reshape(queries.shape)[: batch.rows]

    if chunks := batch.chunks:
        offsets, counts = jnp.arange(len(chunks.tokens)), jnp.diff(chunks.cu_seqlens)
        packed = chunks.cu_seqlens[:-1, None] + offsets
        more = jax.nn.dot_product_attention(
            q.reshape(len(x), -1, size)[packed],
            keys[chunks.slots].swapaxes(1, 2),
            values[chunks.slots].swapaxes(1, 2),
            mask=(jnp.arange(length) <= (chunks.starts[:, None] + offsets)[..., None])[:, None],
            query_seq_lengths=counts.clip(1),
            key_value_seq_lengths=(chunks.starts + counts).clip(1),
            implementation=options.attention,
        ).reshape(*packed.shape, *q.shape[1:])
        packed = jnp.where(offsets < counts[:, None], packed, PADDING)
        out = jnp.zeros_like(q).at[: batch.rows].set(out).at[packed].set(more, mode="drop")
    out = (out * jax.nn.sigmoid(y[:, :, 1:-2:2])).reshape(len(x), -1)
    [out] = jaxgdn.project(out, weights["out"], residual=share(x), backend=backend)
    return out, (keys, values)


def moe(options: Options, weights: Any, x: jax.Array, batch: Batch) -> jax.Array:
    count, backend = len(weights["router"]), options.backend
    shares, ids = jaxgdn.topk_gating(x @ weights["router"].T, options.top_k, backend=backend)
    ids = jnp.where(batch.slots[:, None] == PADDING, count, ids)  # Such a route is dropped.
    rows, src2dst, offsets = jaxgdn.moe_permute(x, ids, count, backend=backend)

    # On a GPU, `lax.ragged_dot` runs every expert on every row. Here each expert's rows are cut
    # into tiles of one size, and a tile meets only its own expert.
    size = min(max(4 * len(rows) // count, 1), len(x))
    tiles, most = -(-jnp.diff(offsets) // size), min(len(rows), len(rows) // size + count)
    expert = jnp.repeat(jnp.arange(count), tiles, total_repeat_length=most)
    nth = jnp.arange(most) - (tiles.cumsum() - tiles)[expert]
    places = (offsets[expert] + nth * size)[:, None] + jnp.arange(size)
    out = jax.vmap(run_expert)(jax.tree.map(lambda w: w[expert], weights["experts"]), rows[places])
    places = jnp.where(places < offsets[expert + 1, None], places, PADDING)
    rows = rows.at[places].set(out, mode="drop")
    return jaxgdn.moe_unpermute(rows, src2dst, ids, shares, backend=backend)


def mlp(
    options: Options, weights: Any, x: jax.Array, before: Any = None, residual: Any = None
) -> jax.Array:
    gate, up, backend = weights["gate"], weights["up"], options.backend
    [inner] = jaxgdn.project(x, gate, up, norm=before, swiglu=True, backend=backend)
    return jaxgdn.project(inner, weights["down"], residual=residual, backend=backend)[0]


def run_expert(weights: Any, x: jax.Array) -> jax.Array:
    gate, up = jnp.split(x @ weights["gate_up"].reshape(-1, x.shape[1]).T, 2, axis=1)
    return (jax.nn.silu(gate) * up) @ weights["down"].T


def norm(x: jax.Array, weight: jax.Array, options: Options) -> jax.Array:
    y = x.astype(jnp.float32)
    y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + options.eps)
    return (y * (1 + weight.astype(jnp.float32))).astype(x.dtype)


def rotate(x: jax.Array, positions: jax.Array, options: Options) -> jax.Array:
    """The rotary embedding of [tokens, key heads, heads of each, head size]."""
    half = options.rotary_size // 2
    angles = positions[:, None, None, None] * options.rope_theta ** (-jnp.arange(half) / half)
    (a, b, rest), cos, sin = jnp.split(x, [half, 2 * half], -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1, x.dtype)
