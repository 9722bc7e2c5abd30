"""OpenAI's /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from specdec.options import MAX_LOGPROBS
from specdec.results import ToolCallDelta
from specdec.server.errors import invalid
from specdec.server.protocols import tools
from specdec.server.protocols.choices import LEAST_LOGPROB, ChoicesBody, ChoicesTranslator, Part, spell
from specdec.server.protocols.fields import Fields, Items, Json, ToolName, Tools
from specdec.server.request import GenerationRequest


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(Fields):
    ignored = ("cache_control",)
    type: Literal["function"]
    function: Function


class Grammar(Fields):
    syntax: str = ""
    definition: str = ""


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    grammar: Grammar = Field(default_factory=Grammar)


class FreeText(Fields):
    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat(type="text")


class FreeTextTool(Fields):
    type: Literal["custom"]
    custom: FreeText


class CalledFunction(Fields):
    ignored = ("parsed_arguments",)
    name: str
    arguments: str


class CalledFreeText(Fields):
    name: str
    input: str


class PastCall(Fields):
    ignored = ("index", "provider_specific_fields")
    id: str
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledFreeText | None = None

    def plain(self) -> Json:
        if self.custom:
            return tools.past_call(self.id, self.custom.name, {"input": self.custom.input})
        if not self.function:
            raise invalid("messages", 'A call in tool_calls needs a "function" with a "name".')
        return tools.past_call(self.id, self.function.name, self.function.arguments)


class Message(Fields):
    ignored = ("annotations", "parsed", "provider_specific_fields", "cache_control", "id")
    """What clients note on a reply before they send it back."""
    refused = frozenset({"function_call", "audio", "images", "prefix", "partial"})
    role: str
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[PastCall] = []
    tool_call_id: str | None = None
    refusal: str | None = None

    def plain(self) -> Json:
        """Without the fields that only this protocol has. The engine checks the rest."""
        plain = {"role": self.role, "content": self.content}
        plain |= self.model_dump(include={"name", "tool_call_id", "refusal"}, exclude_none=True)
        if reasoning := self.reasoning_content or self.reasoning:
            plain |= {"reasoning_content": reasoning, "content": plain["content"] or ""}
        if self.tool_calls:
            plain["tool_calls"] = [call.plain() for call in self.tool_calls]
        return plain


class ChatBody(ChoicesBody):
    neutral: ClassVar = ChoicesBody.neutral | {"add_special_tokens": (False,)}
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tools: Tools[Annotated[FunctionTool | FreeTextTool, Field(discriminator="type")] | None] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class ChatCompletions(ChoicesTranslator):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    has_messages = True

    def _read(self, fields: Json) -> GenerationRequest:
        toolbox = self._toolbox = tools.Toolbox(self.context.record)
        runnable = toolbox.runnable(fields.get("tools"), ("function", "custom"))
        body = self._body = ChatBody.parse(fields | {"tools": runnable}, self.context.record)
        self._opened: set[int] = set()
        options = body.options()
        if body.max_completion_tokens is not None:
            if body.max_tokens not in (None, body.max_completion_tokens):
                raise invalid("max_tokens", "max_tokens and max_completion_tokens differ. Give one of them.")
            options["max_tokens"] = body.max_completion_tokens
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
        options["logprobs"] = body.top_logprobs if body.logprobs else None
        options["reasoning_effort"] = body.reasoning_effort
        options["continue_final_message"] = body.continue_final_message
        if body.add_generation_prompt is not None:
            given = {"add_generation_prompt": body.add_generation_prompt}
            options["template_args"] = dict(options["template_args"] or {}) | given
        for tool in body.tools:
            if isinstance(tool, FunctionTool):
                function = tool.function
                toolbox.add(
                    tools.Origin(function.name), function.description, function.parameters, function.strict
                )
            elif tool is not None:
                custom, grammar = tool.custom, tool.custom.format.grammar
                toolbox.add_free_text(
                    tools.Origin(custom.name), custom.description, grammar.syntax, grammar.definition
                )
        options |= toolbox.choose(body.tool_choice, body.parallel_tool_calls)
        messages = [message.plain() for message in body.messages]
        return GenerationRequest([messages], options, body.stream, body.n)

    def _content(self, part: Part) -> Json:
        message: Json = {} if part.index in self._opened else {"role": "assistant"}
        self._opened.add(part.index)
        message["content"] = part.text or (None if part.calls else "")
        if part.reasoning:
            message["reasoning_content"] = part.reasoning
        if part.calls:
            message["tool_calls"] = [self._call(call) for call in part.calls]
        return {"delta" if self.request.stream else "message": message}

    def _call(self, call: ToolCallDelta) -> Json:
        place = {"index": call.index} if self.request.stream else {}
        assert call.id is not None and call.name is not None
        if self._toolbox.origins[call.name].is_free_text:
            custom = {"name": call.name, "input": tools.free_text(call.arguments)}
            return place | {"id": call.id, "type": "custom", "custom": custom}
        return place | tools.past_call(call.id, call.name, call.arguments)

    def _logprobs(self, part: Part) -> Json:
        return {
            "content": [
                self._token(entry.token_id, entry.logprob)
                | {"top_logprobs": [self._token(*other) for other in entry.top]}
                for entry in part.logprobs
            ]
        }

    def _token(self, token: int, logprob: float) -> Json:
        data = self._engine.tokenizer.token_bytes(token)
        return {"token": spell(data), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}
