"""llama.cpp's server as a contender. The times are its own, so HTTP costs it nothing."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import click

from specdec.bench.turns import Timing

from .workshop import Workshop

_LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"
_DRAFT = "--spec-draft-n-max 4 --spec-draft-p-min 0.6"
SETTINGS = {
    "plain": "",
    "lookup": f"--spec-type ngram-simple {_LOOKUP}",
    "draft": "--spec-type draft-simple --spec-draft-n-max 3",
    "draft-confident": f"--spec-type draft-simple {_DRAFT}",
    "both": f"--spec-type draft-simple,ngram-simple {_DRAFT} {_LOOKUP}",
}
LOAD_SECONDS = 300


@dataclass(frozen=True)
class Llama:
    port: int

    def run(self, prompt: list[int], max_tokens: int) -> Timing:
        body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "top_k": 1}
        reply = self.ask("completion", body | {"cache_prompt": False, "return_tokens": True})
        timings = reply["timings"]
        return Timing(
            reply["tokens"],
            time_to_first_token=timings["prompt_ms"] / 1000,
            decode_seconds=timings["predicted_ms"] / 1000,
            drafted=timings.get("draft_n", 0),
            accepted=timings.get("draft_n_accepted", 0),
        )

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request
        ) as response:  # it is local
            return json.load(response)


@contextmanager
def start(shop: Workshop, precision: str, setting: str, threads: int, context: int) -> Iterator[Llama]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        contender = Llama(probe.getsockname()[1])
    command = [str(shop.llama_bin / "llama-server"), "-m", str(shop.need(shop.gguf("target", precision)))]
    command += (
        f"--host 127.0.0.1 --port {contender.port} -t {threads} -c {context} -np 1 --cache-ram 0".split()
    )
    command += SETTINGS[setting].split()
    if "draft-simple" in SETTINGS[setting]:
        command += ["-md", str(shop.need(shop.gguf("draft", precision)))]
    log = shop.folder / f"llama-{precision}-{setting}.log"
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + LOAD_SECONDS
            while not _ready(contender):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise click.ClickException(f"llama-server did not start. See {log}.")
                time.sleep(0.2)
            yield contender
        finally:
            process.terminate()


def _ready(contender: Llama) -> bool:
    try:
        contender.ask("health")
    except OSError:  # not listening yet, or 503 while it loads
        return False
    return True
