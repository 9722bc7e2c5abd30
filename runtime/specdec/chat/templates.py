"""A tokenizer's chat templates, and the way from a chat to its prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from specdec.chat.control import ControlTokens, Marked
from specdec.chat.delivery import RejectedChat, deliver
from specdec.chat.history import Message
from specdec.chat.images import NO_IMAGES, ChatImages, ImageSink
from specdec.chat.messages import InvalidMessage, Messages, is_list_of_dicts, normalize_messages
from specdec.chat.parsers import ParserNames
from specdec.chat.parsers.reasoning import BlockState
from specdec.chat.template import OUR_VARIABLES, ChatTemplate, one_line
from specdec.chat.tracing import Gap
from specdec.errors import BundleError, InvalidRequest

_CUT = "SPECDECCUTSTHEPROMPTHERE"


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
    images: tuple[int, ...] = ()
    """In the order of `text`, each by its number in the order in which they were read."""


class ChatTemplates:
    """Compiled on first use, so that a model with a broken template still completes raw prompts."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, Any],
        parsers: ParserNames | None = None,
        response_template: Any = None,
    ) -> None:
        """`response_template` is that of the tokenizer's config."""
        self.sources, self.special_tokens = sources, special_tokens
        self._response_template = response_template
        self._parsers = parsers or ParserNames()
        self._compiled: dict[str, ChatTemplate] = {}

    @property
    def takes_tools(self) -> bool:
        return not self.why_no_tools()

    def why_no_tools(self) -> str:
        """Empty if tools are taken."""
        try:
            self.template("tool_use" if "tool_use" in self.sources else "default").check_tools()
        except (BundleError, InvalidRequest) as error:
            return str(error)
        return ""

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
        sink: ImageSink | str = NO_IMAGES,
    ) -> ChatPrompt:
        """The prompt for the assistant's next turn. `arguments["chat_template"]` picks a template by name."""
        if tools is not None and not is_list_of_dicts(tools):
            raise InvalidRequest("tools must be a list of dicts, each the JSON schema of a function.")
        if not isinstance(arguments, Mapping | None) or not all(
            isinstance(key, str) for key in arguments or ()
        ):
            raise InvalidRequest("template_args must be a dict from names to values.")
        extra = dict(arguments or {})
        if taken := extra.keys() & OUR_VARIABLES:
            raise InvalidRequest(f"template_args cannot set {min(taken)!r}. Pass it as its own argument.")
        usual = "tool_use" if tools is not None and "tool_use" in self.sources else "default"
        template = self.template(extra.pop("chat_template", usual))
        seen = sink if isinstance(sink, str) else ChatImages(sink)
        chat, mark = normalize_messages(messages, template.roles, seen), ""
        images = seen if isinstance(seen, ChatImages) and seen.order(chat) else None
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
            render = partial(render, arguments=template.effort_arguments(effort) | extra, images=images)
            delivered = deliver(render, chat, tools, template.calls, mark)
        except InvalidRequest:
            raise
        except (RecursionError, TypeError, ValueError) as error:
            raise InvalidRequest(
                f"The chat is nested too deeply, or is not JSON: {one_line(error)}. Simplify it."
            ) from error
        text, begun = delivered.prompt, chat[-1]["content"] if is_continued else ""
        # A caller who sets a special token writes the markup too, and could pass any text off as markup.
        gaps = () if extra.keys() & self.special_tokens.keys() else delivered.gaps
        state = template.reasoning.state_after(text, begun) if template.reasoning else "closed"
        order = images.order(template.adapted(delivered.messages)) if images else ()
        return ChatPrompt(Marked(text, mark), template, state, gaps, begun, tuple(order))

    def template(self, name: Any) -> ChatTemplate:
        if not self.sources:
            raise InvalidRequest("This model has no chat template. Give the prompt as a string (--raw).")
        if not isinstance(name, str) or name not in self.sources:
            raise InvalidRequest(
                f"This model has no chat template named {name!r:.40}. "
                f"Set chat_template in template_args to one of {sorted(self.sources)}."
            )
        if name not in self._compiled:
            self._compiled[name] = ChatTemplate(
                self.sources[name], self.special_tokens, self._parsers, self._response_template
            )
        return self._compiled[name]


def _check_continuable(chat: list[Message], arguments: Mapping[str, Any]) -> None:
    if arguments.get("add_generation_prompt"):
        raise InvalidRequest("continue_final_message and add_generation_prompt exclude each other. Give one.")
    if chat[-1].get("tool_calls"):
        raise InvalidRequest("continue_final_message needs a last message without tool calls. Leave it out.")


def _left_open(
    template: ChatTemplate,
    chat: list[Message],
    tools: Messages | None,
    arguments: Mapping[str, Any],
    images: ChatImages | None,
) -> str:
    """The prompt up to the end of the last message's text, so that the model goes on with that."""
    last = chat[-1] | {"content": f"{chat[-1]['content']}{_CUT} "}
    text = template.render_adapted(
        [*chat[:-1], last], tools, {**arguments, "add_generation_prompt": False}, images
    )
    before, found, after = text.rpartition(_CUT)
    if not found:
        raise InvalidRequest(
            "The chat template does not print the last message, so continue_final_message cannot go on with "
            "it. Leave that option out."
        )
    return before if after.startswith(" ") else before.rstrip()  # this template trims messages
