"""Reads the committed results. Each part of the benchmark has a file, from one run on one GPU."""

import json
import pathlib
import re
from collections.abc import Sequence
from typing import Any

from jaxgdn._bench.runner import Row

FOLDER = pathlib.Path(__file__).with_name("results")
PEERS = {
    "sglang": "SGLang",
    "flashinfer": "FlashInfer",
    "fla": "FLA",
    "tileops": "TileOPs",
    "flashqla": "FlashQLA",
    "cudnn": "cuDNN",
    "flashkda": "FlashKDA",
    "jla": "jax-linear-attention",
}
#: SGLang's two ways to prepare MoE routing do different work.
SORT, ALIGN = "SGLang sort", "SGLang align"


def load(part: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{part}.json").read_text())


def gpu(*parts: str) -> str:
    """The short names of the GPUs that these parts ran on."""
    names = {re.sub(r"^NVIDIA | \d+GB.*", "", load(part)["device"]) for part in parts}
    return " and ".join(sorted(names))


def live(part: str = "live_speed") -> list[tuple[str, dict[str, int]]]:
    """Each case of a live server, with its tokens a second on each side."""
    cases: dict[tuple[str, int], dict[str, int]] = {}
    for row in load(part)["rows"]:
        for batch, rate in row["rates"].items():
            cases.setdefault((row["case"], int(batch)), {})[row["side"]] = rate
    names = {"decode": "Decode", "mtp": "MTP drafts"}
    return [(f"{names[case]}, batch {batch}", x) for (case, batch), x in sorted(cases.items())]


def strongest_server(rates: dict[str, int]) -> int:
    """The engine's own best rate on float32 states."""
    return max(rates["off"], rates["off-replay"])


def label(row: Row) -> str:
    size = f"{row['batch']:,}" + (f" x {row['length']:,}" if row["length"] > 1 else "")
    state = "" if row["suite"] in ("prefill", "conv", "training", "moe") else row["state"]
    return ", ".join(filter(None, (row["variant"], state, size)))


def library(row: Row) -> str:
    subject: str = row["subject"]
    if row["suite"] == "moe" and subject.startswith("sglang"):
        return ALIGN if " align " in subject else SORT
    return PEERS.get(re.split("[- ]", subject)[0], subject)


def kernels(
    suite: str, variants: Sequence[str] = ("-",), prepared: bool = False, part: str = ""
) -> dict[str, dict[str, Row]]:
    """By case, each library's fastest release and mode. `prepared` says which peers count.

    The results are the suite's own, unless another `part` is named.
    """
    cases: dict[str, dict[str, Row]] = {}
    rows = [
        row
        for row in load(part or suite)["rows"]
        if (row["suite"], row["timer"]) == (suite, "kernel")
    ]
    rows = [
        x
        for x in rows
        if x["subject"].endswith(" prepared") == prepared or x["subject"] == "jaxgdn"
    ]
    for variant in variants:
        for row in (row for row in rows if (row["variant"] or "-") == variant):
            case, name = cases.setdefault(label(row), {}), library(row)
            case[name] = min(case.get(name, row), row, key=lambda x: x["us"])
    return cases


def strongest(case: dict[str, Row]) -> Row | None:
    """The row of a case's fastest peer."""
    peers = [row for name, row in case.items() if not name.startswith("jaxgdn")]
    return min(peers, key=lambda row: row["us"], default=None)
