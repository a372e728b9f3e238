"""A scripted life of requests, driven through vLLM's layers as its model runner would."""

import collections
import contextlib
import logging
import sys
from typing import NamedTuple
from unittest import mock

import torch
import triton_cpu
from vllm_engine import DEVICE, ON_GPU
from vllm_model import BLOCK, Model, Row, Setup

if ON_GPU:
    triton_cpu.skip_autotuning()

#: Batches of only steps, or only drafts, are padded to this many requests.
GRAPH_SIZE = 6


class Request:
    def __init__(self, prefix=(), done=0):
        self.blocks, self.done, self.accepted = list(prefix), done, 1


class Moment(NamedTuple):
    """After one batch: the outputs of its real tokens, and each layer's pools."""

    name: str
    out: torch.Tensor
    pools: list[list[torch.Tensor]]


class Life:
    def __init__(self, setup):
        self.setup, self.model = setup, Model(setup)
        self.free, self.moments, self.graphs = list(range(1, setup.slots - 2)), [], {}

    def start(self):
        """The profiling run, a dummy run on the new pools, and the captures. Then vLLM binds only
        the slots that still fit in memory.
        """
        model, hidden = self.model, self.hidden(GRAPH_SIZE)
        model.forward(hidden, None)
        model.allocate()
        model.forward(hidden, None)
        self.warm = compiles()
        for accepted in [None, *[1] * bool(self.setup.drafts)] * ON_GPU:
            width = self.setup.drafts + 1 if accepted else 1
            metadata = model.metadata([Row([], 0, width, False, accepted)] * GRAPH_SIZE, GRAPH_SIZE)
            hidden, graph = self.hidden(GRAPH_SIZE * width), torch.cuda.CUDAGraph()
            model.forward(hidden, metadata)
            with torch.cuda.graph(graph):
                self.graphs[len(hidden)] = graph, hidden, model.forward(hidden, metadata)
        model.bind(self.setup.slots - 2)
        self.note("start", hidden[None, :0])

    def hidden(self, tokens):
        shape = tokens, self.setup.hidden
        return torch.randn(shape, generator=self.model.random, device=DEVICE).bfloat16()

    def row(self, request, count, prefilling, drafting):
        """With prefix caching, a request's state moves on to the block that its tokens end in."""
        size = BLOCK if self.setup.prefix_caching else sys.maxsize
        old, new = (request.done - 1) // size, (request.done + count - 1) // size
        while len(request.blocks) <= new + self.setup.drafts:
            request.blocks.append(self.free.pop(0))
        if request.done and old != new:
            assert request.accepted == 1
            self.model.pages[:, request.blocks[new]] = self.model.pages[:, request.blocks[old]]
        accepted = request.accepted if drafting else None
        return Row(request.blocks, request.done, count, prefilling, accepted)

    def prompt(self, request, count):
        row = self.row(request, count, True, False)
        request.done += count
        return row

    def step(self, request, count=1, keep=1, drafting=True):
        """Under speculation, `count` tokens of which `keep` are accepted. Otherwise one."""
        drafting = drafting and self.setup.drafts
        count, keep = (min(x, self.setup.drafts + 1) if drafting else 1 for x in (count, keep))
        row = self.row(request, count, False, drafting)
        request.done, request.accepted = request.done + keep, keep
        return row

    def hit(self, request, tokens):
        """A request that starts from another's cached prefix, if there is a cache."""
        if not self.setup.prefix_caching:
            return Request()
        return Request(request.blocks[: tokens // BLOCK], tokens)

    def run(self, name, *rows):
        steady = not any(row.prefilling for row in rows)
        metadata = self.model.metadata(rows, GRAPH_SIZE * steady)
        # vLLM also pads the tokens of other batches, which the metadata then does not count.
        hidden = self.hidden(metadata.num_actual_tokens + 3 * (not steady))
        if steady and self.graphs:
            graph, given, out = self.graphs[len(hidden)]
            given.copy_(hidden)
            graph.replay()
        else:
            out = self.model.forward(hidden, metadata)
        self.note(name, out[:, : sum(row.count for row in rows)])

    def note(self, name, out):
        layers = self.model.layers.values()
        pools = [[x.to("cpu", copy=True).contiguous() for x in y.kv_cache] for y in layers]
        self.moments.append(Moment(name, out.to("cpu", copy=True), pools))

    def live(self, rounds, stretch):
        """`stretch` lengthens some prompts. Triton's interpreter has time for few tokens."""
        run, prompt, step, late = self.run, self.prompt, self.step, not self.setup.drafts
        a, b, c, d, f = (Request() for _ in range(5))
        run("new prompts", prompt(a, 4 + 3 * stretch), prompt(b, stretch or 2), prompt(c, 1))
        run("plain decode", step(a, drafting=False), step(c, drafting=False))
        # Without drafts, b will cross into a new block, and so will a ring.
        later_chunk = prompt(b, BLOCK - 2 if late and stretch else 3)
        run("prompts among steps", step(a, 4, 2), step(c, 3, 3), later_chunk, prompt(d, BLOCK + 1))
        e = self.hit(d, BLOCK)
        run("a prefix hit", step(b, drafting=False), prompt(e, 2))
        for i in range(rounds):
            steps = (a, 4, 1 + i % 4), (b, 4, 4 - i % 4), (c, 2), (e, 1 + i % 3)
            run(f"round {i}", *(step(*x) for x in steps[: 4 - i % 2]))
        self.free[:0] = c.blocks
        rows = [step(a, 4, 3), step(b, 2, 2)]
        rows.insert(2 if late else 1, prompt(f, 2 + 2 * stretch))
        run("a new prompt in used slots", *rows)
        run("the last round", step(f, 4), step(a, 3), step(e, 4), step(b), step(d, 2))


def use_backend(backend):
    if serving := sys.modules.get("jaxgdn.torch._engines.serving"):
        own = vars(serving).setdefault("own_backend", serving.backend)
        serving.backend = (lambda: backend) if backend else own


def compiles():
    """How many forms of our kernels have been compiled."""
    module = sys.modules.get("jaxgdn.torch._runtime.compile")
    return module and module.compiled.cache_info().currsize


@contextlib.contextmanager
def launches():
    """Counts our operations by name and backend, and vLLM's Triton kernels by name."""
    from triton.runtime.jit import KernelInterface  # Not before the interpreter is switched on.

    ours, theirs, launcher = (
        collections.Counter(),
        collections.Counter(),
        KernelInterface.__getitem__,
    )

    def counted(kernel, grid):
        inner = kernel
        while hasattr(inner, "fn"):
            inner = inner.fn
        theirs[inner.__name__] += 1
        return launcher(kernel, grid)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(KernelInterface, "__getitem__", counted))
        if bridge := sys.modules.get("jaxgdn.torch._runtime.bridge"):
            prepare = bridge.Bridge._prepare

            def prepared(self, tensors, settings):
                ours[self.operation.name, settings[-2]] += 1
                return prepare(self, tensors, settings)

            patches.enter_context(mock.patch.object(bridge.Bridge, "_prepare", prepared))
        yield ours, theirs


@contextlib.contextmanager
def log():
    """What the plug-in says."""
    lines, logger, handler = [], logging.getLogger("jaxgdn"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    if plugins := sys.modules.get("jaxgdn_plugins"):
        plugins.say_once.cache_clear()
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@torch.inference_mode()
def live(rounds=2, stretch=0, backend=None, **setup):
    """Returns the moments, and what ran."""
    life = Life(Setup(**setup))
    use_backend(backend)
    with log() as lines, launches() as (captured, _):
        life.start()
    with launches() as (ours, theirs):
        life.live(rounds, stretch)
    return {
        "moments": [tuple(moment) for moment in life.moments],
        "log": lines,
        "ours": set(ours | captured),
        "theirs": set(theirs),
        "late compiles": life.warm and compiles() - life.warm,
    }
