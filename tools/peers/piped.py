"""A contender in another Python environment, behind a pipe: a line of JSON each way."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from specdec.bench.turns import Timing

from .workshop import HERE


@dataclass(frozen=True)
class Piped:
    name: str
    process: "subprocess.Popen[str]"

    def run(self, prompt: list[int], max_tokens: int) -> Timing:
        print(json.dumps({"prompt": prompt, "max_tokens": max_tokens}), file=self.process.stdin, flush=True)
        return Timing(**self.reply())

    def reply(self) -> Any:
        if not (self.process.stdout and (line := self.process.stdout.readline())):
            raise click.ClickException(f"{self.name} stopped. Its own message is above.")
        return json.loads(line)


@contextmanager
def piped(name: str, python: Path, script: str, *arguments: object) -> Iterator[Piped]:
    """Runs a script of this folder, which writes one line when it has loaded."""
    command = list(map(str, [python, "-P", HERE / script, *arguments]))
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        try:
            contender = Piped(name, process)
            contender.reply()
            yield contender
        finally:
            process.terminate()
