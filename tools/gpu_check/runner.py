"""Runs the checks, each in a process of its own, and keeps the report."""

import dataclasses
import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from specdec.backend import PROVIDERS, default_threads, machine
from specdec.backend.library import ort
from specdec.backend.providers import nvidia

from . import plan
from .bench import Bench, Failure, Figures
from .bundles import write_model, write_tokenizer

LONGEST_CHECK = 150
"""Seconds, after which a check is stopped."""


class Report:
    """Written anew after every row, so that a run that is cut short keeps what it has."""

    def __init__(self, path: Path, bench: Bench) -> None:
        self._path, self._start = path, time.monotonic()
        self.checks: dict[str, Figures] = {}
        self._about = {
            "provider": bench.provider,
            "sizes": "small" if bench.small else "8B and 1B",
            "gpu": dataclasses.asdict(nvidia.gpus()[0]) if bench.provider == "cuda" else None,
            "processor": machine.processor()["name"],
            "threads": default_threads(),
            "onnxruntime": ort().__version__,
        }
        self._write()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def add(self, name: str, row: Figures) -> None:
        self.checks[name] = row
        self._write()
        print(f"{self.seconds:4.0f} s  {row['status']:8} {name}  {row.get('reason', '')}"[:300], flush=True)

    def _write(self) -> None:
        whole = self._about | {"seconds": round(self.seconds), "checks": self.checks}
        partial = self._path.with_name(f"{self._path.name}.part")
        partial.write_text(json.dumps(whole, indent=1) + "\n", encoding="utf-8")
        partial.replace(self._path)


def in_a_process(seconds: float, function: Callable[..., Figures | None], *arguments: Any) -> Figures:
    """The row for `function(*arguments)`, whether it returns, raises, crashes or hangs."""
    if seconds <= 0:
        return {"status": "not run", "reason": "the time was up"}
    start, context = time.monotonic(), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send_row, args=(theirs, function, *arguments))
    process.start()
    theirs.close()
    try:
        row = (
            ours.recv()
            if ours.poll(seconds)
            else {"status": "failed", "reason": f"no end in {seconds:.0f} s"}
        )
    except EOFError:
        process.join()
        row = {"status": "crashed", "reason": f"its process ended with code {process.exitcode}"}
    process.kill()
    process.join()
    return dict(row, seconds=round(time.monotonic() - start, 1))


def _send_row(pipe: Connection, function: Callable[..., Figures | None], *arguments: Any) -> None:
    try:
        pipe.send({"status": "ok", "figures": function(*arguments)})
    except Failure as failure:
        pipe.send({"status": "failed", "reason": str(failure), "figures": failure.figures})
    except Exception as error:
        pipe.send({"status": "failed", "reason": repr(error), "traceback": traceback.format_exc()[-2000:]})


def _write_models(bench: Bench, models: list[Any]) -> None:
    for model in models:
        write_model(bench.work, model)


def _run_check(bench: Bench, check: plan.Check) -> Figures:
    os.environ.update(check.environment)
    provider = PROVIDERS[bench.provider]
    config = {**provider.tuning, **check.tuning}
    PROVIDERS[bench.provider] = dataclasses.replace(provider, tuning=config)
    return check.run(bench, check.models)


def run(bench: Bench, checks: list[plan.Check], report: Report, limit: float) -> None:
    def timed(function: Callable[..., Figures | None], argument: object) -> Figures:
        return in_a_process(min(LONGEST_CHECK, limit - report.seconds), function, bench, argument)

    def after_its_models(check: plan.Check) -> Figures:
        for model in check.models + check.references:
            if (written := writing[model].result())["status"] != "ok":
                return written | {"reason": f"{model[0]} was not written: {written['reason']}"}
        return timed(_run_check, check)

    write_tokenizer(bench.work, 1024 if bench.small else 128_256)
    # The large models take longest, so they start first, each in a process. A family's tiny ones share one.
    groups: dict[object, list[Any]] = {}
    for check in sorted(checks, key=lambda check: not check.alone):
        for model in check.models + check.references:
            group = groups.setdefault(model if check.alone and not bench.small else model[0], [])
            group += [model] * (model not in group)
    with ThreadPoolExecutor(max(1, default_threads())) as pool:
        futures = [(group, pool.submit(timed, _write_models, group)) for group in groups.values()]
        writing = {model: future for group, future in futures for model in group}
        beside = {pool.submit(after_its_models, check): check for check in checks if not check.alone}
        for future in as_completed(beside):
            report.add(beside[future].name, future.result())
    for check in checks:
        if check.alone:
            report.add(check.name, after_its_models(check))
