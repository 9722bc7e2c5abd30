"""`specdec generate --input`: a file of requests in, a line of JSON out for each, in order."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.cli.records import to_json, to_record
from specdec.cli.terminal import note, write
from specdec.errors import InvalidRequest, SpecdecError
from specdec.options import Prompt, RequestOptions

if TYPE_CHECKING:
    from specdec.engine import Engine

Line = tuple[int, Any]
"""A line's number, and its JSON or the reason that it has none."""


def read_lines(path: Path) -> list[Line]:
    from specdec.text.files import read_jsonl

    if not (lines := list(read_jsonl(path))):
        raise InvalidRequest(
            f'{str(path)!r} is empty. Write one request a line, such as {{"prompt": "Hello"}}.'
        )
    return lines


def answer_lines(
    engine: "Engine", lines: list[Line], defaults: dict[str, Any], wrap: Callable[[str], Prompt]
) -> int:
    """Print each line's result or error as soon as all before it are done. Returns how many failed."""
    from tqdm import tqdm

    def answer(line: Line) -> dict[str, Any]:
        number, entry = line
        record = {"line": number} | ({"id": entry["id"]} if isinstance(entry, dict) and "id" in entry else {})
        try:
            prompt, options = _parse(entry, wrap)
            return record | to_record(engine.generate(prompt, **defaults | options))
        except SpecdecError as error:
            return record | {"error": str(error)}

    failed = 0
    # One caller for each slot keeps the batch full, and no timeout runs down in the queue.
    callers = ThreadPoolExecutor(engine.max_sequences)
    try:
        for record in tqdm(callers.map(answer, lines), total=len(lines), unit="line", disable=None):
            with tqdm.external_write_mode(sys.stderr):
                write(to_json(record) + "\n")
                if "error" in record:
                    failed += 1
                    note(f"Line {record['line']}: {record['error']}")
    finally:
        callers.shutdown(wait=False, cancel_futures=True)  # closing the engine ends those that run
    return failed


def _parse(entry: Any, wrap: Callable[[str], Prompt]) -> tuple[Prompt, dict[str, Any]]:
    if isinstance(entry, InvalidRequest):
        raise entry
    if not isinstance(entry, dict) or ("prompt" in entry) == ("messages" in entry):
        raise InvalidRequest('A line must be an object with either "prompt" or "messages".')
    options = {name: value for name, value in entry.items() if name not in ("id", "prompt", "messages")}
    if unknown := sorted(options.keys() - RequestOptions.__annotations__.keys()):
        raise InvalidRequest(f'There is no option {unknown[0]!r:.60}. Keep data of your own under "id".')
    if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are strings
        options["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 12 else k: v for k, v in bias.items()}
    if "messages" in entry and not isinstance(entry["messages"], list):
        raise InvalidRequest('"messages" must be a list of objects with a role and content.')
    prompt = entry["prompt"] if "prompt" in entry else entry["messages"]
    if prompt == "":
        raise InvalidRequest("The prompt is empty. Give it some text.")
    return wrap(prompt) if isinstance(prompt, str) else prompt, options
