"""Chat templates, rendered as transformers does it."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from specdec.chat import exact_json
from specdec.chat.control import ControlTokens, Marked
from specdec.chat.delivery import RejectedChat, deliver
from specdec.chat.history import Habits, Message, with_parts, with_thinking
from specdec.chat.messages import InvalidMessage, Messages, is_list_of_dicts, normalize_messages
from specdec.chat.parsers import ParserNames
from specdec.chat.parsers.reasoning import BlockState
from specdec.chat.sandbox import Sandbox
from specdec.chat.tracing import Gap
from specdec.errors import BundleError, InvalidRequest

MAX_TEMPLATE_LENGTH = 256 << 10

_CUT = "SPECDECCUTSTHEPROMPTHERE"
_PROBE = "1234567890"
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OUR_VARIABLES = frozenset({"messages", "tools"})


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

    def __init__(self, source: str, special_tokens: Mapping[str, Any], parsers: ParserNames) -> None:
        try:
            if len(source) > MAX_TEMPLATE_LENGTH:
                raise ValueError(f"it is over {MAX_TEMPLATE_LENGTH} characters")
            self._template, tree = _SANDBOX.prepare(source), _SANDBOX.parse(source)
            self.roles = _named_roles(tree)
            self.variables = meta.find_undeclared_variables(tree)
        except Exception as error:  # Jinja's parser, or Python's on the code that Jinja writes
            raise BundleError(
                f"The chat template is broken: {_one_line(error)}. Mend it, or use a raw prompt."
            ) from error
        self._defaults = {**special_tokens, "documents": None, "add_generation_prompt": True}
        self._reads_thinking = bool(re.search(r"""\.thinking\b|["']thinking["']""", source))
        self.calls = parsers.call_form(source)
        self._is_form_chosen = parsers.tool_calls != "auto"
        self.reasoning, self.expects_reasoning = parsers.reasoning_form(source)

    @cached_property
    def habits(self) -> Habits:
        return Habits.of(lambda messages, tools: self.render(self._with_contents(messages), tools, {}))

    @cached_property
    def _wants_parts(self) -> bool:
        def prints(message: Message) -> bool:
            with contextlib.suppress(RejectedChat):
                return _PROBE in self.render([message], None, {})
            return False

        message = {"role": "user", "content": _PROBE}
        return not prints(message) and prints(with_parts(message))

    def _with_contents(self, messages: list[Message]) -> list[Message]:
        return [with_parts(message) for message in messages] if self._wants_parts else messages

    @cached_property
    def _are_calls_read(self) -> bool:
        return self._is_form_chosen or self.habits.is_read_by(self.calls)

    def check_tools(self) -> None:
        """Refuse tools if the model would not see them, or if its calls would come back as content."""
        if "tools" not in self.variables:
            raise InvalidRequest("This model's chat template takes no tools. Describe them in a message.")
        if not self._are_calls_read:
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
                known = ", ".join(sorted(self.variables - _OUR_VARIABLES - self._defaults.keys())) or "none"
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
        level = self.reasoning.levels.get(effort, effort) if self.reasoning else effort
        return {"enable_thinking": effort != "none", "thinking": effort != "none", "reasoning_effort": level}

    def render_adapted(
        self, messages: list[Message], tools: Messages | None, arguments: Mapping[str, Any]
    ) -> str:
        """Render the messages, with calls, reasoning and contents in the form that this template prints."""
        if self._reads_thinking:
            messages = [with_thinking(message) for message in messages]
        if any("tool_calls" in message for message in messages):
            messages = self.habits.adapt(messages, self.calls)
        return self.render(self._with_contents(messages), tools, arguments)

    def render(self, messages: Messages, tools: Messages | None, arguments: Mapping[str, Any]) -> str:
        variables = {**self._defaults, **arguments, "messages": messages, "tools": tools}
        try:
            return _SANDBOX.render(self._template, variables)
        except SecurityError as error:
            raise InvalidRequest(
                f"The chat template was stopped: {_one_line(error)}. Mend it, or use a raw prompt."
            ) from error
        except Exception as error:  # a template is a program, and can fail in any way on odd messages
            raise RejectedChat(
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
    begun: str = ""
    """The text of a last message that the model goes on with."""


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

    def check_printing(self, origin: str) -> None:
        """Refuse templates that are broken, or that leave a plain question out of the prompt."""
        for name in self.sources:
            self.template(name)
        if "default" in self.sources and not self._prints_a_question():
            raise BundleError(
                f"{origin} is no chat template: it does not print a user's message. Give a Jinja template "
                "that loops over `messages`. A system prompt belongs in a system message."
            )

    def _prints_a_question(self) -> bool:
        try:
            self.prompt([{"role": "user", "content": "Hello"}], None, None)
        except InvalidMessage:
            return False
        except RejectedChat:  # it may need tools or template_args, and each request is checked with its own
            return "messages" in self.template("default").variables
        return True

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
        if taken := extra.keys() & _OUR_VARIABLES:
            raise InvalidRequest(f"template_args cannot set {min(taken)!r}. Pass it as its own argument.")
        usual = "tool_use" if tools is not None and "tool_use" in self.sources else "default"
        template = self.template(extra.pop("chat_template", usual))
        chat, mark = normalize_messages(messages, template.roles), ""
        is_continued = extra.pop("continue_final_message", False)
        extra = template.checked_arguments(extra)
        if tools:
            template.check_tools()
        if is_continued:
            _check_continuable(chat, extra)
        try:
            if control is not None:
                mark = control.choose_mark(chat, tools, extra)
                chat, tools = [control.marked_message(m, mark) for m in chat], control.marked(tools, mark)
                extra = {
                    k: v if k in self.special_tokens else control.marked(v, mark) for k, v in extra.items()
                }
            render = partial(_left_open, template) if is_continued else template.render_adapted
            render = partial(render, arguments=template.effort_arguments(effort) | extra)
            delivered = deliver(render, chat, tools, template.calls, mark)
        except InvalidRequest:
            raise
        except (RecursionError, TypeError, ValueError) as error:
            raise InvalidRequest(
                f"The chat is nested too deeply, or is not JSON: {_one_line(error)}. Simplify it."
            ) from error
        text, begun = delivered.prompt, chat[-1]["content"] if is_continued else ""
        # A caller who sets a special token writes the markup too, and could pass any text off as markup.
        gaps = () if extra.keys() & self.special_tokens.keys() else delivered.gaps
        state = template.reasoning.state_after(text, begun) if template.reasoning else "closed"
        return ChatPrompt(Marked(text, mark), template, state, gaps, begun)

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


def _check_continuable(chat: list[Message], arguments: Mapping[str, Any]) -> None:
    if arguments.get("add_generation_prompt"):
        raise InvalidRequest("continue_final_message and add_generation_prompt exclude each other. Give one.")
    if chat[-1].get("tool_calls"):
        raise InvalidRequest("continue_final_message needs a last message without tool calls. Leave it out.")


def _left_open(
    template: ChatTemplate, chat: list[Message], tools: Messages | None, arguments: Mapping[str, Any]
) -> str:
    """The prompt up to the end of the last message's text, so that the model goes on with that."""
    last = chat[-1] | {"content": f"{chat[-1]['content']}{_CUT} "}
    text = template.render_adapted([*chat[:-1], last], tools, {**arguments, "add_generation_prompt": False})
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
