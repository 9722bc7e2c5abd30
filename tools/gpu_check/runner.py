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

from specdec.backend import default_threads, machine
from specdec.backend.library import ort
from specdec.backend.providers import nvidia

from . import plan
from .bench import Bench, Failure, Figures, Missing
from .blueprints import families
from .bundles import write_model, write_tokenizer
from .internals import tune

_LONGEST_WRITE = 300
"""Seconds, after which the writing of a model is stopped."""


class Report:
    """Written anew after every row, so that a run that is cut short keeps what it has."""

    def __init__(self, path: Path, bench: Bench, kit: Figures | None) -> None:
        self._path, self._start = path, time.monotonic()
        self.checks: dict[str, Figures] = {}
        self._about = {
            "provider": bench.provider,
            "sizes": "small" if bench.small else "8B and 1B",
            "gpu": dataclasses.asdict(nvidia.gpus()[0]) if bench.provider == "cuda" else None,
            "processor": machine.processor()["name"],
            "threads": default_threads(),
            "onnxruntime": ort().__version__,
            "kit": kit,
        }
        self._write()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def add(self, name: str, row: Figures) -> None:
        self.checks[name] = row
        self._write()
        print(f"{self.seconds:4.0f} s  {row['status']:8} {name}  {row.get('reason', '')}"[:300], flush=True)
        figures = row.get("figures") or {}
        for answer in figures.get("answers", ()):
            print(f"{'':17}{answer!r:.120}")
        for goal in figures.get("goals", ()):
            verdict = {True: "met", False: "MISSED", None: "not judged at this size"}[goal["met"]]
            print(f"{'':17}{goal['measure']}: {goal['measured']}, for a goal of {goal['goal']}: {verdict}")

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
        status = "missing" if isinstance(failure, Missing) else "failed"
        pipe.send({"status": status, "reason": str(failure), "figures": failure.figures})
    except Exception as error:
        pipe.send({"status": "failed", "reason": repr(error), "traceback": traceback.format_exc()[-2000:]})


def _write_models(bench: Bench, models: list[Any]) -> None:
    for model in models:
        write_model(bench.work, model)


def _run_check(bench: Bench, check: plan.Check) -> Figures:
    os.environ.update(check.environment)
    tune(bench.provider, check.tuning)
    if bench.on_gpu:
        nvidia.why_cuda_is_unavailable()  # This also loads CUDA's libraries, where they come from wheels.
    return check.run(bench, check.models)


def run(bench: Bench, checks: list[plan.Check], report: Report, limit: float) -> None:
    """`limit` is in seconds. The checks that it leaves no time for get a row that says so."""

    def timed(seconds: float, function: Callable[..., Figures | None], argument: object) -> Figures:
        return in_a_process(min(seconds, limit - report.seconds), function, bench, argument)

    def rows_of(check: plan.Check) -> dict[str, Figures]:
        for model in check.models + check.references:
            if (written := writing[model].result())["status"] != "ok":
                reason = f"{model[0]} was not written: {written['reason']}"
                return {check.name: written | {"reason": reason}}
        rows = {check.name: timed(check.seconds, _run_check, check)}
        if rows[check.name]["status"] == "failed":
            rows |= {other.name: timed(other.seconds, _run_check, other) for other in check.variations}
        return rows

    def add(rows: dict[str, Figures]) -> None:
        for name, row in rows.items():
            report.add(name, row)

    for check in checks:
        if check.missing:
            report.add(check.name, {"status": "missing", "reason": check.missing})
        elif not check.models:
            add(rows_of(check))
    checks = [check for check in checks if check.name not in report.checks]

    write_tokenizer(bench.work, 1024 if bench.small else 128_256)
    # The large models take longest, so they start first, each in a process. A family's tiny ones share one.
    groups: dict[object, list[Any]] = {}
    for check in sorted(checks, key=lambda check: not check.alone):
        for model in check.models + check.references:
            is_large = model[0] not in families() and not bench.small
            group = groups.setdefault(model if is_large else model[0], [])
            group += [model] * (model not in group)
    with ThreadPoolExecutor(max(1, default_threads())) as pool:
        futures = [
            (each, pool.submit(timed, _LONGEST_WRITE, _write_models, each)) for each in groups.values()
        ]
        writing = {model: future for group, future in futures for model in group}
        for future in as_completed([pool.submit(rows_of, check) for check in checks if not check.alone]):
            add(future.result())
    for check in checks:
        if check.alone:
            add(rows_of(check))
