"""The engine's chunks and results, in the shapes of OpenAI's replies."""

import dataclasses
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from specdec.results import Chunk, Result, Stats, TokenLogprobs
from specdec.server.request import GenerationRequest
from specdec.server.service import Event, Service
from specdec.server.tool_calls import Call, CallFinder

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


@dataclass
class Part:
    """Output of one choice: one round's in a stream, or else all of it."""

    index: int
    text: str = ""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None
    trace: Json = field(default_factory=dict)


class Reply(ABC):
    """The answer to one request. A whole reply is its stream, collected."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, request: GenerationRequest) -> None:
        self._request = request
        self._tokenizer = service.engine.tokenizer
        self._end_tokens = service.engine.manifest.end_tokens
        self._finders = [request.toolbox and CallFinder(request.toolbox) for _ in range(request.choices)]
        self._stats: dict[int, Stats] = {}
        self._completion_tokens = 0
        self._head = {
            "id": f"{self.id_prefix}-{request.id}",
            "created": int(time.time()),
            "model": service.model_name,
        }

    async def chunks(self, events: AsyncIterator[Event]) -> AsyncIterator[Json]:
        with_usage = self._request.body.stream_options.include_usage
        head = self._head | {"object": self.chunk_object} | ({"usage": None} if with_usage else {})
        async for index, event in events:
            part = self._part(index, event)
            if part.text or part.logprobs or part.finish_reason or part.trace:
                yield head | {"choices": [self._choice(part)]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        choices = [Part(index) for index in range(self._request.choices)]
        async for index, event in events:
            part, choice = self._part(index, event), choices[index]
            choice.text += part.text
            choice.logprobs += part.logprobs
            choice.calls, choice.finish_reason = part.calls, part.finish_reason
            for name, items in part.trace.items():
                choice.trace[name] = choice.trace.get(name, []) + items if name == "tokens" else items
        rest = {"choices": [self._choice(choice) for choice in choices], "usage": self._usage()}
        return self._head | {"object": self.whole_object} | rest

    def _part(self, index: int, event: Chunk | Result) -> Part:
        part, finder, traced = Part(index), self._finders[index], self._request.body.trace
        if isinstance(event, Chunk):
            part.text = finder.push(event.text) if finder else event.text
            part.logprobs = [
                entry for entry in event.logprobs or () if entry.token_id not in self._end_tokens
            ]
            if traced:
                tokens = zip(event.token_ids, event.pieces, event.origins, strict=True)
                part.trace = {"tokens": [{"id": i, "text": text, "origin": by} for i, text, by in tokens]}
            return part
        self._stats[index] = event.stats  # not the result, whose log probabilities can be megabytes
        self._completion_tokens += len(event.token_ids)
        if finder:
            part.text, part.calls = finder.finish()
        called = part.calls and event.finish_reason == "stop"
        part.finish_reason = "tool_calls" if called else event.finish_reason
        if traced:
            part.trace = {"stats": dataclasses.asdict(event.stats)}
        return part

    def _choice(self, part: Part) -> Json:
        asked = self._request.options.get("logprobs") is not None
        return {
            "index": part.index,
            **self._content(part),
            "logprobs": self._logprobs(part) if asked else None,
            "finish_reason": part.finish_reason,
            **({"trace": part.trace} if part.trace else {}),
        }

    def _usage(self) -> Json:
        choices = [self._stats[index] for index in range(self._request.choices)]
        firsts = choices[:: self._request.body.n]  # a prompt counts once
        prompt, completion = sum(stats.prompt_tokens for stats in firsts), self._completion_tokens
        accepted = sum(stats.accepted for stats in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(stats.drafted for stats in choices) - accepted,
            },
        }

    @abstractmethod
    def _content(self, part: Part) -> Json: ...

    @abstractmethod
    def _logprobs(self, part: Part) -> Json: ...


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: GenerationRequest) -> None:
        super().__init__(service, request)
        self._opened: set[int] = set()

    def _content(self, part: Part) -> Json:
        streamed = self._request.body.stream
        message: Json = {} if part.index in self._opened else {"role": "assistant"}
        self._opened.add(part.index)
        message["content"] = part.text or (None if part.calls else "")
        if part.calls:
            message["tool_calls"] = [
                # Mistral's templates insist on ids of nine letters and digits.
                {"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}
                | ({"index": i} if streamed else {})
                for i, call in enumerate(part.calls)
            ]
        return {"delta" if streamed else "message": message}

    def _logprobs(self, part: Part) -> Json:
        return {
            "content": [
                self._token(entry.token_id, entry.logprob)
                | {"top_logprobs": [self._token(*other) for other in entry.top]}
                for entry in part.logprobs
            ]
        }

    def _token(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": _spell(data), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, request: GenerationRequest) -> None:
        super().__init__(service, request)
        self._offsets = [0] * request.choices

    def _content(self, part: Part) -> Json:
        return {"text": part.text}

    def _logprobs(self, part: Part) -> Json:
        spell = self._tokenizer.token_bytes
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in part.logprobs:
            data = spell(entry.token_id)
            top = {_spell(spell(token)): max(logprob, LEAST_LOGPROB) for token, logprob in entry.top}
            columns["tokens"].append(_spell(data))
            columns["token_logprobs"].append(max(entry.logprob, LEAST_LOGPROB))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offsets[part.index])
            self._offsets[part.index] += sum(byte & 0xC0 != 0x80 for byte in data)  # characters begun
        return columns


def _spell(data: bytes) -> str:
    """A token as text. Bytes that are only part of a character are written as in \\xf0."""
    return data.decode("utf-8", "backslashreplace")
