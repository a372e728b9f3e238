"""`jaxgdn bench`: plans the jobs for this machine, and reports them."""

import importlib.util
import itertools
import json
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from jaxgdn._bench import peers, runner, timing
from jaxgdn._bench.cases import FROM_JAX, SUITES, Case
from jaxgdn._bench.runner import Job, Row
from jaxgdn._cli.info import versions
from jaxgdn._core.backends import MOSAIC, TRITON, device_of
from pallas_kernels.spec import Device

LEGEND = """\
kernel: device time in a CUDA graph, from torch   host: host time of an eager torch call
call: wall time of a whole jitted call            loop: the same inside one jitted program"""
CASES_A_JOB = 10


class UsageError(Exception):
    """The command line asks for something that does not exist."""


def run(
    suites: Sequence[str], json: str, max_batch: int | None, peer: Sequence[str], jobs: int
) -> int:
    if unknown := set(suites) - set(SUITES):
        raise UsageError(f"unknown suite {unknown.pop()!r}: choose from {', '.join(SUITES)}")
    installs, target = _installs(peer), device_of()
    try:
        open(json, "a").close()  # Earlier results stay until there are new ones.
    except OSError as error:
        raise UsageError(f"--json: cannot write {json!r}: {error.strerror}") from None
    on_gpu = target.capability is not None
    cases = [case for suite in suites or SUITES for case in SUITES[suite]]
    most = max_batch or (None if on_gpu else 8)
    cases = [c for c in cases if most is None or c.batch * (1 if on_gpu else c.length) <= most]
    limits = timing.memory_limits(2**30 if on_gpu else 2**27)
    waves = []
    if on_gpu and importlib.util.find_spec("torch"):
        others = list(_peer_jobs(cases, installs))
        # FLA picks its kernels by timing them, so it gets the GPU to itself from the start.
        waves += [[*_torch_jobs(cases, target), *(j for j in others if j.subject != "fla")]]
        waves += [[job] for job in others if job.subject == "fla"]
    waves += [list(_jax_jobs(cases, on_gpu))]
    rows: list[Row] = []
    header = {"device": target.name, "versions": versions(), "memory_limit_gbps": limits}
    results = itertools.chain.from_iterable(runner.run(wave, jobs) for wave in waves)
    for done in tqdm(results, total=sum(map(len, waves)), desc="timing", unit="job", leave=False):
        rows += [_with_rates(row, limits) for row in done]
        _write(json, header, rows)
    if not rows:
        _write(json, header, rows)
        print("No case was timed: those chosen need a GPU and torch, or a larger --max-batch.")
    rates = "{read:.0f} GB/s reading, {update:.0f} GB/s updating in place".format(**limits)
    print(f"{target.name}: {rates}")
    print(LEGEND, *_table(rows), f"\nWrote {json}", sep="\n")
    return int(any("error" in row for row in rows))


def _installs(given: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """For each peer's label, the folders to import it from."""
    libraries = [name for name in peers.MODULES if name != "jaxgdn"]
    installs: dict[str, tuple[str, ...]] = {n: () for n in libraries if importlib.util.find_spec(n)}
    for text in given:
        label, _, paths = text.partition("=")
        if label.partition("-")[0] not in libraries or not paths:
            raise UsageError(
                f"--peer {text!r}: expected LIBRARY[-VERSION]=PATH, with one of {libraries}"
            )
        installs[label] = tuple(paths.split(os.pathsep))
    return installs


def _jobs(
    subject: str, timer: str, cases: Sequence[Case], label: str, paths: tuple[str, ...] = ()
) -> Iterator[Job]:
    """In shares that take about as long to compile."""
    for _, group in itertools.groupby(cases, lambda case: (case.suite, case.heads.HV)):
        listed = tuple(group)
        for start in range(0, len(listed), CASES_A_JOB):
            yield Job(subject, timer, listed[start : start + CASES_A_JOB], label, paths)


def _jax_jobs(cases: Sequence[Case], on_gpu: bool) -> Iterator[Job]:
    """JAX's own cost is the same at any size, so a few cases of each suite are enough."""
    few = [case for case in cases if case in FROM_JAX]
    yield from _jobs("auto", "call", few, "jaxgdn" if on_gpu else "jaxgdn xla")
    if on_gpu:
        yield from _jobs("xla", "call", few, "jaxgdn xla")
        inner = [c for c in few if c.suite in ("decode", "moe")]
        yield from _jobs("auto", "loop", inner, "jaxgdn")
        yield from _jobs("xla", "loop", inner, "jaxgdn xla")


def _torch_jobs(cases: Sequence[Case], target: Device) -> Iterator[Job]:
    usual = [c for c in cases if not c.variant]
    yield from _jobs("auto", "kernel", cases, "jaxgdn")
    served = [c for c in usual if c.suite in ("replay", "prefill")]
    yield from _jobs("jaxgdn-as-sglang", "kernel", served, "jaxgdn as sglang")
    yield from _jobs("jaxgdn-as-sglang", "host", _host_case(cases), "jaxgdn as sglang")
    if not (MOSAIC.hardware_obstacle(target) or MOSAIC.software_obstacle()):
        few_heads = [c for c in cases if c.suite == "prefill" and c.variant]
        yield from _jobs("mosaic", "kernel", few_heads, "jaxgdn unsplit")
        if not TRITON.software_obstacle(from_torch=True):
            steps = [c for c in usual if c.suite in ("decode", "replay") and c.batch >= 32]
            yield from _jobs("triton", "kernel", steps, "jaxgdn triton")


def _peer_jobs(cases: Sequence[Case], installs: dict[str, tuple[str, ...]]) -> Iterator[Job]:
    for label, paths in installs.items():
        for subject, (library, builders) in peers.SUBJECTS.items():
            if library == label.partition("-")[0]:
                name = label + subject.removeprefix(library).replace("-", " ")
                yield from _jobs(
                    subject, "kernel", [c for c in cases if c.suite in builders], name, paths
                )
        if label.startswith("sglang"):
            yield from _jobs("sglang", "host", _host_case(cases), label, paths)


def _host_case(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case == Case("decode", 1)]


def _case(row: Row) -> Case:
    return Case(**{k: row[k] for k in ("suite", "batch", "state", "variant", "length")})


def _with_rates(row: Row, limits: dict[str, float]) -> Row:
    if "us" not in row or row["timer"] == "host":
        return row
    case = _case(row)
    rate = case.bytes / row["us"] / 1e3
    reads = {case.suite, case.variant} & {"replay", "verify", "projected"}
    limit = limits["read" if reads else "update"]
    return row | {"gbps": round(rate, 1), "share": round(rate / limit, 3)}


def _write(path: str, header: dict[str, Any], rows: Sequence[Row]) -> None:
    """One row a line, so that two runs can be compared with diff."""
    lines = ",\n".join(map(json.dumps, rows))
    pathlib.Path(path).write_text(f'{json.dumps(header)[:-1]}, "rows": [\n{lines}\n]}}\n')


def _table(rows: Sequence[Row]) -> Iterator[str]:
    order = [case for cases in SUITES.values() for case in cases]
    for case, group in itertools.groupby(
        sorted(rows, key=lambda row: order.index(_case(row))), _case
    ):
        size = f"{case.batch} x {case.length}" if case.length > 1 else f"batch {case.batch}"
        yield f"\n{case.suite}, {size}, {case.state} {case.variant}".rstrip()
        for row in group:
            result = f"failed: {row['error']}" if "error" in row else f"{row['us']:11.1f} us"
            rates = f"{row['gbps']:8.1f} GB/s {row['share']:5.0%}" if "gbps" in row else ""
            yield f"  {row['subject']:24}{row['timer']:7}{result}{rates}"
