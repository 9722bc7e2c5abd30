"""Chat templates, found and rendered as transformers does it."""

import contextlib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from specdec.chat.control import ControlTokens, Marked
from specdec.chat.history import Habits, Message, with_thinking
from specdec.chat.messages import Messages, is_list_of_dicts, normalize_messages
from specdec.chat.parsers import ParserNames
from specdec.chat.parsers.reasoning import BlockState
from specdec.chat.sandbox import Sandbox
from specdec.chat.tracing import Gap, LabelledChat, Trace
from specdec.errors import BundleError, InvalidRequest
from specdec.files import read_json, read_text

log = logging.getLogger(__name__)

MAX_TEMPLATE_LENGTH = 256 << 10

_CUT = "SPECDECCUTSTHEPROMPTHERE"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. For us it only passes them on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    if len(format) > 256:
        raise SecurityError("its date format is too long")
    return datetime.now().strftime(format)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_SANDBOX = Sandbox(
    filters={"tojson": _to_json},
    functions={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
    extensions=[_GenerationTag, loopcontrols],
    trim_blocks=True,
    lstrip_blocks=True,
)


def find_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """A tokenizer's templates by name. Files of their own win over tokenizer_config.json."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja") if path.is_file()}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    stored = config.get("chat_template")
    if stored is None and (folder / "chat_template.json").is_file():  # where multimodal checkpoints keep it
        stored = read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    found = {"default": stored} if isinstance(stored, str) else dict(stored or {})
    if not all(isinstance(source, str) for source in found.values()):
        raise ValueError("chat_template is not text")
    return found


class ChatTemplate:
    """One compiled template, and what it shows of the way that its model reasons and calls tools."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any], parsers: ParserNames) -> None:
        try:
            if len(source) > MAX_TEMPLATE_LENGTH:
                raise ValueError(f"it is over {MAX_TEMPLATE_LENGTH} characters")
            self._template, tree = _SANDBOX.prepare(source), _SANDBOX.parse(source)
            self.roles = _named_roles(tree)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        except Exception as error:  # Jinja's parser, or Python's on the code that Jinja writes
            raise BundleError(
                f"The chat template is broken: {_one_line(error)}. Mend it, or use a raw prompt."
            ) from error
        self._defaults = {**special_tokens, "documents": None, "add_generation_prompt": True}
        self._reads_thinking = bool(re.search(r"""\.thinking\b|["']thinking["']""", source))
        self.calls = parsers.call_form(source)
        self.reasoning, self.expects_reasoning = parsers.reasoning_form(source)

    @cached_property
    def habits(self) -> Habits:
        habits = Habits.of(lambda messages, tools: self.render(messages, tools, {}))
        if not habits.is_read_by(self.calls):
            log.warning(
                "The chat template writes tool calls in a form that the tool call parser does not read, so "
                "calls may come back as content. Set tool_call_parser, or give another chat_template."
            )
        return habits

    def with_history(self, messages: list[Message], has_tools: bool) -> list[Message]:
        """The messages, with their calls and reasoning in the form that this template prints."""
        if self._reads_thinking:
            messages = [with_thinking(message) for message in messages]
        has_calls = any(message.get("tool_calls") for message in messages)
        return self.habits.adapt(messages, self.calls) if has_calls or has_tools else messages

    def effort_arguments(self, effort: str | None) -> dict[str, Any]:
        """The variables by which templates switch reasoning on and off, or name its level."""
        if effort is None:
            return {}
        level = self.reasoning.levels.get(effort, effort) if self.reasoning else effort
        return {"enable_thinking": effort != "none", "thinking": effort != "none", "reasoning_effort": level}

    def render(self, messages: Messages, tools: Messages | None, arguments: Mapping[str, Any]) -> str:
        variables = {**self._defaults, **arguments, "messages": messages, "tools": tools}
        try:
            return _SANDBOX.render(self._template, variables)
        except SecurityError as error:
            raise InvalidRequest(
                f"The chat template was stopped: {_one_line(error)}. Mend it, or use a raw prompt."
            ) from error
        except Exception as error:  # a template is a program, and can fail in any way on odd messages
            raise InvalidRequest(
                f"The chat template cannot render these messages: {_one_line(error)}. "
                "Check their roles and contents."
            ) from error


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered chat."""

    text: Marked
    template: ChatTemplate
    reasoning_state: BlockState
    gaps: tuple[Gap, ...] = ()
    """Where `text` has the template's markup between whole messages."""


class ChatTemplates:
    """Compiled on first use, so that a model with a broken template still completes raw prompts."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, Any],
        parsers: ParserNames | None = None,
    ) -> None:
        self.sources, self.special_tokens = sources, special_tokens
        self._parsers = parsers or ParserNames()
        self._compiled: dict[str, ChatTemplate] = {}

    @property
    def takes_tools(self) -> bool:
        try:
            return "tools" in self.template("tool_use" if "tool_use" in self.sources else "default").variables
        except (BundleError, InvalidRequest):
            return False

    def render(self, messages: Messages, tools: Messages | None, arguments: Mapping[str, Any] | None) -> str:
        return self.prompt(messages, tools, arguments).text.plain

    def prompt(
        self,
        messages: Messages,
        tools: Messages | None,
        arguments: Mapping[str, Any] | None,
        control: ControlTokens | None = None,
        effort: str | None = None,
    ) -> ChatPrompt:
        """The prompt for the assistant's next turn. `arguments["chat_template"]` picks a template by name."""
        if tools is not None and not is_list_of_dicts(tools):
            raise InvalidRequest("tools must be a list of dicts, each the JSON schema of a function.")
        if not isinstance(arguments, Mapping | None) or not all(
            isinstance(key, str) for key in arguments or ()
        ):
            raise InvalidRequest("template_args must be a dict from names to values.")
        extra = dict(arguments or {})
        if taken := extra.keys() & {"messages", "tools"}:
            raise InvalidRequest(f"template_args cannot set {min(taken)!r}. Pass it as its own argument.")
        usual = "tool_use" if tools is not None and "tool_use" in self.sources else "default"
        template = self.template(extra.pop("chat_template", usual))
        chat, mark = normalize_messages(messages, template.roles), ""
        try:
            if control is not None:
                mark = control.choose_mark(chat, tools, extra)
                chat, tools = [control.marked_message(m, mark) for m in chat], control.marked(tools, mark)
                extra = {
                    k: v if k in self.special_tokens else control.marked(v, mark) for k, v in extra.items()
                }
            labelled = LabelledChat(chat, tools)
            chat = template.with_history(chat, bool(tools))
        except (RecursionError, TypeError, ValueError) as error:
            raise InvalidRequest(
                f"The chat is nested too deeply, or is not JSON: {_one_line(error)}. Simplify it."
            ) from error
        extra = template.effort_arguments(effort) | extra
        is_continued = extra.pop("continue_final_message", False)
        render = partial(_left_open, template) if is_continued else template.render
        text, begun = render(chat, tools, extra), chat[-1]["content"] if is_continued else ""
        gaps: tuple[Gap, ...] = ()
        # A caller who sets a special token writes the markup too.
        if not extra.keys() & self.special_tokens.keys():
            with contextlib.suppress(InvalidRequest):
                rendering = render(
                    template.with_history(labelled.messages, bool(tools)), labelled.tools, extra
                )
                gaps = tuple(Trace(text, labelled, rendering).gaps())
        state = template.reasoning.state_after(text, begun) if template.reasoning else "closed"
        return ChatPrompt(Marked(text, mark), template, state, gaps)

    def template(self, name: Any) -> ChatTemplate:
        if not self.sources:
            raise InvalidRequest("This model has no chat template. Give the prompt as a string (--raw).")
        if not isinstance(name, str) or name not in self.sources:
            raise InvalidRequest(
                f"This model has no chat template named {name!r:.40}. "
                f"Set chat_template in template_args to one of {sorted(self.sources)}."
            )
        if name not in self._compiled:
            self._compiled[name] = ChatTemplate(self.sources[name], self.special_tokens, self._parsers)
        return self._compiled[name]


def _left_open(
    template: ChatTemplate, chat: list[Message], tools: Messages | None, arguments: Mapping[str, Any]
) -> str:
    """The prompt up to the end of the last message's text, so that the model goes on with that."""
    if arguments.get("add_generation_prompt"):
        raise InvalidRequest("continue_final_message and add_generation_prompt exclude each other. Give one.")
    if chat[-1].get("tool_calls"):
        raise InvalidRequest("continue_final_message needs a last message without tool calls. Leave it out.")
    last = chat[-1] | {"content": f"{chat[-1]['content']}{_CUT} "}
    text = template.render([*chat[:-1], last], tools, {**arguments, "add_generation_prompt": False})
    before, found, after = text.rpartition(_CUT)
    if not found:
        raise InvalidRequest(
            "The chat template does not print the last message, so continue_final_message cannot go on with "
            "it. Leave that option out."
        )
    return before if after.startswith(" ") else before.rstrip()  # this template trims messages


def _named_roles(tree: nodes.Template) -> frozenset[str]:
    """The strings that a template compares a role with, such as "ipython" in Llama 3's."""
    roles: set[str] = set()
    for comparison in tree.find_all(nodes.Compare):
        strings = {node.value for node in comparison.find_all(nodes.Const) if isinstance(node.value, str)}
        attributes = {node.attr for node in comparison.find_all(nodes.Getattr)}
        variables = {node.name for node in comparison.find_all(nodes.Name)}
        if "role" in strings | attributes | variables:
            roles |= strings - {"role"}
    return frozenset(roles)


def _one_line(error: Exception) -> str:
    """A template chooses its own error text, so that text gets no control characters and no second line."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", str(error)[:300]).strip(" .")
