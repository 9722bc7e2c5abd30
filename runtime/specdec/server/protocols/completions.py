"""OpenAI's /v1/completions."""

import asyncio
import math
from typing import Any, ClassVar

from specdec.results import Chunk, Result, TokenLogprobs
from specdec.server.errors import invalid
from specdec.server.protocols.choices import LEAST_LOGPROB, ChoicesBody, ChoicesTranslator, Part, spell
from specdec.server.protocols.fields import Json
from specdec.server.request import GenerationRequest


class CompletionBody(ChoicesBody):
    neutral: ClassVar = ChoicesBody.neutral | {"add_special_tokens": (True,), "reasoning_effort": ("none",)}
    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    suffix: str | None = None


class Completions(ChoicesTranslator):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _read(self, fields: Json) -> GenerationRequest:
        body = self._body = CompletionBody.parse(fields, self.context.record)
        options = body.options()
        options["logprobs"], options["prompt_logprobs"] = body.logprobs, body.logprobs if body.echo else None
        prompts = [body.prompt] if _is_prompt(body.prompt) else body.prompt
        if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
            raise invalid("prompt", "prompt must be a string, a list of token ids, or a list of either.")
        # Editors send an empty suffix at the end of a file, and other clients send one that means nothing.
        is_text = all(isinstance(prompt, str) for prompt in prompts)
        if body.suffix or (body.suffix == "" and is_text and not body.echo and self._engine.fills_middle):
            options["suffix"] = body.suffix
        if body.echo and (body.suffix or options.get("token_healing")):
            raise invalid("echo", "echo goes with neither suffix nor token_healing. Leave it out.")
        self._echo = body.echo
        self._offsets: dict[int, int] = {}
        """For each choice that has begun: where in its text the next token starts."""
        return GenerationRequest(prompts, options, body.stream, body.n)

    async def _part(self, index: int, event: Chunk | Result) -> Part:
        part = await super()._part(index, event)
        if index not in self._offsets:
            self._offsets[index] = 0
            if self._echo:
                await asyncio.to_thread(self._prepend_prompt, part, event.prompt_logprobs)
        return part

    def _prepend_prompt(self, part: Part, scored: list[TokenLogprobs] | None) -> None:
        prompt, tokenizer = self.request.prompts[part.index // self.request.n], self._engine.tokenizer
        ids = self._engine.tokenize(prompt)
        text = prompt if isinstance(prompt, str) else tokenizer.decode(ids, skip_special_tokens=False)
        part.text = text + part.text
        if scored is not None:
            part.logprobs = [TokenLogprobs(ids[0], math.nan, ()), *scored, *part.logprobs]
            # The tokenizer may have put a start token or a space before the text.
            self._offsets[part.index] = len(text) - sum(_characters(tokenizer.token_bytes(i)) for i in ids)

    def _content(self, part: Part) -> Json:
        return {"text": part.text}

    def _logprobs(self, part: Part) -> Json:
        token_bytes = self._engine.tokenizer.token_bytes
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in part.logprobs:
            data, scored = token_bytes(entry.token_id), not math.isnan(entry.logprob)
            listed = (*entry.top, (entry.token_id, entry.logprob))  # OpenAI always lists the chosen token
            top = {spell(token_bytes(token)): max(logprob, LEAST_LOGPROB) for token, logprob in listed}
            columns["tokens"].append(spell(data))
            columns["token_logprobs"].append(max(entry.logprob, LEAST_LOGPROB) if scored else None)
            columns["top_logprobs"].append(top if scored else None)
            columns["text_offset"].append(max(self._offsets[part.index], 0))
            self._offsets[part.index] += _characters(data)
        return columns


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})


def _characters(data: bytes) -> int:
    """How many begin in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
