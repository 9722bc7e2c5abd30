"""Finds tests that cannot fail: changes the core one operator at a time, and names each change that survives.

python -m tools.checks.mutate [MODULE ...] [--limit COUNT] [--seconds SECONDS]

By default it tries every change in every module. A change that survives may be harmless, so the exit
status is 0 unless the tests fail with no change at all.
"""

import ast
import copy
import importlib.abc
import importlib.util
import math
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import click
import hypothesis  # noqa: F401 (loaded once here, and not in every child)
import numpy  # noqa: F401
import pytest

ROOT = Path(__file__).parents[2]
_LOOP = [
    f"tests/core/test_{name}.py" for name in ("memory", "prefixes", "round", "scheduler", "stateful", "trees")
]
MODULES = {
    "sampling.acceptance": ["tests/sampling", "tests/core/test_exactness.py"],
    "core.accept": [*_LOOP, "tests/speculation/test_drafters.py"],
    "core.commit": _LOOP,
    "core.kv_cache_manager": _LOOP,
    "core.scheduler": _LOOP,
    "kv_cache.block_pool": _LOOP,
    "kv_cache.matching": [*_LOOP, "tests/core/test_anonymous.py", "tests/core/test_disk.py"],
    "kv_cache.prefix_cache": [*_LOOP, "tests/core/test_disk.py", "tests/core/test_recurrent.py"],
}
"""Each with the tests that should notice a change in it."""
PATIENCE = 3
"""A mutant counts as caught, since it hangs, if its tests take so many times as long as with no change."""

_SWAPS: dict[type, Any] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Div: ast.Mult,
    ast.And: ast.Or,
    ast.Or: ast.And,
}
_SWAPS |= {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq}
_OTHER_NAME = {"min": "max", "max": "min"}


def mutants(source: str) -> Iterator[tuple[str, ast.Module]]:
    original = ast.parse(source)
    for index, before in enumerate(ast.walk(original)):
        tree = copy.deepcopy(original)
        match node := list(ast.walk(tree))[index]:
            case ast.BinOp() | ast.BoolOp() | ast.AugAssign() if type(node.op) in _SWAPS:
                node.op = _SWAPS[type(node.op)]()
            case ast.Compare(ops=[operator, *_]) if type(operator) in _SWAPS:
                node.ops[0] = _SWAPS[type(operator)]()
            case ast.Call(func=ast.Name(id="min" | "max") as function):
                function.id = _OTHER_NAME[function.id]
            case _:
                continue
        yield f"line {node.lineno}: {ast.unparse(before)}  ->  {ast.unparse(node)}", tree


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves one module from a mutated tree, so that no file is touched."""

    def __init__(self, name: str, tree: ast.Module) -> None:
        self._name, self._tree = name, tree

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        return importlib.util.spec_from_loader(name, self) if name == self._name else None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._tree, self._name, "exec"), vars(module))


def _run_tests(name: str, tree: ast.Module, tests: tuple[str, ...]) -> None:
    sys.meta_path.insert(0, _Importer(f"specdec.{name}", tree))
    os.chdir(ROOT)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(pytest.main(["-x", "--tb=no", "-p", "no:cacheprovider", "-k", "not manuals", *tests]))


def survives(name: str, tree: ast.Module, tests: tuple[str, ...], timeout: float | None) -> bool:
    process = multiprocessing.get_context("fork").Process(target=_run_tests, args=(name, tree, tests))
    process.start()
    process.join(timeout)
    process.kill()
    return process.exitcode == 0


def time_unchanged(name: str, tests: tuple[str, ...]) -> float:
    """The seconds that the tests take. They must pass, or they would seem to catch every change."""
    start = time.monotonic()
    if not survives(name, ast.parse(source_of(name)), tests, timeout=None):
        raise click.ClickException(f"The tests of {name} fail without any change. Mend that first.")
    return time.monotonic() - start


def source_of(name: str) -> str:
    return (ROOT / "runtime/specdec" / f"{name.replace('.', '/')}.py").read_text(encoding="utf-8")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MODULES)))
@click.option("--limit", type=click.IntRange(1), help="Try only so many changes in each module.")
@click.option("--seconds", type=click.FloatRange(0), default=math.inf, help="Start no run after this time.")
@click.option("--seed", default=0, help="Of the order of the changes, which decides those that are tried.")
@click.option("--test", "chosen", multiple=True, help="A file of tests to run instead. Repeatable.")
def main(
    names: tuple[str, ...], limit: int | None, seconds: float, seed: int, chosen: tuple[str, ...]
) -> None:
    deadline = time.monotonic() + seconds
    usual_seconds: dict[tuple[str, ...], float] = {}
    for name in names or MODULES:
        tests = chosen or tuple(MODULES[name])
        if tests not in usual_seconds and time.monotonic() < deadline:
            usual_seconds[tests] = time_unchanged(name, tests)
        changes = list(mutants(source_of(name)))
        random.Random(seed).shuffle(changes)
        num_tried = 0
        for change, tree in changes[:limit]:
            if time.monotonic() >= deadline:
                break
            num_tried += 1
            if survives(name, tree, tests, PATIENCE * usual_seconds[tests]):
                print(f"{name}, {change}", flush=True)
        print(f"{name}: {num_tried} of {len(changes)} changes tried", flush=True)


if __name__ == "__main__":
    main()
