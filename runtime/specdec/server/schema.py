"""The fields of OpenAI's requests that we honour. Any other is refused by name.

Only types are checked here. The engine checks ranges, roles and contents, once for every caller.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from specdec.options import MAX_LOGPROBS, Speculate
from specdec.server.errors import invalid, unsupported
from specdec.server.settings import MAX_CHOICES, MAX_TOOLS

HARMLESS: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
}
"""Features that we lack, with the values that ask for nothing. Many clients send those unasked."""


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class Function(Fields):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None
    """This, `index` and `parsed` are the openai client's own notes on a reply that it sends back."""


class PastCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(Fields):
    role: str
    content: Any = None
    name: str | None = None
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    refusal: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    definition: Annotated[dict[str, Any], Field(alias="schema")]
    strict: bool | None = None
    """Either way the schema is enforced."""


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class RequestBody(Fields):
    """What both routes take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: Any = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    prompt_cache_key: str | None = None
    # Labels for the caller's own records, which never bear on a reply.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None
    # Beyond OpenAI's.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    speculate: Speculate = "auto"
    draft_tokens: int | None = None
    timeout: float | None = None
    regex: str | None = None
    grammar: str | None = None
    trace: bool = False

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        asked = {name: value for name, value in body.items() if value not in HARMLESS.get(name, (None,))}
        unknown = (
            name for name, value in asked.items() if value is not None and name not in cls.model_fields
        )
        if (name := next(unknown, None)) is not None:
            cure = f", or give {HARMLESS[name][0]!r}" if name in HARMLESS else ""
            raise unsupported(name[:80], f"This server cannot honour {name!r:.80}. Leave it out{cure}.")
        try:
            return cls.model_validate(asked)
        except ValidationError as failure:
            error = failure.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{at}]" if isinstance(at, int) else f".{at:.80}" for at in error["loc"]).lstrip(".")
        if error["type"] == "extra_forbidden":
            raise unsupported(param, f"This server cannot honour {param!r}. Leave it out.")
        raise invalid(param, f"{param}: {_WORDING.get(error['type'], error['msg'])}.")


class ChatBody(RequestBody):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionBody(RequestBody):
    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None


_WORDING = {"model_type": "Input should be an object", "dict_type": "Input should be an object"}
"""Where pydantic speaks of Python's types."""
