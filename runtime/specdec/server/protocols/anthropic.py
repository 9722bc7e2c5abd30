"""Anthropic's /v1/messages."""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from specdec.chat import exact_json
from specdec.options import RequestOptions
from specdec.results import Result, Stats
from specdec.server.body import parse_object
from specdec.server.encoding import Verbatim
from specdec.server.errors import NO_THREADS, ApiError
from specdec.server.generation import Generation
from specdec.server.protocols import tools
from specdec.server.protocols.blocks import Block, Blocks, Chat, Content, Step, image_part
from specdec.server.protocols.fields import (
    Body,
    Fields,
    Items,
    Json,
    ToolName,
    Tools,
    as_note,
    string_is_part,
)
from specdec.server.protocols.tools import Toolbox
from specdec.server.protocols.translator import Translator
from specdec.server.request import GenerationRequest

SIGNATURE = "unsigned"
"""Some clients send a thinking block back only if it has a signature. None is checked."""
_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}
_BILLING_LABEL = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code's first system block. It is no instruction, and its changes would cost the cached prefix."""


class Text(Fields):
    ignored = ("cache_control", "citations", "parsed_output")
    type: Literal["text"]
    text: str


Texts = Annotated[Items[Annotated[Text, Field(discriminator="type")]], string_is_part("text")]


class ImageSource(Fields):
    ignored = ("media_type",)  # the file's own start says what it is
    type: Literal["base64", "url", "file"]
    data: str = ""
    url: str = ""
    file_id: str = ""


class Image(Fields):
    ignored = ("cache_control",)
    type: Literal["image"]
    source: ImageSource

    def part(self) -> Json:
        source = self.source
        return image_part(f"data:;base64,{source.data}" if source.type == "base64" else source.url)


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


def _as_texts(given: Any) -> Any:
    """The parts of a result that hold text under another type."""

    def text(part: Any) -> Any:
        match part:
            case {"type": "document", "source": {"type": "text", "data": str(data)}}:
                return {"type": "text", "text": data}
            case {"type": "search_result", "source": str(source), "content": list(texts)}:
                lines = (str(each.get("text", "")) for each in texts if isinstance(each, dict))
                return {"type": "text", "text": "\n".join([f"{part.get('title', '')} ({source})", *lines])}
        return part

    return list(map(text, given)) if isinstance(given, list) else given


class ToolReference(Fields):
    """What a client's search for tools has found."""

    ignored = ("cache_control",)
    type: Literal["tool_reference"]
    tool_name: str


class ToolResult(Fields):
    ignored = ("cache_control",)
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[Text | Image | ToolReference, Field(discriminator="type")]],
        string_is_part("text"),
        as_note("text", ["text", "image", "tool_reference"]),
        BeforeValidator(_as_texts),
    ] = []
    is_error: bool = False
    status: str = "completed"

    def parts(self, toolbox: Toolbox) -> list[Content]:
        """Templates have no place for a failure but the text."""
        label = (
            "Error: "
            if self.is_error or self.status == "failed"
            else "Still running: " * (self.status == "running")
        )
        parts: list[Content] = []
        for part in self.content:
            match part:
                case Text():
                    parts.append(part.text)
                case Image():
                    parts.append(part.part())
                case ToolReference():
                    parts.append(toolbox.introduce(part.tool_name))
        if parts and isinstance(parts[0], str):
            return [label + parts[0], *parts[1:]]
        return [label, *parts]


class Tool(Fields):
    ignored = ("cache_control", "eager_input_streaming")
    neutral: ClassVar = {"allowed_callers": (["direct"],), "input_examples": ([],)}
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool = False
    strict: bool | None = None


class ToolByName(Fields):
    type: Literal["tool_reference"]
    name: str


class ToolByDefinition(Fields):
    type: Literal["tool_definition"]
    definition: Tool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Fields):
    ignored = ("cache_control",)
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolByName | ToolByDefinition, Field(discriminator="type")]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[
            Annotated[
                Text | Image | PastThinking | ToolUse | ToolResult | ToolChange, Field(discriminator="type")
            ]
        ],
        string_is_part("text"),
    ]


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
    display: str = "summarized"


class Format(Fields):
    type: Literal["json_schema"]
    definition: Annotated[Json, Field(alias="schema")]


class OutputConfig(Fields):
    refused = frozenset({"task_budget"})
    effort: str | None = None
    format: Format | None = None


class MessagesBody(Body):
    ignored = (
        *("metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics"),
        *("user_profile_id", "workspace_id", "billing_policy"),
    )
    neutral: ClassVar = {
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_THINKING]}),
        "mcp_servers": ([],),
    }
    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Texts = []
    max_tokens: int | None = None
    stop_sequences: Items[str] = []
    tools: Tools[Tool | None] = []
    tool_choice: Annotated[ToolMode | NamedTool, Field(discriminator="type")] = ToolMode(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None
    """The older place of `output_config.format`."""

    def chat(self, toolbox: Toolbox) -> list[Json]:
        chat = Chat()
        for part in self.system:
            if text := _BILLING_LABEL.sub("", part.text):
                chat.say("system", text)
        for message in self.messages:
            for block in message.content:
                match block:
                    case Text():
                        chat.say(message.role, block.text)
                    case Image():
                        chat.say(message.role, block.part())
                    case PastThinking():
                        chat.reason(block.thinking)
                    case ToolUse():
                        chat.call(tools.past_call(block.id, block.name, block.input))
                    case ToolResult():
                        chat.answer(block.tool_use_id, block.parts(toolbox))
                    case ToolChange(type="tool_addition"):
                        chat.say(message.role, toolbox.introduce(block.tool.name))
                    case ToolChange():
                        chat.say(message.role, f"The tool {block.tool.name} can no longer be called.")
        return chat.messages()

    def fill(self, toolbox: Toolbox) -> None:
        """With the tools as the chat's last change has left them."""
        changes = [
            block for message in self.messages for block in message.content if isinstance(block, ToolChange)
        ]
        last = {change.tool.name: change.type for change in changes}
        defined = {c.tool.name: c.tool.definition for c in changes if isinstance(c.tool, ToolByDefinition)}
        for tool in (*(tool for tool in self.tools if tool and tool.name not in defined), *defined.values()):
            if last.get(tool.name) != "tool_removal":
                toolbox.add(tools.Origin(tool.name), tool.description, tool.input_schema, tool.strict)
                if tool.defer_loading or tool.name in defined:
                    toolbox.deferred.add(tool.name)

    def tool_options(self, toolbox: Toolbox) -> RequestOptions:
        if isinstance(choice := self.tool_choice, NamedTool):
            return toolbox.demand(choice.name)
        return toolbox.offer(
            "required" if choice.type == "any" else choice.type, not choice.disable_parallel_tool_use
        )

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
        return options


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(Translator):
    named_events = has_messages = True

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
        toolbox = Toolbox(self.context.record)
        runnable = toolbox.runnable(fields.get("tools"), ["custom"])
        body = self._body = MessagesBody.parse(fields | {"tools": runnable}, self.context.record)
        self._blocks = Blocks()
        body.fill(toolbox)
        chat, options = body.chat(toolbox), body.options() | body.tool_options(toolbox)
        if chat and chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]:  # the answer's start
            options["continue_final_message"] = bool(chat[-1]["content"]) or None
            chat = chat if chat[-1]["content"] else chat[:-1]
        return GenerationRequest([chat], options, body.stream)

    async def whole(self, generation: Generation) -> Json:
        async for _, event in generation:
            list(self._blocks.steps(event))
        assert isinstance(event, Result)
        content = [self._block(block) for block in self._blocks.all]
        return self._message(event.stats) | self._ending(event) | {"content": content, "usage": _usage(event)}

    async def events(self, generation: Generation) -> AsyncIterator[Json]:
        started = False
        async for indexed in generation.with_pulses():
            if not started:  # as late as may be, for the count of cached tokens
                started = True
                yield {"type": "message_start", "message": self._message(generation.stats[0])}
            if indexed is None:
                yield {"type": "ping"}
                continue
            _, event = indexed
            for step in self._blocks.steps(event):
                for told in self._tell(step):
                    yield told | {"index": step.block.index}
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
            "id": f"msg_{self.context.id}",
            "type": "message",
            "role": "assistant",
            "model": self.context.model,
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
