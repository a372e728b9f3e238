"""Runs parts of the benchmark on a GPU, and rewrites the manual's figures from the results."""

import argparse
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import chart, measured, tables
from jaxgdn._bench import report
from jaxgdn._bench.cases import SUITES

ROOT = pathlib.Path(__file__).parent.parent
PAGES, CHART = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ROOT / "docs/speed.svg"
#: The other parts are the suites of `jaxgdn bench`. Each of these modules prints its results.
MODULES = {
    **{name: f"{name}_speed" for name in ("generate", "transformers", "sglang", "vllm")},
    **{f"live_{name}": f"live.{name}" for name in ("speed", "start", "check")},
    **{f"live_vllm_{name}": f"live.{name} --engine vllm" for name in ("speed", "check")},
    **{name: name for name in ("resources", "temporaries", "accuracy", "transformers_training")},
    "generate_start": "generate_start",
    **{f"{x}_accuracy": f"{x}_accuracy" for x in ("prefill", "checkpoint", "pieces", "trained")},
}
#: These parts repeat some selections, on another model of GPU than the rest. `[!d]` leaves out a
#: peer's "prepared" mode.
SECOND_GPU = {
    "second_gpu": "decode:- replay:staggered verify:- verify:staggered layer:replay moe:route",
    "second_gpu_prefill": "prefill:-:jaxgdn prefill:kda:jaxgdn prefill:tp4:jaxgdn "
    "prefill:-:flashinfer* prefill:tp4:flashinfer* prefill:-:tileops*[!d] prefill:kda:cudnn*[!d]",
}
PARTS = [*SUITES, *SECOND_GPU, *MODULES]


def bench(selections: Sequence[str], peers: Sequence[str]) -> tuple[dict[str, Any], list[Any]]:
    """The header and the rows of a run of `jaxgdn bench`."""
    with tempfile.NamedTemporaryFile("r") as file:
        options = [*selections, "--json", file.name, *(f"--peer={peer}" for peer in peers)]
        subprocess.run([sys.executable, "-m", "jaxgdn", "bench", *options], cwd=ROOT, check=False)
        header = json.loads(file.read() or '{"rows": []}')
    return header, header.pop("rows")


def measure(parts: Sequence[str], peers: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each part, and the text of its results. That is empty if its benchmark failed."""
    if suites := [part for part in parts if part in SUITES]:  # Together they keep every core busy.
        header, rows = bench(suites, peers)
        for suite in suites:
            own = [row for row in rows if row["suite"] == suite]
            yield suite, report.as_text(header, own) if own else ""
    for part in filter(SECOND_GPU.__contains__, parts):
        header, rows = bench(SECOND_GPU[part].split(), peers)
        yield part, report.as_text(header, rows) if rows else ""
    paths = [os.environ.get("PYTHONPATH", ""), *(peer.partition("=")[2] for peer in peers)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    for part in filter(MODULES.__contains__, parts):
        command = [sys.executable, "-m", *f"benchmarks.{MODULES[part]}".split()]
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
        yield part, "" if done.returncode else done.stdout


def objection(new: dict[str, Any], old: dict[str, Any]) -> str | None:
    """Why new results must not replace the old. Leaving a peer out would flatter us."""
    if failed := [row for row in new.get("rows", ()) if "error" in row]:
        return f"{len(failed)} of its cases failed, such as {failed[0]}"
    if missing := _libraries(old) - _libraries(new):
        return f"it did not time {', '.join(sorted(missing))}: install that, or name it in PEERS"
    return None


def _libraries(results: dict[str, Any]) -> set[str]:
    rows = results.get("rows", ())
    names = [row.get("subject") or row.get("library") for row in rows]
    names += [row.get("figures", {}).get("prefill kernel") for row in rows]
    return {re.split("[- ]", name)[0] for name in names if name}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"from {', '.join(PARTS)}; or all, or none")
    parser.add_argument("--peer", action="append", default=[], metavar="LIBRARY[-VERSION]=PATH")
    options, refused = parser.parse_args(argv), 0
    if unknown := set(options.parts) - {*PARTS, "all", "none"}:
        parser.error(f"unknown part {min(unknown)!r}: choose from {', '.join(PARTS)}")
    named = set(options.parts or ["all"])
    parts = [x for x in PARTS if x in named or ("all" in named and x not in SECOND_GPU)]
    if parts and not has_a_gpu():
        parser.error("the benchmark needs an NVIDIA GPU. The part `none` only rewrites the figures")
    for part, text in measure(parts, options.peer):
        path = measured.FOLDER / f"{part}.json"
        try:
            reason = objection(json.loads(text), measured.load(part) if path.exists() else {})
        except json.JSONDecodeError:
            reason = "its benchmark failed"
        if reason:
            print(f"{path.name} stays as it was, because {reason}", file=sys.stderr)
            refused = 1
        else:
            path.write_text(text)
    for page in PAGES:
        page.write_text(tables.updated(page))
    chart.save(CHART)
    return refused


def has_a_gpu() -> bool:
    """Another process asks, so that this one holds nothing on the GPU."""
    code = "import jax; raise SystemExit(jax.default_backend() != 'gpu')"
    return not subprocess.run([sys.executable, "-c", code], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
