"""An OpenAI request, put in the engine's terms."""

from dataclasses import dataclass
from typing import Any, cast

from specdec.options import Prompt, RequestOptions
from specdec.server.body import parse_json
from specdec.server.errors import invalid, unsupported
from specdec.server.schema import ChatRequest, CompletionRequest, Message, PastCall, Request, Tool
from specdec.server.tool_calls import Toolbox, call_schema

SAME_NAME = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("speculate", "draft_tokens", "timeout", "regex", "grammar"),
)


@dataclass(frozen=True)
class Order:
    """`request.n` choices for each prompt."""

    request: Request
    prompts: list[Prompt]
    options: RequestOptions
    toolbox: Toolbox | None = None
    """The tools whose calls to look for in the text."""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.request.n


def completion_order(body: dict[str, Any]) -> Order:
    request = CompletionRequest.parse(body)
    options = _options(request)
    options["logprobs"] = request.logprobs
    prompts = [request.prompt] if _is_prompt(request.prompt) else request.prompt
    if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
        raise invalid("prompt", "prompt must be a string, a list of token ids, or a list of either.")
    return Order(request, prompts, options)


def chat_order(body: dict[str, Any]) -> Order:
    request = ChatRequest.parse(body)
    options = _options(request)
    if request.max_completion_tokens is not None:
        if request.max_tokens not in (None, request.max_completion_tokens):
            raise invalid("max_tokens", "max_tokens and max_completion_tokens differ. Give one of them.")
        options["max_tokens"] = request.max_completion_tokens
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    options["logprobs"] = request.top_logprobs if request.logprobs else None
    options["template_args"] = request.chat_template_kwargs
    toolbox = _offer_tools(request, options)
    messages = [_message(message, f"messages[{i}]") for i, message in enumerate(request.messages)]
    return Order(request, [messages], options, toolbox)


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})


def _options(request: Request) -> RequestOptions:
    options = cast(RequestOptions, {name: getattr(request, name) for name in SAME_NAME})
    options["cache_key"] = request.prompt_cache_key
    options["json_schema"] = _response_schema(request)
    if request.logit_bias:
        if not all(token.isdecimal() and len(token) <= 10 for token in request.logit_bias):
            raise invalid("logit_bias", 'The keys of logit_bias must be token ids, as in {"42": -100}.')
        options["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
    return options


def _response_schema(request: Request) -> dict[str, Any] | None:
    kind, named = request.response_format.type, request.response_format.json_schema
    if (kind == "json_schema") != (named is not None):
        raise invalid(
            "response_format", 'In response_format, json_schema and type "json_schema" go together.'
        )
    if named is not None:
        return named.definition
    return {"type": "object"} if kind == "json_object" else None


def _offer_tools(request: ChatRequest, options: RequestOptions) -> Toolbox | None:
    """Show the tools to the template, and hold the model to a call if the request demands one."""
    if request.tool_choice == "none" or (request.tool_choice == "auto" and not request.tools):
        return None
    names = frozenset(tool.function.name for tool in request.tools)
    if len(names) < len(request.tools):
        raise invalid("tools", "Two tools have the same name. Give each its own.")
    if any(options.get(rule) is not None for rule in ("json_schema", "regex", "grammar")):
        raise unsupported(
            "tools",
            'A response format leaves no room for tool calls. Leave it out, or set tool_choice "none".',
        )
    options["tools"] = [tool.model_dump(exclude_none=True) for tool in request.tools]
    if request.tool_choice != "auto":
        options["json_schema"] = call_schema([tool.function for tool in _demanded(request)])
    elif any(tool.function.strict for tool in request.tools):
        raise unsupported(
            "tools",
            'Arguments are held to their schema only when tool_choice is "required" or names a function. '
            "Set it so, or leave strict out.",
        )
    return Toolbox(names, request.parallel_tool_calls)


def _demanded(request: ChatRequest) -> list[Tool]:
    match request.tool_choice:
        case "required":
            tools = request.tools
        case {"type": "function", "function": {"name": str(name)}}:
            tools = [tool for tool in request.tools if tool.function.name == name]
        case _:
            raise invalid(
                "tool_choice", 'tool_choice must be "none", "auto", "required" or a named function.'
            )
    if not tools:
        raise invalid("tool_choice", "tool_choice demands a tool that is not in tools. Add it there.")
    return tools


def _message(message: Message, where: str) -> dict[str, Any]:
    """A message as chat templates expect it: content is one string, and arguments are objects."""
    content = message.content if message.content is not None else message.refusal
    if content is None and not message.tool_calls:
        raise invalid(f"{where}.content", f"{where} has no content. Give a string or a list of text parts.")
    plain: dict[str, Any] = {
        "role": "system" if message.role == "developer" else message.role,
        "content": "" if content is None else _text(content, f"{where}.content"),
    }
    plain |= message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if message.tool_calls:
        plain["tool_calls"] = [_past_call(call, f"{where}.tool_calls") for call in message.tool_calls]
    return plain


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise invalid(where, f"{where} must be a string or a list of text parts.")
    texts = []
    for i, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                cure = 'Give parts like {"type": "text", "text": "..."}.'
                raise unsupported(
                    f"{where}[{i}]", f"{where}[{i}] is not text, and the model reads only text. {cure}"
                )
    return "\n".join(texts)


def _past_call(call: PastCall, where: str) -> dict[str, Any]:
    try:
        arguments = parse_json(call.function.arguments or "{}")
    except ValueError as error:
        raise invalid(where, f"The arguments of a call in {where} must be JSON: {error}.") from error
    return {
        "id": call.id,
        "type": call.type,
        "function": {"name": call.function.name, "arguments": arguments},
    }
