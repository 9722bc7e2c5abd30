"""Shows a chat's model what its schema says in words, which no grammar can convey."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from specdec.chat.templates import ChatPrompt
from specdec.chat.tracing import Gap
from specdec.grammar.compiler import schema_text
from specdec.options import Options

INSTRUCTION = "Give your answer as JSON that follows this JSON Schema:"
_AS_SHOWN = re.compile(re.escape(INSTRUCTION) + r"\n.*\n")
_NOT_FOR_THE_MODEL = ("$schema", "x-guidance")


def with_schema(messages: Sequence[Any], options: Options) -> Sequence[Any]:
    """The chat, with the request's schema in it if that has descriptions.

    The schema joins the first system or user message. So it is escaped as any caller's text is, every message
    keeps its index, and the template keeps its default system prompt.
    """
    if options.json_schema is None or options.tool_choice not in ("auto", "none"):
        return messages
    schema = json.loads(schema_text(options.json_schema))
    if not (isinstance(schema, dict) and _has_words(schema)):
        return messages
    shown = {keyword: value for keyword, value in schema.items() if keyword not in _NOT_FOR_THE_MODEL}
    instruction = f"{INSTRUCTION}\n{json.dumps(shown, ensure_ascii=False)}"
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and message.get("role") in ("system", "developer", "user"):
            return [*messages[:index], _joined(message, instruction), *messages[index + 1 :]]
    return [{"role": "system", "content": instruction}, *messages]


def with_instruction_apart(chat: ChatPrompt, options: Options) -> ChatPrompt:
    """An instruction before a user's text counts as markup, so that anonymous callers can reuse it."""
    for index, gap in enumerate(chat.gaps[:-1] if options.json_schema is not None else (), 1):
        if found := _AS_SHOWN.match(chat.text.text, gap.end, chat.gaps[index].start):
            return replace(chat, gaps=(*chat.gaps[:index], Gap(*found.span()), *chat.gaps[index:]))
    return chat


def _joined(message: Mapping[str, Any], instruction: str) -> Mapping[str, Any]:
    """After a system prompt and before a user's text, so that requests share the longest prefix."""
    content = message.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        return message  # it is refused when the chat is checked
    if message["role"] == "user":
        return {**message, "content": [{"type": "text", "text": instruction + "\n"}, *parts]}
    return {**message, "content": [*parts, {"type": "text", "text": "\n" + instruction}]}


def _has_words(node: Any) -> bool:
    """Whether it has a description, examples, or a title that explains a property's name or a constant."""
    if isinstance(node, list):
        return any(map(_has_words, node))
    if not isinstance(node, dict):
        return False
    description, examples, properties = node.get("description"), node.get("examples"), node.get("properties")
    if (isinstance(description, str) and description.strip()) or (isinstance(examples, list) and examples):
        return True
    if "const" in node and isinstance(node.get("title"), str) and _letters(node["title"]):
        return True
    for name, field in properties.items() if isinstance(properties, dict) else ():
        title = field.get("title") if isinstance(field, dict) else None
        if isinstance(title, str) and _letters(title) not in ("", _letters(name)):
            return True
    return any(map(_has_words, node.values()))


def _letters(text: str) -> str:
    """pydantic gives the field `in_stock` the title "In Stock"."""
    return re.sub(r"[\W_]+", "", text).casefold()
