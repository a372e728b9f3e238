"""Stands for SGLang's scheduler and graph runners: makes batches, and runs them through the layers.

Decode and verify always take the route of CUDA graphs when a bucket is named. On a GPU they are
captured at start-up and replayed. On the CPU the same buffers are filled, and the layers called.
"""

import contextlib
import dataclasses
import itertools
from types import SimpleNamespace

import sglang_model
import torch
from sglang_engine import DEVICE, IS_OLD, ON_GPU, TRACK_INTERVAL, launched, srt
from sglang_watch import OPERATIONS

CHAIN = (-1, 0, 1, 2)


@dataclasses.dataclass(eq=False)
class Request:
    row: int
    slot: int
    #: Where the prefix cache wants its next state.
    track: int = 0
    length: int = 0


def ints(values, dtype=torch.int64):
    return torch.tensor(list(values), dtype=dtype, device=DEVICE)


def links(parents):
    """Each node's first child and next sibling, which is how SGLang describes a tree."""

    def first(parent, after):
        return next((n for n, p in enumerate(parents) if p == parent and n > after), -1)

    nodes = range(len(parents))
    return [first(n, n) for n in nodes], [first(parents[n], n) for n in nodes]


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


@contextlib.contextmanager
def in_a_prefill_graph():
    from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import context
    from sglang.srt.model_executor.runner_utils.prefill_graph import prefill_graph_scope

    with prefill_graph_scope(full_graph=False), context.enable_breakable_cuda_graph():
        yield


class Graph:
    """The layers on a batch whose buffers never move. `prepare` makes their metadata."""

    def __init__(self, server, batch, prepare, packed=False, scope=contextlib.nullcontext):
        self.batch = batch
        self.inputs = [layer.project(len(batch.input_ids)) for layer in server.model]

        def forward():
            server.backend.init_forward_metadata_in_graph(batch)
            with scope():
                self.outputs = server.layers(batch, self.inputs, packed)

        self.metadata, self.replay = prepare(batch), forward
        if ON_GPU:
            forward()
            OPERATIONS.clear()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):  # SGLang's mode, which a JAX client would break.
                forward()
            captured = set(OPERATIONS)
            self.replay = lambda: (graph.replay(), OPERATIONS.update(captured))

    def run(self, inputs):
        """Rows after those of `inputs` keep what an earlier batch left there."""
        for static, x in zip(itertools.chain(*self.inputs), itertools.chain(*inputs), strict=True):
            static[: len(x)] = x
        self.replay()
        return [[x[: len(inputs[0][0])] for x in pair] for pair in self.outputs]


class Server:
    def __init__(self, launch, runner):
        self.launch, self.runner, self.model = launch, runner, runner.model
        self.backend, self.table = runner.attn_backend, runner.req_to_token_pool
        self.pool, self.graphs = self.table.mamba_pool, {}
        self.modes = srt("model_executor.forward_batch_info.ForwardMode")
        self.backend.init_cuda_graph_state(launch.requests, launch.requests * (launch.drafts or 1))

    @classmethod
    @contextlib.contextmanager
    def of(cls, launch):
        with launched(launch, sglang_model.build(launch)) as runner:
            yield cls(launch, runner)

    def admit(self, row, slot, track=0, prefix=None):
        """Starts a request from nothing, or from `prefix`: a cached slot and its length."""
        self.table.req_index_to_mamba_index_mapping[row] = slot
        if self.pool.replayssm_write_pos is not None:
            self.pool.replayssm_write_pos[slot] = 0
        if not IS_OLD:
            self.table.state.reset_request_rows([row], device=DEVICE)
        if prefix:
            self.pool.copy_from(ints([prefix[0]]), ints([slot]))
        else:
            self.pool.clear_slots(ints([slot]))
        return Request(row, slot, track, prefix[1] if prefix else 0)

    def batch(self, mode, requests, counts, **fields):
        """`counts` are the requests' new tokens. A verify's lengths do not include them."""
        added = [0] * len(counts) if mode.is_target_verify() else counts
        lengths = [r.length + n for r, n in zip(requests, added, strict=True)]
        tokens = torch.zeros(sum(counts), dtype=torch.int64, device=DEVICE)
        batch = srt("model_executor.forward_batch_info.ForwardBatch")(
            forward_mode=mode,
            batch_size=len(requests),
            req_pool_indices=ints(r.row for r in requests),
            seq_lens=ints(lengths),
            seq_lens_cpu=torch.tensor(lengths),
            seq_lens_sum=sum(lengths),
            input_ids=tokens,
            positions=tokens,
            out_cache_loc=tokens,
            **fields,
        )
        if self.launch.tracks:
            batch.mamba_track_indices = ints(r.track for r in requests)
        return batch

    def prompt_batch(self, counts, track_at=None, mixed=False):
        """`counts` and `track_at` are by request. The latter are lengths, as the scheduler's."""
        requests, sizes = list(counts), list(counts.values())
        prefixes = [r.length for r in requests]
        batch = self.batch(
            self.modes.MIXED if mixed else self.modes.EXTEND,
            requests,
            sizes,
            extend_num_tokens=sum(sizes),
            extend_seq_lens=ints(sizes, torch.int32),
            extend_seq_lens_cpu=sizes,
            extend_prefix_lens=ints(prefixes, torch.int32),
            extend_prefix_lens_cpu=prefixes,
            extend_start_loc=ints(itertools.accumulate([0, *sizes[:-1]]), torch.int32),
        )
        if self.launch.tracks:
            lengths = [(track_at or {}).get(r, -1) for r in requests]
            batch.mamba_track_seqlens_cpu, batch.mamba_track_seqlens = lengths, ints(lengths)
            batch.mamba_prefill_track_mask_cpu = [length > 0 for length in lengths]
            batch.mamba_track_mask = batch.mamba_track_seqlens > 0
        return batch

    def step_batch(self, requests, trees=None):
        """A decode, or with each request's parents a verify."""
        if not trees:
            batch = self.batch(self.modes.DECODE, requests, [1] * len(requests))
            if self.launch.tracks:
                batch.mamba_track_mask = batch.seq_lens % TRACK_INTERVAL == 0
            return batch
        children, siblings = zip(*map(links, trees), strict=True)
        drafts = SimpleNamespace(
            draft_token_num=self.launch.drafts,
            retrieve_next_token=ints(children),
            retrieve_next_sibling=ints(siblings),
            ragged_verify_layout=None,
        )
        counts = [self.launch.drafts] * len(requests)
        return self.batch(self.modes.TARGET_VERIFY, requests, counts, spec_info=drafts)

    def layers(self, batch, inputs, packed=False):
        return [layer(batch, x, packed) for layer, x in zip(self.model, inputs, strict=True)]

    def project(self, batch):
        return [layer.project(len(batch.input_ids)) for layer in self.model]

    def eagerly(self, batch, packed=False):
        self.backend.init_forward_metadata(batch)
        return self.layers(batch, self.project(batch), packed)

    def capture(self, bucket, packed=False):
        """As in SGLang, every row of the captured batch names the reserved slot 0."""
        trees = [CHAIN] * bucket if self.launch.drafts else None
        self.graphs[bucket] = Graph(
            self,
            self.step_batch([Request(0, 0)] * bucket, trees),
            lambda batch: self.backend.init_forward_metadata_out_graph(batch, in_capture=True),
            packed,
        )

    def padded(self, batch, bucket):
        graph, static = self.graphs[bucket], self.graphs[bucket].batch
        static.num_padding, static.spec_info = bucket - batch.batch_size, batch.spec_info
        per_row = "req_pool_indices seq_lens seq_lens_cpu mamba_track_indices mamba_track_mask"
        for name in per_row.split():
            if (buffer := getattr(static, name)) is not None:
                buffer.fill_("seq_lens" in name)[: batch.batch_size] = getattr(batch, name)
        self.backend.init_forward_metadata_out_graph(static)
        return graph.run(self.project(batch))

    def capture_prefill(self, tokens):
        batch = self.prompt_batch({Request(0, 0): tokens})
        batch.global_num_token_non_padded_cpu = tokens
        prepare = self.backend.init_forward_metadata_for_breakable_cuda_graph_capture
        scope = contextlib.nullcontext if IS_OLD else in_a_prefill_graph
        self.graphs["prefill"] = Graph(self, batch, prepare, scope=scope)

    def prefill(self, counts, track_at=None, mixed=False):
        batch = self.prompt_batch(counts, track_at, mixed)
        for request, count in counts.items():
            request.length += count
        if not (graph := self.graphs.get("prefill")):
            return self.eagerly(batch)
        self.backend.prepare_forward_metadata_for_breakable_cuda_graph_replay(graph.metadata, batch)
        return graph.run(self.project(batch))

    def score(self, items):
        """`items` has each request's delimiters, of which the last ends the request."""
        batch = self.prompt_batch({r: delimiters[-1] + 1 for r, delimiters in items.items()})
        batch.multi_item_delimiter_indices = [torch.tensor(x) for x in items.values()]
        batch.is_prefill_only = True
        return self.eagerly(batch)

    def decode(self, requests, bucket=None, packed=False):
        batch = self.step_batch(requests)
        for request in requests:
            request.length += 1
        return self.padded(batch, bucket) if bucket else self.eagerly(batch, packed)

    def verify(self, requests, trees, last, bucket=None, through_backend=False):
        """Verifies the drafts, and commits the path to each request's `last` node."""
        batch = self.step_batch(requests, trees)
        outputs = self.padded(batch, bucket) if bucket else self.eagerly(batch)
        paths = list(map(path_to, last, trees))
        self.committer(batch, paths, through_backend)()
        for request, path in zip(requests, paths, strict=True):
            request.length += len(path)
        return outputs

    def committer(self, batch, paths, through_backend=False):
        """EAGLE's commit, or the backend's method, which DFlash and DSpark call themselves."""
        from sglang.srt.speculative import spec_utils

        D = self.launch.drafts
        index = [[D * n + x for x in path] + [-1] * (D - len(path)) for n, path in enumerate(paths)]
        accepted = {
            "batch": SimpleNamespace(**vars(batch), tree_cache=SimpleNamespace(page_size=1)),
            "accept_lens": ints(map(len, paths), torch.int32),
            "accept_index": ints(index, torch.int32),
            "draft_token_num": D,
        }
        if not through_backend:
            worker = SimpleNamespace(model_runner=self.runner)
            return lambda: spec_utils.commit_mamba_states_after_verify(worker, **accepted)
        last, tracked = spec_utils._verify_commit_step_indices(**accepted)
        return lambda: self.backend.update_mamba_state_after_mtp_verify(
            last_correct_step_indices=last,
            mamba_track_indices=batch.mamba_track_indices,
            mamba_steps_to_track=tracked,
            model=self.model,
            req_pool_indices=batch.req_pool_indices,
        )
