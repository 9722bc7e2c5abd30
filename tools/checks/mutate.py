"""Finds tests that cannot fail: changes the core one operator at a time, and names each change that survives.

python -m tools.checks.mutate [MODULE ...] [--limit COUNT] [--seconds SECONDS]

By default it tries every change in every module. A change that survives may be harmless, so the exit
status is 0 unless the tests fail with no change at all.
"""

import ast
import importlib.abc
import importlib.util
import math
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from itertools import chain, islice, zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import click
import hypothesis  # noqa: F401 (loaded once here, and not in every child)
import numpy  # noqa: F401
import pytest

ROOT = Path(__file__).parents[2]
_LOOP = [
    f"tests/core/test_{name}.py" for name in ("memory", "prefixes", "round", "scheduler", "stateful", "trees")
]
_ROUND = [*_LOOP, "tests/core/test_evaluation.py", "tests/speculation/test_drafters.py"]
_CACHE = [*_LOOP, *(f"tests/core/test_{name}.py" for name in ("anonymous", "disk", "recurrent"))]
MODULES = {
    "sampling.acceptance": ["tests/sampling", "tests/core/test_exactness.py"],
    "core.accept": _ROUND,
    "core.commit": _ROUND,
    "core.kv_cache_manager": _LOOP,
    "core.scheduler": _LOOP,
    "kv_cache.block_pool": _LOOP,
    "kv_cache.matching": _CACHE,
    "kv_cache.prefix_cache": _CACHE,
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


class Mutant(NamedTuple):
    module: str
    node_index: int
    """Of the node to change, in the order of `ast.walk`."""

    def build(self) -> tuple[str, ast.Module]:
        """The change in words, and the changed module."""
        tree = parse(self.module)
        node: Any = list(ast.walk(tree))[self.node_index]
        before = ast.unparse(node)
        _change(node)
        return f"{self.module}, line {node.lineno}: {before}  ->  {ast.unparse(node)}", tree


def _change(node: ast.AST) -> bool:
    """Swaps the node's operator, if it has one that can be swapped."""
    match node:
        case ast.BinOp() | ast.BoolOp() | ast.AugAssign() if type(node.op) in _SWAPS:
            node.op = _SWAPS[type(node.op)]()
        case ast.Compare(ops=[operator, *_]) if type(operator) in _SWAPS:
            node.ops[0] = _SWAPS[type(operator)]()
        case ast.Call(func=ast.Name(id="min" | "max") as function):
            function.id = _OTHER_NAME[function.id]
        case _:
            return False
    return True


def shuffled_mutants(module: str, seed: int) -> list[Mutant]:
    found = [Mutant(module, index) for index, node in enumerate(ast.walk(parse(module))) if _change(node)]
    random.Random(seed).shuffle(found)
    return found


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
    if not survives(name, parse(name), tests, timeout=None):
        raise click.ClickException(f"The tests of {name} fail without any change. Mend that first.")
    return time.monotonic() - start


def parse(name: str) -> ast.Module:
    return ast.parse((ROOT / "runtime/specdec" / f"{name.replace('.', '/')}.py").read_bytes())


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
    mutants = {name: shuffled_mutants(name, seed) for name in names or MODULES}
    num_tried = Counter[str]()
    # The modules take turns, so that a short run samples them all.
    for mutant in filter(None, chain.from_iterable(islice(zip_longest(*mutants.values()), limit))):
        if time.monotonic() >= deadline:
            break
        tests = chosen or tuple(MODULES[mutant.module])
        if tests not in usual_seconds:
            usual_seconds[tests] = time_unchanged(mutant.module, tests)
        num_tried[mutant.module] += 1
        change, tree = mutant.build()
        if survives(mutant.module, tree, tests, PATIENCE * usual_seconds[tests]):
            print(change, flush=True)
    for name, found in mutants.items():
        print(f"{name}: {num_tried[name]} of {len(found)} changes tried")


if __name__ == "__main__":
    main()
