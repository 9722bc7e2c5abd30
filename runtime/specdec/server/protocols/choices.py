"""What OpenAI's chat and completions share: most fields, and a reply made of choices."""

import asyncio
import dataclasses
from abc import abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from specdec.options import RequestOptions
from specdec.results import Chunk, Result, TokenLogprobs, ToolCallDelta
from specdec.server.context import Context
from specdec.server.encoding import EncodedArray
from specdec.server.errors import invalid
from specdec.server.generation import Generation
from specdec.server.protocols.fields import Body, Fields, Items, Json, string_is_part
from specdec.server.protocols.translator import Translator
from specdec.server.settings import MAX_CHOICES

LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""
LOGPROBS_PER_STEP = 64
"""How many tokens' log probabilities are written at a time. With 20 alternatives that is about 100 kB."""
RECORD_KEEPING = (
    *("user", "safety_identifier", "store", "service_tier"),
    *("prompt_cache_retention", "prompt_cache_options"),
)
"""OpenAI's fields about labels, storage, billing and its cache."""


class NamedSchema(Fields):
    ignored = ("strict",)  # strict or not, the schema is enforced
    name: str | None = None
    description: str | None = None
    definition: Annotated[Json, Field(alias="schema")]

    def labelled(self) -> Json:
        """The schema, with the format's name and description before its own, for the model to read."""
        labels = {}
        for keyword, label in (("title", self.name), ("description", self.description)):
            if label and label != (own := self.definition.get(keyword)):
                labels[keyword] = f"{label}\n{own}" if own and isinstance(own, str) else label
        return labels | self.definition | labels  # they come first, and win


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def definition(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = 'In response_format, json_schema and type "json_schema" go together.'
            raise invalid("response_format", message)
        if self.json_schema is not None:
            return self.json_schema.labelled()
        return {"type": "object"} if self.type == "json_object" else None


class TextPart(Fields):
    ignored = ("prompt_cache_breakpoint",)
    type: Literal["text"]
    text: str


class PredictedOutput(Fields):
    type: Literal["content"]
    content: Annotated[Items[TextPart], string_is_part("text")]


class StreamOptions(Fields):
    ignored = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(Body):
    ignored = (*RECORD_KEEPING, "metadata", "cache_prompt", "id_slot", "priority", "request_id")
    neutral: ClassVar = {
        "best_of": (1,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "suffix": ("",),
        "verbosity": ("medium",),
        # vLLM's and llama-server's own.
        "include_reasoning": (True,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "mirostat": (0,),
        "return_token_ids": (False,),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
        "stop_token_ids": ([],),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "repeat_penalty": (1,),
    }
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: int | None = None
    logit_bias: Json | None = None
    stop: Any = None
    response_format: ResponseFormat | None = None
    prediction: PredictedOutput | None = None
    timeout: float | None = None
    trace: bool = False

    def options(self) -> RequestOptions:
        options = super().options()
        options["max_tokens"], options["stop"], options["timeout"] = self.max_tokens, self.stop, self.timeout
        if self.response_format is not None:
            options["json_schema"] = self.response_format.definition()
        if self.prediction is not None:
            options["prediction"] = "".join(part.text for part in self.prediction.content)
        if self.logit_bias:
            if not all(token.isdecimal() and len(token) <= 10 for token in self.logit_bias):
                raise invalid("logit_bias", 'The keys of logit_bias must be token ids, as in {"42": -100}.')
            options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return options


@dataclass
class Part:
    """Output of one choice: one round's in a stream, or else all of it."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None
    trace: Json = field(default_factory=dict)

    def extend(self, part: "Part") -> None:
        self.text += part.text
        self.reasoning += part.reasoning
        self.logprobs += part.logprobs
        self.finish_reason = part.finish_reason
        self.calls += part.calls
        for name, items in part.trace.items():
            if name == "tokens":
                self.trace.setdefault(name, EncodedArray(ascii_only=False)).extend(items)
            else:
                self.trace[name] = items


class ChoicesTranslator(Translator):
    """A whole reply is its stream, collected."""

    ends_with_done = True
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _body: ChoicesBody

    def __init__(self, context: Context, fields: Json) -> None:
        super().__init__(context, fields)
        ignore_eos = self._body.shared_options()["ignore_eos"]
        self._unlisted = () if ignore_eos else self._engine.manifest.end_tokens
        self._completion_tokens = self._reasoning_tokens = 0
        self._head = {
            "id": f"{self.id_prefix}-{context.id}",
            "created": self._created,
            "model": context.model,
        }

    async def events(self, generation: Generation) -> AsyncIterator[Json | None]:
        asked = self._body.stream_options
        head = self._head | {"object": self.chunk_object} | ({"usage": None} if asked.include_usage else {})
        async for indexed in generation.with_pulses():
            if indexed is None:
                yield None
            elif (part := await self._part(*indexed)) != Part(part.index):
                usage = {"usage": self._totals(generation)} if asked.continuous_usage_stats else {}
                yield head | {"choices": [await self._choice(part)]} | usage
        if asked.include_usage:
            yield head | {"choices": [], "usage": self._usage(generation)}

    async def whole(self, generation: Generation) -> Json:
        choices = [Part(index) for index in range(self.request.choices)]
        async for index, event in generation:
            choices[index].extend(await self._part(index, event))
        written = [await self._choice(choice) for choice in choices]
        rest = {"choices": written, "usage": self._usage(generation)}
        return self._head | {"object": self.whole_object} | rest

    async def _part(self, index: int, event: Chunk | Result) -> Part:
        if isinstance(event, Result):
            self._reasoning_tokens += event.reasoning_tokens
            called = event.tool_calls and event.finish_reason == "stop"
            trace = {"stats": dataclasses.asdict(event.stats)} if self._body.trace else {}
            return Part(index, finish_reason="tool_calls" if called else event.finish_reason, trace=trace)
        self._completion_tokens += len(event.token_ids)
        logprobs = [entry for entry in event.logprobs or () if entry.token_id not in self._unlisted]
        part = Part(index, event.content, event.reasoning, event.tool_calls, logprobs)
        if self._body.trace:
            tokens = zip(event.token_ids, event.pieces, event.origins, strict=True)
            part.trace = {"tokens": [{"id": i, "text": text, "origin": by} for i, text, by in tokens]}
        return part

    async def _choice(self, part: Part) -> Json:
        asked = self.request.options.get("logprobs") is not None
        return {
            "index": part.index,
            **self._content(part),
            "logprobs": await self._written_logprobs(part) if asked else None,
            "finish_reason": part.finish_reason,
            **({"trace": part.trace} if part.trace else {}),
        }

    async def _written_logprobs(self, part: Part) -> Json:
        """Write a round's log probabilities here. More go to a worker thread, and are kept as text."""
        if self.request.stream and len(part.logprobs) <= LOGPROBS_PER_STEP:
            return self._logprobs(part)
        columns = {name: EncodedArray(self.request.stream) for name in self._logprobs(Part(part.index))}

        def write(start: int) -> None:
            some = Part(part.index, logprobs=part.logprobs[start : start + LOGPROBS_PER_STEP])
            for name, items in self._logprobs(some).items():
                columns[name].extend(items)

        for start in range(0, len(part.logprobs), LOGPROBS_PER_STEP):
            await asyncio.to_thread(write, start)
        return columns

    def _totals(self, generation: Generation, more: int = 0) -> Json:
        prompt = sum(stats.prompt_tokens for stats in generation.stats[:: self.request.n])  # each counts once
        completion = self._completion_tokens + more
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _usage(self, generation: Generation) -> Json:
        choices, predicted = generation.stats, self._body.prediction is not None
        if predicted:
            accepted = sum(stats.accepted_prediction_tokens for stats in choices)
            rejected = sum(stats.rejected_prediction_tokens for stats in choices)
        else:
            accepted = sum(stats.accepted for stats in choices)
            rejected = sum(stats.drafted for stats in choices) - accepted
        # The choices of a prompt reuse one another's, so it counts as cached only as far as it was for all.
        n = self.request.n
        cached = sum(min(s.cached_tokens for s in choices[i : i + n]) for i in range(0, len(choices), n))
        return {
            **self._totals(generation, rejected if predicted else 0),  # as OpenAI counts them
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
                "reasoning_tokens": self._reasoning_tokens,
            },
        }

    @abstractmethod
    def _content(self, part: Part) -> Json: ...

    @abstractmethod
    def _logprobs(self, part: Part) -> Json:
        """Return named lists with an item for each token. A long choice comes in several parts, in order."""


def spell(data: bytes) -> str:
    """A token as text. Bytes that are only part of a character are written as in \\xf0."""
    return data.decode("utf-8", "backslashreplace")
