"""OpenAI's /v1/responses."""

import itertools
import time
from collections.abc import AsyncIterator, Container, Iterator
from typing import Any

import pydantic_core

from specdec.errors import InvalidRequest
from specdec.options import RequestOptions
from specdec.results import Result
from specdec.server.callers import Caller
from specdec.server.encoding import encode
from specdec.server.errors import ApiError, unsupported
from specdec.server.generation import Generation
from specdec.server.protocols import tools
from specdec.server.protocols.blocks import Block, Blocks, Step
from specdec.server.protocols.fields import Json
from specdec.server.protocols.responses_body import (
    TOOL_KINDS,
    Conversation,
    ResponsesBody,
    fill_toolbox,
    messages,
    typed_items,
)
from specdec.server.protocols.strictness import largest_strict_set
from specdec.server.protocols.translator import Translator
from specdec.server.request import GenerationRequest
from specdec.server.store import Recalled, ResponseStore, Stored

_REPEATED = {
    *("instructions", "max_output_tokens", "metadata", "prompt_cache_key", "reasoning", "text"),
    *("temperature", "top_p", "tools", "tool_choice", "parallel_tool_calls", "previous_response_id"),
}
"""The fields of a request that its response repeats."""
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
"""For each type of item: what its id begins with, and the name of the events that bring its text."""


class Responses(Translator):
    named_events = has_messages = True

    @staticmethod
    def recall(fields: Json, caller: Caller, store: ResponseStore) -> Recalled:
        history: tuple[bytes, ...] = ()
        if (previous := fields.get("previous_response_id")) and isinstance(previous, str):
            stored = store.get(previous, caller.api_key) if previous.startswith("resp_") else None
            if not stored or stored.caller != caller:
                raise not_stored(previous, "previous_response_id", 400)
            history = (*stored.input, *stored.output)
        items = {}
        for index, id_ in references(fields):
            if (item := store.item(id_, caller)) is None:
                raise not_stored(id_, f"input[{index}].id", 404)
            items[index] = item
        return Recalled(history, items)

    def _read(self, fields: Json) -> GenerationRequest:
        context = self.context
        self._toolbox = tools.Toolbox(context.record)
        given = self._with_items_in_place(typed_items(fields.get("input")))
        runnable = self._toolbox.runnable(fields.get("tools"), TOOL_KINDS)
        body = self._body = ResponsesBody.parse(fields | {"input": given, "tools": runnable}, context.record)
        if (logprobs := "message.output_text.logprobs") in body.include:
            raise unsupported("include", f"This route cannot include {logprobs}. Use /v1/chat/completions.")
        earlier = Conversation.parse({"input": list(map(pydantic_core.from_json, context.recalled.history))})
        items = earlier.input + body.input
        fill_toolbox(self._toolbox, body.tools, items)
        options = body.options()
        options["max_tokens"], options["json_schema"] = body.max_output_tokens, body.text.definition()
        options["reasoning_effort"] = body.reasoning.effort
        self._blocks, self._numbers = Blocks(), itertools.count()
        # These two are made here, off the event loop, since they can be large.
        self._repeated = body.model_dump(include=_REPEATED, by_alias=True)
        self._repeated["tools"] = list(filter(None, self._repeated["tools"]))
        self._repeated["store"] = body.store and context.store.is_on
        own = map(pydantic_core.to_json, given or ()) if self._repeated["store"] else ()
        self._input = (*context.recalled.history, *own)
        return GenerationRequest(
            [messages(body.instructions, items)], options | self._tool_options(), body.stream
        )

    def _with_items_in_place(self, given: Any) -> Any:
        """The unchecked input, with each stored item in its reference's place, and only tools that we run."""
        for index, item in enumerate(given if isinstance(given, list) else ()):
            if stored := self.context.recalled.items.get(index):
                given[index] = pydantic_core.from_json(stored)
            elif isinstance(item, dict) and item["type"] == "additional_tools":
                item["tools"] = self._toolbox.runnable(item.get("tools"), TOOL_KINDS)
        return given

    def _tool_options(self, strict: Container[str] = ()) -> RequestOptions:
        return self._toolbox.choose(self._body.tool_choice, self._body.parallel_tool_calls, strict)

    async def settle(self) -> None:
        """A tool that leaves `strict` out is strict if it can be. The response shows what each became."""
        options = self.request.options

        async def can_hold(names: set[str]) -> bool:
            try:
                await self._engine.acheck(
                    [{"role": "user", "content": "Hello"}], **options | self._tool_options(names)
                )
            except InvalidRequest:
                return False
            return True

        strict = await largest_strict_set(self._toolbox.undecided, can_hold)
        options.update(self._tool_options(strict))
        for shown in self._repeated["tools"]:
            namespace = shown["name"] if shown["type"] == "namespace" else None
            for tool in shown["tools"] if namespace else [shown]:
                if tool["type"] == "function" and tool["strict"] is None:
                    tool["strict"] = tools.full_name(tool["name"], namespace) in strict

    async def whole(self, generation: Generation) -> Json:
        async for _, event in generation:
            list(self._blocks.steps(event))
        assert isinstance(event, Result)
        return await self._finished(event)

    async def events(self, generation: Generation) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))
        async for indexed in generation.with_pulses():
            if indexed is None:  # Codex counts only events as a sign of life, and no comment
                yield self._event("in_progress", response=self._response("in_progress"))
                continue
            _, event = indexed
            for step in self._blocks.steps(event):
                for told in self._tell(step):
                    yield told
        assert isinstance(event, Result)
        response = await self._finished(event)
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
        block, is_call, kind = step.block, step.block.kind == "call", self._type(step.block)
        stem = _ITEMS[kind][1]
        place: Json = {"item_id": self._id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if step.action == "open":
            yield self._event(
                "output_item.added", output_index=block.index, item=self._item(block, "in_progress")
            )
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        elif step.action == "add":  # a call comes in one step
            text = tools.free_text(step.text) if kind == "custom_tool_call" else step.text
            yield self._event(f"{stem}.delta", **place, **logprobs, delta=text)
        else:
            item = self._item(block, _status(block))
            if is_call:
                written = {name: item[name] for name in ("name", "arguments", "input") if name in item}
                yield self._event(f"{stem}.done", **place, **written)
            else:
                yield self._event(f"{stem}.done", **place, **logprobs, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _type(self, block: Block) -> str:
        if block.name is None:
            return "reasoning" if block.kind == "reasoning" else "message"
        return "custom_tool_call" if self._toolbox.origins[block.name].is_free_text else "function_call"

    def _id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self.context.id}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status, "type": self._type(block)}
        if block.name is not None:
            origin = self._toolbox.origins[block.name]
            item |= {"call_id": block.call_id, "name": origin.name}
            item |= {"namespace": origin.namespace} if origin.namespace else {}
            if origin.is_free_text:
                return item | {"input": block.text and tools.free_text(block.text)}
            return item | {"arguments": block.text}
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"summary": []}
        return item | {"role": "assistant"}

    async def _finished(self, result: Result) -> Json:
        """It is stored before it is sent, since a client may continue it at once."""
        status = "completed" if result.finish_reason == "stop" else "incomplete"
        stats, blocks, length = result.stats, self._blocks.all, len(result.token_ids)
        response: Json = self._response(status) | {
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
        if response["store"]:
            output = tuple([b"".join(await encode(item)) for item in response["output"]])
            stored = Stored(self.context.caller, await encode(response), self._input, output)
            response["store"] = self.context.store.put(self.context.id, stored)
        return response

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.context.id}",
            "object": "response",
            "created_at": self._created,
            "model": self.context.model,
            "status": status,
            "output": [],
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._repeated,
        }


def references(fields: Json) -> Iterator[tuple[int, Any]]:
    """The place and the id of each reference in a body that is not checked yet."""
    items = typed_items(fields.get("input"))
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, dict) and item["type"] == "item_reference":
            yield index, item.get("id")


def not_stored(id_: object, param: str, status: int) -> ApiError:
    """The same whether it never existed or is another caller's."""
    message = (
        f"{id_!r:.80} was not found. It was not stored, has expired, or belongs to another API key, user or "
        "prompt_cache_key. Send the whole conversation in input."
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(status, message, param=param, code=code)


def _status(block: Block) -> str:
    return "incomplete" if block.cut_short else "completed"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def token_count(count: int) -> Json:
    """The reply of /v1/responses/input_tokens."""
    return {"object": "response.input_tokens", "input_tokens": count}
