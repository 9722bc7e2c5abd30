"""Tool calls: finding them in a model's text, and the schema that forces one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from specdec.server.body import parse_json
from specdec.server.schema import Function

OPENERS = (
    "<tool_call>",  # Hermes, Qwen, SmolLM
    "<|tool_call|>",  # Granite, Phi-4
    "[TOOL_CALLS]",  # Mistral
    "<|python_tag|>",  # Llama 3
    "functools[",  # Phi-4-mini, FireFunction: the bracket opens a list
)
"""A marker that is a special token never reaches the text. Such calls, and forced ones, are bare JSON."""

_OPENER = re.compile("|".join(map(re.escape, OPENERS)))
_BETWEEN = re.compile(
    r"(?:[\s;,]|</?tool_call>|<\|/?tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>|functools(?=\[))*"
)
_BARE = re.compile(r"\s*(?:\[\s*)?\{")
_UNDECIDED = re.compile(r"\s*(?:\[\s*)?")


@dataclass(frozen=True)
class Toolbox:
    names: frozenset[str]
    parallel: bool = True


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object, as text."""


class CallFinder:
    """Splits streamed text into content and calls.

    Content passes at once. From the first sign of a call, text is held to the end, since only a whole call
    can be told from JSON that merely looks like one. What turns out to be no call is content after all.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._held = ""
        self._at_start = True
        self._in_call = False

    def push(self, text: str) -> str:
        """The content that may be shown now."""
        self._held += text
        if self._at_start and not self._in_call:
            if _UNDECIDED.fullmatch(self._held):
                return ""
            self._in_call = bool(_BARE.match(self._held))
        if self._in_call:
            return ""
        opener = _OPENER.search(self._held)
        self._in_call = opener is not None
        cut = opener.start() if opener else _partial_opener(self._held)
        cut = len(self._held[:cut].rstrip())  # space before a call belongs to the call
        content, self._held = self._held[:cut], self._held[cut:]
        self._at_start = self._at_start and not content
        return content

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the content, and the calls."""
        rest, content = self._held, ""
        calls: list[Call] = []
        while self._in_call:
            found, rest = self._leading_calls(rest)
            calls += found
            if (opener := _OPENER.search(rest, 1)) is None:
                break
            content, rest = content + rest[: opener.start()], rest[opener.start() :]
        return content + rest, calls if self._toolbox.parallel else calls[:1]

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        calls: list[Call] = []
        end = 0
        while True:
            start = _skip_markers(text, end)
            try:
                _, stop = json.JSONDecoder().raw_decode(text, start)
                value = parse_json(text[start:stop])
                found = [
                    self._call(item) for item in (value if isinstance(value, list) and value else [value])
                ]
            except (ValueError, RecursionError):
                return calls, text[start:] if calls else text
            calls, end = calls + found, stop

    def _call(self, value: Any) -> Call:
        if isinstance(value, dict) and isinstance(name := value.get("name"), str):
            arguments = value.get("arguments", value.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = parse_json(arguments)
            if name in self._toolbox.names and isinstance(arguments, dict):
                return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        raise ValueError("not a call of a tool on offer")


def _skip_markers(text: str, position: int) -> int:
    match = _BETWEEN.match(text, position)
    return match.end() if match else position


def _partial_opener(text: str) -> int:
    """Where the longest ending of `text` starts that more text could turn into an opener."""
    starts = range(max(0, len(text) - max(map(len, OPENERS))), len(text))
    return next((i for i in starts if any(opener.startswith(text[i:]) for opener in OPENERS)), len(text))


def call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """A JSON schema for one call of any of `functions`."""
    definitions, calls = {}, []
    for i, function in enumerate(functions):
        root = f"#/$defs/tool{i}"
        parameters = function.parameters or {"properties": {}, "additionalProperties": False}
        definitions[f"tool{i}"] = {"type": "object"} | _move_references(parameters, root)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": function.name}, "arguments": {"$ref": root}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    return {"$defs": definitions, "anyOf": calls}


def _move_references(node: Any, root: str) -> Any:
    """A tool's schema refers to its own root as "#", but now stands at `root`."""
    if isinstance(node, list):
        return [_move_references(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _move_references(value, root) for key, value in node.items()}
    if isinstance(target := node.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved
