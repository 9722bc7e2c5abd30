"""`specdec generate`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import click

from specdec.cli.answer import note_stats, stream_answer
from specdec.cli.answers_file import AnswersFile
from specdec.cli.batch import answer_lines
from specdec.cli.common import (
    check_request,
    engine_options,
    find_bundle,
    image_option,
    load_engine,
    request_options,
    wrap_prompt,
)
from specdec.cli.flags import REQUEST_FLAGS
from specdec.cli.records import to_json, to_record
from specdec.cli.requests_file import read_lines
from specdec.cli.terminal import note, write
from specdec.errors import InvalidRequest
from specdec.options import Prompt
from specdec.results import Result

MAX_STDIN_BYTES = 32 << 20

_SHAPE_ANSWERS = ("chat_template", "tool_call_parser", "reasoning_parser")
"""The engine's other flags may change between the parts of a run, for instance to take less memory."""
_EXCLUSIVE = (
    ("--input", "PROMPT"),
    ("--input", "--trace"),
    ("--input", "--compare"),
    ("--input", "--image"),
    ("--json", "--trace"),
    ("--raw", "--image"),
    ("--raw", "--system"),
    ("--compare", "--speculate off"),
)


@click.command()
@click.argument("bundle")
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Complete the prompt as it is, with no chat template.")
@click.option("--system", help="A system message to put before the prompt.")
@image_option
@click.option("--trace", is_flag=True, help="Colour tokens by origin, and show rejected draft tokens.")
@click.option("--compare", is_flag=True, help="Then answer again without speculation, and show both speeds.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print the whole result, logprobs too, as a JSON object."
)
@REQUEST_FLAGS["logprobs"]
@REQUEST_FLAGS["prompt_logprobs"]
@click.option(
    "--input",
    "input_file",
    type=click.Path(path_type=Path),
    metavar="FILE.jsonl",
    help="Answer every line of a file, and print a line of JSON for each.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE.jsonl",
    help="With --input: append the answers to this file. The same command goes on where a run was cut.",
)
@request_options
@engine_options
def generate(
    bundle: str,
    prompt: str | None,
    raw: bool,
    system: str | None,
    images: tuple[Path, ...],
    trace: bool,
    compare: bool,
    as_json: bool,
    logprobs: int | None,
    prompt_logprobs: int | None,
    input_file: Path | None,
    output: Path | None,
    request: dict[str, Any],
    load: dict[str, Any],
) -> None:
    """Answer PROMPT, or the text on stdin. The answer goes to stdout, and statistics to stderr."""
    raw = raw or "suffix" in request or request.get("token_healing", False)  # these are for a file's text
    given = {
        "PROMPT": prompt is not None,
        "--input": input_file,
        "--image": images,
        "--trace": trace,
        "--compare": compare,
        "--json": as_json,
        "--raw": raw,
        "--system": system is not None,
        "--speculate off": request.get("speculate") == "off",
    }
    for one, other in _EXCLUSIVE:
        if given[one] and given[other]:
            raise click.UsageError(f"{one} and {other} do not go together.")
    for name, count in (("logprobs", logprobs), ("prompt_logprobs", prompt_logprobs)):
        if count is not None:
            if not (as_json or input_file):
                raise click.UsageError(f"--{name.replace('_', '-')} needs --json or --input to show them.")
            request[name] = count
    if output and not input_file:
        raise click.UsageError("--output needs --input. Redirect a single answer with >.")
    check_request(request)

    if input_file:
        lines = read_lines(input_file)
        with contextlib.ExitStack() as stack:
            answers = None
            if output:
                shaping = {name: load.get(name) for name in _SHAPE_ANSWERS}
                settings = [os.path.normpath(bundle), request, raw, system, shaping]
                answers = stack.enter_context(AnswersFile.open(output, settings))
                answers.skip_answered(lines)
                if answers.answered:
                    note(f"Going on after the {answers.answered} answers in {output}.")
            engine = stack.enter_context(load_engine(bundle, load))
            answer_lines(engine, lines, request, wrap_prompt(engine, raw, system), answers)
        return

    text = _read_stdin(raw) if prompt is None else prompt
    if not text and "suffix" not in request:
        raise InvalidRequest("The prompt is empty. Give it as an argument or on stdin.")
    bundle = find_bundle(bundle, load)  # once, so that --compare runs the same export
    with load_engine(bundle, load) as engine:
        wrapped = wrap_prompt(engine, raw, system)(text, images)
        if as_json:
            result = engine.generate(wrapped, **request)
            write(to_json(to_record(result)) + "\n")
        else:
            result = stream_answer(engine, wrapped, request, trace)
            note_stats(result)
    if compare:
        _compare(bundle, wrapped, request, load, result)


def _read_stdin(raw: bool) -> str:
    from specdec.files import decode_text

    if sys.stdin is None:  # closed by the caller
        return ""
    if sys.stdin.isatty():
        note("Type the prompt, and end it with Ctrl-D (Ctrl-Z on Windows).")
    data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(data) > MAX_STDIN_BYTES:
        raise InvalidRequest(f"The prompt on stdin is over {MAX_STDIN_BYTES >> 20} MB. Shorten it.")
    text = decode_text(data, "stdin")
    return text if raw else text.rstrip()  # `echo` and editors add newlines that nobody means


def _compare(
    bundle: str, prompt: Prompt, request: dict[str, Any], load: dict[str, Any], result: Result
) -> None:
    """The baseline is the fastest plain decoding, which pads nothing and so needs an engine of its own."""
    note("Answering again without speculation...")
    plain_request: dict[str, Any] = request | {
        "speculate": "off",
        "draft_tokens": None,
        "max_tokens": len(result.token_ids) or 1,
        "min_tokens": min(request.get("min_tokens", 0), len(result.token_ids)),
    }
    with load_engine(bundle, load | {"reproducible": False}) as engine:
        plain = engine.generate(prompt, **plain_request).stats.tokens_per_second
    speculative = result.stats.tokens_per_second
    if not (plain and speculative):
        note("The answer is too short to time. Ask for a longer one.")
        return
    note(f"without speculation {plain:7.1f} tokens/s")
    note(f"with speculation    {speculative:7.1f} tokens/s  {speculative / plain:.2f}x")
