"""The body of a request to /v1/responses."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from specdec.server.protocols import tools
from specdec.server.protocols.blocks import Chat, Content, image_part
from specdec.server.protocols.choices import RECORD_KEEPING, NamedSchema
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

TOOL_KINDS = ("function", "custom", "namespace")
_PART_KINDS = ("input_text", "output_text", "reasoning_text", "summary_text", "refusal", "input_image")


class Text(Fields):
    ignored = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Refusal(Fields):
    type: Literal["refusal"]
    text: Annotated[str, Field(alias="refusal")]


class Image(Fields):
    ignored = ("prompt_cache_breakpoint",)
    type: Literal["input_image"]
    image_url: str = ""
    file_id: str = ""
    """It names a file that this server does not have, so the engine refuses the image."""
    detail: str | None = None


Texts = Annotated[Items[Annotated[Text | Refusal, Field(discriminator="type")]], string_is_part("input_text")]
Parts = Annotated[
    Items[Annotated[Text | Refusal | Image, Field(discriminator="type")]], string_is_part("input_text")
]


class ClientTool(Fields):
    """A tool that the client runs. A deferred one is shown too, since nothing here searches for it."""

    ignored = ("output_schema", "defer_loading")
    neutral: ClassVar = {"allowed_callers": (["direct"],), "async": (False,)}
    name: ToolName
    description: str | None = None


class Function(ClientTool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class FreeTextTool(ClientTool):
    type: Literal["custom"]
    format: InputFormat = InputFormat(type="text")


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Tools[Annotated[Function | FreeTextTool, Field(discriminator="type")]]


Tool = Annotated[Function | FreeTextTool | Namespace, Field(discriminator="type")]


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
    content: Parts


class PastReasoning(Item):
    type: Literal["reasoning"]
    summary: Texts = []
    content: Texts = []


class Call(Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(Call):
    type: Literal["function_call"]
    arguments: str


class FreeTextCall(Call):
    type: Literal["custom_tool_call"]
    input: str


class CallOutput(Item):
    ignored = (*Item.ignored, "name", "namespace")
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[Parts, as_note("input_text", _PART_KINDS)]


class AdditionalTools(Item):
    ignored = (*Item.ignored, "role")
    type: Literal["additional_tools"]
    tools: Tools[Tool | None]


def typed_items(given: Any) -> Any:
    """A string is a user's message. A message may leave out its type, and so may a reference to an item."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return given
    return [item | {"type": _type_of(item)} if isinstance(item, dict) else item for item in items]


def _type_of(item: Json) -> Any:
    return item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")


Input = Annotated[
    Message | PastReasoning | FunctionCall | FreeTextCall | CallOutput | AdditionalTools,
    Field(discriminator="type"),
]


class Conversation(Fields):
    input: Annotated[Items[Input], BeforeValidator(typed_items)] = []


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
    input: Annotated[Items[Input], BeforeValidator(typed_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: Tools[Tool | None] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Items[str] = []
    metadata: Json = {}


def messages(instructions: str | None, items: list[Input]) -> list[Json]:
    chat = Chat()
    if instructions:
        chat.say("system", instructions)
    for item in items:
        match item:
            case Message():
                chat.say(item.role, *_parts(item.content))
            case PastReasoning():
                chat.reason("\n".join(part.text for part in item.content or item.summary))
            case FunctionCall() | FreeTextCall():
                arguments = item.arguments if isinstance(item, FunctionCall) else {"input": item.input}
                chat.call(
                    tools.past_call(item.call_id, tools.full_name(item.name, item.namespace), arguments)
                )
            case CallOutput():
                chat.answer(item.call_id, _parts(item.output))
    return chat.messages()


def fill_toolbox(toolbox: tools.Toolbox, listed: list[Tool | None], items: list[Input]) -> None:
    """With the request's tools, and those that items add. A later one replaces one of its name."""
    added = [tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools]
    for replaces, group in ((False, listed), (True, added)):
        for origin, description, tool in _flattened(group):
            if replaces:
                toolbox.remove(tools.full_name(origin.name, origin.namespace))
            if isinstance(tool, Function):
                toolbox.add(origin, description, tool.parameters, tool.strict)
            else:
                toolbox.add_free_text(origin, description, tool.format.syntax, tool.format.definition)


def _flattened(
    listed: list[Tool | None],
) -> Iterator[tuple[tools.Origin, str | None, Function | FreeTextTool]]:
    """A namespace's description goes before that of its first tool."""
    for tool in listed:
        if isinstance(tool, Namespace):
            for index, inner in enumerate(tool.tools):
                texts = filter(None, (tool.description * (index == 0), inner.description))
                yield tools.Origin(inner.name, tool.name), "\n".join(texts) or None, inner
        elif tool is not None:
            yield tools.Origin(tool.name), tool.description, tool


def _parts(parts: list[Text | Refusal | Image]) -> list[Content]:
    return [
        image_part(part.image_url, part.detail) if isinstance(part, Image) else part.text for part in parts
    ]
