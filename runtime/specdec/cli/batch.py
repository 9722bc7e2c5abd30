"""`specdec generate --input`: a file of requests in, a line of JSON out for each, in order."""

import contextlib
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec import waiting
from specdec.chat import exact_json
from specdec.cli.answers_file import AnswersFile
from specdec.cli.common import Wrap
from specdec.cli.records import to_json, to_record
from specdec.cli.requests_file import Line, parse_line
from specdec.cli.terminal import note, write
from specdec.errors import InvalidRequest, SpecdecError
from specdec.options import Prompt, RequestOptions

if TYPE_CHECKING:
    from specdec.engine import Engine

READ_AHEAD = 64
"""Lines for each slot that may run or wait unprinted. They keep the batch full behind a long answer."""

Record = dict[str, Any]


def answer_lines(
    engine: "Engine",
    lines: Iterable[Line],
    defaults: dict[str, Any],
    wrap: Wrap,
    output: AnswersFile | None = None,
) -> None:
    """Write each line's result or error as soon as all before it are done. Raises at last if any failed."""
    from tqdm import tqdm

    def answer(line: Line) -> Record:
        number, text = line
        record: Record = {"line": number} | ({"request": output.digest(line)} if output else {})
        try:
            entry = parse_line(text)
            if "messages" in entry:  # a past call's arguments may hold numbers that no float does
                with contextlib.suppress(RecursionError):  # the engine refuses such a chat
                    entry["messages"] = exact_json.loads(text)["messages"]
            if "id" in entry:
                record["id"] = entry.pop("id")
            prompt, options = _request(entry, wrap)
            return record | to_record(engine.generate(prompt, **defaults | options))
        except SpecdecError as error:
            return record | {"error": str(error)}

    total, failed = (output.answered, output.failed) if output else (0, 0)
    # One caller for each slot keeps the batch full, and no timeout runs down in the queue.
    callers = ThreadPoolExecutor(engine.max_sequences)
    try:
        records = _map_lazily(callers, answer, lines, READ_AHEAD * engine.max_sequences)
        for record in tqdm(records, unit=" lines", initial=total, disable=None):
            total += 1
            with tqdm.external_write_mode(sys.stderr):
                if output:
                    output.append(record)
                else:
                    write(to_json(record) + "\n")
                if "error" in record:
                    failed += 1
                    note(f"Line {record['line']}: {record['error']}")
    finally:
        callers.shutdown(wait=False, cancel_futures=True)  # closing the engine ends those that run
    if failed:
        raise InvalidRequest(f"{failed} of {total} lines failed. Mend them and run those again.")


def _map_lazily(
    pool: ThreadPoolExecutor, answer: Callable[[Line], Record], lines: Iterable[Line], ahead: int
) -> Iterator[Record]:
    """Like `pool.map`, which would read all lines first.

    A thread of its own reads them, so that answers are printed while a pipe waits for its next line.
    """
    pending: queue.Queue[Future[Record] | Exception | None] = queue.Queue(ahead)

    def read() -> None:
        try:
            for line in lines:
                pending.put(pool.submit(answer, line))
            pending.put(None)
        except Exception as error:
            pending.put(error)

    threading.Thread(target=read, name="specdec-input", daemon=True).start()
    while (item := waiting.take(pending)) is not None:
        if isinstance(item, Exception):
            raise item
        yield waiting.result(item)


def _request(entry: dict[str, Any], wrap: Wrap) -> tuple[Prompt, dict[str, Any]]:
    # Tables write null for an empty cell, so null means the same as leaving the field out.
    options = {name: value for name, value in entry.items() if value is not None}
    prompt, messages = options.pop("prompt", None), options.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise InvalidRequest('A line must have either "prompt" or "messages".')
    images = options.pop("images", [])
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise InvalidRequest('"images" must be a list of files\' paths.')
    if images and (not isinstance(prompt, str) or "suffix" in options or options.get("token_healing")):
        raise InvalidRequest(
            '"images" go with a "prompt" that is a question. Messages hold theirs as data URLs.'
        )
    if unknown := sorted(options.keys() - RequestOptions.__annotations__.keys()):
        raise InvalidRequest(f'There is no option {unknown[0]!r:.60}. Keep data of your own under "id".')
    if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are strings
        options["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 12 else k: v for k, v in bias.items()}
    if messages is not None:
        # The engine checks the messages, but would take a string or numbers for another kind of prompt.
        if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
            raise InvalidRequest('"messages" must be a list of objects with a role and content.')
        return messages, options
    if "suffix" in options or options.get("token_healing"):  # these are for a file's text
        return prompt, options
    if prompt == "":
        raise InvalidRequest("The prompt is empty. Give it some text.")
    return wrap(prompt, list(map(Path, images))) if isinstance(prompt, str) else prompt, options
