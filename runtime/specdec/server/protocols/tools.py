"""Tools and past calls, from any protocol's shape into the library's, which knows only functions."""

from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

from specdec.chat import exact_json
from specdec.options import RequestOptions
from specdec.server.errors import invalid, unsupported
from specdec.server.protocols.fields import Json
from specdec.server.protocols.unknown import meant_field
from specdec.server.request_log import Record

_MODES = ("auto", "none", "required")
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class Origin(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_free_text: bool = False


class Toolbox:
    """The tools of one request."""

    def __init__(self, record: Record) -> None:
        self.origins: dict[str, Origin] = {}
        """By the name that the model sees."""
        self.deferred: set[str] = set()
        """Those that may be shown in the chat, in place of the list of tools."""
        self._introduced: set[str] = set()
        self._functions: dict[str, Json] = {}
        self._left_out: set[str] = set()
        self._record = record

    def runnable(self, listed: Any, kinds: Collection[str]) -> Any:
        """A body's unchecked `tools`, with None for each that the model's provider would have to run."""
        if not isinstance(listed, list):
            return listed
        return [None if self._leaves_out(tool, frozenset(kinds)) else tool for tool in listed]

    def _leaves_out(self, tool: Any, kinds: frozenset[str]) -> bool:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if not isinstance(kind, str) or meant_field(kind, kinds):  # checking the body refuses a misspelt one
            return False
        self._left_out |= {kind, str(tool.get("name", kind))}
        self._record.ignore([f"tools[].type={kind}"])
        return True

    def add(
        self, origin: Origin, description: str | None, parameters: Json | None, strict: bool | None
    ) -> None:
        name = full_name(origin.name, origin.namespace)
        if name in self.origins:
            raise invalid("tools", "Two tools have the same name. Give each its own.")
        self.origins[name] = origin
        function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
        self._functions[name] = {key: value for key, value in function.items() if value is not None}

    def add_free_text(
        self, origin: Origin, description: str | None, syntax: str = "", grammar: str = ""
    ) -> None:
        """It becomes a function of one string. Its grammar is shown, but cannot be held inside a call."""
        if grammar:
            description = f"{description or ''}\nIts input follows this {syntax} grammar:\n{grammar}".lstrip()
            self._record.ignore(["tools[].format"])
        self.add(origin._replace(is_free_text=True), description, _FREE_TEXT, False)

    def introduce(self, name: str) -> str:
        """The text at the place in a chat from which a tool can be called.

        A deferred tool is described here. To add it to the list would change the prompt from its start.
        """
        if name not in self.deferred or name in self._introduced:
            return f"The tool {name} can be called."
        self._introduced.add(name)
        return f"This tool can be called too:\n{exact_json.dumps(self._described(name, ())['function'])}"

    def remove(self, name: str) -> None:
        self.origins.pop(name, None)
        self._functions.pop(name, None)

    @property
    def undecided(self) -> list[str]:
        """The tools that leave `strict` out."""
        return [name for name, function in self._functions.items() if "strict" not in function]

    def offer(
        self, mode: str, parallel: bool, only: Sequence[str] | None = None, strict: Container[str] = ()
    ) -> RequestOptions:
        """`mode` is "auto", "none" or "required". `only` names the tools that may be called."""
        names = [name for name in self._functions if only is None or name in only]
        unknown = set(only or ()) - self._functions.keys()
        if mode == "required" and not names and self._left_out and not unknown - self._left_out:
            raise unsupported(
                "tool_choice", "tool_choice demands a tool that this server cannot run. Give functions."
            )
        if (mode == "required" and not names) or unknown - self._left_out:
            raise invalid("tool_choice", "tool_choice demands a tool that is not in tools. Add it there.")
        if mode == "none" or not names:
            return {}
        tools = [
            self._described(n, strict) | ({"defer_loading": True} if n in self._introduced else {})
            for n in names
        ]
        return {"tools": tools, "tool_choice": mode, "parallel_tool_calls": parallel}

    def demand(self, name: str, strict: Container[str] = ()) -> RequestOptions:
        """One call of this tool. The template still shows them all, so that a cached prefix serves."""
        alone = self.offer("required", False, [name], strict)
        return (
            alone if name in _MODES else self.offer("required", False, None, strict) | {"tool_choice": name}
        )

    def choose(self, choice: Any, parallel: bool, strict: Container[str] = ()) -> RequestOptions:
        """For OpenAI's `tool_choice`, which chat nests one level deeper than Responses."""
        match choice:
            case str() if choice in _MODES:
                return self.offer(choice, parallel, None, strict)
            case {"type": "allowed_tools"}:
                match choice.get("allowed_tools", choice):
                    case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                        return self.offer(mode, parallel, [_name(tool) for tool in allowed], strict)
            case {"type": str()}:
                return self.demand(_name(choice), strict)
        raise invalid(
            "tool_choice", 'tool_choice must be "none", "auto", "required", a function or allowed_tools.'
        )

    def _described(self, name: str, strict: Container[str]) -> Json:
        function = {key: value for key, value in self._functions[name].items() if value is not False}
        return {"type": "function", "function": function | ({"strict": True} if name in strict else {})}


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def past_call(id_: str, name: str, arguments: str | Json) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def free_text(arguments: str) -> str:
    """The input of a free-text tool. If the model gave no one string, the client gets all that it wrote."""
    values = list(exact_json.loads(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


def _name(reference: Any) -> str:
    """A tool that has no name, such as web search, goes by its type."""
    match reference:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
        case {"name": str(name)}:
            return full_name(name, reference.get("namespace"))
        case {"type": str(kind)} if kind not in ("function", "custom"):
            return kind
    raise invalid("tool_choice", "tool_choice must give each function by its name.")
