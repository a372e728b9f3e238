"""Continuous batching, chunked prefill and a prefix cache, around two compiled steps."""

import collections
import concurrent.futures
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import qwen
from jax import P
from loading import Model
from qwen import AXIS, PADDING, Chunks

import jaxgdn

Tokens = tuple[int, ...]
#: The most prompts that one step prefills.
CHUNKS = 4
#: A prefix is saved only if it spares this many tokens.
WORTH_SAVING = 16
#: cuBLAS needs no autotuning, which is slow to compile.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass
class Request:
    index: int
    prompt: Tokens
    #: The lengths of its prefixes that later requests share, in rising order.
    cuts: list[int]
    slot: int = PADDING
    #: How many of its tokens the steps so far have taken in.
    seen: int = 0
    stopped: bool = False


class Server:
    """Runs up to `batch` sequences of up to `length` tokens, and keeps up to `prefixes` prefixes.

    A step advances each running sequence by one token, and prefills up to `chunk` tokens more.
    With `replay`, which by default is on from a batch of 4, states have a ring. With
    `checkpoint_dtype="int8"` they always do, and its checkpoints have 8 bits.
    """

    def __init__(
        self,
        model: Model,
        *,
        batch: int,
        length: int,
        chunk: int = 512,
        prefixes: int = 0,
        replay: bool | None = None,
        checkpoint_dtype: str | None = None,
        temperature: float = 0.0,
        seed: int = 0,
        backend: jaxgdn.BackendName = "auto",
        attention: str = "auto",
    ) -> None:
        if min(batch, length, chunk) < 1 or prefixes < 0:
            raise ValueError("`batch`, `length` and `chunk` must be at least 1, and `prefixes` 0")
        self.model, self.batch, self.length, self.chunk = model, batch, length, chunk
        self.prefixes, self.checkpoint_dtype = prefixes, checkpoint_dtype
        self.replay = (batch >= 4 or bool(checkpoint_dtype)) if replay is None else replay
        self.key, self.states = np.asarray(jax.random.PRNGKey(seed)), None
        #: The slot of each saved prefix, with the one that was used longest ago first.
        self.saved: collections.OrderedDict[Tokens, int] = collections.OrderedDict()
        #: How many tokens of prompts have come from saved prefixes.
        self.reused = 0
        self._compile(model.options(backend, attention, temperature))

    def stream(
        self, prompts: Sequence[Sequence[int]], new_tokens: int, stop: Collection[int] = ()
    ) -> Iterator[list[tuple[int, int]]]:
        """Yields each step's new tokens, as pairs of a prompt's index and a token.

        A sequence ends after `new_tokens`, or with a token in `stop`.
        """
        waiting, running = self._queue(prompts, new_tokens), dict[int, Request]()
        self.states = self.states or self.allocate(self.model.weights)
        tokens: Any = np.zeros(self.batch, np.int32)
        speakers: list[Request] = []
        while waiting or running or speakers:
            # A step's tokens are read only once the next is under way, so the device never waits.
            previous, live = tokens, [x for x in speakers if not x.stopped]
            if waiting or running:
                tokens = self._step(tokens, waiting, running)
            speakers = [x for x in running.values() if x.seen >= len(x.prompt)]
            values = previous.tolist()
            for request in live:
                request.stopped = values[request.slot] in stop
            for request in list(running.values()):
                if request.stopped or request.seen + 1 == len(request.prompt) + new_tokens:
                    del running[request.slot]
            yield [(request.index, values[request.slot]) for request in live]

    def _queue(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[Request]:
        """The requests, with the next one last. Sorting makes those with a prefix neighbours."""
        if new_tokens < 1:
            raise ValueError(f"`new_tokens` must be at least 1, got {new_tokens}")
        queue = [Request(index, tuple(map(int, x)), []) for index, x in enumerate(prompts)]
        room, words = self.length - new_tokens, self.model.config.vocab_size
        for x in queue:
            if not 0 < len(x.prompt) <= room:
                raise ValueError(f"prompt {x.index} has {len(x.prompt)} tokens, not 1 to {room}")
            if not 0 <= min(x.prompt) <= max(x.prompt) < words:
                raise ValueError(f"prompt {x.index} has a token outside the model's {words}")
        queue.sort(key=lambda x: x.prompt, reverse=True)
        for later, request in zip(queue, queue[1:] if self.prefixes else [], strict=False):
            # A prompt's last token is always computed, for its logits.
            same = [a == b for a, b in zip(request.prompt, later.prompt[:-1], strict=False)]
            shared = [*same, False].index(False)
            request.cuts = [cut for cut in later.cuts if cut < shared]
            if shared >= max(request.cuts, default=0) + WORTH_SAVING:
                request.cuts.append(shared)
        return queue

    def _step(self, tokens: Any, waiting: list[Request], running: dict[int, Request]) -> Any:
        positions = np.full(self.batch, -1, np.int32)
        for slot, request in running.items():
            if request.seen >= len(request.prompt):
                positions[slot], request.seen = request.seen, request.seen + 1
        packed, rows = self._plan(waiting, running)
        program, chunks = (self.mixed, self._pack(packed, rows)) if rows else (self.decode, None)
        inputs = self.model.weights, self.states, tokens, self.key, positions, chunks
        self.states, tokens, self.key = program(*inputs)
        tokens.copy_to_host_async()
        for _, slot, _, _, save_slot in rows:
            if save_slot != PADDING:  # The recurrent layers have saved their own states.
                self.states = self.copy(self.states, slot, save_slot, False)
        return tokens

    def _plan(self, waiting: list[Request], running: dict[int, Request]) -> tuple[Any, Any]:
        """The tokens that the next step prefills, and for each chunk its entries of `Chunks`."""
        packed: list[int] = []
        rows: list[tuple[int, ...]] = []
        unfinished = [x for x in running.values() if x.seen < len(x.prompt)]
        while len(rows) < CHUNKS and len(packed) < self.chunk:
            if not unfinished and (not waiting or len(running) == self.batch):
                break
            request = unfinished.pop() if unfinished else self._admit(waiting.pop(), running)
            prompt, start = request.prompt, request.seen
            end = min(len(prompt), start + self.chunk - len(packed))
            cuts = [n for n in request.cuts if start < n <= end and prompt[:n] not in self.saved]
            request.seen = cuts[1] - 1 if len(cuts) > 1 else end  # A chunk has one save.
            packed += prompt[start : request.seen]
            save = (cuts[0] - start, self._reserve(prompt[: cuts[0]])) if cuts else (0, PADDING)
            rows.append((self.batch + len(packed), request.slot, start, *save))
            if cuts:  # The next request needs what this step saves.
                break
        return packed, rows

    def _admit(self, request: Request, running: dict[int, Request]) -> Request:
        """Gives a request a free slot, which starts from the longest of its saved prefixes."""
        request.slot = next(slot for slot in range(self.batch) if slot not in running)
        running[request.slot], known = request, request.prompt[:-1]
        found = sorted((x for x in self.saved if known[: len(x)] == x), key=len, reverse=True)
        for prefix in found:
            self.saved.move_to_end(prefix)
        if found:
            self.states = self.copy(self.states, self.saved[found[0]], request.slot, True)
            request.seen, self.reused = len(found[0]), self.reused + len(found[0])
        return request

    def _reserve(self, prefix: Tokens) -> int:
        full = len(self.saved) == self.prefixes
        slot = self.saved.popitem(last=False)[1] if full else self.batch + len(self.saved)
        return self.saved.setdefault(prefix, slot)

    def _pack(self, packed: list[int], rows: list[Any]) -> Chunks:
        padding = [(self.batch + len(packed), PADDING, 0, 0, PADDING)]
        ends, *rest = np.array((rows + padding * CHUNKS)[: min(CHUNKS, self.batch)], np.int32).T
        tokens = np.array(packed + [0] * (self.chunk - len(packed)), np.int32)
        return Chunks(tokens, np.insert(ends, 0, self.batch), *rest)

    def _compile(self, options: qwen.Options) -> None:
        """Makes the programs. The states take no memory until `allocate` runs."""
        weights, mesh = self.model.weights, self.model.mesh
        own = jax.tree.map(lambda x: x.sharding.spec, weights)
        heads = P(None, AXIS)  # Every array of a state has its slots first, and then its heads.

        def jit(function: Any, ins: Any, outs: Any, **more: Any) -> Any:
            each = jax.shard_map(function, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)
            ins, outs = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), (ins, outs))
            return jax.jit(each, in_shardings=ins, out_shardings=outs, **more)

        sizes = self.batch + self.prefixes, -(-self.length // 64) * 64
        ring: Any = {
            "ring_length": 16 if self.replay else None,
            "checkpoint_dtype": self.checkpoint_dtype,
        }
        empty = jit(lambda x: qwen.empty_states(x, *sizes, **ring), (own,), heads).lower(weights)
        copy = jit(qwen.copy, (heads, P(), P(), P()), heads, donate_argnums=0)
        specs = (own, heads, P(), P(), P(), P()), (heads, P(), P())
        step = jit(functools.partial(qwen.step, options), *specs, donate_argnums=1)
        states, rows = empty.out_info, np.zeros(self.batch, np.int32)
        steps = [
            step.lower(weights, states, rows, self.key, rows, x) for x in (None, self._pack([], []))
        ]
        programs = empty, copy.lower(states, 0, 0, True), *steps
        with concurrent.futures.ThreadPoolExecutor() as threads:
            compiled = threads.map(lambda x: x.compile(COMPILER_OPTIONS), programs)
        self.allocate, self.copy, self.decode, self.mixed = compiled
