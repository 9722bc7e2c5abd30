"""Showing one answer as it streams, for `generate` and `chat`."""

import dataclasses
import json
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from specdec.cli.terminal import inert, note, write
from specdec.options import Prompt
from specdec.results import Chunk, Result

if TYPE_CHECKING:
    from specdec.engine import Engine
    from specdec.tokenizer import Tokenizer

STYLES: dict[str, dict[str, Any]] = {
    "draft": {"fg": "green"},
    "head": {"fg": "green"},
    "lookup": {"fg": "cyan"},
    "prediction": {"fg": "bright_green"},
    "grammar": {"fg": "magenta"},
    "corrected": {"fg": "yellow"},
    "bonus": {"fg": "blue"},
    "target": {},
    "rejected": {"fg": "red", "strikethrough": True},
}


def stream_answer(engine: "Engine", prompt: Prompt, request: dict[str, Any], trace: bool) -> Result:
    reasoning = False
    with engine.stream(prompt, **request) as stream:
        if trace and _in_colour():
            click.echo(" ".join(click.style(name, **style) for name, style in STYLES.items()), err=True)
        for chunk in stream:
            if trace:
                click.echo(traced(chunk, engine.tokenizer, _in_colour()), nl=False)
            else:
                reasoning = _show(chunk, reasoning)
        result = stream.result
    if reasoning:
        note("")
    calls = [] if trace else [json.dumps(dataclasses.asdict(call)) for call in result.tool_calls]
    write("\n" if result.content and calls else "")
    write("\n".join(calls) + "\n")
    if result.broken_call:
        note("The model's last tool call is malformed or cut short, so it is shown as text.")
    return result


def _show(chunk: Chunk, in_reasoning: bool) -> bool:
    """Reasoning goes to stderr, so that a pipe gets the answer alone. Returns whether it is under way."""
    if chunk.reasoning:
        click.secho(inert(chunk.reasoning), dim=not os.environ.get("NO_COLOR") or None, nl=False, err=True)
    in_reasoning |= bool(chunk.reasoning)
    if in_reasoning and chunk.content:
        note("")
    write(chunk.content)
    return in_reasoning and not chunk.content


def traced(chunk: Chunk, tokenizer: "Tokenizer", colour: bool) -> str:
    """A round's tokens by origin, with the rejected draft tokens before the token that replaced them."""
    parts = list(zip(chunk.origins, chunk.pieces, strict=True)) or [("target", chunk.text)]
    if chunk.rejected:
        rejected = b"".join(map(tokenizer.token_bytes, chunk.rejected)).decode(errors="replace")
        parts.insert(-1, ("rejected", rejected.replace("\n", "\\n")))
    return "".join(
        click.style(inert(text), **STYLES.get(origin, {})) if colour else f"[{origin}|{inert(text)}]"
        for origin, text in parts
        if text
    )


def note_stats(result: Result) -> None:
    stats = result.stats
    parts = [f"{len(result.token_ids)} tokens", f"{stats.tokens_per_second:.1f} tokens/s"]
    if stats.drafted:
        parts.append(f"{len(result.token_ids) / stats.rounds:.2f} tokens a round")
        parts.append(f"{stats.accepted} of {stats.drafted} draft tokens accepted")
    parts.append(f"first token in {stats.time_to_first_token:.2f} s")
    if stats.image_seconds:
        parts[-1] += f" ({stats.image_seconds:.2f} s for images)"
    if stats.cached_tokens:
        parts.append(f"{stats.cached_tokens} of {stats.prompt_tokens} prompt tokens cached")
    note(f"[{', '.join(parts)}; {result.finish_reason}]")


def _in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
