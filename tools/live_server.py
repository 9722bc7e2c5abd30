"""A real server process on a free loopback port, and a light client for it. Tools and tests share them."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 600.0
"""Seconds before a wait counts as a hang."""
JSON_HEADERS = {"Content-Type": "application/json"}


@dataclass
class LiveServer:
    process: subprocess.Popen[bytes]
    log_file: Path
    port: int = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return self.log_file.read_text(encoding="utf-8", errors="replace")

    def send(self, path: str, body: Any = None) -> "contextlib.closing[http.client.HTTPConnection]":
        """POST `body`, or GET without one. Closing the connection hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if data is None else "POST", path, data, JSON_HEADERS)
        return contextlib.closing(connection)

    def ask(self, path: str, body: Any = None) -> tuple[int, Any]:
        with self.send(path, body) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of `name` that have these labels."""
        with self.send("/metrics") as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_until(self, condition: Callable[[], object], patience: float = PATIENCE) -> None:
        deadline = time.monotonic() + patience
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server has ended or hangs. Its log ends:\n{self.log[-2000:]}")
            time.sleep(0.02)


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The objects of a stream of server-sent events."""
    if response.status != 200:
        raise RuntimeError(f"Status {response.status}: {response.read()[:500]!r}")
    for line in response:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RuntimeError(f"The stream failed: {event['error']}")
            yield event


@contextlib.contextmanager
def started(command: Sequence[object]) -> Iterator[LiveServer]:
    environment = {name: value for name, value in os.environ.items() if name != "SPECDEC_API_KEY"}
    with tempfile.TemporaryDirectory() as folder, (log_file := Path(folder, "log")).open("wb") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        try:
            yield LiveServer(process, log_file)
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def specdec_server(
    bundle: Path, *flags: object, python: Path | str = sys.executable, prelude: str = ""
) -> Iterator[LiveServer]:
    """`prelude` is Python code that the server's process runs first."""
    program = f"{prelude}\nfrom specdec.cli.main import main; main()"
    with started([python, "-c", program, "serve", bundle, "--port", 0, *flags]) as server:
        address = re.compile(r"^Serving .* at http://127\.0\.0\.1:(\d+)\n", re.MULTILINE)
        server.wait_until(lambda: address.search(server.log))
        server.port = int(address.findall(server.log)[0])
        yield server


@contextlib.contextmanager
def llama_server(*command: object) -> Iterator[LiveServer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def healthy() -> bool:
        with contextlib.suppress(ConnectionError):
            return server.ask("/health")[0] == 200
        return False

    with started([*command, "--host", "127.0.0.1", "--port", port]) as server:
        server.port = port
        server.wait_until(healthy)
        yield server
