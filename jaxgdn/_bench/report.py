"""The benchmark's results: their rates, their file, and how they are printed."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from jaxgdn._bench.cases import SUITES, Case
from jaxgdn._bench.runner import Row

LEGEND = """\
kernel: device time in a CUDA graph, from torch   host: host time of an eager torch call
call: wall time of a whole jitted call            loop: the same inside one jitted program"""
_ORDER = [case for cases in SUITES.values() for case in cases]


def case_of(row: Row) -> Case:
    return Case(**{field.name: row[field.name] for field in dataclasses.fields(Case)})


def in_order(rows: Sequence[Row]) -> list[Row]:
    """By case and subject, whichever process ended first."""
    return sorted(rows, key=lambda r: (_ORDER.index(case_of(r)), r["timer"], r["subject"]))


def with_rates(row: Row, limits: dict[str, float], tflops: float) -> Row:
    if "us" not in row or row["timer"] == "host":
        return row
    case = case_of(row)
    if case.weights and case.length > 1:  # The tensor cores limit this one, and not the memory.
        rate = 2 * case.weights * case.length / row["us"] / 1e6
        return row | {"tflops": round(rate, 1), "share": round(rate / tflops, 3)}
    rate = case.bytes / row["us"] / 1e3
    reads = {case.suite, case.variant} & {"replay", "verify", "projected", "model"}
    limit = limits["read" if reads else "update"]
    return row | {"gbps": round(rate, 1), "share": round(rate / limit, 3)}


def as_text(header: dict[str, Any], rows: Sequence[Row]) -> str:
    """One row a line, so that two runs can be compared with diff."""
    lines = ",\n".join(map(json.dumps, in_order(rows)))
    return f'{json.dumps(header)[:-1]}, "rows": [\n{lines}\n]}}\n'


def lines(rows: Sequence[Row]) -> Iterator[str]:
    for case, group in itertools.groupby(in_order(rows), case_of):
        size = f"{case.batch} x {case.length}" if case.length > 1 else f"batch {case.batch}"
        yield f"\n{case.suite}, {size}, {case.state} {case.variant}".rstrip()
        for row in group:
            result = f"failed: {row['error']}" if "error" in row else f"{row['us']:11.1f} us"
            rates = f"{row['gbps']:8.1f} GB/s {row['share']:5.0%}" if "gbps" in row else ""
            rates += f"{row['tflops']:8.1f} TFLOP/s" if "tflops" in row else ""
            rates += f"{row['temporary_mib']:8.0f} MiB" if "temporary_mib" in row else ""
            yield f"  {row['subject']:28}{row['timer']:7}{result}{rates}"
