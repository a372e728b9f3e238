"""`jaxgdn demo`: a small server with continuous batching, checked against a float64 reference."""

import collections
import dataclasses
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxgdn._cli import reference
from jaxgdn._core.backends import device_of
from jaxgdn._models.layer import Layer
from jaxgdn._ops.dispatcher import Dispatcher

HIDDEN, SLOTS, RING, DRAFTS, PREFILL_TOKENS = 256, 3, 8, 4, 128
#: Activations are bfloat16, which alone costs about half a percent a layer.
TOLERANCE = 3e-2
STEPS = {"prefill": "prefill", "decode": "replay decode, fused", "verify": "verify and commit"}


@dataclasses.dataclass
class Request:
    """The hidden states of a whole sequence stand in for its tokens."""

    inputs: np.ndarray
    prompt: int
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def remaining(self) -> np.ndarray:
        return self.inputs[len(self.outputs) :]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def forward(
    mode: str, layers: Any, states: Any, x: jax.Array, slots: jax.Array, *more: jax.Array
) -> Any:
    """What the layers add to `x`, and their new states. A verify round ends with its commit."""
    hidden, new = x, []
    for layer, state in zip(layers, states, strict=True):
        if mode == "verify":
            cu_seqlens, accepted = more
            out, state = layer.verify(hidden, state, slots, cu_seqlens)
            state = layer.commit(state, slots, accepted)
        else:
            out, state = getattr(layer, mode)(hidden, state, slots, *more)
        new.append(state)
        hidden += out
    return hidden - x, new


class Server:
    """Every step has the same shapes, so each mode compiles once. Idle rows are padding."""

    def __init__(self, layers: Sequence[Layer], rng: np.random.Generator) -> None:
        self.layers, self.rng = layers, rng
        self.states = [
            layer.init_state(SLOTS, ring_length=RING, max_draft=DRAFTS) for layer in layers
        ]
        self.running: dict[int, Request] = {}
        self.seconds: dict[str, list[float]] = collections.defaultdict(list)

    def admit(self, waiting: collections.deque[Request]) -> None:
        """Prefills as many prompts as there are free slots and room. A slot is reused as it is."""
        prompts: dict[int, np.ndarray] = {}
        for slot in sorted(set(range(SLOTS)) - set(self.running)):
            if waiting and sum(map(len, prompts.values())) + waiting[0].prompt <= PREFILL_TOKENS:
                request = self.running[slot] = waiting.popleft()
                prompts[slot] = request.inputs[: request.prompt]
        if prompts:
            self._step("prefill", prompts, PREFILL_TOKENS, np.ones(SLOTS, bool))

    def decode(self) -> None:
        self._step("decode", {slot: r.remaining[:1] for slot, r in self.running.items()}, SLOTS)

    def speculate(self) -> None:
        """Each row gets a few drafts, of which the first are right and the rest are noise."""
        drafts, accepted = {}, np.zeros(SLOTS, np.int32)
        for row, (slot, request) in enumerate(self.running.items()):
            length = self.rng.integers(1, DRAFTS + 1)
            right = request.remaining[: self.rng.integers(1, length + 1)]
            noise = self.rng.normal(size=(length - len(right), HIDDEN))
            drafts[slot] = np.concatenate([right, noise])
            accepted[row] = len(right)
        self._step("verify", drafts, SLOTS * DRAFTS, accepted)

    def _step(self, mode: str, rows: dict[int, np.ndarray], tokens: int, *last: np.ndarray) -> None:
        idle, packed = SLOTS - len(rows), np.concatenate(list(rows.values()), dtype=np.float32)
        slots = np.array([*rows, *[-1] * idle], np.int32)
        offsets = np.cumsum([0, *map(len, rows.values()), *[0] * idle], dtype=np.int32)
        x = np.pad(packed, ((0, tokens - len(packed)), (0, 0)))
        more = (offsets, *last) if last else ()
        start = time.perf_counter()
        out, self.states = forward(mode, self.layers, self.states, x, slots, *more)
        out = np.asarray(out)
        self.seconds[mode].append(time.perf_counter() - start)
        for row, slot in enumerate(rows):
            kept = last[0][row] if mode == "verify" else len(rows[slot])
            self.running[slot].outputs += list(out[offsets[row] : offsets[row] + kept])
        self.running = {slot: r for slot, r in self.running.items() if len(r.remaining)}


def run(requests: int, layers: int) -> int:
    rng = np.random.default_rng(0)
    stack = [Layer.random(jax.random.key(i), HIDDEN, dtype=jnp.bfloat16) for i in range(layers)]
    sizes = zip(rng.integers(3, 90, requests), rng.integers(8, 24, requests), strict=True)
    everyone = [
        Request(rng.standard_normal((prompt + new, HIDDEN), np.float32), int(prompt))
        for prompt, new in sizes
    ]
    total = sum(len(request.inputs) for request in everyone)
    print(
        f"{requests} requests ({total} tokens) through {SLOTS} slots "
        f"of {layers} Qwen3-Next layers, on {device_of().name}"
    )

    server, waiting = Server(stack, rng), collections.deque(everyone)
    with tqdm(total=total, desc="serving", unit="token") as progress:
        while waiting or server.running:
            server.admit(waiting)
            for step in (server.decode, server.decode, server.speculate):
                if server.running:
                    step()
            progress.update(sum(len(request.outputs) for request in everyone) - progress.n)

    print(f"\n{'step':24}{'backend':10}{'steps':>6}{'ms a step':>11}")
    for mode, seconds in server.seconds.items():
        backend = Dispatcher().explain("fused_decode" if mode == "decode" else mode).backend
        typical = statistics.median(seconds[1:] or seconds)  # The first step compiles.
        print(f"{STEPS[mode]:24}{backend:10}{len(seconds):6}{1e3 * typical:11.2f}")
    errors = []
    for request in tqdm(everyone, desc="checking", unit="request", leave=False):
        want = reference.run_sequence(stack, request.inputs)
        errors.append(np.linalg.norm(request.outputs - want) / np.linalg.norm(want))
    passed = all(error < TOLERANCE for error in errors)
    worst = f"Worst relative error against float64: {np.max(errors):.1e}"
    print(f"\n{worst}, with bfloat16 activations: {'ok' if passed else 'FAILED'}")
    return int(not passed)
