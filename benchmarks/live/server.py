"""A server of an installed engine on this machine."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import random
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.live.engines import ENGINES

#: The variables of each way to start a server.
SIDES = {
    "off": {"JAXGDN_PLUGIN": "0"},
    "on": {"JAXGDN_PLUGIN": "1", "JAXGDN_STATES": ""},
    "int8": {"JAXGDN_PLUGIN": "1", "JAXGDN_STATES": "int8"},
}
MTP = "--speculative-algorithm NEXTN --speculative-num-steps 3"
CHAINS = f"{MTP} --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
TREES = f"{MTP} --speculative-eagle-topk 2 --speculative-num-draft-tokens 8"


class Setup(NamedTuple):
    #: One of `models.MODELS`.
    model: str
    side: str
    flags: str
    environment: tuple[tuple[str, str], ...] = ()


def parser(description: str, engines: Iterable[str]) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--engine", choices=list(engines), default="sglang")
    folder = Path(tempfile.gettempdir(), "jaxgdn-live")
    result.add_argument("--folder", type=Path, default=folder, help="for the models and the logs")
    result.add_argument("--flags", default="", help="more flags for every server")
    result.add_argument("--patience", type=float, default=900, help="seconds for any one wait")
    return result


def report(rows: list[dict[str, Any]], options: argparse.Namespace) -> None:
    header = {"device": torch.cuda.get_device_name(), "flags": options.flags}
    header[options.engine] = importlib.metadata.version(options.engine)
    print(json.dumps(header | {"rows": rows}, indent=1))


def tokens(seed: object, count: int) -> list[int]:
    """Of a prompt. The first few ids are special, and every model has these."""
    return random.Random(str(seed)).choices(range(16, 4096), k=count)


class Server:
    def __init__(self, name: str, setup: Setup, options: argparse.Namespace, *ports: int) -> None:
        self.name, self.setup, self._patience = name, setup, options.patience
        self._address, self._log = f"http://127.0.0.1:{ports[0]}", options.folder / f"{name}.log"
        self._key = secrets.token_hex()  # SGLang's profiler starts for an administrator only.
        self.engine = ENGINES[options.engine](self.post)
        command = self.engine.command(options.folder / setup.model, self._key, *ports)
        flags = f"--host 127.0.0.1 {setup.flags} {options.flags}"
        environment = os.environ | SIDES[setup.side] | dict(setup.environment)
        self._started = time.monotonic()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *command, *shlex.split(flags)],
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def lines(self, phrase: str) -> list[str]:
        return [x for x in self._log.read_text(errors="replace").splitlines() if phrase in x]

    def wait(self) -> float:
        """Returns the seconds that it took to start."""
        while not self.lines(self.engine.READY):
            if self._process.poll() is not None or self._age > self._patience:
                raise RuntimeError(f"the server did not start: see {self._log}")
            time.sleep(0.2)
        if self.setup.side != "off" and not self.lines("jaxgdn INFO: took over"):
            raise RuntimeError(f"the plug-in took nothing over: see {self._log}")
        return round(self._age, 1)

    def post(self, path: str, **body: Any) -> bytes:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        request = urllib.request.Request(self._address + path, json.dumps(body).encode(), headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=self._patience) as reply:
            return reply.read()

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @property
    def _age(self) -> float:
        return time.monotonic() - self._started


@contextlib.contextmanager
def serving(setups: dict[str, Setup], options: argparse.Namespace) -> Iterator[list[Server]]:
    """They start side by side."""
    ports, servers = iter(_free_ports(2 * len(setups))), []
    try:
        for name, setup in setups.items():
            servers.append(Server(name, setup, options, next(ports), next(ports)))
        yield servers
    finally:
        for server in servers:
            server.stop()


def _free_ports(count: int) -> Iterable[int]:
    """Below the range from which the system hands them to connections, and to the servers."""
    found: list[int] = []
    for port in random.sample(range(20000, 30000), 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            found.append(port)
        if len(found) == count:
            break
    return found
