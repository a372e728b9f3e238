"""The Triton kernels. All arithmetic is elementwise float32, so they need no tensor cores.

Sizes are padded to powers of two and masked, so any head size works. Each `*_ROW`
is the stride of a first axis; the other axes are dense.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import constexpr

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor


@triton.jit
def _token(
    qkv: Pointer, a: Pointer, b: Pointer, A_log: Pointer, dt_bias: Pointer, head: Value,
    H: constexpr, HV: constexpr, K: constexpr, PADDED_K: constexpr, KDA: constexpr,
    SCALE: constexpr, L2NORM: constexpr, BOUNDED: constexpr, LOWER_BOUND: constexpr,
    BETA_SCALE: constexpr,
) -> tuple:  # fmt: skip
    """From pointers to one row: q, k, the log decay and beta."""
    channel = tl.arange(0, PADDED_K)
    start = qkv + head // (HV // H) * K + channel
    q = tl.load(start, channel < K, 0).to(tl.float32)
    k = tl.load(start + H * K, channel < K, 0).to(tl.float32)
    if L2NORM:
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    if KDA:
        x = tl.load(a + head * K + channel, channel < K, 0).to(tl.float32)
        x += tl.load(dt_bias + head * K + channel, channel < K, 0).to(tl.float32)
    else:
        x = tl.load(a + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    rate = tl.exp(tl.load(A_log + head).to(tl.float32))
    if BOUNDED:
        g = LOWER_BOUND / (1 + tl.exp(-rate * x))
    else:
        # Softplus, with log(1 + y) as a series where adding the 1 would lose y's digits.
        y = tl.exp(-tl.abs(x))
        series = y * (1 - y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y / 5))))
        g = -rate * (tl.maximum(x, 0) + tl.where(y < 1 / 16, series, tl.log(1 + y)))
    return q * SCALE, k, g, BETA_SCALE / (1 + tl.exp(-tl.load(b + head).to(tl.float32)))


@triton.jit
def _decay(g: Value) -> Value:
    """exp(g), correctly rounded near 1, where a bias would compound."""
    return tl.where(g > -1 / 16, 1 + g * (1 + g * (1 / 2 + g * (1 / 6 + g / 24))), tl.exp(g))


@triton.jit
def _step(state: Value, q: Value, k: Value, v: Value, g: Value, beta: Value) -> tuple:
    state *= _decay(g)
    state += (beta * (v - tl.sum(state * k, 1)))[:, None] * k
    return state, tl.sum(state * q, 1)


@triton.jit(do_not_specialize=["slot_count"])
def decode(
    qkv: Pointer, a: Pointer, b: Pointer, A_log: Pointer, dt_bias: Pointer, slots: Pointer,
    pool: Pointer, slot_count: Value, out: Pointer,
    QKV_ROW: constexpr, A_ROW: constexpr, B_ROW: constexpr, POOL_ROW: constexpr,
    H: constexpr, HV: constexpr, K: constexpr, V: constexpr, PADDED_K: constexpr, ROWS: constexpr,
    KDA: constexpr, SCALE: constexpr, L2NORM: constexpr, BOUNDED: constexpr, LOWER_BOUND: constexpr,
    BETA_SCALE: constexpr,
) -> None:  # fmt: skip
    """A program owns `ROWS` rows of one head's state."""
    parts = tl.cdiv(V, ROWS)
    row, head = (tl.program_id(0) // (parts * HV)).to(tl.int64), tl.program_id(0) // parts % HV
    rows, channel = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_K)
    slot, result = tl.load(slots + row).to(tl.int64), tl.zeros([ROWS], tl.float32)
    if (slot >= 0) & (slot < slot_count):
        tile = pool + slot * POOL_ROW + (head * V + rows[:, None]) * K + channel
        inside = (rows[:, None] < V) & (channel < K)
        state = tl.load(tile, inside, 0).to(tl.float32)
        v = tl.load(qkv + row * QKV_ROW + 2 * H * K + head * V + rows, rows < V, 0).to(tl.float32)
        q, k, g, beta = _token(
            qkv + row * QKV_ROW, a + row * A_ROW, b + row * B_ROW, A_log, dt_bias, head,
            H, HV, K, PADDED_K, KDA, SCALE, L2NORM, BOUNDED, LOWER_BOUND, BETA_SCALE,
        )  # fmt: skip
        state, result = _step(state, q, k, v, g, beta)
        tl.store(tile, state, inside)
    tl.store(out + (row * HV + head) * V + rows, result, rows < V)


@triton.jit(do_not_specialize=["slot_count"])
def replay_decode(
    qkv: Pointer, a: Pointer, b: Pointer, A_log: Pointer, dt_bias: Pointer, slots: Pointer,
    write_pos: Pointer, force_flush: Pointer,
    pool: Pointer, deltas: Pointer, keys: Pointer, log_decays: Pointer, cursors: Pointer,
    slot_count: Value, out: Pointer,
    QKV_ROW: constexpr, A_ROW: constexpr, B_ROW: constexpr, POOL_ROW: constexpr,
    DELTAS_ROW: constexpr, KEYS_ROW: constexpr, LOG_DECAYS_ROW: constexpr,
    H: constexpr, HV: constexpr, K: constexpr, V: constexpr, PADDED_K: constexpr, ROWS: constexpr,
    PARTS: constexpr, L: constexpr, PADDED_L: constexpr, OWNS_CURSORS: constexpr, FORCED: constexpr,
    KDA: constexpr, SCALE: constexpr, L2NORM: constexpr, BOUNDED: constexpr, LOWER_BOUND: constexpr,
    BETA_SCALE: constexpr,
) -> None:  # fmt: skip
    """`PARTS` programs share a head, and take its state in turns of `ROWS` rows."""
    row, head = (tl.program_id(0) // PARTS // HV).to(tl.int64), tl.program_id(0) // PARTS % HV
    first = tl.program_id(0) % PARTS * ROWS
    channel, entry = tl.arange(0, PADDED_K), tl.arange(0, PADDED_L)
    slot = tl.load(slots + row).to(tl.int64)
    live = (slot >= 0) & (slot < slot_count)
    filler = tl.where(live, float("nan"), 0.0)
    if OWNS_CURSORS:
        cursors += (slot * HV + head) * 3
        # Reading the cursor also counts its readers, in its high bits. The last one advances it.
        word = tl.atomic_add(cursors, 1 << 16, live, sem="relaxed")
        count = tl.minimum(word & 0xFFFF, L)
    else:
        count = tl.load(write_pos + row)
        live &= (count >= 0) & (count < L)
    out += (row * HV + head) * V
    if not live:
        for start in range(0, V, ROWS * PARTS):
            rows = first + start + tl.arange(0, ROWS)
            tl.store(out + rows, tl.zeros([ROWS], tl.float32) + filler, rows < V)
        return
    flushes = count >= L - 1
    if FORCED:
        flushes |= tl.load(force_flush + row) != 0
    q, k, g, beta = _token(
        qkv + row * QKV_ROW, a + row * A_ROW, b + row * B_ROW, A_log, dt_bias, head,
        H, HV, K, PADDED_K, KDA, SCALE, L2NORM, BOUNDED, LOWER_BOUND, BETA_SCALE,
    )  # fmt: skip
    if OWNS_CURSORS:
        beta = tl.where(word & 0xFFFF > L, float("nan"), beta)
    values = qkv + row * QKV_ROW + 2 * H * K + head * V
    pool += slot * POOL_ROW + head * V * K
    deltas += slot * DELTAS_ROW + head * L * V
    keys += slot * KEYS_ROW + head // (HV // H) * L * K
    log_decays += slot * LOG_DECAYS_ROW + head * L * (K if KDA else 1)

    if flushes:
        for start in range(0, V, ROWS * PARTS):
            rows = first + start + tl.arange(0, ROWS)
            tile, inside = pool + rows[:, None] * K + channel, (rows[:, None] < V) & (channel < K)
            state = tl.load(tile, inside, 0).to(tl.float32)
            # Newest first, so that each term and the checkpoint are scaled, and rounded, once.
            added, age, j = tl.zeros_like(state), g * 0, count
            while j > 0:
                j -= 1
                delta = tl.load(deltas + j * V + rows[:, None], rows[:, None] < V, 0).to(tl.float32)
                key = tl.load(keys + j * K + channel, channel < K, 0).to(tl.float32)
                added += delta * (key * tl.exp(age))
                age += (
                    tl.load(log_decays + j * K + channel, channel < K, 0)
                    if KDA
                    else tl.load(log_decays + j)
                )
            v = tl.load(values + rows, rows < V, 0).to(tl.float32)
            state, result = _step(state * _decay(age) + added, q, k, v, g, beta)
            tl.store(tile, state, inside)
            tl.store(out + rows, result, rows < V)
    else:
        held = (entry[:, None] < count) & (channel < K)
        old_keys = tl.load(keys + entry[:, None] * K + channel, held, 0).to(tl.float32)
        if KDA:
            logs = tl.load(log_decays + entry[:, None] * K + channel, held, 0)
            later = (entry[:, None] + 1 < count) & (channel < K)
            ages = tl.cumsum(
                tl.load(log_decays + (entry[:, None] + 1) * K + channel, later, 0), 0, reverse=True
            )
        else:
            logs = tl.load(log_decays + entry, entry < count, 0)
            ages = tl.sum(tl.where(entry > entry[:, None], logs, 0), 1)[:, None]
        old_keys *= tl.exp(ages + g)
        with_k, with_q, own = tl.sum(old_keys * k, 1), tl.sum(old_keys * q, 1), tl.sum(k * q)
        kept = _decay(tl.sum(logs, 0) + g)
        for start in tl.range(0, V, ROWS * PARTS, num_stages=3):
            rows = first + start + tl.arange(0, ROWS)
            inside = (rows[:, None] < V) & (channel < K)
            state = tl.load(pool + rows[:, None] * K + channel, inside, 0).to(tl.float32)
            old = tl.load(
                deltas + entry * V + rows[:, None], (rows[:, None] < V) & (entry < count), 0
            ).to(tl.float32)
            v = tl.load(values + rows, rows < V, 0).to(tl.float32)
            new = beta * (v - tl.sum(state * (k * kept), 1) - tl.sum(old * with_k, 1))
            result = tl.sum(state * (q * kept), 1) + tl.sum(old * with_q, 1) + new * own
            tl.store(out + rows, result, rows < V)
            tl.store(deltas + count * V + rows, new, rows < V)
        tl.store(keys + count * K + channel, k, (channel < K) & (head % (HV // H) == 0))
        if KDA:
            tl.store(log_decays + count * K + channel, g, channel < K)
        else:
            tl.store(log_decays + count, g)
    if OWNS_CURSORS:
        tl.store(cursors, tl.where(flushes, 0, count + 1), word >> 16 == PARTS - 1)
        tl.store(cursors + 1, 0)
