"""An OpenAI request, put in the engine's terms."""

from typing import Any, cast

from specdec.options import RequestOptions
from specdec.server.errors import invalid, unsupported
from specdec.server.request import GenerationRequest
from specdec.server.schema import ChatBody, CompletionBody, Message, RequestBody, Tool
from specdec.server.tool_calls import Toolbox, call_schema

SAME_NAME = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("speculate", "draft_tokens", "timeout", "regex", "grammar"),
)


def completion_request(fields: dict[str, Any]) -> GenerationRequest:
    body = CompletionBody.parse(fields)
    options = _options(body)
    options["logprobs"] = body.logprobs
    prompts = [body.prompt] if _is_prompt(body.prompt) else body.prompt
    if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
        raise invalid("prompt", "prompt must be a string, a list of token ids, or a list of either.")
    return GenerationRequest(body, prompts, options)


def chat_request(fields: dict[str, Any]) -> GenerationRequest:
    body = ChatBody.parse(fields)
    options = _options(body)
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise invalid("max_tokens", "max_tokens and max_completion_tokens differ. Give one of them.")
        options["max_tokens"] = body.max_completion_tokens
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
    options["logprobs"] = body.top_logprobs if body.logprobs else None
    options["template_args"] = body.chat_template_kwargs
    toolbox = _offer_tools(body, options)
    messages = [_message(message) for message in body.messages]
    return GenerationRequest(body, [messages], options, toolbox)


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})


def _options(body: RequestBody) -> RequestOptions:
    options = cast(RequestOptions, {name: getattr(body, name) for name in SAME_NAME})
    options["cache_key"] = body.prompt_cache_key
    options["json_schema"] = _response_schema(body)
    if body.logit_bias:
        if not all(token.isdecimal() and len(token) <= 10 for token in body.logit_bias):
            raise invalid("logit_bias", 'The keys of logit_bias must be token ids, as in {"42": -100}.')
        options["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    return options


def _response_schema(body: RequestBody) -> dict[str, Any] | None:
    kind, named = body.response_format.type, body.response_format.json_schema
    if (kind == "json_schema") != (named is not None):
        raise invalid(
            "response_format", 'In response_format, json_schema and type "json_schema" go together.'
        )
    if named is not None:
        return named.definition
    return {"type": "object"} if kind == "json_object" else None


def _offer_tools(body: ChatBody, options: RequestOptions) -> Toolbox | None:
    """Show the tools to the template, and hold the model to a call if the request demands one."""
    if body.tool_choice == "none" or (body.tool_choice == "auto" and not body.tools):
        return None
    names = frozenset(tool.function.name for tool in body.tools)
    if len(names) < len(body.tools):
        raise invalid("tools", "Two tools have the same name. Give each its own.")
    if any(options.get(rule) is not None for rule in ("json_schema", "regex", "grammar")):
        raise unsupported(
            "tools",
            'A response format leaves no room for tool calls. Leave it out, or set tool_choice "none".',
        )
    options["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools]
    if body.tool_choice != "auto":
        options["json_schema"] = call_schema([tool.function for tool in _demanded(body)])
    elif any(tool.function.strict for tool in body.tools):
        raise unsupported(
            "tools",
            'Arguments are held to their schema only when tool_choice is "required" or names a function. '
            "Set it so, or leave strict out.",
        )
    return Toolbox(names, body.parallel_tool_calls)


def _demanded(body: ChatBody) -> list[Tool]:
    match body.tool_choice:
        case "required":
            tools = body.tools
        case {"type": "function", "function": {"name": str(name)}}:
            tools = [tool for tool in body.tools if tool.function.name == name]
        case _:
            raise invalid(
                "tool_choice", 'tool_choice must be "none", "auto", "required" or a named function.'
            )
    if not tools:
        raise invalid("tool_choice", "tool_choice demands a tool that is not in tools. Add it there.")
    return tools


def _message(message: Message) -> dict[str, Any]:
    """A message without the fields that only OpenAI's protocol has. The engine checks the rest."""
    plain = {"role": message.role, "content": message.refusal if message.content is None else message.content}
    plain |= message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if message.tool_calls:
        fields: Any = {"id": True, "type": True, "function": {"name", "arguments"}}
        plain["tool_calls"] = [call.model_dump(include=fields) for call in message.tool_calls]
    return plain
