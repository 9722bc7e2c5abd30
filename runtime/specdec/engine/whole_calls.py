"""Holds a tool call back until the model has finished it.

No protocol can withdraw a call that has begun. Clients do not look at how it ended, and some complete its
JSON, so they would run a broken call with shortened arguments.
"""

from dataclasses import replace

from specdec.results import Chunk, TextDelta, ToolCallDelta


class WholeCalls:
    """For the chunks of one choice."""

    def __init__(self) -> None:
        self._held: list[ToolCallDelta] = []
        """The pieces of a call that is still being written."""

    def filter(self, chunk: Chunk) -> Chunk:
        """Return the chunk with each finished call in one piece. A broken call is left to its text."""
        if not chunk.tool_calls:
            return chunk
        parts: list[TextDelta | ToolCallDelta] = []
        for part in chunk.parts:
            if isinstance(part, TextDelta):
                parts.append(part)
                continue
            self._held.append(part)
            if part.status == "finished":
                arguments = "".join(piece.arguments for piece in self._held)
                parts.append(replace(self._held[0], arguments=arguments, status="finished"))
            if part.status != "open":
                self._held = []
        calls = [part for part in parts if isinstance(part, ToolCallDelta)]
        return replace(chunk, parts=parts, tool_calls=calls)
