"""OpenAI's /v1/responses, without stored state: a client sends the whole conversation each time."""

import itertools
import time
from collections.abc import AsyncIterator, Container, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from specdec.errors import InvalidRequest
from specdec.options import RequestOptions
from specdec.results import Result
from specdec.server.errors import ApiError, unsupported
from specdec.server.protocols import tools
from specdec.server.protocols.blocks import Block, Blocks, Chat, Step
from specdec.server.protocols.choices import RECORD_KEEPING, NamedSchema
from specdec.server.protocols.fields import Body, Fields, Items, Json, ToolName, Tools, string_is_part
from specdec.server.protocols.strictness import largest_strict_set
from specdec.server.protocols.translator import Translator
from specdec.server.request import GenerationRequest
from specdec.server.service import Generation


class Text(Fields):
    ignored = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Refusal(Fields):
    type: Literal["refusal"]
    text: Annotated[str, Field(alias="refusal")]


Content = Annotated[
    Items[Annotated[Text | Refusal, Field(discriminator="type")]], string_is_part("input_text")
]


class Item(Fields):
    ignored: ClassVar[tuple[str, ...]] = (
        "id",
        "status",
        "phase",
        "caller",
        "parsed_arguments",
        "encrypted_content",
    )


class Message(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class PastReasoning(Item):
    type: Literal["reasoning"]
    summary: Content = []
    content: Content = []


class FunctionCall(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutput(Item):
    ignored = (*Item.ignored, "name")
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _typed_items(given: Any) -> Any:
    """A string is a user's message, and a message may leave out its type."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return given
    return [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items
    ]


Input = Annotated[Message | PastReasoning | FunctionCall | FunctionCallOutput, Field(discriminator="type")]


class Tool(Fields):
    ignored = ("output_schema",)
    neutral: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],), "async": (False,)}
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]
    name: str = "response"


class TextOptions(Fields):
    neutral: ClassVar = {"verbosity": ("medium",)}
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")

    def definition(self) -> Json | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.labelled()
        return {"type": "object"} if self.format.type == "json_object" else None


class Reasoning(Fields):
    ignored = ("summary", "generate_summary")  # the reasoning itself is given
    neutral: ClassVar = {"context": ("auto",), "mode": ("standard",)}
    effort: str | None = None


class ResponsesBody(Body):
    ignored = (*RECORD_KEEPING, "stream_options", "storage_routing", "max_tool_calls")  # of built-in tools
    neutral: ClassVar = {
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    input: Annotated[Items[Input], BeforeValidator(_typed_items)] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Tools[Annotated[Tool, Field(discriminator="type")]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Items[str] = []
    metadata: Json = {}

    def messages(self) -> list[Json]:
        chat = Chat()
        if self.instructions:
            chat.say("system", self.instructions)
        for item in self.input:
            match item:
                case Message():
                    chat.say(item.role, _joined(item.content))
                case PastReasoning():
                    chat.reason(_joined(item.content or item.summary))
                case FunctionCall():
                    chat.call(tools.past_call(item.call_id, item.name, item.arguments))
                case FunctionCallOutput():
                    chat.answer(item.call_id, _joined(item.output))
        return chat.messages()

    def with_strict(self, names: Container[str]) -> Self:
        """A copy in which, of the tools that leave `strict` out, these are strict and the others are not."""
        settled = [
            tool.model_copy(update={"strict": tool.name in names}) if tool.strict is None else tool
            for tool in self.tools
        ]
        return self.model_copy(update={"tools": settled})

    def tool_options(self) -> RequestOptions:
        offered = [tools.describe(t.name, t.description, t.parameters, t.strict) for t in self.tools]
        return tools.choose(offered, self.tool_choice, self.parallel_tool_calls)


def _joined(parts: list[Text | Refusal]) -> str:
    return "\n".join(part.text for part in parts)


_REPEATED = {
    *("instructions", "max_output_tokens", "metadata", "prompt_cache_key", "reasoning", "text"),
    *("temperature", "top_p", "tools", "tool_choice", "parallel_tool_calls"),
}
"""The fields of a request that its response repeats."""
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Responses(Translator):
    named_events = True

    def _read(self, fields: Json) -> GenerationRequest:
        if stored := next((n for n in ("previous_response_id", "conversation") if fields.get(n)), None):
            cure = "Send the earlier turns in input."
            raise unsupported(
                stored, f"This server stores no responses, so it cannot honour {stored!r}. {cure}"
            )
        body = ResponsesBody.parse(fields)
        if (logprobs := "message.output_text.logprobs") in body.include:
            raise unsupported("include", f"This route cannot include {logprobs}. Use /v1/chat/completions.")
        self._blocks, self._numbers = Blocks(), itertools.count()
        options = body.options()
        options["max_tokens"], options["json_schema"] = body.max_output_tokens, body.text.definition()
        options["reasoning_effort"] = body.reasoning.effort
        self._body = body
        # Here, off the event loop, since the tools can be large.
        self._repeated = body.model_dump(include=_REPEATED, by_alias=True)
        return GenerationRequest(body.model, [body.messages()], options | body.tool_options(), body.stream)

    async def settle(self) -> None:
        """A tool that leaves `strict` out is strict if it can be. The response shows what each became."""
        body, options = self._body, self.request.options

        async def can_hold(names: set[str]) -> bool:
            tried = options | body.with_strict(names).tool_options()
            try:
                await self._engine.acheck([{"role": "user", "content": "Hello"}], **tried)
            except InvalidRequest:
                return False
            return True

        undecided = [tool.name for tool in body.tools if tool.strict is None]
        settled = body.with_strict(await largest_strict_set(undecided, can_hold))
        options.update(settled.tool_options())
        for shown, tool in zip(self._repeated["tools"], settled.tools, strict=True):
            shown["strict"] = tool.strict

    async def whole(self, generation: Generation) -> Json:
        async for _, event in generation:
            list(self._blocks.steps(event))
        assert isinstance(event, Result)
        return self._finished(event)

    async def events(self, generation: Generation) -> AsyncIterator[Json | None]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))
        async for _, event in generation:
            for step in self._blocks.steps(event):
                for told in self._tell(step):
                    yield told
            if generation.holds_a_call:
                yield None
        assert isinstance(event, Result)
        response = self._finished(event)
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> list[Json]:
        # The specification's event is flat, but OpenAI's client raises only on one that holds `error`.
        fields = error.body()["error"] | error.body()
        told = fields | {"type": "error", "sequence_number": next(self._numbers)}
        response = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return [told, self._event("failed", response=response)]

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _tell(self, step: Step) -> Iterator[Json]:
        block, is_call, stem = step.block, step.block.kind == "call", _TEXT_EVENTS[step.block.kind]
        place: Json = {"item_id": self._id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if step.action == "open":
            yield self._event(
                "output_item.added", output_index=block.index, item=self._item(block, "in_progress")
            )
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        elif step.action == "add":
            yield self._event(f"{stem}.delta", **place, **logprobs, delta=step.text)
        else:
            if not is_call:
                yield self._event(f"{stem}.done", **place, **logprobs, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block))
            else:
                yield self._event(f"{stem}.done", **place, name=block.name, arguments=block.text)
            item = self._item(block, _status(block))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.request.id}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _finished(self, result: Result) -> Json:
        status = "completed" if result.finish_reason == "stop" else "incomplete"
        stats, blocks, length = result.stats, self._blocks.all, len(result.token_ids)
        return self._response(status) | {
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
            "output": [self._item(block, _status(block)) for block in blocks],
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": length,
                "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
                "total_tokens": stats.prompt_tokens + length,
            },
        }

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.request.id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [],
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **self._repeated,
        }


def _status(block: Block) -> str:
    return "incomplete" if block.cut_short else "completed"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def token_count(count: int) -> Json:
    """The reply of /v1/responses/input_tokens."""
    return {"object": "response.input_tokens", "input_tokens": count}
