"""Adds to a request's events what their text holds: content, reasoning and tool calls."""

from collections.abc import Callable
from dataclasses import replace

from specdec.chat.parsers.parser import Parser
from specdec.chat.parsers.reply import Found
from specdec.core.sequence import Event
from specdec.results import Chunk, Result, TextDelta
from specdec.tokenizer import TextStream


def with_parts(
    parser: Parser | None, text: TextStream, listener: Callable[[Event], None], event: Event
) -> None:
    """Pass an event on, taken apart. With no parser, all of its text is content."""
    if isinstance(event, Chunk) and parser:
        event = _holding(event, parser.reply.take())
    elif isinstance(event, Chunk):
        event = _holding(event, Found([TextDelta("content", event.text)] if event.text else []))
    elif isinstance(event, Result):
        stop_string = text.stop_string if event.finish_reason == "stop" else None
        event = replace(event, content=event.text, stop_string=stop_string)
        if parser:
            parser.finish()
            if (rest := parser.reply.take()).parts:
                listener(_holding(Chunk("", []), rest))
            content, reasoning, calls = parser.reply.whole()
            event = replace(
                event,
                content=content,
                reasoning=reasoning,
                reasoning_tokens=parser.reply.reasoning_tokens,
                tool_calls=calls,
                broken_call=parser.reply.broken_call(),
            )
    listener(event)


def _holding(chunk: Chunk, found: Found) -> Chunk:
    return replace(
        chunk,
        content=found.text("content"),
        reasoning=found.text("reasoning"),
        tool_calls=found.tool_calls,
        parts=found.parts,
    )
