"""Anthropic's /v1/messages."""

from collections.abc import AsyncIterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from specdec.chat import exact_json
from specdec.options import RequestOptions
from specdec.results import Result, Stats
from specdec.server.body import parse_object
from specdec.server.encoding import Verbatim
from specdec.server.errors import NO_THREADS, ApiError
from specdec.server.protocols import tools
from specdec.server.protocols.blocks import Block, Blocks, Chat, Step
from specdec.server.protocols.fields import Body, Fields, Items, Json, ToolName, Tools, string_is_part
from specdec.server.protocols.translator import Translator
from specdec.server.request import GenerationRequest
from specdec.server.service import Generation

SIGNATURE = "unsigned"
"""Some clients send a thinking block back only if it has a signature. None is checked."""
_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}


class Text(Fields):
    ignored = ("cache_control", "citations", "parsed_output")
    type: Literal["text"]
    text: str


Texts = Annotated[Items[Annotated[Text, Field(discriminator="type")]], string_is_part("text")]


class PastThinking(Fields):
    ignored = ("cache_control", "signature", "data")
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    ignored = ("cache_control", "caller")
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Fields):
    ignored = ("cache_control",)
    neutral: ClassVar = {"status": ("completed",)}
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[Text | PastThinking | ToolUse | ToolResult, Field(discriminator="type")]],
        string_is_part("text"),
    ]


class Tool(Fields):
    ignored = ("cache_control", "eager_input_streaming")
    neutral: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],), "input_examples": ([],)}
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolMode(Fields):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedTool(Fields):
    ignored = ("disable_parallel_tool_use",)
    type: Literal["tool"]
    name: str


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class Format(Fields):
    type: Literal["json_schema"]
    definition: Annotated[Json, Field(alias="schema")]


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class MessagesBody(Body):
    ignored = (
        *("metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics"),
        *("user_profile_id", "workspace_id"),
    )
    neutral: ClassVar = {
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_THINKING]}),
        "mcp_servers": ([],),
    }
    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Texts = []
    max_tokens: int | None = None
    stop_sequences: Items[str] = []
    tools: Tools[Tool] = []
    tool_choice: Annotated[ToolMode | NamedTool, Field(discriminator="type")] = ToolMode(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None
    """The older place of `output_config.format`."""

    def chat(self) -> list[Json]:
        chat = Chat()
        for part in self.system:
            chat.say("system", part.text)
        for message in self.messages:
            for block in message.content:
                match block:
                    case Text():
                        chat.say(message.role, block.text)
                    case PastThinking():
                        chat.reason(block.thinking)
                    case ToolUse():
                        chat.call(tools.past_call(block.id, block.name, block.input))
                    case ToolResult():  # templates have no place for is_error but the text
                        text = "\n".join(part.text for part in block.content)
                        chat.answer(block.tool_use_id, "Error: " * block.is_error + text)
        return chat.messages()

    def options(self) -> RequestOptions:
        options = super().options()
        options["max_tokens"], options["stop"] = self.max_tokens, self.stop_sequences
        if (format_ := self.output_config.format or self.output_format) is not None:
            options["json_schema"] = format_.definition
        if self.thinking.type == "disabled":
            options["reasoning_effort"] = "none"
        else:
            options["reasoning_effort"] = self.output_config.effort or "high"
            if self.thinking.budget_tokens is not None:
                options["reasoning_budget"] = self.thinking.budget_tokens
        offered = [tools.describe(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        if isinstance(choice := self.tool_choice, NamedTool):
            return options | tools.demand(offered, choice.name)
        mode = "required" if choice.type == "any" else choice.type
        return options | tools.offer(offered, mode, not choice.disable_parallel_tool_use)


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(Translator):
    named_events = True

    @staticmethod
    def parse_body(data: bytes) -> Json:
        """Past calls are read once more, since their numbers are no text here and would be rounded."""
        fields = parse_object(data)
        if calls := _past_calls(fields):
            for call, exact in zip(calls, _past_calls(exact_json.loads(data)), strict=True):
                call.update(exact)
        return fields

    def _read(self, fields: Json) -> GenerationRequest:
        if fields.get("thread") is not None:
            message = "This server stores no conversations, so it cannot honour 'thread'. Send all messages."
            raise ApiError(400, message, param="thread", code=NO_THREADS)
        body = self._body = MessagesBody.parse(fields)
        self._blocks = Blocks()
        chat, options = body.chat(), body.options()
        if chat and chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]:  # the answer's start
            options["continue_final_message"] = bool(chat[-1]["content"]) or None
            chat = chat if chat[-1]["content"] else chat[:-1]
        return GenerationRequest(body.model, [chat], options, body.stream)

    async def whole(self, generation: Generation) -> Json:
        async for _, event in generation:
            list(self._blocks.steps(event))
        assert isinstance(event, Result)
        content = [self._block(block) for block in self._blocks.all]
        return self._message(event.stats) | self._ending(event) | {"content": content, "usage": _usage(event)}

    async def events(self, generation: Generation) -> AsyncIterator[Json]:
        started = False
        async for _, event in generation:
            if not started:  # only now is it known how much of the prompt was cached
                started = True
                yield {"type": "message_start", "message": self._message(generation.stats[0])}
            for step in self._blocks.steps(event):
                for told in self._tell(step):
                    yield told | {"index": step.block.index}
            if generation.holds_a_call:
                yield {"type": "ping"}
        assert isinstance(event, Result)
        yield {"type": "message_delta", "delta": self._ending(event), "usage": _usage(event)}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _tell(self, step: Step) -> list[Json]:
        def delta(kind: str, field: str, text: str) -> Json:
            return {"type": "content_block_delta", "delta": {"type": kind, field: text}}

        thinks = step.block.kind == "reasoning"
        if step.action == "open":
            block = self._block(step.block) | ({"signature": ""} if thinks else {})
            return [{"type": "content_block_start", "content_block": block}]
        if step.action == "add":
            omitted = thinks and self._body.thinking.display == "omitted"
            return [] if omitted else [delta(*_DELTAS[step.block.kind], step.text)]
        return [delta("signature_delta", "signature", SIGNATURE)] * thinks + [{"type": "content_block_stop"}]

    def _block(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            given: Verbatim | Json = Verbatim(block.text) if block.text else {}
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": given}
        shown = "" if self._body.thinking.display == "omitted" else block.text
        return {"type": "thinking", "thinking": shown, "signature": SIGNATURE}

    def _message(self, stats: Stats) -> Json:
        return {
            "id": f"msg_{self.request.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _input_usage(stats) | {"output_tokens": 0},
        }

    def _ending(self, result: Result) -> Json:
        if result.finish_reason != "stop":
            length = len(result.token_ids)
            is_full = result.stats.prompt_tokens + length >= self._engine.context_length
            as_asked = length == self._body.max_tokens or not is_full  # the model's config may set a limit
            reason = "max_tokens" if as_asked else "model_context_window_exceeded"
        elif result.stop_string is not None:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if result.tool_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": result.stop_string}


def _past_calls(fields: Json) -> list[Json]:
    """The `tool_use` blocks of a body that is not checked yet."""

    def objects(parent: Json, name: str) -> list[Json]:
        items = parent.get(name)
        return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []

    blocks = (block for message in objects(fields, "messages") for block in objects(message, "content"))
    return [block for block in blocks if block.get("type") == "tool_use"]


def _input_usage(stats: Stats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
    }


def _usage(result: Result) -> Json:
    details = {"thinking_tokens": result.reasoning_tokens}
    return _input_usage(result.stats) | {
        "output_tokens": len(result.token_ids),
        "output_tokens_details": details,
    }


def token_count(count: int) -> Json:
    """The reply of /v1/messages/count_tokens."""
    return {"input_tokens": count}
