"""The seconds that a server takes to start, with the plug-in off and on, once caches are warm."""

import argparse
import concurrent.futures
from typing import Any

from benchmarks.live import check, models, speed
from benchmarks.live.server import Server, Setup, parser, report, serving

SETUPS = {"GDN": speed.SETUPS["sglang"]["decode"], "KDA": Setup("kda", "", check.CRAMPED["sglang"])}


def start(case: str, options: argparse.Namespace) -> dict[str, Any]:
    """The two servers start side by side."""
    sides = {f"start-{case}-{side}": SETUPS[case]._replace(side=side) for side in ("off", "on")}
    with concurrent.futures.ThreadPoolExecutor() as threads, serving(sides, options) as servers:
        off, on = threads.map(Server.wait, servers)
    return {"case": case, "off": off, "on": on}


def main() -> None:
    options = parser(__doc__, ["sglang"]).parse_args()
    models.write(options.folder, (x.model for x in SETUPS.values()))
    for case in SETUPS:  # This fills the caches.
        start(case, options)
    report([start(case, options) for case in SETUPS], options)


if __name__ == "__main__":
    main()
