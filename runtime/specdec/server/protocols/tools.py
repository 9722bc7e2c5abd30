"""Tools and past calls, from any protocol's shape into the library's."""

from collections.abc import Sequence
from typing import Any

from specdec.options import RequestOptions
from specdec.server.errors import invalid
from specdec.server.protocols.fields import Json

_MODES = ("auto", "none", "required")


def describe(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def offer(tools: list[Json], mode: str, parallel: bool, only: Sequence[str] | None = None) -> RequestOptions:
    """`mode` is "auto", "none" or "required". `only` names the tools that may be called."""
    by_name = {tool["function"]["name"]: tool for tool in tools}
    if len(by_name) < len(tools):
        raise invalid("tools", "Two tools have the same name. Give each its own.")
    if only is not None:
        tools = [tool for name, tool in by_name.items() if name in only]
    if (mode == "required" and not tools) or not by_name.keys() >= set(only or ()):
        raise invalid("tool_choice", "tool_choice demands a tool that is not in tools. Add it there.")
    if mode == "none" or not tools:
        return {}
    return {"tools": tools, "tool_choice": mode, "parallel_tool_calls": parallel}


def demand(tools: list[Json], name: str) -> RequestOptions:
    """One call of this tool. The template still shows them all, so that a cached prefix goes on serving."""
    alone = offer(tools, "required", False, [name])
    return alone if name in _MODES else alone | {"tools": tools, "tool_choice": name}


def choose(tools: list[Json], choice: Any, parallel: bool) -> RequestOptions:
    """For OpenAI's `tool_choice`, which chat nests one level deeper than Responses."""
    match choice:
        case str() if choice in _MODES:
            return offer(tools, choice, parallel)
        case {"type": "function"}:
            return demand(tools, _name(choice))
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):
                case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                    return offer(tools, mode, parallel, [_name(tool) for tool in allowed])
    raise invalid(
        "tool_choice", 'tool_choice must be "none", "auto", "required", a function or allowed_tools.'
    )


def past_call(id_: str, name: str, arguments: str | Json) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def _name(reference: Any) -> str:
    match reference:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise invalid("tool_choice", "tool_choice must give each function by its name.")
