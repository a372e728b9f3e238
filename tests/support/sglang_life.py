"""The scripted life of some requests, run in a process that has entered SGLang.

`live` returns all that it saw, for a comparison of two runs. sglang_scenarios.py has the flags
that it is run under, and says how to run it by hand.
"""

import itertools

import torch
from sglang_engine import RELEASE, TRACK_INTERVAL, Launch
from sglang_server import CHAIN, Server, ints
from sglang_watch import held_bytes, watch

TREES = (-1, 0, 0, 1), (-1, 0, 0, 2), (-1, 0, 1, 1), CHAIN, (-1, 0, 0, 0)
#: The last accepted node of each request in turn, so from none to all of the drafts are rejected.
LAST = 3, 0, 3, 2, 3, 1, 3
SPARE, UNUSED = 11, 12


class Life:
    def __init__(self, server):
        self.server, self.launch, self.pool = server, server.launch, server.pool
        self.seen, self.rounds = {}, itertools.count()
        # Here SGLang itself has pending records, and its readers see only a checkpoint.
        circular = self.launch.replay_spec and RELEASE > (0, 5, 19) and not self.launch.kda
        self.readable = not circular

    def note(self, what, x):
        self.seen[f"{len(self.seen)}: {what}"] = x.float().cpu().numpy().copy()

    def outputs(self, what, layers):
        self.note(f"{what}, output", torch.stack([out for out, _ in layers]))
        self.note(f"{what}, norm", torch.stack([normed for _, normed in layers]))

    def slot(self, what, slot):
        """As it lies in the pool."""
        self.note(f"{what}, conv state", self.pool.mamba_cache.conv[0][:, slot])
        self.note(f"{what}, state", self.pool.mamba_cache.temporal[:, slot].flatten(-2))

    def running(self, what, request):
        if self.readable:
            self.pool.copy_from(ints([request.slot]), ints([SPARE]))
            self.slot(what, SPARE)

    def prefill(self, what, counts, track_at=None, mixed=False):
        self.outputs(what, self.server.prefill(counts, track_at, mixed))
        for request in track_at if track_at and self.launch.tracks else ():
            self.slot(f"{what}, tracked", request.track)

    def step(self, *requests):
        """One decode or one round of speculation. Some pairs are eager, and the rest padded."""
        n, before = next(self.rounds), [r.length for r in requests]
        bucket = {1: 2, 2: None if n % 4 < 2 else 4, 3: 4}[len(requests)]
        if self.launch.drafts:
            trees = [TREES[(n + r.row) % 5] if self.launch.tree else CHAIN for r in requests]
            last = [LAST[(n + 3 * r.row) % len(LAST)] for r in requests]
            direct = n % 3 == 0 and not self.launch.replay_spec
            self.outputs(f"verify {n}", self.server.verify(requests, trees, last, bucket, direct))
        else:
            self.outputs(f"decode {n}", self.server.decode(requests, bucket, packed=n % 8 < 4))
        for request, length in zip(requests, before, strict=True):
            if self.launch.tracks and request.length // TRACK_INTERVAL > length // TRACK_INTERVAL:
                self.slot(f"step {n}, tracked", request.track)

    def start(self):
        """What comes before the first request. Slots are handed out with old data in them."""
        if not self.launch.scoring:
            self.server.capture(2)
            self.server.capture(4, packed=not self.launch.drafts)
        if self.launch.prefill_graphs:
            self.server.capture_prefill(192)
        self.server.prefill({self.server.admit(row=4, slot=13): 2})  # SGLang's warm-up request.
        torch.manual_seed(1)
        self.pool.clear_slots(ints(range(self.launch.slots + 1)))
        for states in (self.pool.mamba_cache.conv[0], self.pool.mamba_cache.temporal):
            states.copy_(torch.randn(states.shape))

    def serve(self):
        server, tracks = self.server, self.launch.tracks
        a, b = server.admit(row=3, slot=5, track=2), server.admit(row=1, slot=9, track=7)
        self.prefill("first chunk", {a: 64, b: 75}, {a: 64, b: 75})
        cached = (b.track, 64) if tracks else (b.slot, 75)
        c = server.admit(row=2, slot=1, track=4, prefix=cached)
        self.prefill("second chunk and prefix hit", {c: 7, a: 61})

        # a crosses a length at which the prefix cache takes its state, and fills a ring of 16.
        for batch in itertools.cycle([(a, b, c), (c, a), (a,), (b, a)]):
            if a.length > 125 + 17:
                break
            self.step(*batch)
        self.running("after some steps", c)

        if self.readable:  # b moves to the host and back, into the slot that c ends in.
            self.step(b, c)
            saved = self.pool.get_cpu_copy(ints([b.slot]))
            self.note("offloaded, state", saved[1].flatten(-2))
            server.table.req_index_to_mamba_index_mapping[b.row] = b.slot = c.slot
            self.pool.load_cpu_copy(saved, ints([b.slot]))

        # a ends unread. Its slot goes to the prefix cache, and its row to a new request.
        self.step(b, a)
        d = server.admit(row=a.row, slot=3, track=a.slot)
        mixed = {d: 67, b: 1} if self.readable else {d: 67}
        self.prefill("mixed batch", mixed, {d: 67}, mixed=True)
        self.step(d, b)

        # d's slot is reused for a prefix hit, and then b's for a request with no past.
        e = server.admit(d.row, d.slot, 6, prefix=(d.track, 64) if tracks else None)
        self.running("before its slot is reused", b)
        self.step(b)
        f = server.admit(b.row, b.slot, 8)
        self.prefill("reused slots", {e: 5, f: 1})
        self.step(f, e)
        for request in (e, f):
            self.running("at the end", request)

    def converse(self):
        """A finished request's own slot is cached with records pending, and a next turn hits it."""
        server = self.server
        first = [server.admit(row, slot) for row, slot in ((3, 5), (1, 9), (2, 1))]
        self.prefill("first turns", dict.fromkeys(first, 3))
        for _ in range(2):
            self.step(*first)
        a = server.admit(row=4, slot=6, prefix=(5, first[0].length))
        b = server.admit(row=1, slot=7)  # It takes over the ring of the request in slot 9.
        self.prefill("second turn", {a: 1, b: 2})
        self.step(a, b, first[2])
        self.slot("cached", 9)

    def score(self):
        a, b = self.server.admit(row=3, slot=5), self.server.admit(row=1, slot=9)
        self.outputs("scoring", self.server.score({a: [66, 70, 71, 80], b: [0, 4, 9]}))
        for request in (a, b):
            self.running("after scoring", request)

    def greet(self):
        """The shortest life that uses every kernel."""
        a, b = self.server.admit(row=3, slot=5), self.server.admit(row=1, slot=9)
        self.prefill("prompts", {a: 5, b: 1})
        self.step(b, a)
        self.step(a)
        self.step(a, b, self.server.admit(row=2, slot=1))
        self.running("at the end", a)


def live(script="serve", cpu_backend="xla", states="", **flags):
    with watch(cpu_backend, states) as report, Server.of(Launch(**flags)) as server:
        life, cache = Life(server), server.pool.mamba_cache
        life.start()
        report.started()
        life.slot("unused before", UNUSED)
        getattr(life, script)()
        life.slot("unused after", UNUSED)
        report.seen = life.seen
        report.held, report.budget = held_bytes(server.pool), -server.runner.memory_left * 2**30
        scratch = (getattr(cache, x, None) for x in ("intermediate_ssm", "intermediate_ssm_u"))
        report.snapshot_bytes = sum(x.nbytes for x in scratch if x is not None)
        return report.result()
