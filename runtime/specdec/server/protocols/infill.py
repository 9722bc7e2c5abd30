"""llama-server's /infill, which llama.vim and llama.vscode speak."""

import contextlib
import functools
import re
import time
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from specdec.errors import ContextOverflow
from specdec.results import Result
from specdec.server.generation import Generation
from specdec.server.protocols.fields import Body, Fields, Items, Json
from specdec.server.protocols.translator import Translator
from specdec.server.request import GenerationRequest

_OPEN_INDENT = re.compile(r"\n[ \t\r]*\Z")


class ExtraFile(Fields):
    ignored = ("time",)
    text: str = ""
    filename: str = ""


class InfillBody(Body):
    ignored = (
        "cache_prompt",
        "id_slot",
        "n_keep",
        "n_cache_reuse",
        "t_max_prompt_ms",
        "user",
        "timings_per_token",
    )
    neutral: ClassVar = {"n_cmpl": (1,), "n_probs": (0,), "mirostat": (0,), "typical_p": (1,), "lora": ([],)}
    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = []
    prompt: str = ""
    """The start of the cursor's line, where `input_prefix` lacks it."""
    n_predict: int = -1
    max_tokens: int | None = None
    stop: Items[str] = []
    repeat_penalty: float | None = None
    n_indent: int = 0
    t_max_predict_ms: float = 0
    response_fields: Items[str] = []


class Infill(Translator):
    def _read(self, fields: Json) -> GenerationRequest:
        body = self._body = InfillBody.parse(fields, self.context.record)
        options = body.options()
        options["max_tokens"] = body.n_predict if body.n_predict >= 0 else body.max_tokens
        options["stop"], options["suffix"] = body.stop, body.input_suffix
        options["context_files"] = [
            {"filename": file.filename, "text": file.text} for file in body.input_extra
        ]
        if body.repeat_penalty is not None:
            options["repetition_penalty"] = body.repeat_penalty
        if options["seed"] == -1:  # llama-server's way to ask for none
            options["seed"] = None
        self._is_truncated = False
        return GenerationRequest([body.input_prefix + body.prompt], options, body.stream)

    async def settle(self) -> None:
        """Editors send as many other files as they have, so the oldest go until the prompt fits."""
        options = self.request.options
        while files := options["context_files"]:
            with contextlib.suppress(ContextOverflow):
                return await self._engine.acheck(self.request.prompts[0], **options | {"anonymous": True})
            options["context_files"], self._is_truncated = files[(len(files) + 1) // 2 :], True

    async def whole(self, generation: Generation) -> Json:
        events = [event async for event in self._events(generation) if event]
        return self._chosen(events[-1] | {"content": "".join(event["content"] for event in events)})

    async def events(self, generation: Generation) -> AsyncIterator[Json | None]:
        async for event in self._events(generation):
            yield self._chosen(event) if event and event["stop"] else event

    async def _events(self, generation: Generation) -> AsyncIterator[Json | None]:
        """A line's indent is held back until it shows whether that line still belongs to the answer."""
        held, tokens, began = "", 0, None
        async for indexed in generation.with_pulses():
            if indexed is None:
                yield None
                continue
            _, event = indexed
            if isinstance(event, Result):
                kind = "limit" if event.finish_reason != "stop" else "word" if event.stop_string else "eos"
                yield self._last(generation, held, tokens, kind, event.stop_string)
                return
            began = began or time.perf_counter()
            held, tokens = held + event.text, tokens + len(event.token_ids)
            if (end := self._end_in(held, time.perf_counter() - began)) is not None:
                generation.end_as("limit")
                yield self._last(generation, held[:end], tokens, "limit")
                return
            indent = _OPEN_INDENT.search(held) if self._body.n_indent > 0 else None
            shown = indent.start() if indent else len(held)
            if shown:
                yield {"index": 0, "content": held[:shown], "stop": False}
            held = held[shown:]

    def _end_in(self, text: str, seconds: float) -> int | None:
        """Where the answer ends: before a line with too small an indent, or with its line if it is late."""
        if 0 < self._body.t_max_predict_ms < 1000 * seconds and "\n" in text:
            text = text[: text.rindex("\n") + 1]
            late: int | None = len(text)
        else:
            late = None
        lines = re.finditer(r"\n([ \t]*)\S", text)
        return next((line.start() + 1 for line in lines if len(line[1]) < self._body.n_indent), late)

    def _last(
        self, generation: Generation, text: str, tokens: int, kind: str, word: str | None = None
    ) -> Json:
        [stats] = generation.stats
        read, first = stats.prompt_tokens - stats.cached_tokens, stats.time_to_first_token
        rest = (tokens - 1) / stats.tokens_per_second if stats.tokens_per_second else 0
        return {
            "index": 0,
            "content": text,
            "stop": True,
            "stop_type": kind,
            "stopping_word": word or "",
            "model": self.context.model,
            "truncated": self._is_truncated,
            "tokens_predicted": tokens,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.prompt_tokens + tokens,
            "timings": {
                "cache_n": stats.cached_tokens,
                **_timings("prompt", read, first),
                **_timings("predicted", tokens, rest),
                "draft_n": stats.drafted,
                "draft_n_accepted": stats.accepted,
            },
        }

    def _chosen(self, reply: Json) -> Json:
        """Only the `response_fields`, if there are any. A path such as "timings/prompt_n" stays one key."""

        def inside(value: Any, key: str) -> Any:
            return value.get(key) if isinstance(value, dict) else None

        found = {
            path: functools.reduce(inside, path.split("/"), reply) for path in self._body.response_fields
        }
        return {path: value for path, value in found.items() if value is not None} if found else reply


def _timings(stage: str, tokens: int, seconds: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{stage}_per_second": tokens / seconds if seconds else 0,
    }
