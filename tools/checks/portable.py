"""Prepares tests/portable for a system with no PyTorch: bundles, and this machine's tokens from them.

python -m tools.checks.portable prepare FOLDER
SPECDEC_TEST_PORTABLE=FOLDER pytest tests/portable    # on the other system
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import click

from specdec import Engine

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_FILE = "tokens.json"

_CHAT = [{"role": "user", "content": "Name a river, and say where it ends."}]
_SCHEMA = {"type": "object", "properties": {"salty": {"type": "boolean"}}, "required": ["salty"]}
_REQUESTS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 1.0, "seed": 5},
    "regex": {"temperature": 0, "regex": "[A-Z][a-z]{2,8} ends in the (sea|lake)"},
    "schema": {"temperature": 0, "json_schema": _SCHEMA | {"additionalProperties": False}},
}


def tokens(bundle: Path, **options: Any) -> dict[str, list[int]]:
    with Engine.load(bundle, max_context=256) as engine:
        return {
            name: engine.generate(_CHAT, max_tokens=16, **request, **options).token_ids
            for name, request in _REQUESTS.items()
        }


def record(folder: Path, bundles: dict[str, Path]) -> None:
    """Without speculation, which the test then has on."""
    found = {name: tokens(bundle, speculate="off") for name, bundle in bundles.items()}
    (folder / TOKENS_FILE).write_text(json.dumps(found), encoding="utf-8")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command(help="Export the tests' two tiny bundles and a real one into a new FOLDER.")
@click.argument("folder", type=click.Path(path_type=Path))
def prepare(folder: Path) -> None:
    from specdec_export import export_bundle

    sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
    tiny = importlib.import_module("tiny")
    bundles = {name: tiny.bundle(folder / name, precision=name) for name in ("fp32", "int8")}
    bundles["real"] = folder / "real" / "bundle"
    export_bundle(REAL_MODEL, bundles["real"], providers="cpu", precision="int8")
    record(folder, bundles)


if __name__ == "__main__":
    main()
