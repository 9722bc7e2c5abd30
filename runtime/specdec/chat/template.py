"""One chat template, rendered as transformers does it, and what it shows of its model."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from specdec.chat import exact_json
from specdec.chat.delivery import RejectedChat
from specdec.chat.efforts import by_nearness
from specdec.chat.forms import Evidence
from specdec.chat.history import Habits, Message, with_parts, with_reasoning, with_thinking
from specdec.chat.images import ChatImages
from specdec.chat.messages import Messages
from specdec.chat.parsers import ParserNames
from specdec.chat.parsers.form import CallForm
from specdec.chat.parsers.reasoning import ReasoningForm
from specdec.chat.sandbox import Sandbox
from specdec.errors import BundleError, InvalidRequest

MAX_TEMPLATE_LENGTH = 256 << 10

_PROBE = "1234567890"
_THINKING_SWITCHES = ("enable_thinking", "thinking")
OUR_VARIABLES = frozenset({"messages", "tools"})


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
    value = list(value) if isinstance(value, Iterator) else value  # what `map` gives
    return exact_json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_SANDBOX = Sandbox(
    filters={"tojson": _to_json},
    functions={"raise_exception": _raise_exception, "strftime_now": _strftime_now},
    extensions=[_GenerationTag, loopcontrols],
    trim_blocks=True,
    lstrip_blocks=True,
)


class ChatTemplate:
    """One compiled template, and what it shows of the way that its model reasons and calls tools."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, Any], parsers: ParserNames, response_template: Any
    ) -> None:
        try:
            if len(source) > MAX_TEMPLATE_LENGTH:
                raise ValueError(f"it is over {MAX_TEMPLATE_LENGTH} characters")
            self._template, tree = _SANDBOX.prepare(source), _SANDBOX.parse(source)
            self.roles = _named_roles(tree)
            self.variables = meta.find_undeclared_variables(tree)
        except Exception as error:  # Jinja's parser, or Python's on the code that Jinja writes
            raise BundleError(
                f"The chat template is broken: {one_line(error)}. Mend it, or use a raw prompt."
            ) from error
        self._defaults = {**special_tokens, "documents": None, "add_generation_prompt": True}
        self._reads_thinking = bool(re.search(r"""\.thinking\b|["']thinking["']""", source))
        self._efforts: dict[str, dict[str, Any]] = {}
        self._parsers, self._signed_form = parsers, parsers.call_form(source)
        self._evidence = Evidence(source, response_template, self._render_closed)

    @cached_property
    def _reasoning(self) -> tuple[ReasoningForm | None, bool]:
        return self._evidence.reasoning_form(self._parsers)

    @property
    def reasoning(self) -> ReasoningForm | None:
        return self._reasoning[0]

    @property
    def expects_reasoning(self) -> bool:
        return self._reasoning[1]

    @cached_property
    def _read_form(self) -> CallForm | None:
        if self._parsers.tool_calls != "auto":
            return self._signed_form
        return self._evidence.call_form(self._signed_form, self.habits, self.reasoning)

    @property
    def calls(self) -> CallForm:
        """Where no form reads the model's calls, tools are refused, and this one only writes past calls."""
        return self._read_form or self._signed_form

    @property
    def takes_tools(self) -> bool:
        """A template that prints calls and has no place for tools, as DeepSeek's, gets them in a message."""
        return ("tools" in self.variables or self.habits.prints_calls) and self._read_form is not None

    @cached_property
    def habits(self) -> Habits:
        if "tool_calls" not in self._evidence.source:
            return Habits(prints_calls=False)
        return Habits.of(lambda messages, tools: self.render(self._with_contents(messages), tools, {}))

    def _render_closed(self, messages: list[Message], tools: list[Message]) -> str:
        return self.render(self._with_contents(messages), tools, {"add_generation_prompt": False})

    def _renders(self, messages: list[Message], arguments: Mapping[str, Any]) -> bool:
        with contextlib.suppress(RejectedChat):
            return self.render(messages, None, arguments) is not None
        return False

    @cached_property
    def _wants_parts(self) -> bool:
        def prints(message: Message) -> bool:
            with contextlib.suppress(RejectedChat):
                return _PROBE in self.render([message], None, {})
            return False

        message = {"role": "user", "content": _PROBE}
        return not prints(message) and prints(with_parts(message))

    @cached_property
    def _wants_reasoning(self) -> bool:
        """It rejects an answer that has no field for reasoning."""
        chat = [{"role": role, "content": _PROBE} for role in ("user", "assistant", "user")]
        return not self._renders(chat, {}) and self._renders(list(map(with_reasoning, chat)), {})

    def _with_contents(self, messages: list[Message]) -> list[Message]:
        if any(message["role"] == "assistant" for message in messages) and self._wants_reasoning:
            messages = list(map(with_reasoning, messages))
        return [with_parts(message) for message in messages] if self._wants_parts else messages

    def check_tools(self) -> None:
        """Refuse tools if the model would not see them, or if its calls would come back as content."""
        if "tools" not in self.variables and not self.habits.prints_calls:
            raise InvalidRequest("This model's chat template takes no tools. Describe them in a message.")
        if not self.takes_tools:
            raise InvalidRequest(
                "The chat template writes tool calls in a form that no tool call parser reads, so calls "
                "would come back as content. Leave the tools out, or load the model with a "
                "tool_call_parser or another chat_template."
            )

    def checked_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """`template_args` as this template reads them. One that it would ignore is refused."""
        checked = dict(arguments)
        switches = self.variables.intersection(_THINKING_SWITCHES)
        for name in sorted(arguments.keys() - self.variables - {"add_generation_prompt"}):
            value = checked.pop(name)
            if name in _THINKING_SWITCHES and switches:  # clients know the switch by one family's name
                checked.setdefault(min(switches), value)
            elif name in _THINKING_SWITCHES and bool(value) == self.expects_reasoning:
                continue  # the model does what is asked without a switch
            elif value is not None:
                known = ", ".join(sorted(self.variables - OUR_VARIABLES - self._defaults.keys())) or "none"
                is_about_reasoning = name in (*_THINKING_SWITCHES, "reasoning_effort")
                cure = "Use the option reasoning_effort" if is_about_reasoning else "Leave it out"
                raise InvalidRequest(
                    f"template_args sets {name!r:.40}, which the chat template does not read. {cure}. "
                    f"The template's own variables: {known:.200}."
                )
        return checked

    def effort_arguments(self, effort: str | None) -> dict[str, Any]:
        """The variables by which templates switch reasoning on and off, or name its level."""
        if effort is None:
            return {}
        if effort not in self._efforts:
            self._efforts[effort] = self._nearest_effort(effort)
        return self._efforts[effort]

    def _nearest_effort(self, effort: str) -> dict[str, Any]:
        """Templates reject the levels that their model lacks. Some also reject the switches."""
        level = self.reasoning.levels.get(effort, effort) if self.reasoning else effort
        switches: dict[str, Any] = dict.fromkeys(_THINKING_SWITCHES, effort != "none")
        tried = [
            given | {"reasoning_effort": near} for given in (switches, {}) for near in by_nearness(level)
        ]
        question = self._with_contents([{"role": "user", "content": _PROBE}])
        return next((given for given in (*tried, switches, {}) if self._renders(question, given)), tried[0])

    def adapted(self, messages: list[Message]) -> list[Message]:
        """With calls and reasoning in the form that this template prints."""
        if self._reads_thinking:
            messages = [with_thinking(message) for message in messages]
        if any("tool_calls" in message for message in messages):
            messages = self.habits.adapt(messages, self.calls)
        return messages

    def render_adapted(
        self,
        messages: list[Message],
        tools: Messages | None,
        arguments: Mapping[str, Any],
        images: ChatImages | None = None,
    ) -> str:
        messages = self.adapted(messages)
        if images is None:
            return self.render(self._with_contents(messages), tools, arguments)
        takes_parts = images.placeholder in self._image_rendering
        shown = [images.for_template(message, takes_parts) for message in messages]
        text = images.expanded(
            self.render(self._with_contents(shown), tools, arguments), images.order(messages)
        )
        if text is None:
            raise RejectedChat(
                f"The chat template does not write {images.placeholder!r} once for each image. "
                "Put the images in a user's message, or give a chat_template that prints them."
            )
        return text

    @cached_property
    def _image_rendering(self) -> str:
        """Of a user's message with an image among its parts."""
        with contextlib.suppress(RejectedChat):
            parts = [{"type": "image"}, {"type": "text", "text": _PROBE}]
            return self.render([{"role": "user", "content": parts}], None, {})
        return ""

    def render(self, messages: Messages, tools: Messages | None, arguments: Mapping[str, Any]) -> str:
        variables = {**self._defaults, **arguments, "messages": messages, "tools": tools}
        try:
            return _SANDBOX.render(self._template, variables)
        except SecurityError as error:
            raise InvalidRequest(
                f"The chat template was stopped: {one_line(error)}. Mend it, or use a raw prompt."
            ) from error
        except Exception as error:  # a template is a program, and can fail in any way on odd messages
            raise RejectedChat(
                f"The chat template cannot render these messages: {one_line(error)}. "
                "Check their roles and contents."
            ) from error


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


def one_line(error: Exception) -> str:
    """A template chooses its own error text, so that text gets no control characters and no second line."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", str(error)[:300]).strip(" .")
