"""From a request's options to its reply's shape: the grammar that holds it, and the parser that reads it."""

import contextlib
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from specdec.chat.parsers.form import CallForm
from specdec.chat.parsers.lark import SPACE, Lark
from specdec.chat.parsers.parser import Layout, Parser
from specdec.chat.parsers.reply import Reply
from specdec.chat.parsers.tools import Tool, read_tools
from specdec.chat.templates import ChatPrompt
from specdec.core.sequence import Event
from specdec.engine.answers import AnswerCheck, schema_name
from specdec.errors import InvalidRequest
from specdec.grammar.compiler import Grammars, schema_text
from specdec.grammar.constraints import Either, Free, Rule, Switch, Vocabulary
from specdec.grammar.json_schema import name_keyword, prepare_schema
from specdec.grammar.json_schema.rewrite import LONG
from specdec.options import Options

EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
"""Tokens of reasoning, for a model whose template knows no levels. Higher efforts have no limit."""
_NOT_HELD = "Calls cannot be held to the schemas in tools"


class ReplyPlanner:
    """Makes each request's grammar and parser, so that the two agree on what counts as a call."""

    def __init__(self, grammars: Grammars, vocabulary: Vocabulary) -> None:
        self._grammars, self._vocabulary = grammars, vocabulary

    def plan(self, chat: ChatPrompt | None, options: Options) -> tuple[Rule | None, Parser | None]:
        if chat is None:
            return self._content_rule(options), None
        tools = _tools_on_offer(options)
        layout = _layout(chat, options, tools)
        answer = partial(self._answer_rule, layout, options, tools)
        rule = self._after_reasoning(layout, answer, _budget(chat, options), _is_dictated(options))
        return rule, Parser(layout, Reply(tools, options.parallel_tool_calls, options.tool_choice != "auto"))

    def checked(self, options: Options, listener: Callable[[Event], None]) -> Callable[[Event], None]:
        """The listener, behind a check of the finished answer and calls if they have schemas to meet."""
        is_demanded = options.tool_choice not in ("auto", "none")
        tools = [tool for tool in _tools_on_offer(options).values() if tool.strict or is_demanded]
        schemas = {schema_name(tool.name): tool.parameters.node for tool in tools}
        if options.json_schema is not None:
            schemas[schema_name(None)] = json.loads(schema_text(options.json_schema))
        if not schemas:
            return listener
        validator = self._grammars.validator(schemas, options.cache_key)
        return AnswerCheck(validator, frozenset(schemas), is_demanded, listener)

    def _after_reasoning(
        self, layout: Layout, answer: Callable[[], Rule | None], budget: int | None, dictated: bool
    ) -> Rule | None:
        """`answer` makes a new rule each time, since an answer may come with reasoning or without."""
        form, rule, vocabulary = layout.reasoning, answer(), self._vocabulary
        if form is None or layout.state == "closed" or (rule is None and budget is None):
            return rule
        free = Free(vocabulary)
        thought = Free(vocabulary, may_end=not dictated)
        block = Switch(
            vocabulary, thought, [form.closer], rule or free, gap=True, limit=budget, own_line=form.own_line
        )
        if layout.state == "open":
            return block
        return Switch(vocabulary, answer() or free, [form.opener], block, at_start=True)

    def _answer_rule(self, layout: Layout, options: Options, tools: dict[str, Tool]) -> Rule | None:
        form, vocabulary, content = layout.calls, self._vocabulary, self._content_rule(options)
        if content and layout.reasoning and layout.reasoning.answer_opener and layout.state != "closed":
            content = Switch(vocabulary, None, [layout.reasoning.answer_opener], content, at_start=True)
        if form is None:
            return content
        calls = partial(self._calls_rule, form, options, tools)
        if options.tool_choice != "auto":
            return calls(form.opener)
        if content:
            return Either(content, calls(form.opener))
        if not any(tool.strict for tool in tools.values()):
            return None
        rule = Switch(vocabulary, Free(vocabulary), layout.markers, calls(""))
        return (
            Switch(vocabulary, rule, layout.bare, calls(""), at_start=True, keep=True)
            if layout.bare
            else rule
        )

    def _content_rule(self, options: Options) -> Rule | None:
        if not options.has_grammar:
            return None
        return self._grammars.compile(
            json_schema=options.json_schema,
            regex=options.regex,
            grammar=options.grammar,
            caller=options.cache_key,
        )

    def _calls_rule(self, form: CallForm, options: Options, tools: dict[str, Tool], opener: str) -> Rule:
        """One call or several, after `opener`.

        A demanded call that is not strict is held as far as a grammar can. `checked` sees to the rest.
        """
        compile_ = partial(self._compile_calls, form, options, tools.values(), opener)
        if options.tool_choice != "auto" and not all(tool.strict for tool in tools.values()):
            for lenient in (False, True):
                with contextlib.suppress(InvalidRequest):
                    return compile_(lambda tool: True, lenient)
        return compile_(lambda tool: tool.strict, False)

    def _compile_calls(
        self,
        form: CallForm,
        options: Options,
        tools: Iterable[Tool],
        opener: str,
        held: Callable[[Tool], bool],
        lenient: bool,
    ) -> Rule:
        parallel = options.parallel_tool_calls and options.tool_choice in ("auto", "required")
        with_text = options.tool_choice == "auto" and not options.has_grammar
        added_tokens = self._vocabulary.speller.tokenizer.added_ids
        lark = Lark(added_tokens, held, partial(prepare_schema, lenient=lenient, name="a schema"), LONG)
        try:
            calls = (form.calls_and_text_rule if with_text else form.calls_rule)(
                lark, lark.any_of([form.call_rule(lark, tool) for tool in tools]), parallel
            )
        except (InvalidRequest, RecursionError, TypeError, ValueError) as error:
            raise InvalidRequest(f"{_NOT_HELD}: {error}") from error
        try:
            source = lark.source(f"{lark.markup(opener)} {calls} {SPACE}")
            return self._grammars.compile(grammar=source, caller=options.cache_key)
        except InvalidRequest as error:
            raise InvalidRequest(f"{_NOT_HELD}: {name_keyword(str(error))}") from error


def _is_dictated(options: Options) -> bool:
    """Whether a grammar holds from the answer's first token."""
    return options.has_grammar or options.tool_choice not in ("auto", "none")


def _tools_on_offer(options: Options) -> dict[str, Tool]:
    tools, choice = read_tools(options.tools or ()), options.tool_choice
    if choice in ("auto", "none", "required"):
        return {} if choice == "none" else tools
    if choice not in tools:
        raise InvalidRequest(f"tool_choice demands {choice!r:.80}, which is not in tools. Add it there.")
    return {choice: tools[choice]}


def _layout(chat: ChatPrompt, options: Options, tools: dict[str, Tool]) -> Layout:
    template = chat.template
    may_reason = template.expects_reasoning or chat.reasoning_state == "open" or not _is_dictated(options)
    layout = Layout(template.reasoning if may_reason else None, chat.reasoning_state)
    if not tools:
        return layout
    form = template.calls
    if options.tool_choice != "auto" or not (options.has_grammar or any(t.strict for t in tools.values())):
        return replace(layout, calls=form, markers=form.markers, bare=form.bare)
    # A text counts as a call only if it begins in a way that sets the grammar off.
    if options.has_grammar and form.opener:
        markers = tuple(marker for marker in form.markers if form.opener.endswith(marker))
        return replace(layout, calls=form, markers=markers, after_prose=False)
    bare = tuple(start for name in tools for start in form.bare_starts(name))
    return replace(layout, calls=form, markers=form.markers, bare=bare, after_prose=not options.has_grammar)


def _budget(chat: ChatPrompt, options: Options) -> int | None:
    template, effort = chat.template, options.reasoning_effort
    if options.reasoning_budget is not None or effort is None:
        return options.reasoning_budget
    if effort != "none" and ("reasoning_effort" in template.variables or not template.expects_reasoning):
        return None
    return EFFORT_BUDGETS.get(effort)
