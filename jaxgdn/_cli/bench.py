"""`jaxgdn bench`: times what the command line selects, and reports it."""

import importlib.util
import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from jaxgdn._bench import peers, plan, report, runner, timing
from jaxgdn._bench.cases import SUITES
from jaxgdn._bench.plan import Task
from jaxgdn._bench.runner import Row
from jaxgdn._cli.info import versions
from jaxgdn._core.backends import device_of

PEERS = [name for name in peers.LIBRARIES if name != "jaxgdn"]


class UsageError(Exception):
    """The command line asks for something that does not exist."""


class Selection(NamedTuple):
    """SUITE[:VARIANT[:SUBJECT]]. The last two are shell patterns, and `-` is the usual variant."""

    suite: str
    variant: str = "*"
    subject: str = "*"

    @classmethod
    def parse(cls, text: str) -> "Selection":
        chosen = cls(*text.split(":", 2))
        if chosen.suite not in SUITES:
            raise UsageError(f"unknown suite {chosen.suite!r}: choose from {', '.join(SUITES)}")
        variants = dict.fromkeys(case.variant or "-" for case in SUITES[chosen.suite])
        if not any(fnmatchcase(variant, chosen.variant) for variant in variants):
            raise UsageError(f"no variant matches {text!r}: choose from {', '.join(variants)}")
        return chosen

    def takes(self, task: Task) -> bool:
        return all(map(fnmatchcase, (task.case.suite, task.case.variant or "-", task.label), self))


def run(
    suites: Sequence[str], json: str, max_batch: int | None, peer: Sequence[str], jobs: int
) -> int:
    selections = [Selection.parse(text) for text in suites or SUITES]
    installs, target = _installs(peer), device_of()
    try:
        open(json, "a").close()  # Earlier results stay until there are new ones.
    except OSError as error:
        raise UsageError(f"--json: cannot write {json!r}: {error.strerror}") from None
    on_gpu = target.capability is not None
    cases = [case for suite in SUITES.values() for case in suite]
    most = max_batch or (None if on_gpu else 8)
    cases = [c for c in cases if most is None or c.batch * (1 if on_gpu else c.length) <= most]

    def chosen(tasks: Iterable[Task]) -> list[Task]:
        return [task for task in tasks if any(s.takes(task) for s in selections)]

    queue, skipped = list(plan.jobs(chosen(plan.from_jax(cases, on_gpu)))), {}
    if on_gpu and importlib.util.find_spec("torch"):
        queue += plan.jobs(chosen(plan.from_torch(cases, target)))
        for label, paths in installs.items():
            queue += plan.jobs(chosen(plan.of_peer(cases, label)), paths)
        for name in set(PEERS) - {label.partition("-")[0] for label in installs}:
            if chosen(plan.of_peer(cases, name)):
                skipped[name] = {f"`{peers.LIBRARIES[name].package}` is not installed"}

    limits = timing.memory_limits(2**30 if on_gpu else 2**27)
    tflops = timing.product_limit(4096 if on_gpu else 128)
    header: Row = {"device": target.name, "versions": versions(), "memory_limit_gbps": limits}
    header["product_limit_tflops"] = tflops
    rows: list[Row] = []
    count = sum(len(job.tasks) for job in queue)
    results = (row for group in plan.in_groups(queue) for row in runner.run(group, jobs))
    for row in tqdm(results, total=count, desc="timing", unit="case", leave=False):
        if "skipped" in row:
            skipped.setdefault(row["subject"], set()).add(row["skipped"])
        else:
            rows.append(report.with_rates(row, limits, tflops))
            Path(json).write_text(report.as_text(header, rows))
    if not rows:
        Path(json).write_text(report.as_text(header, rows))
        print("No case was timed: those chosen need a GPU and torch, or a larger --max-batch.")
    rates = "{read:.0f} GB/s reading, {update:.0f} GB/s updating in place".format(**limits)
    print(f"{target.name}: {rates}", report.LEGEND, *report.lines(rows), "", sep="\n")
    for name, reasons in sorted(skipped.items()):
        print(f"Skipped {name}: {'; '.join(sorted(reasons))}")
    print(f"Wrote {json}")
    return int(any("error" in row for row in rows))


def _installs(given: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """For each peer's label, the folders to import it from."""
    present = [name for name in PEERS if importlib.util.find_spec(peers.LIBRARIES[name].package)]
    installs: dict[str, tuple[str, ...]] = dict.fromkeys(present, ())
    for text in given:
        label, _, paths = text.partition("=")
        if label.partition("-")[0] not in PEERS or not paths:
            raise UsageError(
                f"--peer {text!r}: expected LIBRARY[-VERSION]=PATH, with one of {PEERS}"
            )
        installs[label] = tuple(paths.split(os.pathsep))
    return installs
